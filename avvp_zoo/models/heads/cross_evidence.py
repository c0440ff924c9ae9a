"""The head of NREP (Jiang et al., TNNLS 2024)."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.layers import softmax_over_time
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams

_NEGATIVE_SLOPE = 0.2


def _split_presence_absence(values: Tensor) -> Tensor:
    """Return (2, ..., C) from a layer's output, which holds the two values of each class side by side."""
    return rearrange(values.float(), "... (c pair) -> pair ... c", pair=2)


def _compute_evidence(logits: Tensor) -> Tensor:
    return logits.clamp(-10, 10).exp()


def _compute_probability(evidence: Tensor) -> Tensor:
    presence, absence = evidence
    return presence / (presence + absence + 2)


def _compute_logit_difference(logits: Tensor) -> Tensor:
    presence, absence = logits
    return presence - absence


@MODELS.register_module()
class CrossEvidenceHead(Head):
    """NREP's head, which weighs a modality's evidence for an event against the other's evidence of absence.

    Each logit is a pair (presence, absence). With the features c after cross-attention, and u without it:

        segment logits  lᵐ = (W_presence cᵐ, W_absence u^other)
        modality logits     = Σₜ softmaxₜ(W_time cᵐ) lᵐ
        blended         bᵐ = unimodal_share · uᵐ + (1 − unimodal_share) · cᵐ
        fused            j = Σₘ LeakyReLU(Wₘ bᵐ)
        video logits        = Σₜ softmaxₜ(W_joint_time j) W_joint j

    A pair of logits gives the evidence e and the probability p:

        e = exp(clip(logit, ±10));  p = e⁺ / (e⁺ + e⁻ + 2)

    The losses read the difference of a pair's two logits, and the extras. `segment_evidence` (2, B, T, C, 2)
    and `modality_evidence` (2, B, C, 2) hold (e⁺, e⁻). The other extras are `blended`, `modality_logit`,
    `video_logit`, `joint_logit`, `time_weights` and `joint_time_weights`.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        unimodal_share: The weight of u in the blended features b.
        visual_dropout: The dropout rate on the visual features c. It does not affect b.
    """

    replayable = True
    needs_both_modalities = "it takes each modality's evidence of absence from the other modality"
    needs = ("unimodal",)
    training_settings = ("visual_dropout",)
    provides = (
        "blended",
        "segment_evidence",
        "modality_evidence",
        "modality_logit",
        "video_logit",
        "joint_logit",
        "time_weights",
        "joint_time_weights",
    )
    class_major = tuple(
        f"{layer}.{kind}"
        for layer in ("time_attention", "joint_classifier", "joint_time_attention")
        for kind in ("weight", "bias")
    )

    def __init__(
        self, width: int, num_classes: int, unimodal_share: float = 0.8, visual_dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.presence = Linear(width, num_classes)
        self.absence = Linear(width, num_classes)
        self.time_attention = Linear(width, 2 * num_classes)
        self.joint_embeddings = nn.ModuleList(Linear(width, width) for _ in MODALITIES)
        self.joint_classifier = Linear(width, 2 * num_classes)
        self.joint_time_attention = Linear(width, 2 * num_classes)
        self.dropout = Dropout(visual_dropout)
        self.unimodal_share = unimodal_share

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        unimodal = streams.extras["unimodal"]
        blended = self.unimodal_share * unimodal + (1 - self.unimodal_share) * streams.values
        cross_modal = torch.stack([streams.audio, self.dropout(streams.visual)])

        segment_logits = torch.stack([self.presence(cross_modal), self.absence(unimodal).flip(0)]).float()
        time_weights = softmax_over_time(
            _split_presence_absence(self.time_attention(cross_modal)), streams.mask
        )
        modality_logits = (time_weights * segment_logits).sum(-2)

        audio, visual = (
            F.leaky_relu(embed(x), _NEGATIVE_SLOPE) for embed, x in zip(self.joint_embeddings, blended)
        )
        fused = audio + visual
        joint_logits = _split_presence_absence(self.joint_classifier(fused))
        joint_time_scores = _split_presence_absence(self.joint_time_attention(fused))
        joint_time_weights = softmax_over_time(joint_time_scores, streams.mask)
        video_logits = (joint_time_weights * joint_logits).sum(-2)

        segment_evidence = _compute_evidence(segment_logits)
        modality_evidence = _compute_evidence(modality_logits)
        extras = {
            "blended": blended,
            "segment_evidence": segment_evidence.movedim(0, -1),
            "modality_evidence": modality_evidence.movedim(0, -1),
            "modality_logit": _compute_logit_difference(modality_logits),
            "video_logit": _compute_logit_difference(video_logits),
            "joint_logit": _compute_logit_difference(joint_logits),
            "time_weights": time_weights,
            "joint_time_weights": joint_time_weights,
        }
        return Prediction(
            segment_prob=_compute_probability(segment_evidence),
            modality_prob=_compute_probability(modality_evidence),
            video_prob=_compute_probability(_compute_evidence(video_logits)),
            segment_logit=_compute_logit_difference(segment_logits),
            extras=extras,
        )
