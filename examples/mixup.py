"""A loss that calls its branch's head. Train it with `avvp train examples/mixup_demo.py`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo import MODELS
from avvp_zoo.models import Loss
from avvp_zoo.structures import Step, Streams


@MODELS.register_module()
class MixupLoss(Loss):
    """BCE(head(λ hᵢ + (1 − λ) hⱼ), λ Yᵢ + (1 − λ) Yⱼ), where j is the batch's next video and λ is uniform."""

    replayable = True  # Its random numbers are drawn on the device.
    supports_one_modality = True

    def forward(self, step: Step) -> Tensor:
        features = step.prediction.features
        mask = step.batch.mask
        assert features is not None
        mix_weight = torch.rand(len(mask), 1, device=mask.device)  # λ, for each video
        mixed = mix_weight[..., None] * features + (1 - mix_weight[..., None]) * features.roll(1, dims=1)
        targets = mix_weight * step.targets + (1 - mix_weight) * step.targets.roll(1, dims=1)
        common_mask = mask & mask.roll(1, dims=0)
        prediction = step.head(Streams(mixed, common_mask))
        return F.binary_cross_entropy(prediction.modality_prob.clamp(0, 1), targets)
