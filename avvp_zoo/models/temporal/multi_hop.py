"""The fixed multi-hop temporal graph, reconstructed from TeMTG (arXiv 2505.02096)."""

from collections.abc import Callable

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from avvp_zoo.models.kernels import elu
from avvp_zoo.models.layers import check_heads, mean_over_time
from avvp_zoo.models.slots import Temporal
from avvp_zoo.models.temporal.graph import HopGraph, apply_gat_conv, compute_edge_mask
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Streams
from avvp_zoo.utils.workarounds import import_geometric_nn


@MODELS.register_module()
class MultiHopGAT(Temporal):
    """Graph attention between nearby segments of each modality, reconstructed from TeMTG.

        segments i and j are linked when |i − j| ≤ K
        x ← x + ELU(LN(GAT(x))), for each layer

    The video's mean node is then added to every node. The input and the output are both (2, B, T, d).

    Args:
        width: The model's width, d.
        max_hop: The maximum hop in segments, K.
        heads: The number of attention heads in each graph layer.
        layers: The number of graph layers.
        dropout: The dropout rate on the attention weights.
        bidirectional: Whether edges run both ways. If False, a segment receives messages only from itself and
            preceding segments.
        norm: Whether to apply the layer norm.
        add_mean: Whether to add the video's mean node to every node.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        width: int,
        max_hop: int = 4,
        heads: int = 4,
        layers: int = 1,
        dropout: float = 0.0,
        bidirectional: bool = True,
        norm: bool = True,
        add_mean: bool = True,
    ) -> None:
        super().__init__()
        check_heads(width, heads)
        self.first_hop = -max_hop if bidirectional else 0
        self.max_hop = max_hop
        self.add_mean = add_mean
        conv = import_geometric_nn().GATConv
        self.convs = nn.ModuleList(
            conv(width, width // heads, heads, dropout=dropout, add_self_loops=False) for _ in range(layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) if norm else nn.Identity() for _ in range(layers))

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        x = rearrange(streams.values, "m b t d -> (m b) t d")
        mask = repeat(streams.mask, "b t -> (m b) t", m=len(streams.values))
        hops = torch.arange(self.first_hop, self.max_hop + 1, device=x.device)
        graph = HopGraph(hops, compute_edge_mask(mask, hops))
        for conv, norm in zip(self.convs, self.norms):
            x = x + elu(norm(apply_gat_conv(conv, x, graph)))
        if self.add_mean:
            x = x + rearrange(mean_over_time(x, mask), "n d -> n 1 d")
        return streams.replace(rearrange(x, "(m b) t d -> m b t d", m=len(streams.values)))
