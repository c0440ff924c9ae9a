"""Losses that train a head's proposals on exact event times, as in the UnAV detector."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import EventTimes, Proposals, Step

_MIN_LENGTH = 1e-8


def assign_events(
    proposals: Sequence[Proposals], spans: Tensor, labels: Tensor, first_range: float
) -> tuple[Tensor, Tensor]:
    """Assign events to the P points of all scales. Among several events of one class, the last one is used.

    Args:
        spans: (K, B, E, 2) The events' onsets and offsets.
        labels: (K, B, E) Their classes, or -1.
        first_range: The largest distance that the finest scale regresses. Each further scale doubles it.

    Returns:
        The (K, B, P, C) mask of positives, and their (K, B, P, C, 2) distances to the onset and the offset.
    """
    times = torch.cat([scale.times for scale in proposals])[:, None]
    lower_bounds = []
    upper_bounds = []
    for scale in proposals:
        upper_bound = first_range * scale.stride
        lower_bounds.append(torch.full_like(scale.times, 0 if scale is proposals[0] else upper_bound / 2))
        upper_bounds.append(
            torch.full_like(scale.times, torch.inf if scale is proposals[-1] else upper_bound)
        )
    to_onset = times - spans[:, :, None, :, 0]
    to_offset = spans[:, :, None, :, 1] - times
    farthest = to_onset.maximum(to_offset)
    is_match = (to_onset.minimum(to_offset) > 0) & (labels >= 0)[:, :, None]
    is_match &= (farthest >= torch.cat(lower_bounds)[:, None]) & (
        farthest <= torch.cat(upper_bounds)[:, None]
    )

    event_numbers = is_match * torch.arange(1, labels.shape[-1] + 1, device=labels.device)
    class_indices = labels.clamp(min=0)[:, :, None].expand_as(event_numbers)
    assigned = event_numbers.new_zeros(*is_match.shape[:3], proposals[0].logit.shape[-1])
    assigned = assigned.scatter_reduce(-1, class_indices, event_numbers, "amax")
    event_indices = (assigned - 1).clamp(min=0)
    distances = [side.gather(-1, event_indices) for side in (to_onset, to_offset)]
    return assigned > 0, torch.stack(distances, -1)


def _select_tracks(events: EventTimes, track_count: int, modalities: Sequence[str]) -> EventTimes:
    """Return each modality's events, or the audio-visual ones if two modalities share one track."""
    if track_count < len(modalities):
        return EventTimes(*(tensor[-1:] for tensor in events))
    return EventTimes(*(select_modalities(tensor[:-1], modalities) for tensor in events))


class _PointLoss(Loss):
    """A sum over points and classes, divided by a moving average of the number of positive points."""

    needs = ("proposals",)
    needs_event_times = True
    normaliser: Tensor

    def __init__(self, first_range: float, initial_normaliser: float, momentum: float) -> None:
        super().__init__()
        if not (first_range > 0 and initial_normaliser > 0 and 0 <= momentum <= 1):
            raise ValueError(
                "first_range and initial_normaliser must be > 0, and momentum from 0 to 1, got "
                f"{first_range!r}, {initial_normaliser!r} and {momentum!r}"
            )
        self.first_range = first_range
        self.momentum = momentum
        self.register_buffer("normaliser", torch.tensor(float(initial_normaliser)))

    def compute_terms(self, proposals: Sequence[Proposals], is_positive: Tensor, distances: Tensor) -> Tensor:
        """Return the (K, B, P, C) loss of each point and class."""
        raise NotImplementedError

    def forward(self, step: Step) -> Tensor:
        batch = step.batch
        proposals = step.prediction.proposals
        assert batch.events is not None and batch.timed is not None
        events = _select_tracks(batch.events, len(proposals[0].logit), step.modalities)
        is_positive, distances = assign_events(proposals, events.spans, events.labels, self.first_range)
        # A video with labels but no event times is skipped. One with no label is all background.
        is_annotated = batch.timed | (step.labels.sum(1) == 0)
        mask = torch.cat([scale.mask for scale in proposals], 1) & is_annotated[:, None]
        if self.training:
            positive_count = (is_positive.any(-1) & mask).sum().clamp(min=1)
            self.normaliser.lerp_(positive_count.to(self.normaliser.dtype), 1 - self.momentum)
        terms = self.compute_terms(proposals, is_positive, distances)
        return (terms.sum(-1) * mask).sum() / self.normaliser.clone()


@MODELS.register_module()
class PointFocalLoss(_PointLoss):
    """The UnAV detector's classification loss: a sigmoid focal loss on every point of a head's proposals.

        Σ αₜ (1 − pₜ)^γ BCE / N;  N ← momentum · N + (1 − momentum) · max(positive points in the batch, 1)

    A point is positive for an event if it lies strictly inside it, and its distance to the farther boundary
    is within its scale's range. The ranges are 0 to r, r to 2r, 2r to 4r and so on, and the last has no end.

    Args:
        alpha: The weight of the positives, α. The negatives weigh 1 − α.
        gamma: The focusing exponent, γ.
        first_range: The end of the finest scale's range in segments, r.
        initial_normaliser: The initial value of N.
        momentum: The momentum of N.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        alpha: float = 0.25,
        gamma: float = 2.0,
        first_range: float = 4.0,
        initial_normaliser: float = 250.0,
        momentum: float = 0.9,
    ) -> None:
        super().__init__(first_range, initial_normaliser, momentum)
        self.alpha = alpha
        self.gamma = gamma

    def compute_terms(self, proposals: Sequence[Proposals], is_positive: Tensor, distances: Tensor) -> Tensor:
        logit = torch.cat([scale.logit for scale in proposals], 2)
        error_logit = torch.where(is_positive, -logit, logit)
        weight = torch.where(is_positive, self.alpha, 1 - self.alpha)
        return weight * error_logit.sigmoid() ** self.gamma * F.softplus(error_logit)


@MODELS.register_module()
class DistanceIoULoss(_PointLoss):
    """The UnAV detector's regression loss, on the positive points and classes of a head's proposals.

        Σ (1 − IoU + (distance between the centres / length of the enclosing interval)²) / N

    The positives and N are those of `PointFocalLoss`.

    Args:
        first_range: The largest distance in segments that the finest scale regresses.
        initial_normaliser: The initial value of N.
        momentum: The momentum of N.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self, first_range: float = 4.0, initial_normaliser: float = 250.0, momentum: float = 0.9
    ) -> None:
        super().__init__(first_range, initial_normaliser, momentum)

    def compute_terms(self, proposals: Sequence[Proposals], is_positive: Tensor, distances: Tensor) -> Tensor:
        predicted = torch.cat([scale.distances for scale in proposals], 2)
        target = torch.where(is_positive[..., None], distances, 1.0)
        # Both intervals contain their point, so their union is the enclosing interval.
        union = predicted.maximum(target).sum(-1).clamp(min=_MIN_LENGTH)
        iou = predicted.minimum(target).sum(-1) / union
        onset_error, offset_error = (predicted - target).unbind(-1)
        return is_positive * (1 - iou + ((offset_error - onset_error) / (2 * union)).square())
