"""The encoder of the UnAV detector (Geng et al., CVPR 2023)."""

import torch
from torch import Tensor, nn

from avvp_zoo.models.conv_transformer import ConvStack, ConvTransformerBlock, StepMasks
from avvp_zoo.models.kernels import Dropout
from avvp_zoo.models.layers import Standardise, average_over_frames, check_vectors
from avvp_zoo.models.slots import Encoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec, Streams

_POSITION_BASE = 10_000
_PADDING_MULTIPLE = 32  # the stride of the paper's coarsest scale


def _build_position_table(length: int, width: int) -> Tensor:
    channels = torch.arange(width, dtype=torch.float64)
    angles = torch.arange(length)[:, None] / _POSITION_BASE ** ((channels - channels % 2) / width)
    return (torch.where(channels % 2 == 0, angles.sin(), angles.cos()) / width**0.5).float()


class _ModalityEncoder(nn.Module):
    def __init__(
        self, inputs: list[InputSpec], width: int, standardise: bool, blocks: list[ConvTransformerBlock]
    ) -> None:
        super().__init__()
        check_vectors(inputs)
        self.scalers = nn.ModuleList(Standardise(spec) if standardise else nn.Identity() for spec in inputs)
        self.embedding = ConvStack([sum(spec.width for spec in inputs), width, width])
        self.blocks = nn.ModuleList(blocks)

    def forward(
        self, inputs: list[Tensor], dropout: nn.Module, positions: Tensor, masks: StepMasks
    ) -> Tensor:
        x = torch.cat([scaler(average_over_frames(x)) for scaler, x in zip(self.scalers, inputs)], -1)
        x, padding_value = self.embedding(dropout(x), masks)
        x = x + positions
        for block in self.blocks:
            x = block(x, x, masks, padding_value)
            padding_value = None
        return x


@MODELS.register_module()
class ConvTransformerEncoder(Encoder):
    """The UnAV detector's encoder, with two convolutions and self-attention for each modality.

        x = ReLU(LN(conv(ReLU(LN(conv(x₁ ‖ x₂)))))) + sinusoidal positions / √d
        x ← Block(x, x), for each layer

    The modalities share no weights. The extra `padded_length` is the (B,) length to which the authors' code
    would pad each video alone: `positions`, or the next multiple of 32 for a longer video. The positions are
    interpolated to that length.

    Shapes: (B, T, [frames,] D) → (2, B, T, d).

    Args:
        spec: The data's description, with the widths and statistics of the features.
        width: The model's width, d.
        layers: The number of self-attention blocks for each modality.
        heads: The number of attention heads.
        positions: The number of position embeddings, which should be the longest training crop.
        drop_path: The probability of dropping a residual branch for one video.
        standardise: Whether to standardise each input feature by its mean and standard deviation on the
            training split.
        dropout: The dropout rate on the input features. The paper has none.
    """

    replayable = True
    supports_one_modality = True
    linear_in_frames = True
    provides = ("padded_length",)
    training_settings = ("drop_path", "dropout")
    position_table: Tensor

    def __init__(
        self,
        spec: DataSpec,
        width: int,
        layers: int = 2,
        heads: int = 4,
        positions: int = 224,
        drop_path: float = 0.1,
        standardise: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if positions < 1:
            raise ValueError(f"positions must be an integer >= 1, got {positions!r}")
        self.modalities = spec.modalities
        self.dropout = Dropout(dropout)
        self.register_buffer("position_table", _build_position_table(positions, width), persistent=False)
        for modality in self.modalities:
            blocks = [ConvTransformerBlock(width, heads, 4 * width, drop_path) for _ in range(layers)]
            inputs = list(spec.get_inputs(modality).values())
            self.add_module(modality, _ModalityEncoder(inputs, width, standardise, blocks))

    def _interpolate_positions(self, length: int, padded_length: Tensor) -> Tensor:
        """Return the first `length` rows of the table, resized linearly to each video's `padded_length`."""
        table = self.position_table
        centres = torch.arange(length, device=table.device) + 0.5
        source = (centres * len(table) / padded_length[:, None] - 0.5).clamp(0, len(table) - 1)
        lower = table[source.floor().long()]
        return lower + (source - source.floor())[..., None] * (table[source.ceil().long()] - lower)

    def forward(self, batch: Batch) -> Streams:
        lengths = batch.mask.sum(1)
        position_count = len(self.position_table)
        rounded_lengths = (lengths + _PADDING_MULTIPLE - 1) // _PADDING_MULTIPLE * _PADDING_MULTIPLE
        padded_length = torch.where(lengths > position_count, rounded_lengths, position_count)
        positions = self._interpolate_positions(batch.mask.shape[1], padded_length)
        masks = StepMasks.from_mask(batch.mask, padded_length)
        values = [getattr(self, m)(batch.inputs[m], self.dropout, positions, masks) for m in self.modalities]
        return Streams(torch.stack(values), batch.mask, {"padded_length": padded_length})
