"""The encoder of UWAV (Lai et al., CVPR 2025)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avvp_zoo.models.layers import MLP, Standardise, average_over_frames, check_vectors
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Encoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec, Streams


class _ConcatMLP(nn.Module):
    def __init__(self, inputs: list[InputSpec], hidden: Sequence[int], width: int, standardise: bool) -> None:
        super().__init__()
        check_vectors(inputs)
        self.scalers = nn.ModuleList(Standardise(spec) if standardise else nn.Identity() for spec in inputs)
        self.mlp = MLP([sum(spec.width for spec in inputs), *hidden, width])

    def forward(self, inputs: list[Tensor]) -> Tensor:
        features = [average_over_frames(x) for x in inputs]
        return self.mlp(torch.cat([scaler(x) for scaler, x in zip(self.scalers, features)], -1))


@MODELS.register_module()
class MLPEncoder(Encoder):
    """UWAV's encoder, which passes each modality's features through an MLP.

    Each kind of feature xᵢ is first averaged over a segment's frames.

        x = MLP(x₁ ‖ x₂)

    Shapes: (B, T, [frames,] D) → (2, B, T, d).

    Args:
        spec: The data's description, with the widths and statistics of the features.
        width: The model's width, d.
        audio_hidden: The widths of the audio MLP's hidden layers. With none, the map is linear.
        visual_hidden: The widths of the visual MLP's hidden layers. With none, the map is linear.
        standardise: Whether to standardise each input feature by its mean and standard deviation on the
            training split.
    """

    replayable = True
    supports_one_modality = True
    linear_in_frames = True

    def __init__(
        self,
        spec: DataSpec,
        width: int,
        audio_hidden: Sequence[int] = (),
        visual_hidden: Sequence[int] = (),
        standardise: bool = False,
    ) -> None:
        super().__init__()
        self.modalities = spec.modalities
        for modality, hidden in zip(
            self.modalities, select_modalities((audio_hidden, visual_hidden), self.modalities)
        ):
            self.add_module(
                modality, _ConcatMLP(list(spec.get_inputs(modality).values()), hidden, width, standardise)
            )

    def forward(self, batch: Batch) -> Streams:
        return Streams(torch.stack([getattr(self, m)(batch.inputs[m]) for m in self.modalities]), batch.mask)
