"""Operations on events whose boundaries may lie anywhere, not only between segments."""

from dataclasses import replace

import numpy as np

from avvp_zoo.metrics.spans import rasterize_events
from avvp_zoo.structures import Events, Grid


def pair_events(first: Events, second: Events) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of every pair of events that share their video and their class."""
    class_count = max(first.label.max(initial=0), second.label.max(initial=0)) + 1
    first_keys, second_keys = (events.video * class_count + events.label for events in (first, second))
    order = second_keys.argsort(kind="stable")
    starts = second_keys[order].searchsorted(first_keys)
    counts = second_keys[order].searchsorted(first_keys, "right") - starts
    first_rows = np.repeat(np.arange(len(first)), counts)
    return first_rows, order[np.arange(len(first_rows)) + (starts - counts.cumsum() + counts)[first_rows]]


def find_audio_visual_events(events: Events) -> Events:
    """Return the events of both modalities, and each other overlap of an audio and a visual event.

    An overlap takes the lower of the two scores.
    """
    is_audio, is_visual = events.modalities.T
    tables = [events.select(is_audio & is_visual)]
    for audio_rows, visual_rows in (
        (is_audio & ~is_visual, is_visual),
        (is_audio & is_visual, ~is_audio & is_visual),
    ):
        audio, visual = events.select(audio_rows), events.select(visual_rows)
        audio, visual = map(Events.select, (audio, visual), pair_events(audio, visual))
        overlaps = replace(
            audio,
            onset=np.maximum(audio.onset, visual.onset),
            offset=np.minimum(audio.offset, visual.offset),
            modalities=np.ones_like(audio.modalities),
            score=None
            if audio.score is None or visual.score is None
            else np.minimum(audio.score, visual.score),
        )
        tables.append(overlaps.select(overlaps.offset > overlaps.onset))
    return Events.join(tables)


def merge_events(events: Events, max_gap: float = 0) -> Events:
    """Join the scored events of one video and class that overlap, or are at most `max_gap` seconds apart.

    A joined event takes the highest score, and the modalities of its first part.
    """
    assert events.score is not None
    if not len(events):
        return events
    events = events.select(np.lexsort((events.onset, events.label, events.video)))
    first_rows = []
    current_key, current_offset = (-1, -1), 0.0
    keys = zip(events.video.tolist(), events.label.tolist())
    for row, (key, onset, offset) in enumerate(zip(keys, events.onset.tolist(), events.offset.tolist())):
        if key != current_key or onset > current_offset + max_gap + 1e-6:
            first_rows.append(row)
            current_key, current_offset = key, offset
        current_offset = max(current_offset, offset)
    return replace(
        events.select(np.array(first_rows)),
        offset=np.maximum.reduceat(events.offset, first_rows),
        score=np.maximum.reduceat(np.asarray(events.score), first_rows),
    )


def rasterize_intervals(
    events: Events, min_overlap: float, class_count: int, grid: Grid, lengths: np.ndarray
) -> np.ndarray:
    """Return (sum of lengths, 2, C): the segments that an event reaches into by `min_overlap` of one."""
    first = np.floor((events.onset - grid.start) / grid.seconds + min_overlap).clip(0)
    stop = np.ceil((events.offset - grid.start) / grid.seconds - min_overlap)
    snapped = replace(events, onset=grid.to_seconds(first), offset=grid.to_seconds(stop))
    return rasterize_events(snapped, class_count, grid, lengths)
