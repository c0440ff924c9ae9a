"""The event times of training videos, as labels for each segment and as exact spans."""

from dataclasses import dataclass

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.metrics import spans
from avvp_zoo.metrics.intervals import find_audio_visual_events
from avvp_zoo.structures import Events, Grid

_MIN_PADDED_EVENTS = 8
_SPAN_DECIMALS = 6  # Rounding keeps a time that lies on a segment's centre from falling to either side.


class EventSpans:
    """The exact audio, visual and audio-visual events of N videos, with times in segments of `grid`."""

    def __init__(self, events: Events, grid: Grid, video_count: int) -> None:
        events = events.select(events.offset > events.onset)
        tracks = [*map(events.select, events.modalities.T), find_audio_visual_events(events)]
        keys = np.concatenate([index * video_count + track.video for index, track in enumerate(tracks)])
        ordered = Events.join(tracks).select(keys.argsort(kind="stable"))
        seconds = np.column_stack([ordered.onset, ordered.offset])
        self.spans = ((seconds - grid.start) / grid.seconds).round(_SPAN_DECIMALS).astype(np.float32)
        self.labels = ordered.label
        self.counts = np.bincount(keys, minlength=len(tracks) * video_count).reshape(len(tracks), -1)
        self._offsets = self.counts.cumsum().reshape(self.counts.shape) - self.counts

    def gather_videos(self, video_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the arrays of an `EventTimes`. E is a power of 2, since each shape needs its CUDA graph."""
        counts = self.counts[:, video_indices, None]
        event_indices = np.arange(1 << (max(int(counts.max()), _MIN_PADDED_EVENTS) - 1).bit_length())
        mask = event_indices < counts
        rows = (self._offsets[:, video_indices, None] + event_indices)[mask]
        event_spans = np.zeros((*mask.shape, 2), np.float32)
        labels = np.full(mask.shape, -1, np.int64)
        event_spans[mask], labels[mask] = self.spans[rows], self.labels[rows]
        return event_spans, labels


@dataclass(frozen=True)
class SegmentLabels:
    labels: np.ndarray  # (sum of lengths, 2, C) bool
    is_timed: np.ndarray  # (N,) bool
    event_spans: EventSpans | None = None


def to_segment_labels(events: Events, dataset: Dataset, lengths: np.ndarray) -> np.ndarray:
    """Return (sum of lengths, 2, C): whether each class is active in each segment of `dataset.grid`."""
    return spans.rasterize_events(events, len(dataset.classes), dataset.grid, lengths)


def read_segment_labels(
    dataset: Dataset, names: list[str], labels: np.ndarray, lengths: np.ndarray, needs_spans: bool = False
) -> SegmentLabels | None:
    """Return the labels of these training videos, or None if none has an event.

    A video must have event times for all of its labels, in the labels' modalities, or for none.

    Args:
        needs_spans: Whether to add the exact times. It is then an error if there are none.
    """
    videos = dataset.videos("train")
    events = dataset.training_events().renumber(videos.names, names)
    if not len(events) and needs_spans:
        raise AVVPError(
            f"This model learns from event times, but no training video in {dataset.root} has any. In a "
            "custom data root, give train.csv the columns onset and offset, with one row for each event, or "
            "list the training videos' events in eval_audio.csv and eval_visual.csv; `avvp init --labels` "
            "imports them from annotation tools. With only video-level labels, train a weakly supervised "
            "config such as recommended_custom."
        )
    if not len(events):
        return None
    has_events = np.zeros((len(names), 2, labels.shape[1]), bool)
    event_indices, modality_indices = np.nonzero(events.modalities)
    has_events[events.video[event_indices], modality_indices, events.label[event_indices]] = True
    timed = has_events.any((1, 2))
    is_mismatched = has_events.any(1) != labels
    if videos.modality_labels is not None:
        video_indices = {name: index for index, name in enumerate(videos.names)}
        modality_labels = videos.modality_labels[[video_indices[name] for name in names]]
        is_mismatched |= modality_labels.any(1) & (modality_labels != has_events).any(1)
    if len(inconsistent := np.flatnonzero(timed & is_mismatched.any(1))):
        examples = [
            f"{names[video]} ({dataset.classes[is_mismatched[video].argmax()]})" for video in inconsistent
        ]
        raise AVVPError(
            f"In {dataset.root}, the events of {len(inconsistent):,} training video(s) differ from their "
            f"video-level labels: {format_truncated_list(examples)}. Give event times for all of a video's "
            "labels or for none, and list each event's class and modality among the video's labels."
        )
    event_spans = EventSpans(events, dataset.grid, len(names)) if needs_spans else None
    return SegmentLabels(to_segment_labels(events, dataset, lengths), timed, event_spans)
