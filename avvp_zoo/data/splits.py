"""Opening the splits of a dataset, with every problem in their files reported at once."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles
from avvp_zoo.data.datasets.segment_labels import SegmentLabels, read_segment_labels
from avvp_zoo.data.features.durations import find_duration_problems
from avvp_zoo.data.features.feature_stack import FeatureStack
from avvp_zoo.data.features.identity import Identities
from avvp_zoo.data.features.packing import BadFilesError, FileStatistics, Packer
from avvp_zoo.data.features.pseudo_labels import (
    create_label_resampler,
    find_label_problem,
    mask_pseudo_labels,
    reorder_class_columns,
)
from avvp_zoo.data.features.store import Store, open_store
from avvp_zoo.data.features.truncation import Truncation, truncate_store
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.structures import MODALITIES, DataNeeds, InputSpec, Lineage
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.paths import get_cache_dir
from avvp_zoo.utils.writing import write_text

_MAX_PROBLEMS_SHOWN = 50
# A wrong hop affects nearly every video, while a damaged source video affects only itself.
_MAX_TRUNCATED_FRACTION = 0.5


class Video(NamedTuple):
    """One video's features and labels, as returned by indexing a split.

    Attributes:
        name: The video's name.
        audio: Its audio features, with one row for each of its T segments. If the dataset has several audio
            streams, this is a list with an array for each. It is an empty list if there is none.
        visual: Its visual features, in the same form.
        labels: The names of its video-level labels.
    """

    name: str
    audio: np.ndarray | list[np.ndarray]
    visual: np.ndarray | list[np.ndarray]
    labels: list[str]


@dataclass(frozen=True)
class SplitData:
    """The N videos of one split, with their features checked and memory-mapped from the cache.

    `len(split)` counts the videos, and `split[0]` or `split["name"]` gives one `Video`. Features that end a
    few rows before their video does repeat their last row.

    Attributes:
        dataset: The dataset that the split belongs to.
        split: `train`, `val` or `test`.
        names: The videos' names.
        labels: The video-level labels, as an (N, C) boolean array.
        lengths: Each video's number of segments.
        features: The cached features, by stream name.
        pseudo_labels: The cached pseudo labels by modality, if the model requires them.
        segment_labels: The training videos' event times as segment-level labels, if the model requires them.
        modality_labels: The (N, 2, C) labels for each modality, if the dataset has them.
    """

    dataset: Dataset
    split: str
    names: list[str]
    labels: np.ndarray
    lengths: np.ndarray
    features: dict[str, Store]
    pseudo_labels: dict[str, Store] = field(default_factory=dict)
    segment_labels: SegmentLabels | None = None
    modality_labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, video: int | str) -> Video:
        if isinstance(video, str) and video not in self.names:
            raise AVVPError(
                f"The {self.split} split has no video {video!r}. {suggest_name(video, self.names)}"
            )
        index = self.names.index(video) if isinstance(video, str) else range(len(self))[video]

        def read_modality(modality: str) -> np.ndarray | list[np.ndarray]:
            stores = [self.features[stream] for stream in self.get_stream_names(modality)]
            streams: list[np.ndarray] = []
            for store in stores:
                row_indices: np.ndarray = store.get_row_indices(np.array([index]), self.lengths[index])[0]
                features: np.ndarray = store.array[row_indices]
                streams.append(np.array(features))
            return streams[0] if len(streams) == 1 else streams

        labels = list(compress(self.dataset.classes, self.labels[index]))
        return Video(self.names[index], read_modality("audio"), read_modality("visual"), labels)

    def get_stream_names(self, modality: str) -> list[str]:
        """Return the names of a modality's streams, which are keys of `features`."""
        return [stream for stream, files in self.dataset.features().items() if files.modality == modality]

    def get_segment_row_indices(self, store: Store) -> np.ndarray:
        """Return the row of `store` that holds each segment, for all videos end to end."""
        return np.concatenate(
            [store.get_row_indices(np.array([video]), length)[0] for video, length in enumerate(self.lengths)]
        )

    @property
    def metainfo(self) -> dict[str, list[str]]:
        return {"classes": self.dataset.classes}

    @property
    def coverage(self) -> str:
        return f"{len(self):,} of {len(self.dataset.videos(self.split).names):,}"

    @property
    def has_modality_labels(self) -> bool:
        """Whether any label of a training video has a modality. Held-out splits supervise nothing."""
        return self.split == "train" and self.modality_labels is not None and bool(self.modality_labels.any())

    def get_excluded_labels(self, modality: str) -> np.ndarray:
        """Return the (N, C) training labels that are known to be only in the other modality."""
        if self.modality_labels is None or not self.has_modality_labels:
            return np.zeros_like(self.labels)
        return self.modality_labels.any(1) & ~self.modality_labels[:, MODALITIES.index(modality)]

    def get_labels_in(self, modality: str) -> np.ndarray:
        """Return the (N, C) labels that may be in `modality`."""
        return self.labels & ~self.get_excluded_labels(modality)

    def get_stores(self) -> list[Store]:
        return [*self.features.values(), *self.pseudo_labels.values()]

    def get_identities(self) -> Identities:
        stems = [self.dataset.stem(name) for name in self.names]
        return Identities.from_stems(stems, [store.file_stats.sketches for store in self.features.values()])

    def get_lineage(self) -> Lineage:
        """Return this split's lineage, which a checkpoint stores so that it is not scored on these videos."""
        videos = self.get_identities()
        timed = [] if self.segment_labels is None else videos.names[self.segment_labels.is_timed].tolist()
        return Lineage({self.split: videos}, frozenset(timed), modality_labels=self.has_modality_labels)

    def get_input_specs(self) -> dict[str, InputSpec]:
        files = self.dataset.features()
        return {
            name: InputSpec(files[name].modality, store.array.shape[1:], store.mean, store.std)
            for name, store in self.features.items()
        }


class DataError(AVVPError):
    def __init__(self, dataset: Dataset, problems: list[str]) -> None:
        hint = "Correct or replace these files, and run the command again."
        if any("/ is missing" in problem for problem in problems):
            hint = dataset.how_to_get
            if dataset.feature_root and dataset.features_dir:
                hint = dataset.feature_root.format_missing_hint()
        elif any(problem.endswith("is missing") for problem in problems):
            hint += " To go on without the videos whose files are missing, add --skip-missing."
        lines = [f"  {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN]]
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            report_path = get_cache_dir("problems") / f"{hash_values(dataset.root.resolve())}.txt"
            write_text(report_path, "\n".join(problems) + "\n")
            lines.append(
                f"  ... and {len(problems) - _MAX_PROBLEMS_SHOWN:,} more, all listed in {report_path}"
            )
        super().__init__("\n".join([f"{len(problems):,} problem(s) in {dataset.root}:", *lines, hint]))


def _get_label_files(dataset: Dataset) -> dict[str, FeatureFiles]:
    modalities = dataset.modalities
    return {
        modality: files for modality, files in dataset.get_label_files().items() if modality in modalities
    }


def _select_pseudo_label_files(dataset: Dataset, split: str, needs: DataNeeds) -> dict[str, FeatureFiles]:
    if needs.pseudo_labels == "every split" or (split == "train" and needs.pseudo_labels == "training"):
        files = _get_label_files(dataset)
        if not files:
            raise AVVPError(
                f"This model needs pseudo labels, and {type(dataset).__name__} has none. Make them with "
                "`avvp label CONFIG --checkpoint TEACHER --out DIR`, and set dataset.pseudo_labels=DIR."
            )
        # One modality is enough to learn from; with neither, both are reported as missing.
        existing_files = {
            modality: label_files for modality, label_files in files.items() if label_files.folder.is_dir()
        }
        return existing_files if existing_files and needs.pseudo_labels == "training" else files
    if split == "train" and needs.pseudo_labels == "optional":
        return {m: files for m, files in _get_label_files(dataset).items() if files.folder.is_dir()}
    return {}


class SplitInspector:
    """Packs the splits that have valid files, and collects the problems of the others."""

    def __init__(self, dataset: Dataset, splits: Sequence[str], needs: DataNeeds, skip_missing: bool) -> None:
        self.dataset = dataset
        self.needs = needs
        self.skip_missing = skip_missing
        self.problems = list[str]()
        self.names: dict[str, list[str]] = {}
        self.file_stats: dict[str, dict[str, FileStatistics]] = {}  # by split, then stream
        with closing(Packer()) as self._packer:
            self.splits = {split: data for split in splits if (data := self._open_split(split)) is not None}
        for name, files in dataset.features().items():
            shapes = {split: data.features[name].array.shape[1:] for split, data in self.splits.items()}
            if len(set(shapes.values())) > 1:
                self.problems.append(
                    f"{files.folder}/ has feature rows whose shape differs between splits: {shapes}; use the "
                    "same extractor for all splits"
                )
        self.problems = list(dict.fromkeys(self.problems))

    def _get_video_mask(self, names: list[str], sources: list[FeatureFiles]) -> np.ndarray:
        """Return an (N,) mask: all videos or, with `skip_missing`, those that have every file."""
        mask = np.ones(len(names), bool)
        for files in sources:
            if self.skip_missing and files.folder.is_dir():
                mask &= [files.get_path(self.dataset.stem(name)).exists() for name in names]
        return mask if mask.any() else ~mask

    def _pack_stream(self, split: str, stream: str, files: FeatureFiles, is_labels: bool) -> Store | None:
        if not files.folder.is_dir():
            self.problems.append(
                f"{files.folder}/ is missing{' (`avvp label` makes it)' if is_labels else ''}"
            )
            return None
        dataset = self.dataset
        names = self.names[split]
        stems = [dataset.stem(name) for name in names]
        if isinstance(files, FeatureStack):
            for path in dict.fromkeys(map(files.get_path, stems)):
                dataset.require_path(path)
        average_frames = self.needs.average_frames and not is_labels
        try:
            store = open_store(
                files,
                split,
                stems,
                dataset.get_segment_counts(names, dataset.grid),
                average_frames,
                self._packer,
            )
        except BadFilesError as error:
            self.problems += error.problems
            self.file_stats[split][stream] = error.file_stats
            return None
        self.file_stats[split][stream] = store.file_stats
        return store

    def _pack_labels(
        self, split: str, modality: str, files: FeatureFiles, labels: np.ndarray
    ) -> Store | None:
        dataset = self.dataset
        names = self.names[split]
        files = replace(files, resampler=create_label_resampler(files, dataset, names))
        store = self._pack_stream(
            split, f"{modality} pseudo-label", reorder_class_columns(files, dataset.classes), True
        )
        if store is None:
            return None
        min_labels = np.minimum.reduceat(store.array, store.offsets)
        max_labels = np.maximum.reduceat(store.array, store.offsets)
        for video_index in np.flatnonzero(((min_labels < 0) | (max_labels > 1)).any(1)):
            self.problems.append(
                f"{files.get_path(dataset.stem(names[video_index]))} holds pseudo labels outside 0 to 1"
            )
        if split == "train" and (
            problem := find_label_problem(files.folder, max_labels, labels, names, dataset.classes)
        ):
            self.problems.append(problem)
        return store

    def _check_stream_lengths(self, split: str) -> dict[int, Truncation]:
        """Report the videos whose streams differ in length, except those that the dataset truncates.

        Returns:
            The truncations, by video index.
        """
        dataset, names, file_stats = self.dataset, self.names[split], self.file_stats[split]
        feature_streams = dataset.features().keys()
        problems: dict[int, str] = {}
        truncations: dict[int, Truncation] = {}
        for index, counts in enumerate(zip(*(stats.steps.tolist() for stats in file_stats.values()))):
            name, row_counts = names[index], dict(zip(file_stats, counts))
            if not all(counts) or not (problem := dataset.find_misalignment(name, row_counts)):
                continue
            problems[index] = problem
            feature_counts = {
                stream: row_counts[stream] for stream in row_counts if stream in feature_streams
            }
            # Pseudo labels of the wrong length are an error in every dataset.
            is_feature_mismatch = feature_counts and dataset.find_misalignment(name, feature_counts)
            if is_feature_mismatch and (lengths := dataset.get_truncated_lengths(name, feature_counts)):
                truncations[index] = Truncation(dataset.stem(name), *lengths)
        if len(truncations) > _MAX_TRUNCATED_FRACTION * len(names):
            truncations = {}
        self.problems += [problem for index, problem in problems.items() if index not in truncations]
        if truncations:
            examples = format_truncated_list([names[index] for index in truncations])
            logger.warning(
                f"{split}: the streams of {len(truncations):,} of {len(names):,} videos have mismatched "
                f"lengths, and are cut to the shortest: {examples}."
            )
        return truncations

    def _open_split(self, split: str) -> SplitData | None:
        dataset = self.dataset
        previous_problem_count = len(self.problems)
        features = dataset.features()
        pseudo_labels = _select_pseudo_label_files(dataset, split, self.needs)
        videos = dataset.videos(split)
        mask = self._get_video_mask(videos.names, [*features.values(), *pseudo_labels.values()])
        names = self.names[split] = list(compress(videos.names, mask))
        labels = videos.labels[mask]
        self.file_stats[split] = {}
        stores = {
            stream: store
            for stream, files in features.items()
            if (store := self._pack_stream(split, stream, files, is_labels=False))
        }
        label_stores = {
            modality: store
            for modality, files in pseudo_labels.items()
            if (store := self._pack_labels(split, modality, files, labels))
        }
        truncations: dict[int, Truncation] = {}
        if dataset.feature_root:
            row_counts = {stream: stats.steps for stream, stats in self.file_stats[split].items()}
            self.problems += find_duration_problems(dataset, dataset.feature_root, names, row_counts)
        else:
            truncations = self._check_stream_lengths(split)
        if len(self.problems) > previous_problem_count:
            return None

        stores = {
            stream: truncate_store(store, features[stream], truncations, self.needs.average_frames)
            for stream, store in stores.items()
        }
        annotated_lengths = dataset.get_segment_counts(names, dataset.grid)
        stored_lengths = np.array([store.lengths for store in stores.values()])
        lengths = np.where(np.isfinite(annotated_lengths), annotated_lengths, stored_lengths.max(0))
        lengths = lengths.astype(np.int64)
        is_padded = stored_lengths.min(0) < lengths
        for index, truncation in truncations.items():
            is_padded[index] = False  # It is already reported.
            if split == "train":  # A held-out video keeps its length, so that all of its events are scored.
                lengths[index] = truncation.segment_count
        if padded_names := list(compress(names, is_padded)):
            logger.info(
                f"{split}: in {format_truncated_list(padded_names)}, some features end a few rows before the "
                "video does, so their last row is repeated."
            )
        # The tolerance is in seconds, because labels may have been resampled from one row per second.
        scale = min(dataset.grid.seconds, 1) if dataset.feature_root else 1
        for modality, store in label_stores.items():
            for index, (name, row_count, length) in enumerate(zip(names, store.lengths, lengths)):
                used_count = min(row_count, length) if index in truncations else row_count
                if scale * min(used_count, length) < dataset.get_min_length(scale * max(used_count, length)):
                    self.problems.append(
                        f"{pseudo_labels[modality].get_path(dataset.stem(name))} has {row_count} rows, but "
                        f"its video has {length} segments; pseudo labels need one row for each segment"
                    )
        segment_labels = None
        if split == "train" and self.needs.segment_labels:
            segment_labels = read_segment_labels(dataset, names, labels, lengths, self.needs.event_times)
        modality_labels = None if videos.modality_labels is None else videos.modality_labels[mask]
        data = SplitData(dataset, split, names, labels, lengths, stores, {}, segment_labels, modality_labels)
        masked_stores = {
            modality: mask_pseudo_labels(store, pseudo_labels[modality], data.get_excluded_labels(modality))
            for modality, store in label_stores.items()
        }
        return replace(data, pseudo_labels=masked_stores)
