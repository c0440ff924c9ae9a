"""The random temporal crop of the UnAV detector."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from avvp_zoo.models.slots import Transform
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, EventTimes

_TRIAL_COUNT = 200


def _sample_integers(low: Tensor, high: Tensor, count: int) -> Tensor:
    """Return (B, count) uniform integers between the (B, 1) bounds, inclusive."""
    uniform = torch.rand(len(low), count, device=low.device)
    return (low + (uniform * (high - low + 1)).long()).minimum(high)


@MODELS.register_module()
class EventCrop(Transform):
    """The UnAV detector's augmentation, which crops each video to a random window that holds an event.

    An event is kept, and clipped to the window, if at least `min_inside` of it lies inside. Up to 200 windows
    are tried until one keeps an event. A video with event times loses the labels whose events were dropped.

    Args:
        ratio: The lowest and the highest fraction of a video's length that a window has.
        max_segments: The length of the window in a video that is longer than this.
        min_inside: The fraction of an event that must lie inside the window.
        shift: Events are clipped to a window that lies this many segments later than the features. The
            authors' code has 0.5, because it counts time from the centre of the first segment.
    """

    replayable = True
    supports_one_modality = True
    needs_event_times = True

    def __init__(
        self,
        ratio: Sequence[float] = (0.9, 1.0),
        max_segments: int = 224,
        min_inside: float = 0.5,
        shift: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(ratio, Sequence) or len(ratio) != 2 or not 0 < ratio[0] <= ratio[1] <= 1:
            raise ValueError(f"ratio must be a pair (low, high) with 0 < low <= high <= 1, got {ratio!r}")
        if max_segments < 1 or not 0 < min_inside <= 1:
            raise ValueError(
                f"max_segments must be >= 1, and min_inside > 0 and <= 1, got {max_segments!r} and "
                f"{min_inside!r}"
            )
        self.ratio = ratio
        self.max_segments = max_segments
        self.min_inside = min_inside
        self.shift = shift

    def clip_events(self, events: EventTimes, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (3, B, W, E, 2) spans within (B, W) windows, and which of them are kept."""
        spans = events.spans[:, :, None]
        clipped = (spans - starts[..., None, None]).clamp(min=self.shift)
        clipped = clipped.minimum(lengths[..., None, None] + self.shift)
        inside = clipped[..., 1] - clipped[..., 0]
        is_kept = inside >= self.min_inside * (spans[..., 1] - spans[..., 0])
        return clipped, is_kept & (events.labels >= 0)[:, :, None]

    def sample_windows(self, events: EventTimes, video_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, 1) starts and lengths of the windows, from the (B, 1) `video_lengths`."""
        low, high = ((ratio * video_lengths).round().long().clamp(min=1) for ratio in self.ratio)
        lengths = _sample_integers(low, high, 1).masked_fill(
            video_lengths > self.max_segments, self.max_segments
        )
        starts = _sample_integers(torch.zeros_like(lengths), video_lengths - lengths, _TRIAL_COUNT)
        keeps_event = self.clip_events(events, starts, lengths)[1].any(-1).any(0)
        return starts.gather(1, keeps_event.int().argmax(1, keepdim=True)), lengths

    def forward(self, batch: Batch) -> Batch:
        assert batch.events is not None and batch.labels is not None and batch.timed is not None
        video_lengths = batch.mask.sum(1, keepdim=True)
        starts, lengths = self.sample_windows(batch.events, video_lengths)
        spans, is_kept = (tensor[:, :, 0] for tensor in self.clip_events(batch.events, starts, lengths))
        is_whole = lengths == video_lengths
        events = EventTimes(
            torch.where(is_whole[..., None], batch.events.spans, spans),
            torch.where(is_whole | is_kept, batch.events.labels, -1),
        )
        classes = torch.arange(batch.labels.shape[1], device=starts.device)
        has_event = (events.labels[..., None] == classes).any(2).any(0)

        segments = torch.arange(min(batch.mask.shape[1], self.max_segments), device=starts.device)
        videos = torch.arange(len(starts), device=starts.device)[:, None]
        source = (starts + segments).minimum(video_lengths - 1)
        return replace(
            batch,
            inputs={m: [x[videos, source] for x in streams] for m, streams in batch.inputs.items()},
            mask=segments < lengths,
            labels=batch.labels * (has_event | ~batch.timed[:, None]),
            pseudo_labels={m: labels[videos, source] for m, labels in batch.pseudo_labels.items()},
            segment_labels=None if batch.segment_labels is None else batch.segment_labels[:, videos, source],
            events=events,
        )
