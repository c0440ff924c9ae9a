"""Losses against the training split's pseudo labels s. A modality that has none uses the video labels."""

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.layers import apply_in_time_blocks, mean_over_segments, normalise_l2
from avvp_zoo.models.losses.common import PerModalityLoss, bce, bce_with_optional_logits, get_segment_targets
from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, DataSpec, Step, Streams

_QUANTILE_COUNT = 4096


def _pool_pseudo_labels(step: Step, summed: bool = False) -> Tensor:
    """Return (2, B, C): each video's largest pseudo label, or their sum up to 1."""
    labels = get_segment_targets(step) * rearrange(step.batch.mask, "b t -> b t 1")
    return labels.sum(2).clamp(max=1) if summed else labels.amax(2)


@MODELS.register_module()
class PseudoLabelBCE(PerModalityLoss):
    """VALOR's binary cross-entropy of the segment probabilities against the pseudo labels.

    For a modality with no pseudo labels, it compares that modality's video probability with its video-level
    targets instead.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "training"

    def _apply_class_weights(self, loss: Tensor, step: Step, modality_index: int) -> Tensor:
        return loss

    def compute_terms(self, step: Step) -> Tensor:
        prediction = step.prediction
        terms = []
        for index, modality in enumerate(step.modalities):
            if modality in step.batch.pseudo_labels:
                logit = None if prediction.segment_logit is None else prediction.segment_logit[index]
                loss = bce_with_optional_logits(
                    prediction.segment_prob[index], logit, step.batch.pseudo_labels[modality]
                )
                terms.append(
                    mean_over_segments(self._apply_class_weights(loss, step, index).mean(-1), step.batch.mask)
                )
            else:
                terms.append(bce(prediction.modality_prob[index], step.targets[index]).mean())
        return torch.stack(terms)


@MODELS.register_module()
class BalancedPseudoLabelBCE(PseudoLabelBCE):
    """UWAV's loss, which is `PseudoLabelBCE` with weights that balance present and absent classes.

        weight = w (C − n) for a video's labels, and n for the other classes

    Here n is the mean number of pseudo labels over ½ in a training segment.

    Args:
        spec: The data's description, which holds n for each modality.
        positive: The factor w on the weight of a video's labels.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, spec: DataSpec, positive: float = 0.5, **weights: float) -> None:
        super().__init__(**weights)
        self.positive = positive
        self.labels_a_segment = [spec.labels_a_segment.get(modality, 1.0) for modality in spec.modalities]

    def _apply_class_weights(self, loss: Tensor, step: Step, modality_index: int) -> Tensor:
        n = self.labels_a_segment[modality_index]
        y = rearrange(step.labels, "b c -> b 1 c")
        return loss * (y * self.positive * (y.shape[-1] - n) + (1 - y) * n)


@MODELS.register_module()
class PseudoVideoBCE(PerModalityLoss):
    """The binary cross-entropy of each modality's video probability against its pseudo labels' classes.

    MA, LEAP and NREP use it. With the pseudo labels s:

        BCE(pᵐ, maxₜ sᵐ)

    It uses the extra `modality_logit` if there is one. Smoothing applies, but a label that s lacks is 0.

    Args:
        summed: Whether the target is the sum of s over time, capped at 1, as in EviPLS. That differs from the
            maximum only where s is soft.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "training"

    def __init__(self, summed: bool = False, **weights: float) -> None:
        super().__init__(**weights)
        self.summed = summed

    def compute_terms(self, step: Step) -> Tensor:
        pooled_labels = _pool_pseudo_labels(step, self.summed)
        target = torch.where(
            step.labels > 0, step.targets * pooled_labels, step.targets.maximum(pooled_labels)
        )
        logit = step.prediction.extras.get("modality_logit")
        return bce_with_optional_logits(step.prediction.modality_prob, logit, target).mean((1, 2))


@MODELS.register_module()
class RefinedVideoBCE(Loss):
    """MA's binary cross-entropy of the joint video probability, once each modality's labels are refined.

    The target is the video-level labels, y.

    Args:
        follow_audio: Whether a label that audio has lost is removed from y too, as in the authors' code.
    """

    replayable = True
    needs_both_modalities = "it learns from labels that are refined by exchanging one modality between videos"
    pseudo_labels = "training"

    def __init__(self, follow_audio: bool = False) -> None:
        super().__init__()
        self.follow_audio = follow_audio

    def forward(self, step: Step) -> Tensor:
        target = _pool_pseudo_labels(step)[0] if self.follow_audio else step.labels
        return bce(step.prediction.video_prob, target).mean()


@MODELS.register_module()
class JointSegmentBCE(Loss):
    """NREP's loss that teaches the joint classifier which segments hold audio-visual events.

        BCE(σ(joint_logit), sᵃ sᵛ y)

    Here `joint_logit` is a (B, T, C) extra, s is the pseudo labels, and y is the video-level labels.
    """

    replayable = True
    needs_both_modalities = "it learns only from audio-visual events"
    needs = ("joint_logit",)
    pseudo_labels = "training"

    def forward(self, step: Step) -> Tensor:
        audio, visual = get_segment_targets(step)
        target = audio * visual * rearrange(step.labels, "b c -> b 1 c")
        logit = step.prediction.extras["joint_logit"]
        return mean_over_segments(
            bce_with_optional_logits(logit.sigmoid(), logit, target).mean(-1), step.batch.mask
        )


@MODELS.register_module()
class SimilarityLoss(Loss):
    """LEAP's loss that makes an audio and a visual segment as similar as their pseudo labels are.

    With the features h and the pseudo labels s, over all of a video's pairs of segments (t, u):

        r = sᵃₜ · sᵛᵤ / n
        MSE(ReLU(cos(hᵃₜ, hᵛᵤ)), r / (1 + r) + 0.01)

    Here n is the maximum number of classes that any segment of the video has in one modality. On data with
    one modality there is no term.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "training"

    def forward(self, step: Step) -> Tensor | None:
        if len(step.modalities) == 1:
            return None
        assert step.prediction.features is not None
        mask = step.batch.mask
        audio, visual = normalise_l2(step.prediction.features.float())
        s = get_segment_targets(step) * rearrange(mask, "b t -> b t 1")
        max_class_count = rearrange(s.sum(-1).amax((0, 2)).clamp(min=1e-6), "b -> b 1 1")

        def compute_summed_error(block: Tensor, start: int) -> Tensor:
            r = s[0, :, start : start + block.shape[1]] @ s[1].mT / max_class_count
            error = ((block @ visual.mT).relu() - (r / (1 + r) + 0.01)).square()
            return (error * rearrange(mask, "b u -> b 1 u")).sum(-1, keepdim=True)

        segment_errors = apply_in_time_blocks(compute_summed_error, audio)[..., 0]
        return mean_over_segments(segment_errors / mask.sum(1, keepdim=True), mask)


def _compute_beta_quantiles(alpha: float) -> Tensor:
    """Return equally likely values of Beta(α, α), so that a draw is one random index on the device."""
    edges = np.linspace(0, 1, 16 * _QUANTILE_COUNT + 1)
    midpoints = (edges[:-1] + edges[1:]) / 2
    cdf = np.concatenate([[0], ((midpoints * (1 - midpoints)) ** (alpha - 1)).cumsum()])
    return torch.tensor(
        np.interp((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT, cdf / cdf[-1], edges)
    ).float()


@MODELS.register_module()
class SegmentMixupBCE(PerModalityLoss):
    """UWAV's mixup loss, which trains the head on blends of two segments' features h and pseudo labels s.

        BCE(head(λ h + (1 − λ) h_π), λ s + (1 − λ) s_π)

    The permutation π shuffles the batch's segments. Each modality draws its own π, and its own λ from Beta(α,
    α).

    Args:
        alpha: The parameter of the Beta distribution, α.
        data_modalities: The modalities that the data has.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "training"
    shares: Tensor

    def __init__(
        self, alpha: float = 1.7, data_modalities: tuple[str, ...] = MODALITIES, **weights: float
    ) -> None:
        super().__init__(**weights)
        self.register_buffer("shares", _compute_beta_quantiles(alpha), persistent=False)
        self.modality_count = len(data_modalities)

    def sample_mixup(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return (2,) λ and (2, B·T) π, which maps unpadded segments to unpadded ones."""
        mix_weight = self.shares.gather(
            0, torch.randint(_QUANTILE_COUNT, (self.modality_count,), device=mask.device)
        )
        is_padded = (~mask).flatten().float().expand(self.modality_count, -1)
        unpadded_first = is_padded.argsort(dim=1, stable=True)
        shuffled = (2 * is_padded + torch.rand(is_padded.shape, device=mask.device)).argsort(1)
        return mix_weight, torch.empty_like(shuffled).scatter_(1, unpadded_first, shuffled)

    def compute_terms(self, step: Step) -> Tensor:
        assert step.prediction.features is not None
        mask = step.batch.mask
        mix_weight, permutation = self.sample_mixup(mask)

        def mix_segments(x: Tensor) -> Tensor:
            segments = rearrange(x.float(), "m b t d -> m (b t) d")
            permuted_segments = segments.gather(1, permutation[..., None].expand_as(segments))
            return permuted_segments.lerp(segments, rearrange(mix_weight, "m -> m 1 1")).view(x.shape)

        prediction = step.head(Streams(mix_segments(step.prediction.features), mask, step.prediction.extras))
        loss = bce_with_optional_logits(
            prediction.segment_prob, prediction.segment_logit, mix_segments(get_segment_targets(step))
        )
        return mean_over_segments(loss.mean(-1), mask)
