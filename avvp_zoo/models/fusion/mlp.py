"""Text fusion by an MLP, from TeMTG (arXiv 2505.02096)."""

import torch
from torch import nn

from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.slots import Fusion
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams


@MODELS.register_module()
class MLPFusion(Fusion):
    """TeMTG's text fusion, which passes each segment's features f and text e through an MLP.

        out = LN(W₂ Drop(ReLU(W₁ [f ‖ e])))

    Each modality has its own weights. The input and the output are both (2, B, T, d).

    Args:
        width: The model's width, d.
        hidden: The MLP's hidden width. The default is d.
        dropout: The dropout rate after the ReLU.
        norm: Whether to apply the layer norm.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    needs_text = True

    def __init__(
        self,
        width: int,
        hidden: int | None = None,
        dropout: float = 0.1,
        norm: bool = True,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(
            nn.Sequential(
                Linear(2 * width, hidden or width),
                nn.ReLU(),
                Dropout(dropout),
                Linear(hidden or width, width),
                nn.LayerNorm(width) if norm else nn.Identity(),
            )
            for _ in data_modalities
        )

    def forward(self, streams: Streams, text: Streams | None) -> Streams:
        assert text is not None
        concatenated = torch.cat([streams.values, text.values], -1)
        return streams.replace(torch.stack([mlp(x) for mlp, x in zip(self.mlps, concatenated)]))
