"""Graphs over segments, and torch-geometric's layers applied to them.

A short video's graph is faster as a (T, T) matrix than as a list of edges. The dense forms here use the
layer's own parameters and give its result.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.kernels import dropout, is_exporting, linear
from avvp_zoo.models.layers import merge_heads, run_checkpointed, split_heads
from avvp_zoo.structures import MAX_CUDA_GRAPH_SEGMENTS

# An edge list depends on the data, so a longer graph is also never captured in a CUDA graph.
MAX_DENSE_GRAPH_LENGTH = MAX_CUDA_GRAPH_SEGMENTS


@dataclass
class HopGraph:
    """N videos' graphs. Entry (n, t, k) is the edge between segment t and segment t + hops[k]."""

    hops: Tensor  # (K,)
    edge_mask: Tensor  # (N, T, K) bool, False where the far end lies outside the video
    weight: Tensor | None = None  # (N, T, K)
    sends_along_hop: bool = True

    @property
    def is_dense(self) -> bool:
        return is_exporting() or self.edge_mask.shape[1] <= MAX_DENSE_GRAPH_LENGTH

    @cached_property
    def edges(self) -> tuple[Tensor, Tensor | None]:
        """Return the (2, E) senders and receivers, and the (E, 1) weights."""
        video, segment, k = self.edge_mask.nonzero().T
        near = video * self.edge_mask.shape[1] + segment
        edge_index = torch.stack([near, near + self.hops[k]])
        weight = None if self.weight is None else self.weight[video, segment, k, None]
        return edge_index if self.sends_along_hop else edge_index.flip(0), weight

    def _to_dense_matrix(self, values: Tensor) -> Tensor:
        """Return (N, 1, sender, receiver)."""
        video_count, length, _ = values.shape
        far = _compute_far_indices(length, self.hops).clamp(0, length - 1)
        matrix = values.new_zeros(video_count, length, length).scatter_add(2, far.expand_as(values), values)
        return rearrange(
            matrix, "n near far -> n 1 near far" if self.sends_along_hop else "n near far -> n 1 far near"
        )

    @cached_property
    def non_edge_mask(self) -> Tensor:
        return self._to_dense_matrix(self.edge_mask.float()) == 0

    @cached_property
    def weight_matrix(self) -> Tensor:
        assert self.weight is not None
        return self._to_dense_matrix(self.weight * self.edge_mask)


def _compute_far_indices(length: int, hops: Tensor) -> Tensor:
    return rearrange(torch.arange(length, device=hops.device), "t -> t 1") + hops


def compute_edge_mask(mask: Tensor, hops: Tensor) -> Tensor:
    """Return (B, T, K): whether both ends of a hop are unpadded. Every segment may link to itself."""
    far = _compute_far_indices(mask.shape[1], hops)
    lengths = rearrange(mask.sum(1), "b -> b 1 1")
    is_within_video = rearrange(mask, "b t -> b t 1") & (far >= 0) & (far < lengths)
    return is_within_video | (hops == 0)


def _apply_on_edge_list(conv: Any, x: Tensor, *edges: Tensor | None) -> Tensor:
    nodes = rearrange(x, "n t d -> (n t) d")
    return rearrange(run_checkpointed(conv, nodes, *edges), "(n t) d -> n t d", n=len(x)).to(x.dtype)


def apply_transformer_conv(conv: Any, x: Tensor, graph: HopGraph) -> Tensor:
    """Apply a `TransformerConv` with one-dimensional edge attributes to (N, T, d)."""
    return (
        _apply_dense_transformer_conv(conv, x, graph)
        if graph.is_dense
        else _apply_on_edge_list(conv, x, *graph.edges)
    )


def apply_gat_conv(conv: Any, x: Tensor, graph: HopGraph) -> Tensor:
    """Apply a `GATConv` to (N, T, d)."""
    return (
        _apply_dense_gat_conv(conv, x, graph)
        if graph.is_dense
        else _apply_on_edge_list(conv, x, graph.edges[0])
    )


def _compute_attention_weights(conv: Any, scores: Tensor, graph: HopGraph) -> Tensor:
    """Each receiver's weights over its senders sum to 1."""
    weights = scores.masked_fill(graph.non_edge_mask, -torch.inf).softmax(-2)
    return dropout(weights, conv.dropout, conv.training)


def _apply_dense_transformer_conv(conv: Any, x: Tensor, graph: HopGraph) -> Tensor:
    def project_heads(layer: Any) -> Tensor:
        return split_heads(linear(x, layer.weight, layer.bias), conv.heads).contiguous()

    query = project_heads(conv.lin_query)
    key = project_heads(conv.lin_key)
    value = project_heads(conv.lin_value)
    # The layer adds weight · e to both key and value, where e is one learned vector for each head.
    edge = rearrange(conv.lin_edge.weight, "(h d) 1 -> h 1 d", h=conv.heads)
    edge = edge.to(query.dtype).expand(x.shape[0], -1, -1, -1)
    scores = key @ query.mT + (edge @ query.mT) * graph.weight_matrix
    attention = _compute_attention_weights(conv, scores * conv.out_channels**-0.5, graph)
    attended_edge_weight = (attention * graph.weight_matrix).sum(-2, keepdim=True)
    mixed = torch.cat([attention, attended_edge_weight], -2).mT @ torch.cat([value, edge], -2)
    return merge_heads(mixed) + linear(x, conv.lin_skip.weight, conv.lin_skip.bias)


def _apply_dense_gat_conv(conv: Any, x: Tensor, graph: HopGraph) -> Tensor:
    value = split_heads(linear(x, conv.lin.weight), conv.heads).contiguous()
    attention_vectors = torch.stack([conv.att_src[0], conv.att_dst[0]], -1)
    sender_score, receiver_score = (value @ attention_vectors).float().chunk(2, -1)
    scores = F.leaky_relu(sender_score + receiver_score.mT, conv.negative_slope)
    attention = _compute_attention_weights(conv, scores, graph)
    return merge_heads(attention.mT @ value) + conv.bias.to(value.dtype)
