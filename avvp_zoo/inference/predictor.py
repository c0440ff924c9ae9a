"""From a media file to its events."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from avvp_zoo import __version__
from avvp_zoo.data.datasets.class_list import ClassListLike, parse_class_list
from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    get_segment_seconds,
    read_extractor_config,
)
from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.extraction.choices import ExtractorChoice, hash_extractor_code, resolve_extractors
from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.feature_set import FeatureSet
from avvp_zoo.extraction.media import STREAM_NAMES, Media, MediaError
from avvp_zoo.extraction.pipeline import Runtime, extract_features
from avvp_zoo.inference.events import compute_min_confidence, fill_gaps, list_events, list_interval_events
from avvp_zoo.inference.result import MISSING_STREAM_NOTE, ParsedVideo
from avvp_zoo.inference.trained import TrainedModel
from avvp_zoo.inference.windows import FeaturesByModality
from avvp_zoo.inference.zero_shot import ZeroShotModel, resolve_zero_shot_extractors
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import escape_unprintable, show_progress
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.paths import PathLike


def _select_feature_set_config(root: Path, extractor_config: ExtractorConfig) -> ExtractorConfig:
    """Return the config of `root` if it has these extractors, perhaps beside another modality's."""
    stored_config = read_extractor_config(root)[0] or {}
    has_extractors = all(
        stored_config.get(modality) == configs for modality, configs in extractor_config.items() if configs
    )
    return stored_config if has_extractors else extractor_config


class Predictor:
    """Finds the audio, visual and audio-visual events in video or audio files, as `avvp predict` does.

    Create it once, and call it with each file. The extractors' weights are loaded when a file first needs
    them.

    Args:
        checkpoint: A trained model, in any form that `load_model` takes. Without one, events are found
            zero-shot with CLAP and SigLIP.
        classes: The classes to look for zero-shot, by default LLP's. Give a list, text with commas between
            the names, or a file with one on each line. A name may carry a modality and descriptions, as in
            `Dog (heard) = a dog barking | a puppy`. A checkpoint accepts this only if its model knows classes
            just by their text embeddings, and then only plain names.
        threshold: The probability from which a class is reported. It replaces the decoder's thresholds.
        min_duration: Events shorter than this many seconds are dropped.
        merge_gap: Events of one class that are at most this many seconds apart are joined, before short ones
            are dropped.
        segment_seconds: The length of a segment. By default it is that of the checkpoint or of `features`, or
            else 1. A checkpoint rejects any length but its own.
        features: A data root from `avvp extract`. Its saved features are used for the videos that it has, and
            other videos are extracted without being saved.
        modality: `audio` or `visual`, to report only that modality.
        audio: The audio extractor, in the form that `avvp extract --audio` takes, which includes `none`. A
            checkpoint normally records its own.
        visual: The same for the visual extractor.
        device: Where the networks run, such as `cpu` or `cuda:0`. By default a GPU if there is one.
        precision: The extractors' precision, `fp32` or `bf16`. `auto` takes `bf16` if the device supports it.
        batch_size: The seconds of video in each batch of an extractor, by default 10 on a CPU and 64 on a
            GPU.
        audio_track: The audio track to use, counted from 1. By default it is the file's main track, unless
            that is silent.
        allow_code_changes: Accept a user-defined module or extractor that was edited after the checkpoint
            was trained. Each result lists it under `model["code_changes"]`.
    """

    def __init__(
        self,
        checkpoint: PathLike | None = None,
        *,
        classes: ClassListLike | None = None,
        threshold: float | None = None,
        min_duration: float = 0,
        merge_gap: float = 0,
        segment_seconds: float | None = None,
        features: PathLike | None = None,
        modality: str | None = None,
        audio: ExtractorChoice | None = None,
        visual: ExtractorChoice | None = None,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        audio_track: int | None = None,
        allow_code_changes: bool = False,
    ) -> None:
        if modality not in (None, *MODALITIES):
            raise AVVPError(f"Unknown modality {modality!r}. {suggest_name(str(modality), MODALITIES)}")
        if not (min_duration >= 0 and merge_gap >= 0):
            raise AVVPError(
                f"--min-duration and --merge-gap must be >= 0 seconds, got {min_duration} and {merge_gap}."
            )
        self.min_duration = min_duration
        self.merge_gap = merge_gap
        self.audio_track = audio_track
        self.runtime = Runtime.from_options(device, precision, batch_size)
        self.model: ZeroShotModel | TrainedModel
        if checkpoint is None:
            extractor_config, feature_set_config, zero_shot_audio = resolve_zero_shot_extractors(
                {"audio": audio, "visual": visual},
                None if features is None else Path(features),
                segment_seconds,
            )
            self.model = ZeroShotModel(
                extractor_config, parse_class_list(classes), threshold, self.runtime.device
            )
        else:
            requested_config = {
                name: resolve_extractors(choice, name)
                for name, choice in (("audio", audio), ("visual", visual))
                if choice
            }
            class_list = None if classes is None else parse_class_list(classes)
            self.model = TrainedModel(
                checkpoint, requested_config, self.runtime.device, class_list, threshold, allow_code_changes
            )
            model_seconds = self.model.grid.seconds
            if segment_seconds is not None and not math.isclose(segment_seconds, model_seconds):
                raise AVVPError(
                    f"{self.model.path} was trained on segments of {model_seconds:g} s, so it cannot predict "
                    f"segments of {segment_seconds:g} s. Omit --segment-seconds, or train a model with that "
                    "length."
                )
            feature_set_config = extractor_config = self.model.extractor_config
            if features is not None:
                feature_set_config = _select_feature_set_config(Path(features), extractor_config)
            zero_shot_audio = None
        if modality and modality not in self.model.modalities:
            raise AVVPError(
                f"The model has no {modality} features, so it predicts no {modality} events. Omit --modality."
            )
        self.modalities = (modality,) if modality else self.model.modalities
        self.features = (
            None
            if features is None
            else FeatureSet(Path(features), feature_set_config, audio_track, zero_shot_audio)
        )
        options = (self.modalities, min_duration, merge_gap, audio_track, self.runtime.precision)
        code = (hash_extractor_code(extractor_config), __version__)
        self._fingerprint = hash_values(self.model.get_identity(), extractor_config)
        self._identity = hash_values(self._fingerprint, self.model.classes, options, code)
        self._get_extractors = cache(self._load_extractors)

    def _load_extractors(self, modality: str) -> list[Extractor]:
        try:
            return [self.runtime.load_extractor(config) for config in self.model.extractor_config[modality]]
        except AVVPError as error:
            if self.model.needs_all_modalities or len(self.modalities) == 1:
                raise
            other_modality = MODALITIES[1 - MODALITIES.index(modality)]
            raise AVVPError(
                f"{error}\nTo predict only {other_modality} events, add --modality {other_modality}, which "
                f"needs no {modality} weights."
            ) from error

    def hash_request(self, video: Path) -> str:
        """Return a hash of the settings and the file, which tells whether a saved result is current."""
        stat = video.stat()
        return hash_values(self._identity, str(video.resolve()), stat.st_size, stat.st_mtime_ns)

    def _select_modalities(self, media: Media) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the modalities to report, and the modalities that the model needs as input."""
        output_modalities = tuple(modality for modality in self.modalities if modality in media.modalities)
        if not output_modalities:
            hint = (
                "Leave out --modality."
                if self.model.modalities == MODALITIES
                else f"The model has only {self.modalities[0]} features."
            )
            raise MediaError(
                f"{media.path} has no {STREAM_NAMES[self.modalities[0]]}, so it has no {self.modalities[0]} "
                f"events to predict. {hint}"
            )
        input_modalities = self.model.modalities if self.model.needs_all_modalities else output_modalities
        return output_modalities, input_modalities

    def _describe_omitted_modality(self, modality: str, media: Media) -> str:
        other_modality = MODALITIES[1 - MODALITIES.index(modality)]
        consequence = f"so there are {other_modality} events only."
        if modality not in media.modalities:
            return f"{MISSING_STREAM_NOTE}{STREAM_NAMES[modality]}, {consequence}"
        if modality not in self.model.modalities:
            return f"The model has no {modality} features, {consequence}"
        return f"Only {other_modality} events were requested."

    def _load_features(self, path: Path, name: str) -> tuple[Media, FeaturesByModality]:
        if self.features and self.features.is_finished(path, name):
            media, stored = self.features.read(path, name)
            return media, {modality: stored[modality] for modality in self._select_modalities(media)[1]}
        hop = get_segment_seconds(self.model.extractor_config)
        media = Media.probe(path, MAX_SECONDS, self.audio_track, hop)
        extractors = [
            extractor
            for modality in self._select_modalities(media)[1]
            for extractor in self._get_extractors(modality)
        ]
        with show_progress(escape_unprintable(media.path.name), math.ceil(media.segments * hop)) as advance:
            (extracted,) = extract_features([media], extractors, self.runtime, advance)
        if extracted.error:
            raise extracted.error
        return media, extracted.features

    def __call__(self, video: PathLike, name: str | None = None) -> ParsedVideo:
        """Find the events in one file.

        Args:
            video: The path of a video or audio file.
            name: The video's name in the result and in the saved features. By default it is the file's name
                without its extension.

        Returns:
            The video's events, with its duration and any notes about the file.
        """
        path = Path(video)
        name = name or path.stem
        media, features = self._load_features(path, name)
        output_modalities, input_modalities = self._select_modalities(media)
        prob, decisions, max_prob, intervals = self.model.parse(features, media.segments, media.modalities)
        output_mask = np.isin(MODALITIES, output_modalities)[:, None]
        grid = self.model.grid
        decisions = fill_gaps(decisions & output_mask, self.merge_gap, grid.seconds)
        classes = self.model.classes
        seconds = round(media.seconds, 3)
        if intervals is None:
            predictions = Predictions([name], classes, np.array([len(decisions)]), decisions, prob, grid=grid)
            events = list_events(predictions, seconds, self.min_duration)
        else:
            intervals = replace(intervals, modalities=intervals.modalities & output_mask.T)
            events = list_interval_events(intervals, classes, seconds, self.min_duration, self.merge_gap)
        notes = [
            self._describe_omitted_modality(modality, media)
            for modality in MODALITIES
            if modality not in output_modalities
        ]
        return ParsedVideo(
            path,
            seconds,
            classes,
            output_modalities,
            events,
            notes + media.notes,
            self.model.describe()
            | {
                "extractors": {
                    modality: self.model.extractor_config[modality] for modality in input_modalities
                },
                "fingerprint": self._fingerprint,
            },
            name,
            compute_min_confidence(max_prob * output_mask, decisions),
            request=self.hash_request(path),
            segment_seconds=grid.seconds,
        )
