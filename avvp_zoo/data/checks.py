"""Opening a dataset for a run or a score, with all of its problems reported at once."""

from collections.abc import Iterator, Sequence
from itertools import combinations, compress

import numpy as np

from avvp_zoo.data.datasets.annotation_checks import find_annotation_problems, iter_time_problems
from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.data.features.identity import Identities
from avvp_zoo.data.features.scale import describe_scale_mismatch
from avvp_zoo.data.layout.diagnosis import check_feature_layout
from avvp_zoo.data.splits import DataError, SplitData, SplitInspector
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import DataNeeds
from avvp_zoo.utils.console import logger

# A file whose magnitude differs from the median by more than this factor was extracted differently.
_MAX_SCALE_RATIO = 10
_MAGNITUDE_RANGE = (1e-4, 1e3)


def _filter_tolerated_problems(problems: list[str], max_count: float) -> list[str]:
    """Return `problems`, or nothing if there are at most `max_count`."""
    if len(problems) > max_count:
        return problems
    if problems:
        logger.warning(
            "Continuing, because a published dataset may have a few errors of this kind: "
            f"{format_truncated_list(problems, 1)}."
        )
    return []


def _iter_scale_problems(inspector: SplitInspector) -> Iterator[str]:
    dataset = inspector.dataset
    # In features from `avvp extract`, a small magnitude only means that the video is quiet or dark.
    min_ratio = 0 if dataset.get_extractor_config() else 1 / _MAX_SCALE_RATIO
    for stream, files in dataset.features().items():
        magnitudes = {
            name: magnitude
            for split, stats_by_stream in inspector.file_stats.items()
            if stream in stats_by_stream
            for name, magnitude in zip(inspector.names[split], stats_by_stream[stream].magnitudes)
            if magnitude
        }
        if not magnitudes or any(
            data.features[stream].array.dtype == np.uint8 for data in inspector.splits.values()
        ):
            continue
        median_magnitude = np.median(list(magnitudes.values()))
        if not _MAGNITUDE_RANGE[0] <= median_magnitude <= _MAGNITUDE_RANGE[1]:
            yield (
                f"{files.folder}/ is wrongly scaled: its values are around {median_magnitude:.3g}; "
                f"rescale the features to a size from {_MAGNITUDE_RANGE[0]:g} to {_MAGNITUDE_RANGE[1]:g}"
            )
        outliers = [
            f"{files.get_source(dataset.stem(name))} is wrongly scaled: its values are "
            f"{magnitude / median_magnitude:.3g} times those of a typical file; extract it in the same way "
            "as the others"
            for name, magnitude in magnitudes.items()
            if not min_ratio <= magnitude / median_magnitude <= _MAX_SCALE_RATIO
        ]
        yield from _filter_tolerated_problems(outliers, dataset.published_faults * len(magnitudes))


def _iter_distribution_problems(inspector: SplitInspector) -> Iterator[str]:
    dataset = inspector.dataset
    held_out_splits = dict(inspector.splits)
    if (train := held_out_splits.pop("train", None)) is None:
        return
    for split, data in held_out_splits.items():
        for (stream, train_spec), split_spec in zip(
            train.get_input_specs().items(), data.get_input_specs().values()
        ):
            if mismatch := describe_scale_mismatch(
                train_spec, split_spec, min(len(data), len(train)), bool(dataset.get_extractor_config())
            ):
                yield (
                    f"the {stream} features of the {split} split differ from those of the train split: "
                    f"{mismatch}; extract and scale all splits in the same way"
                )


def _iter_duplicate_problems(inspector: SplitInspector) -> Iterator[str]:
    """Yield a problem for each video that is in two splits under different names."""
    dataset = inspector.dataset
    streams = inspector.dataset.features()
    complete_stats = {
        split: stats for split, stats in inspector.file_stats.items() if stats.keys() >= streams.keys()
    }
    for first_split, second_split in combinations(complete_stats, 2):
        first_names, second_names = inspector.names[first_split], inspector.names[second_split]
        first_videos, second_videos = (
            Identities.from_stems(
                inspector.names[split], [complete_stats[split][stream].sketches for stream in streams]
            )
            for split in (first_split, second_split)
        )
        duplicates = [
            f"{first_names[first_index]} ({first_split}) and {second_names[second_index]} ({second_split}) "
            "have the same features, so they seem to be one video; keep it in only one split"
            for second_index, (first_index, *_), _ in second_videos.iter_matches(first_videos)
            if second_names[second_index] != first_names[first_index]
        ]
        yield from _filter_tolerated_problems(duplicates, dataset.published_duplicates * len(second_names))


def _list_annotation_problems(dataset: Dataset, split: str) -> list[str]:
    if split != "train":
        return find_annotation_problems(dataset, split)
    try:
        return list(iter_time_problems(dataset, dataset.videos(split).names, dataset.training_events()))
    except AVVPError as error:
        return [str(error)]


def open_checked_splits(
    dataset: Dataset, splits: Sequence[str], needs: DataNeeds, skip_missing: bool = False
) -> dict[str, SplitData]:
    """Check and pack the splits, or raise a `DataError` that names every problem."""
    for split in splits:
        dataset.videos(split)  # Nothing else can be checked without a split's list.
    check_feature_layout(dataset, splits)
    problems = [problem for split in splits for problem in _list_annotation_problems(dataset, split)]
    inspector = SplitInspector(dataset, splits, needs, skip_missing)
    problems += [
        *inspector.problems,
        *_iter_scale_problems(inspector),
        *_iter_distribution_problems(inspector),
        *_iter_duplicate_problems(inspector),
    ]
    if problems:
        raise DataError(dataset, list(dict.fromkeys(problems)))
    for data in inspector.splits.values():
        if len(data) < len(dataset.videos(data.split).names):
            logger.warning(f"{data.split}: using {data.coverage} videos; the others have missing files.")
    return inspector.splits


def iter_split_warnings(data: SplitData) -> Iterator[str]:
    """Yield warnings about a split that do not invalidate its scores."""
    dataset = data.dataset
    for stream, store in data.features.items():
        if zero_names := [
            name for name, magnitude in zip(data.names, store.file_stats.magnitudes) if not magnitude
        ]:
            yield f"The {stream} features are all zeros in {format_truncated_list(zero_names)}"
    if data.split == "train":
        if unused_classes := list(compress(dataset.classes, ~data.labels.any(0))):
            yield f"No training video is labelled with {format_truncated_list(unused_classes)}"
        return
    if not dataset.has_times(data.split):
        yield (
            f"The {data.split} split has few or no videos with event times, so its mean score is computed "
            "from video-level labels"
        )
    videos = dataset.videos(data.split)
    events = dataset.events(data.split)
    if len(unlabelled_indices := np.unique(events.video[~videos.labels[events.video, events.label]])):
        names = format_truncated_list([videos.names[video] for video in unlabelled_indices])
        yield (
            f"In the {data.split} split, these videos have an event whose class is not among their "
            f"video-level labels: {names}"
        )
