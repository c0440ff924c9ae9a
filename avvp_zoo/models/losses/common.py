"""Functions and a base class that several losses use."""

from functools import reduce

import torch
from einops import repeat
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Loss
from avvp_zoo.structures import Step


def clamp_prob(prob: Tensor) -> Tensor:
    """Keep a probability strictly between 0 and 1. MMIL's joint probability can exceed 1."""
    return prob.clamp(1e-7, 1 - 1e-7)


def bce(prob: Tensor, target: Tensor) -> Tensor:
    """Return the element-wise BCE. Unlike torch's it propagates NaN, so the runner can name the term."""
    prob = clamp_prob(prob)
    return -(target * prob.log() + (1 - target) * (-prob).log1p())


def bce_with_optional_logits(prob: Tensor, logit: Tensor | None, target: Tensor) -> Tensor:
    """Return the element-wise BCE, computed from the logits where a head gives them."""
    if logit is None:
        return bce(prob, target)
    return F.binary_cross_entropy_with_logits(logit, target, reduction="none")


def get_segment_targets(step: Step) -> Tensor:
    """Return (2, B, T, C) pseudo labels. A modality without any gets the video's labels in every segment."""
    batch = step.batch
    repeated_labels = {
        m: repeat(batch.labels_in(m), "b c -> b t c", t=batch.mask.shape[1]) for m in step.modalities
    }
    return torch.stack([batch.pseudo_labels.get(m, repeated_labels[m]) for m in step.modalities])


class PerModalityLoss(Loss):
    """A loss that is a weighted sum of an audio and a visual term.

    Args:
        audio: The audio term's weight.
        visual: The visual term's weight.
    """

    def __init__(self, audio: float = 1.0, visual: float = 1.0) -> None:
        super().__init__()
        self.audio_weight = audio
        self.visual_weight = visual

    def compute_terms(self, step: Step) -> Tensor:
        """Return a tensor with one term for each of `step.modalities`."""
        raise NotImplementedError

    def forward(self, step: Step) -> Tensor | None:
        weights = select_modalities((self.audio_weight, self.visual_weight), step.modalities)
        terms = zip(weights, self.compute_terms(step), strict=True)
        return reduce(torch.add, (weight * term for weight, term in terms))
