"""Teachers, which score each class in each segment, and provide thresholds for those scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from einops import rearrange

from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.features.extractor_config import VALOR_EXTRACTOR_CONFIG
from avvp_zoo.data.splits import SplitData
from avvp_zoo.data.tables import Lookup
from avvp_zoo.engine.staging import StageInputs
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.inference.splits import collect_predictions, iter_batches
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.slots import IntervalDecoder
from avvp_zoo.structures import MODALITIES, Prediction, VideoResult
from avvp_zoo.text.embedding import NotInTextSpaceError, TextSpace, get_text_tower_config, require_text_tower
from avvp_zoo.text.templates import TENCATS_TEMPLATES, Sentences, build_class_prompts
from avvp_zoo.text.valor import build_valor_prompts, compute_logits
from avvp_zoo.utils.console import logger

# A calibrated threshold is exceeded by this fraction of the segments of videos without the class.
_FALSE_ALARM_RATE = 0.02
_VALOR_TEACHERS = {
    "audio": {"type": "LaionCLAPText", "checkpoint": None},
    "visual": get_text_tower_config(VALOR_EXTRACTOR_CONFIG, "visual"),
}


class Teacher(Protocol):
    modalities: list[str]  # those that it can label

    def compute_scores(self, data: SplitData) -> dict[str, np.ndarray]:
        """Return (sum of lengths, C) by modality."""

    def compute_decision_scores(self, data: SplitData, masked: bool) -> dict[str, np.ndarray]:
        """Return the scores that thresholds apply to. If `masked`, video labels will select the classes."""

    def get_thresholds(
        self, modality: str, scores: np.ndarray, label_mask: np.ndarray
    ) -> tuple[np.ndarray, str]:
        """Return (C,) thresholds from the training split's (S, C) arrays, and a description of them."""


def calibrate_thresholds(scores: np.ndarray, label_mask: np.ndarray) -> np.ndarray:
    """Return a threshold for each class from (S, C) logits and the segments' video labels."""
    negatives = [column[~positive] for column, positive in zip(scores.T, label_mask.T)]
    return np.array(
        [
            np.quantile(class_scores, 1 - _FALSE_ALARM_RATE) if len(class_scores) else -np.inf
            for class_scores in negatives
        ]
    )


def get_text_space_modalities(
    space: TextSpace, requested_modalities: Sequence[str] | None = None
) -> list[str]:
    """Return the modalities whose features may lie in a text space. Without an extractor config, all may."""
    return [
        modality
        for modality in requested_modalities or space.modalities
        if not (space.extractor_config or {}).get(modality)
        or get_text_tower_config(space.extractor_config, modality)
    ]


def build_teacher_prompts(
    classes: list[str], space: TextSpace, requested_modalities: Sequence[str] | None
) -> dict[str, Sentences]:
    """Return the prompts that a `TextSpaceTeacher` needs, by modality."""
    prompts = {}
    for modality in get_text_space_modalities(space, requested_modalities):
        candidates = [Sentences(modality, build_valor_prompts(modality, classes))]
        if (
            not space.extractor_config
        ):  # The features' encoder is unknown, so prefer the prompts of a stored table.
            candidates.append(Sentences(modality, build_class_prompts(TENCATS_TEMPLATES[modality], classes)))
        prompts[modality] = next(
            (
                candidate
                for candidate in candidates
                if space.build_request(candidate).stored_embeddings is not None
            ),
            candidates[0],
        )
    return prompts


def _embed_in_feature_space(inputs: StageInputs, modality: str) -> np.ndarray:
    train = inputs.data["train"]
    dataset = train.dataset
    require_text_tower(dataset.get_extractor_config(), modality)
    embeddings = inputs.text[modality].embed()
    shape = train.get_input_specs()[train.get_stream_names(modality)[0]].shape
    if shape != embeddings.shape[1:]:
        raise NotInTextSpaceError(
            f"The {modality} features ({shape[-1]} wide) are not in the text space ({embeddings.shape[1]} "
            "wide), so they cannot be compared with the text of the classes. If their extractor has a text "
            f"encoder, set text_encoders.{modality} to it."
        )
    if dataset.get_extractor_config() is None:
        logger.warning(
            f"{dataset.root} has no feature recipe that names its extractors, so its {modality} features "
            f"are assumed to be in the same space as the embeddings of text_encoders.{modality}."
        )
    return embeddings


def embed_modality_prompts(
    inputs: StageInputs, requested_modalities: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Embed the prompts that are keyed by modality, and log why any modality is skipped."""
    embeddings = {}
    reasons = []
    for modality in requested_modalities or inputs.data["train"].dataset.modalities:
        try:
            embeddings[modality] = _embed_in_feature_space(inputs, modality)
        except NotInTextSpaceError as error:
            reasons.append(f"No {modality} pseudo labels: {error}")
    if reasons and (requested_modalities or not embeddings):
        raise AVVPError("\n".join(reasons))
    for reason in reasons:
        logger.warning(reason)
    return embeddings


class TextSpaceTeacher:
    """Scores as VALOR does, by the scaled cosine of a segment's first stream and each class's prompt."""

    def __init__(self, inputs: StageInputs, requested_modalities: Sequence[str] | None) -> None:
        self._embeddings = embed_modality_prompts(inputs, requested_modalities)
        self._text = inputs.text
        self._classes = inputs.data["train"].dataset.classes
        self.modalities = list(self._embeddings)

    def compute_scores(self, data: SplitData) -> dict[str, np.ndarray]:
        scores = {}
        for modality, embeddings in self._embeddings.items():
            store = data.features[data.get_stream_names(modality)[0]]
            scores[modality] = compute_logits(store.array, embeddings, modality)[
                data.get_segment_row_indices(store)
            ]
        return scores

    def compute_decision_scores(self, data: SplitData, masked: bool) -> dict[str, np.ndarray]:
        return self.compute_scores(data)

    def get_thresholds(
        self, modality: str, scores: np.ndarray, label_mask: np.ndarray
    ) -> tuple[np.ndarray, str]:
        is_llp = self._classes == [llp_class.name for llp_class in LLP_CLASSES]
        if is_llp and self._text[modality].encoder_config == _VALOR_TEACHERS[modality]:
            published = [llp_class.thresholds[MODALITIES.index(modality)] for llp_class in LLP_CLASSES]
            return np.array(published), "VALOR's thresholds"
        return calibrate_thresholds(scores, label_mask), "calibrated thresholds"


class ModelTeacher:
    """Scores by a trained model's segment probabilities."""

    def __init__(
        self, model: SingleBranchParser, classes: list[str], requested_modalities: Sequence[str] | None
    ) -> None:
        lookup = Lookup(model.spec.classes)
        self._columns = [lookup.find_index(name) for name in classes]
        if unknown := [name for name, column in zip(classes, self._columns) if column is None]:
            raise AVVPError(
                f"The teacher was not trained on {format_truncated_list(unknown)}. First fine-tune it on "
                "this dataset's classes, with load_from."
            )
        self.model = model
        self.modalities = list(requested_modalities or model.spec.modalities)

    @torch.no_grad()
    def _iter_results(self, data: SplitData) -> Iterator[VideoResult]:
        for batch in iter_batches(self.model, data):
            yield from self.model(batch, mode="predict")

    def _collect_scores(self, results: Iterable[VideoResult], data: SplitData) -> dict[str, np.ndarray]:
        predictions = collect_predictions(list(results), data, self.model.spec.classes)
        scores = predictions.select_classes(data.dataset.classes).segment_prob
        assert scores is not None
        return {modality: scores[:, MODALITIES.index(modality)] for modality in self.modalities}

    def _rescore_video(self, result: VideoResult, masked: bool) -> VideoResult:
        """Return `result` with the decoder's scores as its `segment_prob`."""
        arrays = (
            rearrange(result.segment_prob, "t m c -> m 1 t c"),
            result.modality_prob[:, None],
            (np.ones_like(result.video_prob) if masked else result.video_prob)[None],
        )
        segment_prob, modality_prob, video_prob = (torch.tensor(x, device=self.model.device) for x in arrays)
        scores = self.model.decoder.score_segments(Prediction(segment_prob, modality_prob, video_prob))
        return replace(result, segment_prob=rearrange(scores.numpy(force=True), "m 1 t c -> t m c"))

    def compute_scores(self, data: SplitData) -> dict[str, np.ndarray]:
        return self._collect_scores(self._iter_results(data), data)

    def compute_decision_scores(self, data: SplitData, masked: bool) -> dict[str, np.ndarray]:
        results = (self._rescore_video(result, masked) for result in self._iter_results(data))
        return self._collect_scores(results, data)

    def get_thresholds(
        self, modality: str, scores: np.ndarray, label_mask: np.ndarray
    ) -> tuple[np.ndarray, str]:
        if isinstance(self.model.decoder, IntervalDecoder):
            return np.full(scores.shape[1], self.model.decoder.threshold), "its decoder's threshold"
        decoder_thresholds = getattr(self.model.decoder, "segment_threshold", None)
        if decoder_thresholds is None:
            return np.full(scores.shape[1], 0.5), "the threshold 0.5"
        thresholds = decoder_thresholds[MODALITIES.index(modality), 0, 0, self._columns]
        return thresholds.numpy(force=True), "its decoder's thresholds"


def build_teacher(inputs: StageInputs, requested_modalities: Sequence[str] | None = None) -> Teacher:
    if inputs.teacher is None:
        return TextSpaceTeacher(inputs, requested_modalities)
    return ModelTeacher(inputs.teacher, inputs.data["train"].dataset.classes, requested_modalities)
