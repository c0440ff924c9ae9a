"""Turning a video's labels into a target for each modality."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.layers import to_modality_pair, to_modality_tensor
from avvp_zoo.models.losses.common import bce
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Targets
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Batch, Clock, DataSpec, Prediction


def apply_modality_labels(targets: Tensor, batch: Batch, modalities: Sequence[str]) -> Tensor:
    """Replace the (2, B, C) targets with the dataset's per-modality labels, as LFAV's authors do.

    Smoothing and denoising approximate such labels, so they apply only to a label that has no modality.
    """
    if batch.modality_labels is None or batch.labels is None:
        return targets
    lacks_modality = batch.labels > batch.modality_labels.amax(0)
    return torch.where(
        lacks_modality, targets, select_modalities(batch.modality_labels, modalities) * batch.labels
    )


@MODELS.register_module()
class SmoothedTargets(Targets):
    """HAN's label smoothing, which turns the video-level labels y into a target for each modality.

        Yᵐ = (1 − εᵐ) y + εᵐ / 2

    Args:
        smoothing: The (audio, visual) amounts of label smoothing, ε.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self, smoothing: Sequence[float] = (0.0, 0.0), data_modalities: tuple[str, ...] = MODALITIES
    ) -> None:
        super().__init__()
        self.smoothing = select_modalities(to_modality_pair("smoothing", smoothing), data_modalities)

    def forward(self, labels: Tensor, unimodal: Prediction | None) -> Tensor:
        smoothing = to_modality_tensor(self.smoothing, labels[None])
        return (1 - smoothing) * labels + smoothing / 2


@MODELS.register_module()
class JoMoLDTargets(SmoothedTargets):
    """JoMoLD's label denoising (Cheng et al., ECCV 2022), which removes labels from the wrong modality.

    The labels are first smoothed, as by `SmoothedTargets`. Among a class's n labelled videos in the batch, a
    video then loses its label in modality m if it is among both the k highest losses of m and the k lowest of
    the other modality, where:

        k = ⌊ρᵐ n⌋

    Losses come from the pass without cross-attention. The noise ratios ρ come from the dataset; with none,
    nothing is removed. With one modality, no label can belong to another, so nothing is removed either.

    Args:
        spec: The data's description, with the noise ratios.
        smoothing: The (audio, visual) amounts of label smoothing, ε.
        start_epoch: The first epoch in which labels are removed. The released code intends a warm-up, but in
            effect starts at full strength in epoch 2.
    """

    replayable = True
    supports_one_modality = True
    ratios: Tensor

    def __init__(self, spec: DataSpec, smoothing: Sequence[float] = (0.0, 0.0), start_epoch: int = 2) -> None:
        super().__init__(smoothing, spec.modalities)
        ratios = torch.zeros(2, len(spec.classes))
        if spec.noise_ratios is not None:
            ratios = torch.tensor(spec.noise_ratios).float()
        self.start_epoch = start_epoch
        self.has_noise = len(spec.modalities) > 1 and bool(ratios.any())
        # A ratio is a fraction stored to six digits: the margin keeps 0.083333 × 12 from flooring to 0.
        self.register_buffer("ratios", rearrange(ratios, "m c -> m 1 c") + 1e-6, persistent=False)

    def needs_unimodal(self, clock: Clock) -> bool:
        return self.has_noise and clock.epoch >= self.start_epoch

    def forward(self, labels: Tensor, unimodal: Prediction | None) -> Tensor:
        targets = super().forward(labels, unimodal)
        if unimodal is None:
            return targets
        is_labelled = labels > 0.5
        n = is_labelled.sum(0)
        k = (self.ratios * n).floor()
        loss = bce(unimodal.modality_prob.detach(), targets).masked_fill(~is_labelled, torch.inf)
        rank = loss.argsort(dim=1, stable=True).argsort(1)  # 0 for the class's lowest loss in the batch
        among_highest = rank >= n - k
        among_lowest_in_other_modality = rank.flip(0) < k
        return targets.masked_fill(is_labelled & among_highest & among_lowest_in_other_modality, 0)
