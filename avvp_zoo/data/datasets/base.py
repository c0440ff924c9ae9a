"""The dataset interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from avvp_zoo.data.features.array_file import get_file_signature, map_array, squeeze_shape
from avvp_zoo.data.features.time_grid import TimeResampler
from avvp_zoo.errors import AVVPError
from avvp_zoo.metrics.scorers import SCORERS, Scorer
from avvp_zoo.structures import MODALITIES, SPLITS, Events, Grid, InputSpec
from avvp_zoo.utils.paths import PathLike

if TYPE_CHECKING:
    from avvp_zoo.data.features.feature_root import FeatureRoot

_MIN_TIMED_VIDEOS = 20


def has_enough_timed_videos(timed_count: int, video_count: int) -> bool:
    """Return whether half of a split's videos, or at least `_MIN_TIMED_VIDEOS`, have event times."""
    return timed_count >= min(video_count / 2, _MIN_TIMED_VIDEOS)


@dataclass(frozen=True)
class Videos:
    """The N videos of a split, with their video-level labels over C classes.

    Attributes:
        names: The videos' names.
        labels: An (N, C) boolean array that says which classes occur in each video.
        modality_labels: An optional (N, 2, C) boolean array of the audio (index 0) and visual (index 1)
            labels. If a label is in neither, its modality is unknown.
    """

    names: list[str]
    labels: np.ndarray
    modality_labels: np.ndarray | None = None

    def get_labels(self, names: list[str]) -> np.ndarray:
        """Look up the video-level labels of some videos.

        Args:
            names: The videos' names.

        Returns:
            One row of `labels` for each name, in the order given.
        """
        indices = {name: index for index, name in enumerate(self.names)}
        return self.labels[[indices[name] for name in names]]


@dataclass(frozen=True)
class FeatureFiles:
    """The location of one kind of feature, with one `.npy` file for each video.

    A video's file is `folder / (stem + suffix)`, where the stem comes from `Dataset.stem`.

    Attributes:
        modality: `audio` or `visual`.
        folder: The directory that holds the files.
        suffix: What follows the stem in a file's name.
        shape: The shape that each stored array must have, with `None` for an axis of any size.
        to_segments: A function that turns a stored array into one row for each segment, if it is not stored
            that way. It is given the array and the video's length in segments, or infinity if that is
            unknown. Its results are cached under its name, so rename it when you change what it does.
        columns: The (start, stop) range of columns to read, if a file holds several features side by side.
        column_order: The columns to read, in order, if they are classes stored in another order.
        resampler: The map from rows to segments by time, if the rows are on another grid than the dataset's.
        squeeze: Whether to remove axes of size 1 from an array that then has the shape (T, D).
        file_stems: The stem of a video's file by the video's stem, where the two differ.
    """

    modality: str
    folder: Path
    suffix: str = ".npy"
    shape: tuple[int | None, ...] | None = None
    to_segments: Callable[[np.ndarray, float], np.ndarray] | None = None
    columns: tuple[int, int] | None = None
    column_order: tuple[int, ...] | None = None
    resampler: TimeResampler | None = None
    squeeze: bool = False
    file_stems: Mapping[str, str] = field(default_factory=dict, compare=False)

    def get_path(self, stem: str) -> Path:
        """Return the path of a video's file, given the video's stem."""
        return self.folder / f"{self.file_stems.get(stem, stem)}{self.suffix}"

    def get_source(self, stem: str) -> str:
        """Return a video's location as text, which `read` takes and error messages show."""
        return f"{self.folder}{os.sep}{self.file_stems.get(stem, stem)}{self.suffix}"

    def get_signatures(self, stems: Sequence[str]) -> list[tuple[int, ...]]:
        """Return for each video its file's size and times, which tell the cache when it has changed."""
        return [get_file_signature(self.get_source(stem)) for stem in stems]

    def read_array(self, source: str) -> np.ndarray:
        """Return the stored array at a location from `source`, memory-mapped."""
        array = map_array(source)
        return array.reshape(squeeze_shape(array.shape)) if self.squeeze and array.ndim > 2 else array

    def count_segments(self, row_count: int) -> int:
        """Return the number of segments that a file of `row_count` rows has after `resampler`."""
        return self.resampler.count_segments(row_count) if self.resampler else row_count


class Dataset(ABC):
    """The base class of datasets. It reads the annotations, and locates the features.

    To add a dataset, implement `classes`, `videos`, `events` and `features`, and register the class in
    `DATASETS`. The other methods have defaults. Annotations must be readable without the features, so that
    predictions can be scored without them.

    Args:
        root: The data root, which is the directory that holds the dataset.

    Attributes:
        scorer: The benchmark whose official metrics are used (`"LLP"`, `"LFAV"` or `"AVE"`), or its `Scorer`
            object.
        audio_visual_only: Whether every labelled event is in both modalities. If so, only audio-visual
            events are scored.
        synthetic: Whether the data is generated. If so, results are marked as no benchmark result.
        published_faults: The fraction of a split's videos or events that may fail the data checks. It is
            above 0 only for published benchmarks, whose errors cannot be corrected.
        published_duplicates: The fraction of a held-out split's videos that may be copies of videos in
            another split. It too is above 0 only for published benchmarks.
        published_class_count: The number of classes, if their names are read from the annotations. With it,
            `avvp profile` needs no data root.
        feature_keys: The constructor arguments that select the features. A stage's teacher keeps its own
            values of these, and takes all other settings from the run's dataset.
        grid: The length of a segment and the start of the first one, by default 1 s and 0 s.
        feature_root: The features that `avvp extract` or `avvp import-features` wrote, if the dataset reads
            such features.
        label_folder: The directory of pseudo labels that the config's `dataset.pseudo_labels` names, if any.
        how_to_get: The hint that follows the error for a missing file.
    """

    scorer: Scorer | str = Scorer()
    audio_visual_only = False
    synthetic = False
    published_faults = 0.0
    published_duplicates = 0.0
    published_class_count: int | None = None
    feature_keys: tuple[str, ...] = ("features",)
    grid = Grid()
    feature_root: "FeatureRoot | None" = None
    label_folder: str | None = None
    how_to_get = "Point --data-root at the data."

    def __init__(self, root: Path) -> None:
        self.root = Path(root)

    @property
    @abstractmethod
    def classes(self) -> list[str]:
        """The names of the C classes, in the order of every class axis."""

    @abstractmethod
    def videos(self, split: str) -> Videos:
        """List a split's videos.

        Args:
            split: `train`, `val` or `test`.

        Returns:
            The videos' names and video-level labels.
        """

    @abstractmethod
    def events(self, split: str) -> Events:
        """List a split's true events, against which predictions are scored.

        Args:
            split: `train`, `val` or `test`.

        Returns:
            The events, with times in seconds. Their `video` column indexes `videos(split).names`.
        """

    @abstractmethod
    def features(self) -> dict[str, FeatureFiles]:
        """Locate the features.

        Returns:
            The files of each kind of feature by name, for one modality or both.
        """

    @property
    def modalities(self) -> tuple[str, ...]:
        """The modalities that have features, audio first."""
        available = {files.modality for files in self.features().values()}
        return tuple(modality for modality in MODALITIES if modality in available)

    @property
    def features_dir(self) -> Path | None:
        """The directory whose features replace the dataset's default ones, if any."""
        if self.feature_root is None or self.feature_root.path == self.root:
            return None
        return self.feature_root.path

    def describe_features(self) -> str | None:
        """Return a name for the features in results, or `None` for the dataset's default features."""
        return self.feature_root.describe() if self.feature_root else None

    def get_scorer(self) -> Scorer:
        """Return `scorer` as an object, resolving it if it is a benchmark's name."""
        if isinstance(self.scorer, Scorer):
            return self.scorer
        if self.scorer not in SCORERS:
            raise AVVPError(
                f"{type(self).__name__}.scorer must be one of {', '.join(map(repr, SCORERS))}, "
                f"got {self.scorer!r}."
            )
        return SCORERS[self.scorer]

    def training_events(self) -> Events:
        """Return the event times that training may use, indexed by `videos("train")`. By default none."""
        return Events.create_empty()

    def get_declared_inputs(self) -> dict[str, InputSpec]:
        """Return the modality and width of each feature with a declared width, without reading any file."""
        return {
            name: InputSpec(files.modality, (files.shape[-1],))
            for name, files in self.features().items()
            if files.shape and files.shape[-1]
        }

    def get_default_label_files(self) -> dict[str, FeatureFiles]:
        """Return the dataset's default (T, C) pseudo-label files by modality, whether or not they exist."""
        return {}

    def get_label_files(self, directory: PathLike | None = None) -> dict[str, FeatureFiles]:
        """Locate the pseudo labels.

        Args:
            directory: A directory with `audio/` and `visual/` in it. It defaults to `label_folder`, and if
                that is unset too, the dataset's default files are used.

        Returns:
            The pseudo-label files by modality.
        """
        if not (directory := directory or self.label_folder):
            return self.get_default_label_files()
        shape = (None, len(self.classes))
        return {
            modality: FeatureFiles(modality, Path(directory).expanduser() / modality, shape=shape)
            for modality in MODALITIES
        }

    def has_split(self, split: str) -> bool:
        """Return whether the dataset has this split. By default it has all three."""
        return True

    def has_times(self, split: str) -> bool:
        """Return whether enough videos of a validation or test split have event times to score by them.

        If not, the split's `mean` score is computed from video-level labels.
        """
        return True

    def get_timed_names(self, split: str) -> list[str]:
        """Return the names of the videos with event times in a validation or test split."""
        return self.videos(split).names if self.has_times(split) else []

    def get_single_modality(self) -> str | None:
        """Return `audio` or `visual` if only it has features or annotations. The other is not scored."""
        modalities = self.modalities
        return modalities[0] if len(modalities) == 1 else None

    def stem(self, name: str) -> str:
        """Return the name of a video's feature files, without their suffix. By default the video's name."""
        return name

    def durations(self, names: list[str]) -> np.ndarray:
        """Return each named video's annotated duration in seconds, or infinity if it is unknown."""
        return np.full(len(names), np.inf)

    def get_segment_counts(self, names: list[str], grid: Grid) -> np.ndarray:
        """Return each named video's number of segments on `grid`, or infinity if its duration is unknown."""
        return np.ceil(self.durations(names) / grid.seconds)

    def get_end_times(self, names: list[str]) -> np.ndarray:
        """Return the latest time in seconds at which an event may end in each named video, or infinity."""
        return np.ceil(self.durations(names))

    def find_misalignment(self, name: str, steps: dict[str, int]) -> str | None:
        """Check that a video's features are of about the same length.

        Args:
            name: The video's name.
            steps: The number of rows in each of its features, by the feature's name.

        Returns:
            A description of the problem, or `None` if there is none.
        """
        if self.get_min_length(max(steps.values())) <= min(steps.values()):
            return None
        counts = ", ".join(f"{count} {stream} rows" for stream, count in steps.items())
        shortest_stream = min(steps, key=lambda stream: steps[stream])
        longest_stream = max(steps, key=lambda stream: steps[stream])
        return (
            f"{name} has features of different lengths ({counts}). The {shortest_stream} hop (the time "
            f"between rows) is likely {steps[longest_stream] / steps[shortest_stream]:.2g} times the "
            f"{longest_stream} hop. Extract both with the same hop."
        )

    @staticmethod
    def get_min_length(steps: float) -> float:
        """Return the minimum length of a video's feature stream, if its longest stream has `steps` rows."""
        return steps - max(3, 0.05 * steps)

    def get_truncated_lengths(self, name: str, row_counts: dict[str, int]) -> tuple[int, int] | None:
        """Choose how to cut a video that fails `misalignment`, for features that cannot be extracted again.

        Args:
            name: The video's name.
            row_counts: The number of rows in each of its streams, by stream name.

        Returns:
            The number of rows to keep of every stream, and the number of segments that they cover. The
            default is `None`, which makes the mismatch an error.
        """
        return None

    def get_noise_ratios(self) -> np.ndarray | None:
        """Return the (2, C) noise ratios that label denoising uses, or `None` if there are none.

        A ratio is the fraction of the videos labelled with a class in which it is absent from that modality.
        """
        return None

    def get_extractor_config(self) -> dict[str, Any] | None:
        """Return the config of the extractors that made the features, if it is known."""
        return self.feature_root.get_extractor_config() if self.feature_root else None

    def get_all_names(self) -> list[str]:
        """Return the names of the videos in all splits."""
        return [name for split in SPLITS if self.has_split(split) for name in self.videos(split).names]

    def require_path(self, path: Path) -> Path:
        """Return `path` if it exists, or else raise an `AVVPError` that ends with `how_to_get`."""
        if not path.exists():
            missing = path if self.root.is_dir() else f"The data root {self.root}"
            raise AVVPError(f"{missing} is missing. {self.how_to_get}")
        return path
