"""Label files as a dataset with a single split, for scoring predictions without a data root."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from avvp_zoo.annotations.annotation import Annotation, LabelledVideo, LabelOptions, is_timed
from avvp_zoo.annotations.class_checks import check_predicted_classes
from avvp_zoo.annotations.label_cells import parse_label_cells
from avvp_zoo.annotations.matching import VideoMatcher
from avvp_zoo.annotations.sources import read_sources
from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos, has_enough_timed_videos
from avvp_zoo.data.tables import (
    AUDIO_SUFFIXES,
    MODALITY_FLAGS,
    Lookup,
    normalize_name,
    parse_modality,
    strip_extension,
)
from avvp_zoo.data.tables.events import has_predict_header, read_prediction_table
from avvp_zoo.data.tables.grid_column import parse_grid_column
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.inference.records import read_record
from avvp_zoo.structures import MODALITIES, Events, Grid
from avvp_zoo.utils.console import logger


class _PredictionSummary(NamedTuple):
    names: list[str]
    labels: list[str]  # the distinct label cells
    modalities: set[str | None]
    is_model_output: bool  # whether this toolbox wrote the file
    segment_seconds: float | None  # None if the file does not record it
    allows_label_lists: bool = False

    def parse_classes(self, known_classes: Sequence[str]) -> list[str]:
        if not self.allows_label_lists:
            return self.labels
        parsed = parse_label_cells(self.labels, range(len(self.labels)), Lookup(known_classes))
        return list(dict.fromkeys(chain(*parsed.labels)))


def _summarize_predictions(path: Path) -> _PredictionSummary:
    if path.suffix.lower() == ".npz":
        dump = Predictions.load(path)
        return _PredictionSummary(
            dump.names,
            dump.classes,
            set(dump.modalities),
            is_model_output=True,
            segment_seconds=dump.grid.seconds,
        )
    table = read_prediction_table(path)
    modalities = set(map(parse_modality, set(table.columns.get("modality", [])) - {""}))
    labels = list(dict.fromkeys(filter(None, table.columns["event_labels"])))
    is_model_output = has_predict_header(table)
    seconds = parse_grid_column(table) or (1.0 if is_model_output else None)
    return _PredictionSummary(
        table.columns["filename"],
        labels,
        modalities,
        is_model_output,
        seconds,
        not (is_model_output or table.is_json),
    )


def _select_split(source: Path, videos: list[LabelledVideo], split: str) -> list[LabelledVideo]:
    """Return the videos of `split`, or all of them unless `source` assigns them to several splits."""
    if len({video.split for video in videos} - {None}) < 2:
        return videos
    selected_videos = [video for video in videos if video.split == split]
    logger.warning(
        f"{source} has several splits, and only the {len(selected_videos):,} {split} video(s) are scored. "
        "Choose another with --split, or score all with --column split=."
    )
    return selected_videos


def _require_listed_classes(source: object, labels: Sequence[str], classes: Sequence[str]) -> None:
    lookup = Lookup(classes)
    if unknown_labels := [label for label in labels if lookup.find_index(label) is None]:
        raise AVVPError(
            f"{source} has the class {unknown_labels[0]!r}, which is not in --classes. "
            f"{suggest_name(unknown_labels[0], classes)}"
        )


class LabelSet(Dataset):
    """The videos that the label files describe. The predictions' other videos and classes are known too."""

    def __init__(
        self, sources: Sequence[Path], options: LabelOptions, predictions: Sequence[Path], split: str = "test"
    ) -> None:
        super().__init__(sources[0])
        self._split = split
        summaries = {path: _summarize_predictions(path) for path in predictions}
        paths: dict[str, Path] = {}
        for path, summary in summaries.items():
            records = {name: read_record(path.parent, name) for name in dict.fromkeys(summary.names) if name}
            paths |= {name: record.path if record else Path(name) for name, record in records.items()}
        predicted_classes = [name for summary in summaries.values() for name in summary.parse_classes([])]
        classes = list(options.classes or predicted_classes)
        modalities = {modality for summary in summaries.values() for modality in summary.modalities}
        matcher = VideoMatcher(paths, missing_names=list(paths))
        self._predicted_names = list(paths)
        predicted_modality = next(iter(modalities)) if len(modalities) == 1 else None
        self._annotations: dict[str, list[Annotation]] = {}
        predicted_seconds = min(
            filter(None, (summary.segment_seconds for summary in summaries.values())), default=None
        )
        options_for_reading = replace(
            options, classes=classes, segment_seconds=options.segment_seconds or predicted_seconds
        )
        videos_by_source = read_sources(sources, options_for_reading, required_classes=classes)
        for source, videos in zip(sources, videos_by_source):
            source_annotations = defaultdict[str, list[Annotation]](list)
            for video in _select_split(source, videos, split):
                is_audio_file = PureWindowsPath(video.names[0]).suffix.lower() in AUDIO_SUFFIXES
                default_modality = "audio" if is_audio_file else predicted_modality
                name = matcher.find_name(video) or strip_extension(video.names[-1])
                source_annotations[name] += [
                    annotation._replace(modality=annotation.modality or default_modality)
                    for annotation in video.annotations
                ]
            self._annotations |= source_annotations
        if not self._annotations or (paths and not self._annotations.keys() & paths.keys()):
            raise AVVPError(
                f"No label in {format_truncated_list(sources)} belongs to a predicted video, such as "
                f"{format_truncated_list(list(paths))}. Use the same video names in the labels and the "
                "predictions."
            )
        all_videos = [video for videos in videos_by_source for video in videos]
        # The shortest segments keep the time resolution of both the predictions and the labels.
        recorded_seconds = [predicted_seconds, *(video.segment_seconds for video in all_videos)]
        self.grid = Grid(options.segment_seconds or min(filter(None, recorded_seconds), default=1.0))
        labels = list(
            dict.fromkeys(annotation.label for video in all_videos for annotation in video.annotations)
        )
        # Reviews that found no event still say which modality has ground truth.
        checked_modalities = set(
            chain(*(video.scope.modalities if video.scope else MODALITIES for video in all_videos))
        )
        self._reviewed_modality = checked_modalities.pop() if len(checked_modalities) == 1 else None
        if options.classes:
            _require_listed_classes(format_truncated_list(sources), labels, classes)
        else:
            classes = []
            for path, summary in summaries.items():
                classes += (file_classes := summary.parse_classes(labels))
                check_predicted_classes(path, file_classes, labels, summary.is_model_output)
        scored_labels = [
            annotation.label for annotations in self._annotations.values() for annotation in annotations
        ]
        self._classes = list({normalize_name(name): name for name in [*scored_labels, *classes]}.values())

    @property
    def classes(self) -> list[str]:
        return self._classes

    def has_split(self, split: str) -> bool:
        return split == self._split

    def videos(self, split: str) -> Videos:
        lookup = Lookup(self.classes)
        labels = np.zeros((len(self._annotations), len(self.classes)), bool)
        for video_index, annotations in enumerate(self._annotations.values()):
            labels[video_index, [lookup.find_index(annotation.label) for annotation in annotations]] = True  # type: ignore[index]
        return Videos(list(self._annotations), labels)

    def events(self, split: str) -> Events:
        lookup = Lookup(self.classes)
        rows = [
            (
                video_index,
                lookup.find_index(annotation.label),
                *annotation.span,
                *MODALITY_FLAGS[annotation.modality or "audio-visual"],
            )
            for video_index, annotations in enumerate(self._annotations.values())
            for annotation in annotations
            if annotation.span
        ]
        table = np.array(rows, float).reshape(-1, 6)
        video_index, label = table[:, :2].T.astype(np.int64)
        return Events(video_index, label, table[:, 2], table[:, 3], table[:, 4:].astype(bool))

    def get_timed_names(self, split: str) -> list[str]:
        return (
            [name for name, annotations in self._annotations.items() if is_timed(annotations)]
            if self._reviewed_modality or len(self.events(split))
            else []
        )

    def has_times(self, split: str) -> bool:
        return has_enough_timed_videos(len(self.get_timed_names(split)), len(self._annotations))

    def get_single_modality(self) -> str | None:
        has_events = self.events(self._split).modalities.any(0)
        return MODALITIES[has_events.argmax()] if has_events.sum() == 1 else self._reviewed_modality

    def get_all_names(self) -> list[str]:
        return list(dict.fromkeys([*self._annotations, *self._predicted_names]))

    def features(self) -> dict[str, FeatureFiles]:
        return {}
