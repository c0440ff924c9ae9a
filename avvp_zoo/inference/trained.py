"""Parsing media files with a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import (
    build_class_text_requests,
    is_open_vocabulary,
    replace_classes,
)
from avvp_zoo.checkpoints.user_code import (
    DEFINITION_PREFIX,
    USER_CODE_PREFIX,
    get_predicting_classes,
    hash_definitions,
    select_hashes,
)
from avvp_zoo.config.code_hashing import hash_user_code
from avvp_zoo.data.datasets.class_list import ClassList
from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    format_extractor_config,
    get_extracted_modalities,
    get_published_extractor_config,
    get_segment_seconds,
    is_extractor_config,
    replace_segment_seconds,
)
from avvp_zoo.data.features.time_grid import StreamGrid, TimeResampler
from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.choices import fill_extractor_defaults
from avvp_zoo.extraction.code_changes import find_changed_extractors, get_extractor_classes
from avvp_zoo.inference.windows import (
    FeaturesByModality,
    ParsedSegments,
    concatenate_parsed,
    override_thresholds,
    parse_in_windows,
)
from avvp_zoo.registry import EXTRACTORS, get_registered_class
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.local_paths import matches_stored
from avvp_zoo.utils.paths import PathLike

# Each pair shares an architecture, but not its default weights.
_COMPATIBLE_EXTRACTOR_TYPES = ({"CLAP", "LaionCLAP"}, {"CLAPTokenMap", "LaionCLAPTokenMap"})


def _resolve_checkpoint_extractors(
    checkpoint: Checkpoint, requested_config: ExtractorConfig, average_frames: bool
) -> ExtractorConfig:
    """Return the extractor config for a checkpoint.

    `requested_config` must match the config that the checkpoint stores. If it stores none, `requested_config`
    overrides the extractors of its dataset's published features. The segment length is that of the training
    features, which need not be that of the model's grid.
    """
    path = checkpoint.path
    modalities = checkpoint.spec.modalities
    for modality, configs in requested_config.items():
        if configs and modality not in modalities:
            raise AVVPError(f"{path} was trained without {modality} features. Omit --{modality}.")
        if not configs and modality in modalities:
            raise AVVPError(
                f"{path} needs {modality} features. Omit --{modality} none. To report only one modality, use "
                "--modality."
            )
    stored_config = checkpoint.spec.recipe
    known_config = stored_config or get_published_extractor_config(checkpoint.config, average_frames) or {}
    if not is_extractor_config(known_config):
        raise AVVPError(f"{path} is damaged: its feature recipe cannot be read. Use another copy of it.")
    known_modalities = get_extracted_modalities(known_config)
    if flags := [f"--{m}" for m in modalities if m not in (*known_modalities, *requested_config)]:
        raise AVVPError(
            f"{path} has no feature recipe, so it is unknown how to extract its features from a video. If "
            f"you know the extractors that it was trained with, name {'both' if len(flags) > 1 else 'them'} "
            f"with {' and '.join(flags)}. Otherwise train on features from `avvp extract`, which records "
            "them."
        )
    segment_seconds = get_segment_seconds(known_config) if known_config else checkpoint.spec.grid.seconds
    requested_config = replace_segment_seconds(requested_config, segment_seconds)
    trained_config = {
        modality: [fill_extractor_defaults(config, modality) for config in known_config.get(modality, [])]
        if modality in modalities
        else []
        for modality in MODALITIES
    }
    for modality, requested_extractors in requested_config.items():
        if not trained_config[modality] or matches_stored(trained_config[modality], requested_extractors):
            continue
        expected = format_extractor_config({modality: trained_config[modality]})
        actual = format_extractor_config({modality: requested_extractors})
        types = {config["type"] for config in [*requested_extractors, *trained_config[modality]]}
        if stored_config and types not in _COMPATIBLE_EXTRACTOR_TYPES:
            raise AVVPError(
                f"{path} was trained on features from {expected}, not from {actual}. Omit --{modality} to "
                "use the checkpoint's extractors."
            )
        logger.warning(
            f"{path} was trained on features from {expected}, but you chose {actual}. The predictions are "
            "valid only if both extractors have the same weights."
        )
    return trained_config | requested_config


def _get_alignment_seconds(extractor_config: ExtractorConfig) -> int | None:
    """Return the interval at whose multiples a model's input must start, if an extractor requires one."""
    classes = [
        get_registered_class(EXTRACTORS, config)
        for configs in extractor_config.values()
        for config in configs
    ]
    return next((cls.alignment_seconds for cls in classes if hasattr(cls, "alignment_seconds")), None)


class TrainedModel:
    needs_all_modalities = True

    def __init__(
        self,
        path: PathLike,
        requested_config: ExtractorConfig,
        device: torch.device,
        classes: ClassList | None,
        threshold: float | None,
        allow_code_changes: bool = False,
    ) -> None:
        checkpoint = Checkpoint.load(path, allow_code_changes)
        if classes is not None:
            if not is_open_vocabulary(checkpoint, checkpoint.parse_settings()):
                raise AVVPError(
                    f"{path} can predict only the classes that it was trained on. Omit --classes."
                )
            if classes.prompts or classes.modalities:
                raise AVVPError(
                    f"{path} takes plain class names. Remove the descriptions and any (heard) or (seen) from "
                    "--classes."
                )
            text_requests = build_class_text_requests(
                checkpoint.parse_settings(), classes.names, checkpoint.spec.recipe
            )
            checkpoint = replace_classes(checkpoint, classes.names, text_requests)
        model_config = override_thresholds(checkpoint.config["model"], threshold)
        checkpoint = replace(checkpoint, config=checkpoint.config | {"model": model_config})
        self.threshold = threshold
        self.path = checkpoint.path
        self.name = checkpoint.name
        self.checksum = checkpoint.compute_checksum()
        self.spec = checkpoint.spec
        self.classes = self.spec.classes
        self.modalities = self.spec.modalities
        self.grid = self.spec.grid
        self.model = checkpoint.build().to(device)
        if self.model.data_needs.pseudo_labels == "every split":
            raise AVVPError(
                f"{path} is an oracle model: its input is made from a video's true labels, which a new video "
                "does not have. Use a checkpoint of a config without _oracle."
            )
        average_frames = self.model.data_needs.average_frames
        self.extractor_config = _resolve_checkpoint_extractors(checkpoint, requested_config, average_frames)
        changed_extractors = find_changed_extractors(checkpoint)
        self.code_changes = sorted(
            {*checkpoint.find_changed_modules(), *checkpoint.accept_code_changes(changed_extractors)}
        )
        self._code_identity = self._get_code_identity(checkpoint)

    def _get_code_identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Return the code hashes in the model's identity. They vary only with an accepted change."""
        if self.code_changes:
            classes = get_predicting_classes(checkpoint.config["model"])
            return hash_definitions(classes | get_extractor_classes(self.extractor_config))
        if select_hashes(checkpoint.fingerprint, DEFINITION_PREFIX):
            return {}  # The checksum covers them.
        # Earlier releases named their predictions after the hashes that their checkpoints store.
        stored_hashes = select_hashes(checkpoint.fingerprint, USER_CODE_PREFIX)
        current_hashes = hash_user_code(map(type, self.model.modules()))
        return {name: stored_hashes.get(name, code_hash) for name, code_hash in current_hashes.items()}

    def describe(self) -> dict[str, Any]:
        overrides: dict[str, Any] = {} if self.threshold is None else {"threshold": self.threshold}
        if self.code_changes:
            overrides["code_changes"] = self.code_changes
        return {"kind": "checkpoint", "checkpoint": self.name, "window": self.spec.window, **overrides}

    def get_identity(self) -> Any:
        return self.checksum, self.threshold, self._code_identity

    def _split_frames(self, features: FeaturesByModality, modality: str, segment_count: int) -> list[Any]:
        """Return a modality's streams, with concatenated frames as (T, frames, D) if the model reads D."""
        streams = list(features[modality])
        input_specs = self.spec.get_inputs(modality).values()
        for index, (stream, config, spec) in enumerate(
            zip(streams, self.extractor_config[modality], input_specs)
        ):
            frame_count = getattr(get_registered_class(EXTRACTORS, config), "frames_per_row", 1)
            if frame_count > 1 and stream.shape[-1] == frame_count * spec.width:
                streams[index] = stream[0:segment_count].reshape(segment_count, frame_count, spec.width)
        return streams

    def parse(
        self, features: FeaturesByModality, segment_count: int, present_modalities: Sequence[str]
    ) -> ParsedSegments:
        features = {
            modality: self._split_frames(features, modality, segment_count) for modality in self.modalities
        }
        for modality in self.modalities:
            expected_widths = [spec.width for spec in self.spec.get_inputs(modality).values()]
            actual_widths = [stream.shape[-1] for stream in features[modality]]
            if actual_widths != expected_widths:
                extractors = format_extractor_config({modality: self.extractor_config[modality]})
                raise AVVPError(
                    f"{self.path} was trained on {modality} features of widths {expected_widths}, but "
                    f"{extractors} outputs {actual_widths}. Use the same extractors."
                )
        hop = get_segment_seconds(self.extractor_config)
        if resampler := TimeResampler.create(StreamGrid(hop, hop / 2), self.grid):  # as in training
            features = {
                modality: [resampler.resample(stream[0:segment_count]) for stream in streams]
                for modality, streams in features.items()
            }
            segment_count = resampler.count_segments(segment_count)
        # A model of one modality has no joint gate through which a missing stream could suppress the other.
        present_modalities = present_modalities if self.modalities == MODALITIES else MODALITIES
        if (block_length := _get_alignment_seconds(self.extractor_config)) is None:
            return parse_in_windows(self.model, features, segment_count, present_modalities)
        outputs = []
        for start in range(0, segment_count, block_length):
            stop = min(start + block_length, segment_count)
            block = {
                modality: [stream[start:stop] for stream in streams] for modality, streams in features.items()
            }
            outputs.append(parse_in_windows(self.model, block, stop - start, present_modalities))
        return concatenate_parsed(outputs, self.grid)
