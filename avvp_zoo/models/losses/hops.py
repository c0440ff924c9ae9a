"""Our loss that teaches CATS the duration of each class's events."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Step


def _unfold_next_segments(x: Tensor, hop_count: int) -> Tensor:
    """Return (..., T, C, K): x at t + 1 to t + K, and zeros past the end."""
    return F.pad(x[..., 1:, :], (0, 0, 0, hop_count)).unfold(-2, hop_count, 1)


@MODELS.register_module()
class HopLoss(Loss):
    """Our loss that fits CATS's hops and decay to the duration of the predicted events.

    Let Q indicate the video's labels that reach a probability of ½ in a segment. With the hop preferences h,
    the temperature τ and the decay λ of `CATS`:

        rₜ,ₗ = Σ꜀ min(Qₜ, Qₜ₊ₗ) / Σ꜀ Qₜ
        lossₜ = Σₗ (exp(−λₜ l) − rₜ,ₗ)² − Σₗ (rₜ,ₗ / Σₗ rₜ,ₗ) log softmaxₗ(hₜ / τ)

    The sums over l run over the hops that end within the video. Each segment is weighted by its number of
    classes in Q.
    """

    replayable = True
    supports_one_modality = True
    needs = ("hop_preference", "hop_decay")

    def forward(self, step: Step) -> Tensor:
        preference, decay = (step.prediction.extras[name] for name in self.needs)
        hop_count = preference.shape[-1]
        mask = rearrange(step.batch.mask, "b t -> b t 1").float()
        # Low probabilities throughout a video would make a short event appear long.
        q = (step.prediction.segment_prob >= 0.5) * rearrange(step.labels, "b c -> b 1 c") * mask
        weight = q.sum(-1, keepdim=True)
        edge_mask = _unfold_next_segments(mask, hop_count)[:, :, 0]
        r = torch.minimum(q[..., None], _unfold_next_segments(q, hop_count)).sum(-2) / weight.clamp(min=1e-6)

        hops = torch.arange(1, hop_count + 1, device=q.device)
        decay_error = ((-decay * hops).clamp(max=2).exp() - r).square() * edge_mask
        log_hop_prob = preference.masked_fill(edge_mask == 0, -1e4).log_softmax(-1)
        hop_error = -r / r.sum(-1, keepdim=True).clamp(min=1e-6) * log_hop_prob
        return (weight * (decay_error + hop_error)).sum() / weight.sum().clamp(min=1e-6)
