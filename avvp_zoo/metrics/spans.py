"""Timelines as sorted span boundaries, so that scoring costs the same for any video length.

Every (video, class) cell occupies a disjoint range of one integer axis. A timeline is the strictly increasing
array `[start, stop, start, stop, ...]` of its maximal runs on that axis.
"""

from collections.abc import Iterator

import numpy as np

from avvp_zoo.structures import Events, Grid

_CELL_BITS = 24


def get_cell_index(position: np.ndarray) -> np.ndarray:
    return position >> _CELL_BITS


def get_segment_index(position: np.ndarray) -> np.ndarray:
    return position & ((1 << _CELL_BITS) - 1)


def _merge_spans(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Return the timeline that covers the given spans, which may overlap, touch or be empty."""
    order = np.flatnonzero(stop > start)
    order = order[np.argsort(start[order])]
    start = start[order]
    max_stop = np.maximum.accumulate(stop[order])
    gaps = np.flatnonzero(start[1:] > max_stop[:-1])
    inner_edges = np.column_stack([max_stop[gaps], start[gaps + 1]]).ravel()
    return np.concatenate([start[:1], inner_edges, max_stop[-1:]])


def from_events(events: Events, num_classes: int, grid: Grid, lengths: np.ndarray) -> list[np.ndarray]:
    """Return the audio and the visual timeline, each video cut at its length in segments."""
    first, stop = grid.to_segment_range(events.onset, events.offset)
    origin = (events.video * num_classes + events.label) << _CELL_BITS
    start = origin + first
    stop = origin + np.minimum(stop, lengths[events.video]).astype(np.int64)
    return [_merge_spans(start[modality_mask], stop[modality_mask]) for modality_mask in events.modalities.T]


def to_events(timeline: np.ndarray, num_classes: int, flags: tuple[bool, bool]) -> Events:
    """Return an event for each run, with its times in segments and the (audio, visual) `flags`."""
    video, label = np.divmod(get_cell_index(timeline[::2]), num_classes)
    first = get_segment_index(timeline[::2])
    return Events(video, label, first, first + get_run_lengths(timeline), np.tile(flags, (len(video), 1)))


def from_decisions(decisions: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Return the audio and the visual timeline of (sum of lengths, 2, C) decisions."""
    num_classes = decisions.shape[-1]
    row, column = np.divmod(np.flatnonzero(decisions), 2 * num_classes)
    modality, label = np.divmod(column, num_classes)
    video = np.repeat(np.arange(len(lengths)), lengths)[row]
    position = ((video * num_classes + label) << _CELL_BITS) + row - (np.cumsum(lengths) - lengths)[video]
    return [_merge_spans(active, active + 1) for active in (position[modality == 0], position[modality == 1])]


def iter_event_indices(
    events: Events, grid: Grid, lengths: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, int]]:
    """Yield each event's index into an array of shape (sum of lengths, 2, C)."""
    offsets = lengths.cumsum() - lengths
    starts, stops = grid.to_segment_range(events.onset, events.offset)
    for video, label, modalities, start, stop in zip(
        events.video, events.label, events.modalities, starts, stops
    ):
        yield slice(offsets[video] + start, offsets[video] + min(stop, lengths[video])), modalities, label


def rasterize_events(events: Events, num_classes: int, grid: Grid, lengths: np.ndarray) -> np.ndarray:
    """Return (sum of lengths, 2, C): whether each class is active in each segment and modality."""
    active = np.zeros((lengths.sum(), 2, num_classes), bool)
    for index in iter_event_indices(events, grid, lengths):
        active[index] = True
    return active


def _sweep_edges(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all boundaries, and whether each timeline is active from each of them."""
    edges = np.sort(np.concatenate([first, second]), kind="stable")
    return edges, first.searchsorted(edges, "right") % 2 == 1, second.searchsorted(edges, "right") % 2 == 1


def _select_edges(edges: np.ndarray, is_active: np.ndarray) -> np.ndarray:
    return edges[np.diff(is_active, prepend=False)]


def intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    edges, in_first, in_second = _sweep_edges(first, second)
    return _select_edges(edges, in_first & in_second)


def partition(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the timelines of the intersection, of `first` only and of `second` only."""
    edges, in_first, in_second = _sweep_edges(first, second)
    return (
        _select_edges(edges, in_first & in_second),
        _select_edges(edges, in_first & ~in_second),
        _select_edges(edges, in_second & ~in_first),
    )


def get_run_lengths(timeline: np.ndarray) -> np.ndarray:
    return timeline[1::2] - timeline[::2]
