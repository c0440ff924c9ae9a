"""Checks for annotation errors that would change a split's score. They read no feature values."""

from collections.abc import Iterator, Sequence

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import SPLITS, Events

# With this many events, all in the first tenth of their videos, the times are not seconds.
_MIN_EVENTS_FOR_UNIT_CHECK = 10
_EARLY_FRACTION = 0.1


def _find_split_overlaps(dataset: Dataset, scored_splits: Sequence[str]) -> list[str]:
    """Return a message for each video of a scored split that another split also lists."""
    splits = [split for split in SPLITS if split in scored_splits or dataset.has_split(split)]
    problems = []
    first_split = dict[str, str]()
    for split in splits:
        for name in dataset.videos(split).names:
            first = first_split.setdefault(dataset.stem(name), split)
            if first != split and {first, split} & set(scored_splits):
                problems.append(f"{name} is in both the {first} and the {split} split; keep it in one")
    return problems


def iter_time_problems(dataset: Dataset, names: list[str], events: Events) -> Iterator[str]:
    end_times = dataset.get_end_times(names)[events.video]
    if len(late_indices := np.flatnonzero(events.offset > end_times + 1e-6)):
        first = late_indices[0]
        yield (
            f"{names[events.video[first]]} has an event up to {events.offset[first]:g} s, but lasts "
            f"{end_times[first]:g} s ({len(late_indices):,} event(s) end too late); give times in seconds, "
            "within the video"
        )
    has_end_time = np.isfinite(end_times)
    if (
        has_end_time.sum() >= _MIN_EVENTS_FOR_UNIT_CHECK
        and (events.offset <= _EARLY_FRACTION * end_times)[has_end_time].all()
    ):
        yield (
            "every event lies in the first tenth of its video, so the times seem to be minutes or fractions; "
            "give them in seconds"
        )
    empty = events.select(events.offset <= events.onset)
    if len(empty) > dataset.published_faults * len(events):
        yield (
            f"{names[empty.video[0]]} has an event from {empty.onset[0]:g} to {empty.offset[0]:g} s "
            f"({len(empty):,} span(s) are empty or reversed); make each end after it starts"
        )


def _iter_untimed_label_problems(dataset: Dataset, split: str) -> Iterator[str]:
    videos = dataset.videos(split)
    events = dataset.events(split)
    untimed = videos.labels & np.isin(videos.names, dataset.get_timed_names(split))[:, None]
    untimed[events.video, events.label] = False
    invalid_videos = np.flatnonzero(untimed.any(1))
    if len(invalid_videos) > dataset.published_faults * len(videos.names):
        examples = [
            f"{videos.names[video]} ({dataset.classes[untimed[video].argmax()]})" for video in invalid_videos
        ]
        yield (
            f"{len(invalid_videos):,} {split} video(s) have a video-level label with no event times: "
            f"{format_truncated_list(examples)}; add the times of those events, or remove the label or the "
            "video from the split"
        )


def find_annotation_problems(dataset: Dataset, split: str) -> list[str]:
    """Return the annotation errors of a split that is to be scored."""
    try:
        problems = _find_split_overlaps(dataset, [split])
        problems += iter_time_problems(dataset, dataset.videos(split).names, dataset.events(split))
        problems += _iter_untimed_label_problems(dataset, split)
    except AVVPError as error:
        return [str(error)]
    return problems
