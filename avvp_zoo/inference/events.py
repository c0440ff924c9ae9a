"""Converting a video's segment-level decisions, or its intervals, to the reported events."""

from dataclasses import replace

import numpy as np

from avvp_zoo.data.tables import MODALITY_FLAGS
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.inference.result import Event
from avvp_zoo.metrics import spans
from avvp_zoo.metrics.intervals import find_audio_visual_events, merge_events
from avvp_zoo.structures import MODALITIES, Events

_INTERVAL_DECIMALS = 3
_TIME_DECIMALS = 6  # Rounding removes the floating-point error of multiples such as 3 × 0.1 s.


def fill_gaps(decisions: np.ndarray, max_gap: float, segment_seconds: float = 1.0) -> np.ndarray:
    """Return (T, 2, C) decisions with each gap of up to `max_gap` seconds within an event filled."""
    filled = decisions.copy()
    for modality, timeline in enumerate(spans.from_decisions(decisions, np.array([len(decisions)]))):
        stops = timeline[1:-1:2]
        starts = timeline[2::2]
        gap_seconds = ((starts - stops) * segment_seconds).round(_TIME_DECIMALS)
        is_short = (gap_seconds <= max_gap) & (spans.get_cell_index(starts) == spans.get_cell_index(stops))
        for stop, start in zip(stops[is_short], starts[is_short]):
            filled[
                spans.get_segment_index(stop) : spans.get_segment_index(start),
                modality,
                spans.get_cell_index(stop),
            ] = True
    return filled


def _build_event_list(
    tables: dict[str, Events], classes: list[str], duration: float, min_duration: float
) -> list[Event]:
    events = []
    for modality, modality_events in tables.items():
        assert modality_events.score is not None
        # The last segment may reach past the end of the file.
        offsets = np.minimum(modality_events.offset.round(_TIME_DECIMALS), duration)
        times = zip(modality_events.onset.round(_TIME_DECIMALS).tolist(), offsets.tolist())
        for label, (onset, offset), score in zip(
            modality_events.label, times, modality_events.score.tolist()
        ):
            if offset > onset and round(offset - onset, _TIME_DECIMALS) >= min_duration:
                events.append(Event(classes[label], modality, onset, offset, round(score, 4)))
    return sorted(events, key=lambda event: (event.onset, event.label))


def list_events(predictions: Predictions, duration: float, min_duration: float) -> list[Event]:
    tables = {modality: predictions.events([modality]) for modality in MODALITY_FLAGS}
    return _build_event_list(tables, predictions.classes, duration, min_duration)


def list_interval_events(
    intervals: Events, classes: list[str], duration: float, min_duration: float, max_gap: float
) -> list[Event]:
    """Return the events of a detector's reported `intervals`, with those of one class joined if they meet."""
    intervals = replace(
        intervals,
        onset=intervals.onset.round(_INTERVAL_DECIMALS),
        offset=intervals.offset.round(_INTERVAL_DECIMALS),
    )
    tables = {}
    for modality, rows in zip(MODALITIES, intervals.modalities.T):
        merged = merge_events(intervals.select(rows), max_gap)
        tables[modality] = replace(merged, modalities=merged.modalities & np.array(MODALITY_FLAGS[modality]))
    tables["audio-visual"] = find_audio_visual_events(Events.join(list(tables.values())))
    return _build_event_list(tables, classes, duration, min_duration)


def compute_min_confidence(max_prob: np.ndarray, decisions: np.ndarray) -> float:
    """Return the lowest video-level confidence over all (modality, class) pairs.

    The confidence is `max_prob` where any segment of `decisions` is positive, and `1 - max_prob` otherwise.
    """
    return round(float(np.where(decisions.any(0), max_prob, 1 - max_prob).min().clip(0, 1)), 4)
