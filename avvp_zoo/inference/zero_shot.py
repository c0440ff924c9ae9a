"""Parsing files with the model of `zero_shot_custom`, built for the requested classes."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from avvp_zoo.config import load_settings
from avvp_zoo.data.datasets.class_list import ClassList
from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    get_extracted_modalities,
    get_segment_seconds,
    read_extractor_config,
    read_zero_shot_audio,
    replace_first_audio_extractor,
    replace_segment_seconds,
)
from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.choices import ExtractorChoice, resolve_extractors
from avvp_zoo.inference.windows import (
    FeaturesByModality,
    ParsedSegments,
    override_thresholds,
    parse_in_windows,
)
from avvp_zoo.models.building import build_model, collect_model_prompts, fill_model_defaults
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import MAX_SEGMENTS, MODALITIES, DataSpec, Grid, InputSpec
from avvp_zoo.text.embedding import TextSpace, embed_requests, is_tagger, require_text_tower

_DEFAULT_EXTRACTORS = {"audio": "clap-windows", "visual": "siglip-changes"}
_TRAINING_AUDIO_EXTRACTOR = "clap"  # Models train better on its features than on those of `clap-windows`.


class ZeroShotExtractors(NamedTuple):
    model_config: ExtractorConfig  # the extractors that the model reads
    feature_set_config: ExtractorConfig  # those that a feature set stores for training
    zero_shot_audio: dict[str, Any] | None  # the model's first audio extractor, if the two configs differ


def resolve_zero_shot_extractors(
    requested: Mapping[str, ExtractorChoice | None], root: Path | None, segment_seconds: float | None = None
) -> ZeroShotExtractors:
    """Resolve the extractors and the segment length: as requested, else as in `root`, else the defaults."""
    stored_config = (root and read_extractor_config(root)[0]) or {}
    zero_shot_audio = read_zero_shot_audio(root) if root else None
    fallback_config = replace_first_audio_extractor(stored_config, zero_shot_audio)
    model_config = {
        modality: resolve_extractors(requested[modality] or fallback_config.get(modality, default), modality)
        for modality, default in _DEFAULT_EXTRACTORS.items()
    }
    if not get_extracted_modalities(model_config):
        raise AVVPError("--audio and --visual are both none, so there is nothing to predict. Omit one.")
    is_default_encoder = not requested["audio"]
    # A tagger covers only some classes, so a text-aligned encoder must precede it.
    if requested["audio"] and model_config["audio"]:
        taggers = [config for config in model_config["audio"] if is_tagger(config)]
        encoders = [config for config in model_config["audio"] if not is_tagger(config)]
        is_default_encoder = not encoders
        model_config["audio"] = (
            encoders or resolve_extractors(_DEFAULT_EXTRACTORS["audio"], "audio")
        ) + taggers
    if segment_seconds is None:
        segment_seconds = get_segment_seconds(stored_config)
    model_config = replace_segment_seconds(model_config, segment_seconds)

    if model_config["audio"][:1] == [zero_shot_audio]:
        training_audio = stored_config["audio"][0]
    elif is_default_encoder and not stored_config:
        (training_audio,) = resolve_extractors(_TRAINING_AUDIO_EXTRACTOR, "audio")
    else:
        return ZeroShotExtractors(model_config, model_config, None)
    feature_set_config = replace_segment_seconds(
        replace_first_audio_extractor(model_config, training_audio), segment_seconds
    )
    return ZeroShotExtractors(model_config, feature_set_config, model_config["audio"][0])


class ZeroShotModel:
    needs_all_modalities = False

    def __init__(
        self,
        extractor_config: ExtractorConfig,
        classes: ClassList,
        threshold: float | None,
        device: torch.device,
    ) -> None:
        self.modalities = get_extracted_modalities(extractor_config)
        self.grid = Grid(get_segment_seconds(extractor_config))
        for modality in self.modalities:
            require_text_tower(extractor_config, modality)
        # The indices of the streams that are used: each modality's first, and any taggers.
        self._stream_indices = {
            modality: [index for index, config in enumerate(configs) if index == 0 or is_tagger(config)]
            for modality, configs in extractor_config.items()
        }
        self.extractor_config = {
            modality: [extractor_config[modality][index] for index in self._stream_indices[modality]]
            for modality in MODALITIES
        }
        self.classes = classes.names
        self.device = device
        class_options = {"phrases": classes.prompts, "only": classes.modalities}
        self.config = load_settings("zero_shot_custom")
        self.config.model["encoder"].update(class_options)  # As options, a dot in a name would be a path.
        self.model_config = override_thresholds(self.config.model, threshold)
        self._get_model = cache(self._build_model)

    def describe(self) -> dict[str, Any]:
        return {"kind": "zero-shot", "threshold": self.model_config["decoder"]["segment_threshold"]}

    def get_identity(self) -> Any:
        return fill_model_defaults(self.model_config)

    def _build_model(self, modalities: tuple[str, ...]) -> SingleBranchParser:
        """Build the model, loading only these modalities' text encoders."""
        prompt_texts = collect_model_prompts(self.model_config, self.classes, modalities)
        prompts = embed_requests(
            TextSpace(self.config.text_encoders, self.extractor_config).build_requests(prompt_texts)
        )
        inputs = {
            modality: InputSpec(modality, prompts[f"{modality}/phrases"].shape[1:]) for modality in modalities
        }
        spec = DataSpec(
            self.classes, inputs, prompts, recipe=self.extractor_config, window=MAX_SEGMENTS, grid=self.grid
        )
        return build_model(self.model_config, spec).eval().to(self.device)

    def parse(
        self, features: FeaturesByModality, segment_count: int, present_modalities: Sequence[str]
    ) -> ParsedSegments:
        selected_features = {
            # Saved features may hold more streams than were requested.
            modality: streams
            if len(streams) == len(self._stream_indices[modality])
            else [streams[index] for index in self._stream_indices[modality]]
            for modality, streams in features.items()
        }
        return parse_in_windows(
            self._get_model(tuple(features)), selected_features, segment_count, present_modalities
        )
