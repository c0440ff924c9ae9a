"""Pre-norm transformer layers, for (..., B, T, d) inputs and a (B, keys) mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout
from avvp_zoo.models.layers import MLP
from avvp_zoo.models.multihead import MultiheadAttention


class QueryLayer(nn.Module):
    """The layer of MM-Pyramid and LEAP: q′ = q + Drop(MHA(LN(q), k)); out = q′ + Drop(FFN(LN(q′))).

    Args:
        width: d.
        heads: The number of attention heads.
        dropout: The dropout rate on both residual branches, and inside the FFN.
        attention_dropout: The dropout rate on the attention weights.
    """

    def __init__(self, width: int, heads: int, dropout: float, attention_dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = MultiheadAttention(width, heads, attention_dropout)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP([width, width, width], dropout=dropout)
        self.dropout = Dropout(dropout)

    def attend(self, q: Tensor, k: Tensor, mask: Tensor, reach: int | None = None) -> Tensor:
        return q + self.dropout(self.attention(self.norm1(q), k, mask, reach))

    def apply_feed_forward(self, q_prime: Tensor) -> Tensor:
        return q_prime + self.dropout(self.mlp(self.norm2(q_prime)))

    def forward(self, q: Tensor, k: Tensor, mask: Tensor, reach: int | None = None) -> Tensor:
        return self.apply_feed_forward(self.attend(q, k, mask, reach))


class Block(nn.Module):
    """ViT's block: h = x + DropPath(MHA(LN(x))); out = h + DropPath(MLP(LN(h))).

    The MLP has a GELU and 4d hidden units.

    Args:
        width: d.
        heads: The number of attention heads.
        stochastic_depth: The probability that DropPath drops a residual branch for a video.
    """

    def __init__(self, width: int, heads: int, stochastic_depth: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = MultiheadAttention(width, heads, 0.0)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP([width, 4 * width, width], F.gelu)
        self.stochastic_depth = stochastic_depth

    def _drop_path(self, branch: Tensor) -> Tensor:
        if not self.training:
            return branch
        return branch * F.dropout(torch.ones_like(branch[..., :1, :1]), self.stochastic_depth)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normed = self.norm1(x)
        h = x + self._drop_path(self.attention(normed, normed, mask))
        return h + self._drop_path(self.mlp(self.norm2(h)))
