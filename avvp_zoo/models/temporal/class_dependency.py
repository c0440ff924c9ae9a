"""The temporal dependency block of the UnAV detector (Geng et al., CVPR 2023)."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.conv_transformer import (
    ConvTransformerBlock,
    StepMasks,
    TemporalConv,
    apply_to_real_steps,
    build_scale_masks,
    can_skip_padding,
    concatenate_masks,
    concatenate_scales,
)
from avvp_zoo.models.slots import Temporal
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams

_CHUNK_VALUES = 1 << 19  # A block's intermediate tensors then stay in the CPU's cache.


def _attend_in_chunks(block: ConvTransformerBlock, x: Tensor, masks: StepMasks) -> Tensor:
    """Apply self-attention to (N, T, d) sequences. A CPU takes a few at a time, cut to their longest."""
    if not can_skip_padding(x) or x.numel() <= _CHUNK_VALUES:
        return block(x, x, masks)
    chunk_size = max(1, _CHUNK_VALUES // x[0].numel())
    outputs = []
    for chunk, *chunk_masks in zip(*(tensor.split(chunk_size) for tensor in (x, *masks))):
        length = int(StepMasks(*chunk_masks).is_real.sum(1).max())
        unpadded = chunk[:, :length]
        output = block(unpadded, unpadded, StepMasks(*(mask[:, :length] for mask in chunk_masks)))
        outputs.append(F.pad(output, (0, 0, 0, x.shape[1] - length)) if length < x.shape[1] else output)
    return torch.cat(outputs)


@MODELS.register_module()
class ClassDependency(Temporal):
    """The UnAV detector's dependency block, which relates events over time and across classes.

        z = ReLU(conv(v ‖ a)), with `class_width` channels for each class
        v ‖ a ← conv(Block(z along time) + Block(z along classes))

    All scales share the weights. The second block convolves along the classes, so their order matters.

    The input and the output are both (2, B, ⌈T / 2ˡ⌉, d) for each scale l.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        class_width: The width of each class's features.
        drop_path: The probability of dropping a residual branch for one sequence.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    class_major = ("expand.weight",)
    training_settings = ("drop_path",)

    def __init__(
        self,
        width: int,
        num_classes: int,
        class_width: int = 128,
        drop_path: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        joint_width = len(data_modalities) * width
        self.expand = TemporalConv(joint_width, num_classes * class_width)
        self.time_block = ConvTransformerBlock(class_width, 1, class_width, drop_path)
        self.class_block = ConvTransformerBlock(class_width, 1, class_width, drop_path)
        self.squeeze = TemporalConv(num_classes * class_width, joint_width)

    def _attend_over_time(self, z: Tensor, masks: StepMasks) -> Tensor:
        sequences = z.transpose(1, 2).flatten(0, 1)
        masks = masks.map(lambda mask: mask[:, None].expand(-1, self.num_classes, -1).flatten(0, 1))
        output = _attend_in_chunks(self.time_block, sequences, masks)
        return output.unflatten(0, (-1, self.num_classes)).transpose(1, 2)

    def _attend_over_classes(self, z: Tensor) -> Tensor:
        sequences = z.flatten(0, -3)
        masks = StepMasks.from_mask(torch.ones_like(sequences[..., 0], dtype=torch.bool))
        return _attend_in_chunks(self.class_block, sequences, masks).view(z.shape)

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        scale_masks = build_scale_masks(streams)
        masks = concatenate_masks(scale_masks)
        lengths = [scale.mask.shape[1] for scale in streams.scales]
        z = self.expand(concatenate_scales(streams), masks).relu().unflatten(-1, (self.num_classes, -1))
        over_time = torch.cat(list(map(self._attend_over_time, z.split(lengths, 1), scale_masks)), 1)
        z = over_time + apply_to_real_steps(self._attend_over_classes, z, masks.is_real)
        joint = self.squeeze(z.flatten(2), masks)
        values = rearrange(joint, "b t (m d) -> m b t d", m=len(streams.values)).flip(0)
        return streams.replace_scales(values.split(lengths, 2))
