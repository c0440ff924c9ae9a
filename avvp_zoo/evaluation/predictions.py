"""A model's output for many videos, and its `.npz` dump."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.tables import MODALITY_FLAGS, Lookup
from avvp_zoo.errors import AVVPError
from avvp_zoo.metrics import spans
from avvp_zoo.metrics.fscore import to_decisions
from avvp_zoo.structures import MODALITIES, Events, Grid, VideoResult
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.reading import check_format_version
from avvp_zoo.utils.writing import atomic_write

# A dump has the lowest version that describes it: 2 if unpadded, 3 with `modalities`, 4 with intervals.
FORMAT_VERSION = 4
_MIN_UNPADDED_FRACTION = 0.25
_INTERVAL_PREFIX = "interval_"
_INTERVAL_TYPES = {
    "video": np.int64, "label": np.int64, "onset": float, "offset": float, "modalities": bool, "score": float
}  # fmt: skip


def _parse_intervals(arrays: dict[str, np.ndarray], video_count: int, class_count: int) -> Events | None:
    if not any(key.startswith(_INTERVAL_PREFIX) for key in arrays):
        return None
    columns: dict[str, np.ndarray] = {
        key: arrays[_INTERVAL_PREFIX + key].astype(dtype) for key, dtype in _INTERVAL_TYPES.items()
    }
    count = columns["video"].size
    for key, column in columns.items():
        if column.shape != (shape := (count, 2) if key == "modalities" else (count,)):
            raise ValueError(f"{_INTERVAL_PREFIX}{key} has shape {column.shape}, not {shape}")
        if not np.isfinite(column).all():
            raise ValueError(f"{_INTERVAL_PREFIX}{key} holds NaN or infinite values")
    for key, limit in {"video": video_count, "label": class_count}.items():
        if ((columns[key] < 0) | (columns[key] >= limit)).any():
            raise ValueError(f"{_INTERVAL_PREFIX}{key} must hold indices from 0 to {limit - 1}")
    if (columns["offset"] < columns["onset"]).any():
        raise ValueError("an interval ends before it starts")
    return Events(**columns)


@dataclass(frozen=True)
class Predictions:
    """A model's decisions and probabilities for N videos and C classes.

    The segments of all videos lie end to end along one axis, whose size S is the sum of `lengths`. On an axis
    of size 2, index 0 is audio and index 1 is visual.

    Attributes:
        names: The videos' names.
        classes: The class names.
        lengths: Each video's number of segments.
        decisions: An (S, 2, C) boolean array that says which classes are predicted in each segment.
        segment_prob: The (S, 2, C) probabilities for each segment, if they are known.
        modality_prob: The (N, 2, C) video-level probabilities for each modality, if they are known.
        video_prob: The (N, C) video-level probabilities for both modalities together, if they are known.
        grid: The length of a segment and the start of the first one, in seconds.
        modalities: The modalities that the model predicts. An absent one has no decisions, and is not scored.
        intervals: A detector's scored intervals in seconds, including those below its threshold. mAP ranks
            these, and the F-scores count `decisions`.
    """

    names: list[str]
    classes: list[str]
    lengths: np.ndarray
    decisions: np.ndarray
    segment_prob: np.ndarray | None = None
    modality_prob: np.ndarray | None = None
    video_prob: np.ndarray | None = None
    grid: Grid = field(default_factory=Grid)
    modalities: tuple[str, ...] = MODALITIES
    intervals: Events | None = None

    @classmethod
    def from_results(
        cls,
        results: Sequence[VideoResult],
        classes: list[str],
        grid: Grid,
        modalities: tuple[str, ...] = MODALITIES,
    ) -> "Predictions":
        """Join the results of `model(batch, mode="predict")`.

        Args:
            results: One result for each video.
            classes: The model's class names.
            grid: The dataset's `grid`.
            modalities: The model's `spec.modalities`.

        Returns:
            The predictions of all those videos, in the order given.
        """
        intervals = [
            replace(result.intervals, video=result.intervals.video + index)
            for index, result in enumerate(results)
            if result.intervals is not None
        ]
        return cls(
            names=[result.name for result in results],
            classes=classes,
            lengths=np.array([len(result.decisions) for result in results]),
            decisions=np.concatenate([result.decisions for result in results]),
            segment_prob=np.concatenate([result.segment_prob for result in results]),
            modality_prob=np.stack([result.modality_prob for result in results]),
            video_prob=np.stack([result.video_prob for result in results]),
            grid=grid,
            modalities=modalities,
            intervals=Events.join(intervals) if intervals else None,
        )

    def select_classes(self, classes: list[str]) -> "Predictions":
        """Select some of the classes.

        Args:
            classes: The names of the classes to keep, all of which must be among `self.classes`.

        Returns:
            The predictions of those classes, in the order given.
        """
        if classes == self.classes:
            return self
        lookup = Lookup(self.classes)
        columns = np.array([lookup.find_index(name) for name in classes], np.intp)
        by_class = {
            key: getattr(self, key) for key in ("decisions", "segment_prob", "modality_prob", "video_prob")
        }
        selected = {key: values[..., columns] for key, values in by_class.items() if values is not None}
        intervals = self.intervals
        if intervals is not None:
            new_labels = np.full(len(self.classes), -1)
            new_labels[columns] = np.arange(len(columns))
            intervals = replace(intervals, label=new_labels[intervals.label])
            intervals = intervals.select(intervals.label >= 0)
        return replace(self, classes=classes, intervals=intervals, **selected)

    def select_videos(self, indices: Sequence[int]) -> "Predictions":
        """Select some of the videos.

        Args:
            indices: The videos' indices in `names`.

        Returns:
            Their segment-level predictions, in the order given. The video-level probabilities are left out.
        """
        starts = np.cumsum(self.lengths) - self.lengths
        segment_indices = np.concatenate(
            [starts[video] + np.arange(self.lengths[video]) for video in indices]
        )
        names = [self.names[video] for video in indices]
        prob = None if self.segment_prob is None else self.segment_prob[segment_indices]
        return Predictions(
            names,
            self.classes,
            self.lengths[list(indices)],
            self.decisions[segment_indices],
            prob,
            grid=self.grid,
            modalities=self.modalities,
            intervals=None if self.intervals is None else self.intervals.renumber(self.names, names),
        )

    def events(self, modalities: Sequence[str] = tuple(MODALITY_FLAGS)) -> Events:
        """Merge each run of consecutive positive segments into an event.

        An event's score is its mean segment probability. For an audio-visual event, each segment counts with
        the lower of its two probabilities.

        Args:
            modalities: The modalities to list, out of `audio`, `visual` and `audio-visual`.

        Returns:
            The events, with times in seconds. Their `video` and `label` columns index `names` and `classes`.
        """
        audio, visual = spans.from_decisions(self.decisions, self.lengths)
        timelines = {"audio": audio, "visual": visual, "audio-visual": spans.intersect(audio, visual)}
        return Events.join(
            [
                self._timeline_to_events(timelines[modality], MODALITY_FLAGS[modality])
                for modality in modalities
            ]
        )

    def _timeline_to_events(self, timeline: np.ndarray, flags: tuple[bool, bool]) -> Events:
        runs = spans.to_events(timeline, len(self.classes), flags)
        score = None
        if self.segment_prob is not None:
            length = spans.get_run_lengths(timeline)
            event = np.repeat(np.arange(len(length)), length)
            first_segment = (np.cumsum(self.lengths) - self.lengths)[runs.video] + runs.onset
            segment = np.arange(len(event)) + (first_segment - np.cumsum(length) + length)[event]
            prob = self.segment_prob[segment, :, runs.label[event]][:, list(flags)].min(1)
            score = np.bincount(event, prob, len(length)) / length
        onset = self.grid.to_seconds(runs.onset)
        offset = self.grid.to_seconds(runs.offset)
        return Events(runs.video, runs.label, onset, offset, runs.modalities, score)

    def _pad_segments(self, values: np.ndarray) -> np.ndarray:
        """Return (S, ...) values as (N, T, ...), with zeros after each video's end."""
        mask = np.arange(self.lengths.max()) < self.lengths[:, None]
        padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
        padded[mask] = values
        return padded

    def save(self, path: PathLike) -> None:
        """Write the predictions in the format of `avvp test --dump`.

        Videos are padded to the longest, unless over three quarters of the file would then be padding.

        Args:
            path: The `.npz` file to write.
        """
        should_pad = self.lengths.mean() >= _MIN_UNPADDED_FRACTION * self.lengths.max()
        arrays: dict[str, Any] = {
            "format_version": 1 if should_pad else 2,
            "names": self.names,
            "classes": self.classes,
            "lengths": self.lengths,
            "segment_seconds": self.grid.seconds,
            "segment_start": self.grid.start,
        }
        if len(self.modalities) == 1:
            arrays |= {"format_version": 3, "modalities": self.modalities}
        if self.intervals is not None:
            arrays["format_version"] = FORMAT_VERSION
            arrays |= {_INTERVAL_PREFIX + key: column for key, column in vars(self.intervals).items()}
        for key, values in {"decisions": self.decisions, "segment_prob": self.segment_prob}.items():
            if values is not None:
                arrays[key] = self._pad_segments(values) if should_pad else values
        if self.modality_prob is not None:
            arrays |= {"audio_prob": self.modality_prob[:, 0], "visual_prob": self.modality_prob[:, 1]}
        if self.video_prob is not None:
            arrays["video_prob"] = self.video_prob
        with atomic_write(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> "Predictions":
        """Read predictions that `save` or `avvp test --dump` wrote.

        Args:
            path: A `.npz` file. Only the arrays `names`, `classes`, `lengths` and `decisions` are required.

        Returns:
            The predictions in that file.
        """
        try:
            with Path(path).open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise AVVPError(f"Cannot read {path}: {error}. Write it with `avvp test --dump`.") from error
        check_format_version(path, int(arrays.get("format_version", 1)), FORMAT_VERSION)
        try:
            return cls._from_arrays(arrays)
        except KeyError as error:
            raise AVVPError(
                f"{path} has no array {error}. docs/reference/formats.md lists the arrays of a predictions "
                "file."
            ) from error
        except (AVVPError, ValueError, TypeError) as error:
            raise AVVPError(
                f"{path} is not a valid predictions file (see docs/reference/formats.md): {error}"
            ) from error

    @classmethod
    def _from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Predictions":
        names = arrays["names"].astype(str).tolist()
        classes = arrays["classes"].astype(str).tolist()
        lengths = arrays["lengths"].astype(np.int64)
        decisions = to_decisions(arrays["decisions"])
        if lengths.shape != (len(names),) or not names or lengths.min() < 1:
            raise ValueError("lengths must hold one integer >= 1 for each name")
        padded = decisions.ndim == 4
        if padded and lengths.max() > decisions.shape[1]:
            raise ValueError(
                f"lengths must be at most {decisions.shape[1]}, as decisions has no more segments"
            )
        segments = (len(names), decisions.shape[1]) if padded else (int(lengths.sum()),)
        shapes = dict.fromkeys(["decisions", "segment_prob"], (*segments, 2, len(classes)))
        shapes |= dict.fromkeys(["audio_prob", "visual_prob", "video_prob"], (len(names), len(classes)))
        for key, shape in shapes.items():
            if key in arrays and arrays[key].shape != shape:
                raise ValueError(f"{key} has shape {arrays[key].shape}, not {shape}")
        mask = np.arange(decisions.shape[1]) < lengths[:, None] if padded else slice(None)
        if "segment_prob" in arrays and not np.isfinite(arrays["segment_prob"][mask]).all():
            raise ValueError("segment_prob holds NaN or infinite values")
        modalities = np.ravel(arrays.get("modalities", MODALITIES)).astype(str).tolist()
        if not modalities or not set(modalities) <= set(MODALITIES):
            raise ValueError(f"modalities must list audio, visual or both, got {modalities}")
        grid = Grid(float(arrays.get("segment_seconds", 1)), float(arrays.get("segment_start", 0)))
        if not (0 < grid.seconds < np.inf and np.isfinite(grid.start)):
            raise ValueError(f"segment_seconds must be > 0 and segment_start finite, got {grid}")
        per_modality = [arrays[key] for key in ("audio_prob", "visual_prob") if key in arrays]
        return cls(
            names,
            classes,
            lengths,
            decisions[mask],
            arrays["segment_prob"][mask] if "segment_prob" in arrays else None,
            np.stack(per_modality, axis=1) if len(per_modality) == 2 else None,
            arrays.get("video_prob"),
            grid,
            tuple(modality for modality in MODALITIES if modality in modalities),
            _parse_intervals(arrays, len(names), len(classes)),
        )
