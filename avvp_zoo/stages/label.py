"""Hard pseudo labels, as in VALOR: label[t, c] = y[c] · 1[score[t, c] > threshold[c]]."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.config.settings import Settings
from avvp_zoo.data import FeatureFiles
from avvp_zoo.data.features.pseudo_labels import LabelRecord
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.engine.training import check_labels_exist
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.scoring import evaluate_predictions
from avvp_zoo.registry import STAGES
from avvp_zoo.stages.pseudo_labels import (
    expand_timed_video_labels,
    expand_video_labels,
    get_ground_truth_segments,
    tune_thresholds,
    write_labels,
)
from avvp_zoo.stages.teachers import Teacher, build_teacher, build_teacher_prompts
from avvp_zoo.structures import MODALITIES
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.text.templates import Sentences
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory


def _score_label_quality(val: SplitData, labels: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Score the validation split's (S, C) labels, in the modalities that have them."""
    empty_labels = np.zeros((val.lengths.sum(), len(val.dataset.classes)), bool)
    decisions = np.stack([labels.get(modality, empty_labels) for modality in MODALITIES], 1)
    dataset = val.dataset
    predictions = Predictions(
        val.names, dataset.classes, val.lengths, decisions, grid=dataset.grid, modalities=dataset.modalities
    )
    score_suffixes = ["A", "V", "AV"] if len(labels) == 2 else [modality[0].upper() for modality in labels]
    scores = evaluate_predictions(predictions, val.dataset, "val", skip_missing=True).scores
    return {key: value for key, value in scores.items() if key.partition("/")[2] in score_suffixes}


@STAGES.register_module()
@dataclass
class Label(Stage):
    """Generates hard pseudo labels for the training split, as in VALOR. Its output is their directory.

    A segment gets a class where the teacher's score exceeds that class's threshold. `avvp label` does the
    same.

    Args:
        checkpoint: The teacher's checkpoint. Without one, CLAP and CLIP features are compared with each
            class's text.
        modalities: The modalities to label. By default, all that the teacher can label.
        threshold: A threshold for every class, which overrides the teacher's thresholds.
        tune: Whether to choose each class's threshold on the validation split.
        masked: Whether to allow only the classes in a video's video-level labels. If False, any class may be
            assigned, so the videos need no labels.
    """

    checkpoint: str | None = None
    modalities: Sequence[str] | None = None
    threshold: float | None = None
    tune: bool = False
    masked: bool = True

    def __post_init__(self) -> None:
        if not self.masked and self.checkpoint is None and self.threshold is None:
            raise AVVPError(
                "A Label stage with masked=False has no video-level labels to calibrate its thresholds on. "
                "Set its checkpoint or its threshold."
            )
        if self.tune and self.threshold is not None:
            raise AVVPError("threshold and tune are mutually exclusive. Remove --threshold or --tune.")
        if not set(self.modalities or ()) <= set(MODALITIES):
            raise AVVPError(
                "The Label stage's modalities must be a list of 'audio' and 'visual', not "
                f"{self.modalities!r}."
            )

    def needs(self, settings: Settings) -> StageNeeds:
        return StageNeeds(
            teacher=self.checkpoint,
            tunes=self.tune,
            scores=True,
            modalities=tuple(self.modalities or ()),
            modality_reason="it was asked to label them",
        )

    def sentences(self, train: SplitData, space: TextSpace) -> Mapping[str, Sentences]:
        return {} if self.checkpoint else build_teacher_prompts(train.dataset.classes, space, self.modalities)

    def check(self, inputs: StageInputs) -> None:
        if self.masked:
            check_labels_exist(inputs.data["train"])
        teacher = build_teacher(inputs, self.modalities)
        if self.tune:
            get_ground_truth_segments(inputs.data["val"], teacher.modalities[0])

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        logger.info(self.write_pseudo_labels(inputs, folder, overwrite=True))
        return folder

    def write_pseudo_labels(self, inputs: StageInputs, output_dir: Path | None, overwrite: bool) -> str:
        """Write the labels to `output_dir`, or to the dataset's default directory, and return a report."""
        train = inputs.data["train"]
        dataset = train.dataset
        teacher = build_teacher(inputs, self.modalities)
        if not (destinations := dataset.get_label_files(output_dir)):
            raise AVVPError(
                f"The dataset {type(dataset).__name__} has no default directory for pseudo labels. Specify "
                "one with --out."
            )
        label_files = [destinations[modality] for modality in teacher.modalities]
        with ExitStack() as stack:
            # Locking would create a modality's directory, and an empty one counts as missing labels.
            for directory in sorted({files.folder.parent.resolve() for files in label_files}):
                stack.enter_context(lock_directory(directory))
            for files in label_files:
                if not overwrite and any(files.get_path(dataset.stem(name)).exists() for name in train.names):
                    raise AVVPError(
                        f"{files.folder} already holds pseudo labels. Choose another --out, or add "
                        "--overwrite."
                    )
            return self._generate_labels(inputs, teacher, destinations)

    def _generate_labels(
        self, inputs: StageInputs, teacher: Teacher, destinations: Mapping[str, FeatureFiles]
    ) -> str:
        train = inputs.data["train"]
        scores = {
            split: teacher.compute_decision_scores(data, self.masked) for split, data in inputs.data.items()
        }
        labels: dict[str, dict[str, np.ndarray]] = {split: {} for split in inputs.data}
        lines = []
        for modality in teacher.modalities:
            allowed_masks = {
                split: expand_video_labels(data, modality, self.masked) for split, data in inputs.data.items()
            }
            thresholds, source = teacher.get_thresholds(
                modality, scores["train"][modality], allowed_masks["train"]
            )
            if self.threshold is not None:
                thresholds = np.array(self.threshold)
                source = f"the threshold {self.threshold:g}"
            if self.tune:
                truth = get_ground_truth_segments(inputs.data["val"], modality)
                timed_mask = expand_timed_video_labels(inputs.data["val"], modality, self.masked)
                thresholds = tune_thresholds(scores["val"][modality], timed_mask, truth, thresholds)
                source = "thresholds tuned on validation"
            for split in inputs.data:
                labels[split][modality] = allowed_masks[split] & (scores[split][modality] > thresholds)
            positive_fraction = labels["train"][modality].sum() / max(allowed_masks["train"].sum(), 1)
            lines.append(
                f"{len(train):,} training videos labelled in {destinations[modality].folder}. With "
                f"{source}, a {'video-level label' if self.masked else 'class'} is kept in "
                f"{positive_fraction:.0%} of a video's segments on average."
            )

        quality = _score_label_quality(inputs.data["val"], labels["val"]) if "val" in labels else {}
        record = LabelRecord(train.dataset.classes, masked=self.masked, tuned=self.tune, quality=quality)
        for modality, modality_labels in labels["train"].items():
            write_labels(destinations[modality], inputs, modality_labels, record)
        if quality:
            split = "the validation split that tuned them" if self.tune else "the validation split"
            lines.append(
                f"Quality on {split}: {', '.join(f'{key} {value:.1f}' for key, value in quality.items())}."
            )
        return "\n".join(lines)
