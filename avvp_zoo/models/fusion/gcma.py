"""Gated cross-modal attention, reconstructed for FC2."""

import torch
from torch import nn

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.models.slots import Fusion
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams


@MODELS.register_module()
class GCMA(Fusion):
    """Gated cross-modal attention, reconstructed for FC2, which adds cues from the other modality.

        c = MHA(x, other modality)
        out = LN(x + σ(W [x ‖ c]) ⊙ c)

    It uses no text. The input and the output are both (2, B, T, d). With one modality, out = LN(x).

    Args:
        width: The model's width, d.
        heads: The number of attention heads.
        dropout: The dropout rate on the attention weights.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self, width: int, heads: int = 4, dropout: float = 0.1, data_modalities: tuple[str, ...] = MODALITIES
    ) -> None:
        super().__init__()
        self.is_cross_modal = len(data_modalities) > 1
        if self.is_cross_modal:
            self.attention = MultiheadAttention(width, heads, dropout)
            self.gate = Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, streams: Streams, text: Streams | None) -> Streams:
        x = streams.values
        if not self.is_cross_modal:
            return streams.replace(self.norm(x))
        cross_modal = self.attention.attend_to_other_modality(x, streams.mask)
        gate = self.gate(torch.cat([x, cross_modal], -1)).sigmoid()
        return streams.replace(self.norm(x + gate * cross_modal))
