"""The evidential head of CMPAE (Gao, Chen and Xu, CVPR 2023)."""

from functools import reduce

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.layers import mean_over_time, softmax_over_time
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams

_NEGATIVE_SLOPE = 0.2


def _compute_strength(logit: Tensor) -> Tensor:
    return (logit.clamp(-10, 10) / 0.8).exp() + 1


def _compute_belief(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return probability and uncertainty from (..., 2C) presence and absence logits."""
    alpha, beta = _compute_strength(logits).chunk(2, -1)
    total = alpha + beta
    return alpha / total, 2 / total


@MODELS.register_module()
class EvidentialHead(Head):
    """CMPAE's head, which weighs a modality's evidence of presence against both modalities' of absence.

        l⁺ = W₁ hᵐ;  l⁻ = W₂ (hᵐ + ψₘ(hᵃ + hᵛ));  α, β = exp(clip(l, ±10) / 0.8) + 1
        p = α / (α + β);  uncertainty = 2 / (α + β)

    Video logits are attention-weighted sums of segment logits. The joint probability comes from a separate
    classifier on the features before attention. The extras are `modality_uncertainty` (2, B, C) and
    `video_uncertainty` (B,). With one modality, the sums over the modalities have one term.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        dropout: The dropout rate inside ψ, the layer that reads both modalities.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    provides = ("modality_uncertainty", "video_uncertainty")
    class_major = ("time_attention.weight", "time_attention.bias")

    def __init__(
        self,
        width: int,
        num_classes: int,
        dropout: float = 0.2,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.presence = Linear(width, num_classes)
        self.absence = Linear(width, num_classes)
        self.context = nn.ModuleList(Linear(width, width) for _ in data_modalities)
        self.time_attention = Linear(width, 2 * num_classes)
        self.joint_embedding = Linear(width, width)
        self.joint_classifier = Linear(width, num_classes)
        self.dropout = Dropout(dropout)

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        h = streams.values
        mask = streams.mask
        modality_sum = reduce(torch.add, h.unbind())
        context = torch.stack([psi(modality_sum) for psi in self.context])
        context = F.leaky_relu(self.dropout(context), _NEGATIVE_SLOPE)
        logits = torch.cat([self.presence(h), self.absence(h + context)], -1).float()
        scores = rearrange(self.time_attention(h), "m b t (c evidence) -> m b t (evidence c)", evidence=2)

        segment_prob, _ = _compute_belief(logits)
        video_logits = (softmax_over_time(scores, mask) * logits).sum(2)
        modality_prob, uncertainty = _compute_belief(video_logits)
        extras = {"modality_uncertainty": uncertainty}
        if encoded is None:
            return Prediction(segment_prob, modality_prob, modality_prob.amax(0), extras=extras)

        embedded = F.leaky_relu(self.joint_embedding(encoded.values), _NEGATIVE_SLOPE)
        joint = self.joint_classifier(reduce(torch.add, embedded.unbind())).float()
        extras["video_uncertainty"] = 1 / _compute_strength(mean_over_time(joint, mask)).mean(-1)
        video_prob = mean_over_time(joint.sigmoid(), mask)
        return Prediction(segment_prob, modality_prob, video_prob, extras=extras)
