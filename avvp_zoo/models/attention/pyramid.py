"""MM-Pyramid (Yu et al., ACM MM 2022), in the form that LEAP's code uses."""

from collections.abc import Callable
from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.slots import Attention
from avvp_zoo.models.transformer import QueryLayer
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Attended, Streams


class _ModalityLevel(nn.Module):
    """One modality's unshared weights at one level."""

    def __init__(self, width: int, reach: int, layer: Callable[[], QueryLayer], path_count: int) -> None:
        super().__init__()
        self.reach = reach
        self.within = layer()
        self.gates = Linear(path_count * width, path_count * width)  # W₁ and W₂
        self.conv3 = Linear(3 * width, width)  # over the three taps side by side
        self.conv1 = Linear(width, width)

    def forward(self, x: Tensor, c: Tensor | None, mask: Tensor) -> Tensor:
        s = self.within(x, x, mask, self.reach)
        if c is None:
            u = self.gates(s).sigmoid() * s
        else:
            gate_s, gate_c = self.gates(torch.cat([s, c], -1)).sigmoid().chunk(2, -1)
            u = gate_s * s + gate_c * c
        u = u * rearrange(mask, "b t -> b t 1")
        padded = F.pad(u, (0, 0, self.reach, self.reach))
        taps = torch.cat([padded[:, : u.shape[1]], u, padded[:, 2 * self.reach :]], -1)
        return F.relu(u + self.conv1(F.relu(self.conv3(taps))))


@MODELS.register_module()
class MMPyramid(Attention):
    """MM-Pyramid, as LEAP uses it: attention and convolution over windows of several sizes.

    At level i, attention and a dilated convolution reach 2ⁱ segments on each side. `Layer(queries, keys)` is
    a pre-norm transformer layer.

        s = Layer(x, x);  c = Layer(x, other), shared by the modalities
        u = σ(W₁ [s ‖ c]) s + σ(W₂ [s ‖ c]) c;  next x = ReLU(u + Conv₁(ReLU(Conv₃(u))))
        z = Layer across a segment's levels;  out = Σᵢ σ(wᵀzᵢ) zᵢ

    The input and the output are both (2, B, T, d). With one modality there is no c, so u = σ(W₁ s) s.

    Args:
        width: The model's width, d.
        levels: The number of levels in the pyramid.
        heads: The number of heads in each attention layer.
        dropout: The dropout rate on each layer's two residual branches, and inside its feed-forward network.
        attention_dropout: The dropout rate on the attention weights.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    training_settings = ("dropout", "attention_dropout")

    def __init__(
        self,
        width: int,
        levels: int = 4,
        heads: int = 8,
        dropout: float = 0.2,
        attention_dropout: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        layer = partial(QueryLayer, width, heads, dropout, attention_dropout)
        self.modalities = data_modalities
        path_count = len(data_modalities)
        self.across = nn.ModuleList(layer() for _ in range(levels)) if path_count > 1 else None
        for modality in data_modalities:
            self.add_module(
                modality, nn.ModuleList(_ModalityLevel(width, 2**i, layer, path_count) for i in range(levels))
            )
        self.between_levels = nn.ModuleList(layer() for _ in data_modalities)
        self.selectors = nn.ModuleList(Linear(width, 1) for _ in data_modalities)

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        x = streams.values
        mask = streams.mask
        levels = []
        for i, modality_levels in enumerate(zip(*(getattr(self, m) for m in self.modalities))):
            c = [None] if self.across is None else self.across[i](x, x.flip(0), mask, 2**i)
            x = torch.stack([level(*inputs, mask) for level, *inputs in zip(modality_levels, x, c)])
            levels.append(x)

        level_features = rearrange(levels, "level m b t d -> m (b t) level d")
        level_mask = mask.new_ones(level_features.shape[1:3])
        outputs = []
        for modality_features, layer, selector in zip(level_features, self.between_levels, self.selectors):
            z = layer(modality_features, modality_features, level_mask)
            outputs.append((selector(z).sigmoid() * z).sum(1))
        return Attended(streams.replace(rearrange(outputs, "m (b t) d -> m b t d", b=mask.shape[0])))
