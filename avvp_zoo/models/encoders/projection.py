"""Projections of stored features."""

import torch
from einops import reduce
from torch import Tensor, nn

from avvp_zoo.models.kernels import Dropout, Linear, elu
from avvp_zoo.models.layers import Standardise, average_over_frames, check_vectors
from avvp_zoo.models.slots import Encoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec, Streams


class _Projection(nn.Module):
    def __init__(
        self, inputs: list[InputSpec], width: int, standardise: bool, dropout: float, linear: bool
    ) -> None:
        super().__init__()
        check_vectors(inputs)
        self.linear = linear
        self.scalers = nn.ModuleList(Standardise(spec) if standardise else nn.Identity() for spec in inputs)
        self.dropout = Dropout(dropout)
        self.projections = nn.ModuleList(Linear(spec.width, width) for spec in inputs)
        self.fuse = Linear(len(inputs) * width, width) if len(inputs) > 1 else None

    def _apply_activation(self, x: Tensor) -> Tensor:
        return x if self.linear else elu(x)

    def forward(self, inputs: list[Tensor]) -> Tensor:
        projected = []
        for x, scaler, projection in zip(inputs, self.scalers, self.projections):
            if self.linear:
                x = average_over_frames(x)
            x = self.dropout(scaler(x))
            x = self._apply_activation(projection(x))
            if x.ndim == 4:
                x = reduce(x, "b t frames d -> b t d", "sum") / x.shape[2]
            projected.append(x)
        if self.fuse is None:
            return projected[0]
        return self._apply_activation(self.fuse(torch.cat(projected, -1)))


@MODELS.register_module()
class LinearEncoder(Encoder):
    """HAN's encoder, which projects each kind of feature to d and averages it over a segment's frames.

    If a modality has several kinds, one more projection joins them:

        x = W [x₁ ‖ x₂]

    Shapes: (B, T, [frames,] D) → (2, B, T, d).

    Args:
        spec: The data's description, with the widths and statistics of the features.
        width: The model's width, d.
        standardise: Whether to standardise each input feature by its mean and standard deviation on the
            training split.
        dropout: The dropout rate on the input features.
    """

    replayable = True
    supports_one_modality = True
    linear_in_frames = True

    def __init__(self, spec: DataSpec, width: int, standardise: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        projection_args = (width, standardise, dropout, self.linear_in_frames)
        self.modalities = spec.modalities
        for modality in self.modalities:
            self.add_module(modality, _Projection(list(spec.get_inputs(modality).values()), *projection_args))

    def forward(self, batch: Batch) -> Streams:
        return Streams(torch.stack([getattr(self, m)(batch.inputs[m]) for m in self.modalities]), batch.mask)


@MODELS.register_module()
class ELUEncoder(LinearEncoder):
    """CMPAE's encoder: `LinearEncoder` with an ELU after every projection, before frames are averaged.

    Args:
        spec: The data's description, with the widths and statistics of the features.
        width: The model's width, d.
        standardise: Whether to standardise each input feature by its mean and standard deviation on the
            training split.
        dropout: The dropout rate on the input features.
    """

    replayable = True
    supports_one_modality = True
    linear_in_frames = False
