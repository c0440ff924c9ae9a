"""Losses against labels."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.layers import mean_over_segments, to_modality_pair, to_modality_tensor
from avvp_zoo.models.losses.common import PerModalityLoss, bce, bce_with_optional_logits
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Step


@MODELS.register_module()
class VideoBCE(Loss):
    """HAN's binary cross-entropy of the joint video probability p against the video-level labels y.

    If the head provides the extra `video_logit`, the loss is computed from that instead.
    """

    replayable = True
    supports_one_modality = True

    def forward(self, step: Step) -> Tensor:
        logit = step.prediction.extras.get("video_logit")
        return bce_with_optional_logits(step.prediction.video_prob, logit, step.labels).mean()


@MODELS.register_module()
class ModalityBCE(PerModalityLoss):
    """HAN's binary cross-entropy of each modality's video probability pᵐ against its target Yᵐ.

    The targets are the video-level labels, as smoothed or denoised by the module in the slot `targets`.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True

    def compute_terms(self, step: Step) -> Tensor:
        return bce(step.prediction.modality_prob, step.targets).mean((1, 2))


@MODELS.register_module()
class SegmentLabelBCE(PerModalityLoss):
    """Our recommended recipe's binary cross-entropy of every segment against its video's labels.

    It reads the extra `label_prob` if the head provides it, and otherwise `segment_prob`. The labels are each
    modality's targets, so any smoothing or denoising applies.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True

    def compute_terms(self, step: Step) -> Tensor:
        prob = step.prediction.extras.get("label_prob", step.prediction.segment_prob)
        loss = bce(prob, rearrange(step.targets, "m b c -> m b 1 c"))
        return mean_over_segments(loss.mean(-1), step.batch.mask)


@MODELS.register_module()
class EventTimeBCE(PerModalityLoss):
    """The binary cross-entropy of segment probabilities against true event times, where videos have them.

    Our recommended recipe uses it. It is the mean over those training videos' segments and their own labels,
    since the video-level labels already say that other classes are absent. If no training video has event
    times, there is no term.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True
    needs_segment_labels = True

    def compute_terms(self, step: Step) -> Tensor:
        batch = step.batch
        assert batch.segment_labels is not None and batch.timed is not None
        timed_labels = step.labels * rearrange(batch.timed, "b -> b 1")
        loss_mask = rearrange(batch.mask, "b t -> b t 1") * rearrange(timed_labels, "b c -> b 1 c")
        loss = bce_with_optional_logits(
            step.prediction.segment_prob,
            step.prediction.segment_logit,
            select_modalities(batch.segment_labels, step.modalities),
        )
        return (loss * loss_mask).sum((1, 2, 3)) / loss_mask.sum().clamp(min=1)

    def forward(self, step: Step) -> Tensor | None:
        return None if step.batch.segment_labels is None else super().forward(step)


@MODELS.register_module()
class AudioVisualTimeBCE(Loss):
    """The loss of UWAV's teacher, which learns audio-visual events from the videos with event times.

        BCE(pᵃₜ pᵛₜ, the true audio-visual events)

    Here pᵃₜ and pᵛₜ are a segment's audio and visual probabilities.

    Args:
        present_weight: The weight of the classes that a video has. The others weigh 1.
    """

    replayable = True
    needs_both_modalities = "it learns only from audio-visual events"
    needs_segment_labels = True

    def __init__(self, present_weight: float = 5.0) -> None:
        super().__init__()
        self.present_weight = present_weight

    def forward(self, step: Step) -> Tensor | None:
        batch = step.batch
        if batch.segment_labels is None or batch.timed is None:
            return None
        loss = bce(torch.mul(*step.prediction.segment_prob), torch.mul(*batch.segment_labels))
        weight = 1 + (self.present_weight - 1) * rearrange(step.labels, "b c -> b 1 c")
        loss_mask = batch.mask & rearrange(batch.timed, "b -> b 1")
        return ((weight * loss).mean(-1) * loss_mask).sum() / loss_mask.sum().clamp(min=1)


@MODELS.register_module()
class AsymmetricLoss(PerModalityLoss):
    """The loss of CoLeaF's reference branch, a cross-entropy that gives easy negatives little or no weight.

    With a modality's video probability p, its target t, and sg for a stopped gradient:

        n = min(1, 1.05 − p);  w = sg(1 − t p − (1 − t) n)
        loss = −Σ w [t log p + (1 − t) log n], over the batch and the classes

    Args:
        tokens: Whether to take p from the extra `token_prob`, and not from the pooled segments.
        peer_thresholds: The (audio, visual) probabilities that the other branch must reach for a label to be
            kept. With None, all labels are kept.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self, tokens: bool = False, peer_thresholds: Sequence[float] | None = None, **weights: float
    ) -> None:
        super().__init__(**weights)
        self.tokens = tokens
        self.peer_thresholds = (
            None if peer_thresholds is None else to_modality_pair("peer_thresholds", peer_thresholds)
        )
        self.needs = ("token_prob",) if tokens else ()
        self.needs_peer = peer_thresholds is not None

    def compute_terms(self, step: Step) -> Tensor:
        prob = step.prediction.extras["token_prob"] if self.tokens else step.prediction.modality_prob
        target = step.targets
        if self.peer_thresholds is not None:
            assert step.peer is not None
            thresholds = select_modalities(self.peer_thresholds, step.modalities)
            is_confirmed = step.peer.modality_prob >= to_modality_tensor(thresholds, target)
            target = target * is_confirmed
        shifted_negative_prob = (1.05 - prob).clamp(max=1)
        focal_weight = (1 - target * prob - (1 - target) * shifted_negative_prob).detach()
        log_likelihood = (
            target * prob.clamp(min=1e-8).log() + (1 - target) * shifted_negative_prob.clamp(min=1e-8).log()
        )
        return -(focal_weight * log_likelihood).sum((1, 2))
