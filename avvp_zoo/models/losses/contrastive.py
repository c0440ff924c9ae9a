"""Contrast between the segments of one video."""

import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.layers import apply_in_time_blocks, mean_over_segments, normalise_l2
from avvp_zoo.models.losses.common import PerModalityLoss
from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Step


def _compute_inverse_norm(x: Tensor) -> Tensor:
    return torch.linalg.vecdot(x, x).clamp(min=1e-24).rsqrt()


def temporal_nce(query: Tensor, key: Tensor, mask: Tensor, temperature: float, smoothing: float) -> Tensor:
    """Return (..., B, T): −log((1 − ε) Sₜₜ + ε / (T − 1) · Σⱼ≠ₜ Sₜⱼ), with S = softmaxⱼ(cos(qₜ, kⱼ) / τ)."""
    query = query.float()
    key = key.float()
    # Scaling the (T, T) products is far cheaper than normalising the features.
    query_scale = _compute_inverse_norm(query)
    key_scale = _compute_inverse_norm(key)
    padding = rearrange(~mask, "b j -> b 1 j")

    def compute_positive_prob(block: Tensor, start: int) -> Tensor:
        block_scale = query_scale[..., start : start + block.shape[-2], None]
        similarity = block @ key.mT * block_scale * key_scale[..., None, :]
        probs = (similarity / temperature).masked_fill(padding, -torch.inf).softmax(-1)
        return probs.diagonal(start, -2, -1)[..., None].clone()

    positive_prob = apply_in_time_blocks(compute_positive_prob, query)[..., 0]
    negative_count = (mask.sum(1, keepdim=True) - 1).clamp(min=1)
    smoothed = (1 - smoothing) * positive_prob + smoothing / negative_count * (1 - positive_prob)
    return -smoothed.clamp(min=1e-30).log()


@MODELS.register_module()
class AudioVisualNCE(Loss):
    """A contrastive loss that draws each audio segment towards the simultaneous visual segment.

    JoMoLD, CMPAE and NREP use it. With a video's audio features a and visual features v:

        Sₜⱼ = softmaxⱼ(cos(aₜ, vⱼ) / τ)
        loss = −log((1 − ε) Sₜₜ + ε / (T − 1) · Σⱼ≠ₜ Sₜⱼ)

    With one modality there is no term.

    Args:
        temperature: The temperature of the softmax, τ.
        smoothing: The fraction of the target that is spread over the video's other segments, ε.
        extra: The name of a (2, B, T, d) extra to use as the features, in place of the head's input.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, temperature: float = 0.2, smoothing: float = 0.1, extra: str | None = None) -> None:
        super().__init__()
        self.needs = (extra,) if extra else ()
        self.temperature = temperature
        self.smoothing = smoothing

    def forward(self, step: Step) -> Tensor | None:
        if len(step.modalities) == 1:
            return None
        features = step.prediction.extras[self.needs[0]] if self.needs else step.prediction.features
        assert features is not None
        audio, visual = features
        loss = temporal_nce(audio, visual, step.batch.mask, self.temperature, self.smoothing)
        return mean_over_segments(loss, step.batch.mask)


@MODELS.register_module()
class AttendedAudioNCE(Loss):
    """MA's loss, which draws each audio segment after attention towards the visual segment before attention.

    It is the cross-entropy of S against Y, with the audio features a and the visual features v:

        Sₜⱼ = softmaxⱼ(cos(aₜ, vⱼ) / τ)
        Yₜⱼ = 1 − ε at j = t, and ε / (T − 1) elsewhere

    With one modality there is no term.

    Args:
        temperature: The temperature of the softmax, τ.
        smoothing: The fraction of the target that is spread over the video's other segments, ε.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, temperature: float = 0.2, smoothing: float = 0.1) -> None:
        super().__init__()
        self.temperature = temperature
        self.smoothing = smoothing

    def forward(self, step: Step) -> Tensor | None:
        if len(step.modalities) == 1:
            return None
        prediction = step.prediction
        mask = step.batch.mask
        assert prediction.features is not None and prediction.encoded is not None
        audio = normalise_l2(prediction.features[0].float())
        visual = normalise_l2(prediction.encoded[1].float())
        padding = rearrange(~mask, "b j -> b 1 j")
        negative_target = self.smoothing / (mask.sum(1, keepdim=True) - 1).clamp(min=1)

        def compute_cross_entropy(block: Tensor, start: int) -> Tensor:
            logits = (block @ visual.mT / self.temperature).masked_fill(padding, -torch.inf)
            log_prob = logits.log_softmax(-1).masked_fill(padding, 0)
            positive_log_prob = log_prob.diagonal(start, -2, -1)
            return -(
                (1 - self.smoothing) * positive_log_prob
                + negative_target * (log_prob.sum(-1) - positive_log_prob)
            )[..., None]

        return mean_over_segments(apply_in_time_blocks(compute_cross_entropy, audio)[..., 0], mask)


@MODELS.register_module()
class EventAwareNCE(PerModalityLoss):
    """CoLeaF's contrastive loss, which draws the anchor's segments towards the reference's.

    With the reference's features r and the anchor's features a, in the same modality m:

        Sₜⱼ = softmaxⱼ(cos(rₜ, aⱼ) / τ)
        loss = −θᵐ log((1 − ε) Sₜₜ + ε / (T − 1) · Σⱼ≠ₜ Sₜⱼ)

    A video's weight θᵐ is the fraction of the reference's classes in modality m that it detects only there.

    Args:
        temperature: The temperature of the softmax, τ.
        smoothing: The fraction of the target that is spread over the video's other segments, ε.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    needs_peer = True

    def __init__(self, temperature: float = 0.2, smoothing: float = 0.1, **weights: float) -> None:
        super().__init__(**weights)
        self.temperature = temperature
        self.smoothing = smoothing

    def compute_terms(self, step: Step) -> Tensor:
        anchor = step.prediction
        reference = step.peer
        assert reference is not None and reference.features is not None and anchor.features is not None
        is_detected = reference.modality_prob >= 0.5
        is_unimodal = is_detected & ~is_detected.flip(0) if len(is_detected) > 1 else is_detected
        theta = is_unimodal.sum(-1) / is_detected.sum(-1).clamp(min=1)
        loss = temporal_nce(
            reference.features.detach(), anchor.features, step.batch.mask, self.temperature, self.smoothing
        )
        return mean_over_segments(rearrange(theta, "m b -> m b 1") * loss, step.batch.mask)
