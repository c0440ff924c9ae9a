"""A transformer for each modality, as in UWAV's teacher (Lai et al., CVPR 2025)."""

from copy import deepcopy

import torch
from torch import nn

from avvp_zoo.models.attention.han import SelfAttentionLayer
from avvp_zoo.models.slots import Attention
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Attended, Streams


@MODELS.register_module()
class UnimodalTransformer(Attention):
    """A separate transformer for each modality, as in UWAV's teacher.

    Its layers are post-norm self-attention layers, and the modalities share nothing. The input and the output
    are both (2, B, T, d).

    Args:
        width: The model's width, d.
        layers: The number of layers for each modality. They start from the same weights.
        heads: The number of heads in each attention layer.
        feed_forward: The hidden width of each layer's feed-forward network. The default is d.
        dropout: The dropout rate throughout each layer, including on the attention weights.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        width: int,
        layers: int = 1,
        heads: int = 1,
        feed_forward: int | None = None,
        dropout: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.stacks = nn.ModuleList()
        for _ in data_modalities:
            layer = SelfAttentionLayer(width, heads, feed_forward, dropout)
            self.stacks.append(nn.ModuleList(deepcopy(layer) for _ in range(layers)))

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        outputs = []
        for x, stack in zip(streams.values, self.stacks):
            for layer in stack.children():
                x = layer(x, streams.mask)
            outputs.append(x)
        return Attended(streams.replace(torch.stack(outputs)))
