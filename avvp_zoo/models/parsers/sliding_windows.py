"""Splitting a long video into overlapping windows, and joining the intervals that were detected in them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from avvp_zoo.structures import Events, Grid

type Window = tuple[int, int, slice]

_MIN_MATCH_IOU = 0.5


def iter_windows(segment_count: int, length: int) -> Iterator[Window]:
    """Yield (start, stop, output slice within the window) for windows that overlap by half.

    A segment is taken from the window whose middle is nearest, where it has context on both sides.
    """
    length = min(length, segment_count)
    starts = [*range(0, segment_count - length, max(1, length // 2)), segment_count - length]
    boundaries = [0, *((left + length + right) // 2 for left, right in pairwise(starts)), segment_count]
    for start, first, stop in zip(starts, boundaries, boundaries[1:]):
        yield start, start + length, slice(first - start, stop - start)


def _match_intervals(left: Events, right: Events, start: float, stop: float) -> np.ndarray:
    """Return the (2, M) rows of the pairs that coincide between the times `start` and `stop`.

    Matching is one-to-one and greedy, in descending order of the product of the scores.
    """
    assert left.score is not None and right.score is not None
    left_onset, left_offset = (times.clip(start, stop)[:, None] for times in (left.onset, left.offset))
    right_onset, right_offset = (times.clip(start, stop) for times in (right.onset, right.offset))
    intersection = np.minimum(left_offset, right_offset) - np.maximum(left_onset, right_onset)
    union = np.maximum(left_offset, right_offset) - np.minimum(left_onset, right_onset)
    is_same_track = (left.label[:, None] == right.label) & (left.modalities[:, None] == right.modalities).all(
        -1
    )
    pairs = np.argwhere(is_same_track & (intersection > _MIN_MATCH_IOU * union))
    order = np.argsort(-left.score[pairs[:, 0]] * right.score[pairs[:, 1]], kind="stable")
    left_by_right: dict[int, int] = {}
    matched_left_rows = set[int]()
    for left_row, right_row in pairs[order].tolist():
        if left_row not in matched_left_rows and right_row not in left_by_right:
            left_by_right[right_row] = left_row
            matched_left_rows.add(left_row)
    return np.array([list(left_by_right.values()), list(left_by_right)], np.int64)


def _merge_adjacent_windows(
    left: Events, right: Events, start: float, boundary: float, stop: float
) -> Events:
    """Merge two windows that overlap from `start` to `stop`. `left` has precedence before `boundary`."""
    assert left.score is not None and right.score is not None
    left_rows, right_rows = _match_intervals(left, right, start, stop)
    keeps_left, keeps_right = left.onset < boundary, right.offset > boundary
    keeps_right[right_rows] = ~keeps_left[left_rows]  # exactly one of each pair
    is_crossing = keeps_left[left_rows] & (left.offset[left_rows] > boundary)
    left_rows, right_rows = left_rows[is_crossing], right_rows[is_crossing]
    offset, score = left.offset.copy(), left.score.copy()
    offset[left_rows] = right.offset[right_rows]
    right_duration = (right.offset[right_rows] - boundary).clip(min=0)
    right_weight = right_duration / (right_duration + boundary - left.onset[left_rows])
    score[left_rows] += right_weight * (right.score[right_rows] - score[left_rows])
    return Events.join(
        [replace(left, offset=offset, score=score).select(keeps_left), right.select(keeps_right)]
    )


def join_window_intervals(intervals: Sequence[Events], windows: Sequence[Window], grid: Grid) -> Events:
    """Return a video's scored intervals, from those of each of its `windows` in that window's own times.

    An event that two windows detect appears once, with the onset from the first, the offset from the second
    and the duration-weighted mean of their scores. It may therefore be longer than a window.
    """
    finished = []
    pending = intervals[0]
    for events, ((_, previous_stop, _), (start, _, output_slice)) in zip(intervals[1:], pairwise(windows)):
        shift = start * grid.seconds
        shifted = replace(events, onset=events.onset + shift, offset=events.offset + shift)
        times = grid.to_seconds(np.array([start, start + output_slice.start, previous_stop]))
        finished.append(pending.select(is_finished := pending.offset <= times[0]))
        pending = _merge_adjacent_windows(pending.select(~is_finished), shifted, *times)
    return Events.join([*finished, pending])
