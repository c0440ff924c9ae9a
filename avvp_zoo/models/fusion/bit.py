"""Bi-directional text fusion, from TEn-CATS (arXiv 2509.04086)."""

from torch import nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.layers import softmax_over_time
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.models.slots import Fusion
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Streams

_INITIAL_TEXT_SCALE = 0.01


@MODELS.register_module()
class BiT(Fusion):
    """TEn-CATS's bi-directional text fusion, in which features and text attend to each other.

    The features F, the text E and the output are all (2, B, T, d). The modalities share its weights.

        F′ = LN(F + Drop(MHA(F, E)));  E′ = LN(E + Drop(MHA(E, F)))      Eq. 1, 2
        α = softmaxₜ(wᵀF′ₜ);  g = Σₜ αₜ F′ₜ                              Eq. 3, 4
        outₜ = MLP(E′ₜ ‖ g) [+ F′ₜ]

    Args:
        width: The model's width, d.
        heads: The number of heads in both attention layers.
        dropout: The dropout rate on both attention layers' weights and outputs.
        residual: Whether to add F′ to the output. Without it, as the paper is printed, segments with the same
            text get the same output.
        reach: The number of segments on each side that the attention spans. With None it spans the whole
            video, as in the paper.
        summary: Whether to use the video's summary g. It is the same for every segment, so it says nothing
            about when an event happens.
    """

    replayable = True
    supports_one_modality = True
    needs_text = True

    def __init__(
        self,
        width: int,
        heads: int = 1,
        dropout: float = 0.1,
        residual: bool = True,
        reach: int | None = None,
        summary: bool = True,
    ) -> None:
        super().__init__()
        self.feature_attention = MultiheadAttention(width, heads, dropout)
        self.text_attention = MultiheadAttention(width, heads, dropout)
        self.feature_norm = nn.LayerNorm(width)
        self.text_norm = nn.LayerNorm(width)
        self.pool = Linear(width, 1, bias=False) if summary else None
        # The MLP's first layer in two halves, so that g is projected once for each video.
        self.from_text = Linear(width, width)
        self.from_summary = Linear(width, width, bias=False) if summary else None
        self.output = Linear(width, width)
        self.dropout = Dropout(dropout)
        self.residual = residual
        self.reach = reach
        if residual:
            # The text starts as a small residual. At full scale it would dominate low-norm features (CLIP).
            for parameter in [*self.feature_attention.out_proj.parameters(), *self.output.parameters()]:
                parameter.data *= _INITIAL_TEXT_SCALE

    def forward(self, streams: Streams, text: Streams | None) -> Streams:
        assert text is not None
        f = streams.values
        e = text.values
        mask = streams.mask
        f_prime = self.feature_norm(f + self.dropout(self.feature_attention(f, e, mask, self.reach)))  # Eq. 1
        e_prime = self.text_norm(e + self.dropout(self.text_attention(e, f, mask, self.reach)))  # Eq. 2
        hidden = self.from_text(e_prime)
        if self.pool is not None and self.from_summary is not None:
            alpha = softmax_over_time(self.pool(f_prime), mask)  # Eq. 3
            g = alpha.mT @ f_prime  # Eq. 4
            hidden = hidden + self.from_summary(g)
        fused = self.output(F.relu(hidden))
        if self.residual:
            fused = fused + f_prime
        return streams.replace(fused)
