"""Losses that match one prediction to another."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.layers import mean_over_segments, to_modality_pair, to_modality_tensor
from avvp_zoo.models.losses.common import PerModalityLoss, clamp_prob
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Loss
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Clock, Step


@MODELS.register_module()
class MutualLoss(Loss):
    """CMPAE's loss, by which the joint classifier and the modalities teach each other in alternate batches.

    With the joint probability p, and sg for a stopped gradient:

        p*, u* = the higher-scoring modality's probability and uncertainty for a labelled class, else the mean
        ū = max(joint uncertainty, uncertainty_floor)
        odd batches:   ū (1 − u*) (p − sg(p*))²
        even batches:  (1 − ū) (1 − u*) (sg(p) − p*)²

    A head without the extras of uncertainty counts as certain.

    Args:
        uncertainty_floor: The minimum value of the joint uncertainty ū.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, uncertainty_floor: float = 0.9) -> None:
        super().__init__()
        self.uncertainty_floor = uncertainty_floor

    def replay_key(self, clock: Clock) -> int:
        return clock.batch % 2

    def forward(self, step: Step) -> Tensor:
        extras = step.prediction.extras
        joint = clamp_prob(step.prediction.video_prob)
        modality_prob = clamp_prob(step.prediction.modality_prob)
        modality_uncertainty = extras.get("modality_uncertainty", torch.zeros_like(modality_prob))
        joint_uncertainty = extras.get("video_uncertainty", joint.new_zeros(len(joint)))
        joint_uncertainty = rearrange(joint_uncertainty.clamp(min=self.uncertainty_floor), "b -> b 1")

        is_labelled = step.labels > 0.5
        is_audio_higher = modality_prob[0] >= modality_prob[-1]  # With one modality, both indices select it.

        def select_modality(values: Tensor) -> Tensor:
            selected = torch.where(is_audio_higher, values[0], values[-1])
            return torch.where(is_labelled, selected, values.mean(0))

        prob = select_modality(modality_prob)
        uncertainty = select_modality(modality_uncertainty)
        if step.clock.batch % 2:
            return (joint_uncertainty * (1 - uncertainty) * (joint - prob.detach()).square()).mean()
        return ((1 - joint_uncertainty) * (1 - uncertainty) * (joint.detach() - prob).square()).mean()


@MODELS.register_module()
class CooccurrenceLoss(PerModalityLoss):
    """CoLeaF's loss, by which the reference teaches the anchor which classes occur together.

        (B / C) Σ (pᵢpⱼ − qᵢqⱼ)², over videos and pairs of classes

    Here p is the anchor's video probability in a modality. The target q is the reference's probability for
    labelled classes where it is confident, and p elsewhere.

    Args:
        absent_below: The (audio, visual) probabilities at or below which the reference counts as confident.
        present_above: The (audio, visual) probabilities at or above which the reference counts as confident.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    needs_peer = True

    def __init__(
        self,
        absent_below: Sequence[float] = (0.1, 0.4),
        present_above: Sequence[float] = (0.8, 0.6),
        **weights: float,
    ) -> None:
        super().__init__(**weights)
        self.absent_below = to_modality_pair("absent_below", absent_below)
        self.present_above = to_modality_pair("present_above", present_above)

    def compute_terms(self, step: Step) -> Tensor:
        assert step.peer is not None
        p = clamp_prob(step.prediction.modality_prob)
        reference = step.peer.modality_prob
        is_confident_negative = reference <= to_modality_tensor(
            select_modalities(self.absent_below, step.modalities), p
        )
        is_confident_positive = reference >= to_modality_tensor(
            select_modalities(self.present_above, step.modalities), p
        )
        q = p.lerp(reference, (is_confident_negative | is_confident_positive) * step.targets).detach()

        # ppᵀ − qqᵀ is the symmetrisation of d sᵀ, so its squared norm needs no (C, C) matrix.
        d = p - q
        s = p + q
        squared_norm = (d.square().sum(-1) * s.square().sum(-1) + (d * s).sum(-1).square()) / 2
        _, video_count, class_count = p.shape
        return squared_norm.sum(-1) * video_count / class_count


@MODELS.register_module()
class TeacherConsistencyLoss(PerModalityLoss):
    """Mean Teacher's loss, which draws the student's segment probabilities towards the teacher's.

        (pᵐₜ − the teacher's pᵐₜ)²

    It is averaged over segments and classes.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True
    needs_teacher = True

    def compute_terms(self, step: Step) -> Tensor:
        assert step.teacher is not None
        error = (step.prediction.segment_prob - step.teacher.segment_prob).square()
        return mean_over_segments(error.mean(-1), step.batch.mask)


@MODELS.register_module()
class TimeWeightLoss(Loss):
    """NREP's loss on the weights with which `CrossEvidenceHead` pools over time.

        2 · mean(softplus(−W) + softplus(maxₘ A) − 2 ln 2)

    W is the extra `joint_time_weights`, and A is `time_weights`, which holds each modality's.
    """

    replayable = True
    needs_both_modalities = "it compares the pooling of the fused modalities with that of each"
    needs = ("time_weights", "joint_time_weights")

    def forward(self, step: Step) -> Tensor:
        joint = step.prediction.extras["joint_time_weights"]
        max_modality_weights = step.prediction.extras["time_weights"].amax(1)
        loss = F.softplus(-joint) + F.softplus(max_modality_weights) - 2 * math.log(2)
        return 2 * mean_over_segments(loss.mean((0, -1)), step.batch.mask)
