"""A loss that runs the model on a second view. Train it with `avvp train examples/second_view_demo.py`."""

from dataclasses import replace

import torch
from torch import Tensor

from avvp_zoo import MODELS
from avvp_zoo.models import Loss
from avvp_zoo.models.layers import mean_over_segments
from avvp_zoo.structures import Step


@MODELS.register_module()
class NoiseConsistencyLoss(Loss):
    """The squared distance between the segment probabilities of the batch and those of a noisy copy."""

    replayable = True  # Its random numbers are drawn on the device.
    supports_one_modality = True

    def __init__(self, noise: float = 0.5) -> None:
        super().__init__()
        self.noise = noise

    def forward(self, step: Step) -> Tensor:
        noisy_inputs = {
            modality: [features + self.noise * torch.randn_like(features) for features in streams]
            for modality, streams in step.batch.inputs.items()
        }
        noisy = step.predict(replace(step.batch, inputs=noisy_inputs))
        distance = (noisy.segment_prob - step.prediction.segment_prob.detach()).square()  # (2, B, T, C)
        return mean_over_segments(distance.mean(-1), step.batch.mask).sum()
