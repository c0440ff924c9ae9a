"""Modules that create a temporal pyramid, and that reduce one to a single scale."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from avvp_zoo.models.conv_transformer import ConvTransformerBlock, StepMasks
from avvp_zoo.models.slots import Temporal
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams


@MODELS.register_module()
class CrossModalPyramid(Temporal):
    """The UnAV detector's cross-modal pyramid Transformer (Geng et al., CVPR 2023).

    Each scale has one block for each modality, which takes its queries from the other modality:

        aₗ = Block(aₗ₋₁, queries from vₗ₋₁);  vₗ = Block(vₗ₋₁, queries from aₗ₋₁)

    The first scale keeps the length, and each further one halves it. With one modality, the blocks are
    self-attention.

    Shapes: (2, B, T, d) → (2, B, ⌈T / 2ˡ⌉, d) for each scale l.

    Args:
        width: The model's width, d.
        scales: The number of scales.
        heads: The number of attention heads.
        drop_path: The probability of dropping a residual branch for one video.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    provides = ("scales",)
    training_settings = ("drop_path",)

    def __init__(
        self,
        width: int,
        scales: int = 6,
        heads: int = 4,
        drop_path: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        if scales < 1:
            raise ValueError(f"scales must be an integer >= 1, got {scales!r}")
        self.modalities = data_modalities
        strides = [1] + [2] * (scales - 1)
        for modality in data_modalities:
            blocks = (ConvTransformerBlock(width, heads, 4 * width, drop_path, stride) for stride in strides)
            self.add_module(modality, nn.ModuleList(blocks))

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        padded_length = streams.extras.get("padded_length")
        masks = StepMasks.from_mask(streams.mask, padded_length)
        features = list(streams.values.unbind())
        scales = []
        for level, blocks in enumerate(zip(*(getattr(self, modality) for modality in self.modalities))):
            features = [block(x, other, masks) for block, x, other in zip(blocks, features, features[::-1])]
            if level:
                masks = StepMasks.from_mask(masks.is_real[:, ::2], padded_length, 2**level)
            scales.append(torch.stack(features))
        return streams.replace_scales(scales)


@MODELS.register_module()
class ScaleAverage(Temporal):
    """Averages a pyramid's scales at each segment, for a head that reads only one scale.

        outₜ = meanₗ xₗ[⌊t / 2ˡ⌋]

    Shapes: (2, B, ⌈T / 2ˡ⌉, d) for each scale l → (2, B, T, d).
    """

    replayable = True
    supports_one_modality = True

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        segments = torch.arange(streams.mask.shape[1], device=streams.mask.device)
        upsampled = [
            scale.values.index_select(2, segments // 2**level) for level, scale in enumerate(streams.scales)
        ]
        return replace(streams, values=torch.stack(upsampled).mean(0), coarser=())
