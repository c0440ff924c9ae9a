"""Class-aware feature decoupling, from MM-CSE (Zhao et al., AAAI 2025)."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.class_wise import ClassWiseLinear
from avvp_zoo.models.kernels import Dropout, Linear, linear
from avvp_zoo.models.layers import MLP
from avvp_zoo.models.slots import Fusion
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams


class _Splitter(nn.Module):
    def __init__(self, width: int, num_classes: int, class_width: int, dropout: float, deep: bool) -> None:
        super().__init__()
        self.class_width = class_width
        self.split = Linear(width, (num_classes + 1) * class_width)
        self.second = ClassWiseLinear(num_classes + 1, class_width, class_width) if deep else None
        self.gate = MLP([width, class_width, 1], dropout=dropout)
        self.fuse = Linear(2 * class_width, class_width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = F.relu(x)
        splits = rearrange(F.relu(self.split(x)), "b t (c k) -> b t c k", k=self.class_width)
        if self.second is not None:
            splits = F.relu(self.second(self.dropout(splits)))
        class_features, background = splits.split([splits.shape[2] - 1, 1], 2)
        gamma = rearrange(self.gate(x).sigmoid(), "b t 1 -> b t 1 1")
        # In two halves, so that the background is projected once for each segment.
        w_class, w_background = self.fuse.weight.chunk(2, 1)
        fused = linear(gamma * class_features, w_class) + linear(
            (1 - gamma) * background, w_background, self.fuse.bias
        )
        return F.relu(fused), splits


@MODELS.register_module()
class ClassDecoupling(Fusion):
    """MM-CSE's decoupling, which splits each segment into a feature for each class and a background one.

        sᶜ = MLPᶜ(ReLU(x));  γ = σ(MLP(ReLU(x)));  hᶜ = ReLU(W [γ sᶜ ‖ (1 − γ) s^background])

    The segment's own feature x passes through unchanged. The extras are `per_class` (2, B, T, C, k), which is
    h, and `splits` (2, B, T, C + 1, k), which is s with the background last.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        class_width: The width of each class's feature, k.
        dropout: The dropout rate inside the gate γ and the visual MLPs. The audio ones have a single layer,
            and no dropout.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    provides = ("per_class", "splits")

    def __init__(
        self,
        width: int,
        num_classes: int,
        class_width: int = 128,
        dropout: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.modalities = data_modalities
        for modality in data_modalities:
            self.add_module(
                modality, _Splitter(width, num_classes, class_width, dropout, deep=modality == "visual")
            )

    def forward(self, streams: Streams, text: Streams | None) -> Streams:
        per_class, splits = zip(*(getattr(self, m)(streams.values[i]) for i, m in enumerate(self.modalities)))
        return streams.replace(streams.values, per_class=torch.stack(per_class), splits=torch.stack(splits))
