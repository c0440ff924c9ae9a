"""Multi-head attention for (..., B, T, d) inputs. Each fast path is tested against torch's layer."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

import avvp_zoo.models.layers as layers
from avvp_zoo.models.kernels import dropout, is_exporting, is_tracing, linear, pad_to_vector_length
from avvp_zoo.models.layers import apply_in_time_blocks, check_heads, merge_heads, prepend_tokens, split_heads


class MultiheadAttention(nn.MultiheadAttention):
    """Wₒ softmax(Q Kᵀ / √(d / heads)) V, with torch's parameters and fewer copies.

    Args:
        width: d.
        heads: The number of heads.
        dropout: The dropout rate on the attention weights.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        check_heads(width, heads)
        super().__init__(width, heads, dropout)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor, reach: int | None = None) -> Tensor:  # type: ignore[override]
        """Attend from `x` to the unpadded segments of `context`, or to those within `reach` of each query."""
        if reach is None and self._should_fuse_projections(x.numel()):
            query, value = self._project_with_fused_weights(x, context)
            return self._attend_with_fused_weights(query, context, value, mask)
        query, key, value = self._project_inputs(x, context)
        return self._project_output(self._attend(query, key, value, mask, reach))

    def attend_with_weights(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Attend to all of a short `context`. Also return the (..., heads, queries, keys) weights."""
        query, key, value = (self._split_heads(tensor) for tensor in self._project_inputs(x, context))
        dropout_rate = self.dropout if self.training else 0
        attended, weights = _compute_attention(query, key, value, None, dropout_rate)
        return self._project_output(merge_heads(attended)), weights

    def compute_mean_scores(self, x: Tensor, context: Tensor) -> Tensor:
        """Return the (..., queries, keys) scaled products before the softmax, averaged over the heads."""
        w_query, w_key, _ = self.in_proj_weight.chunk(3)
        b_query, b_key, _ = self.in_proj_bias.chunk(3)
        summed_scores = linear(x, w_query, b_query) @ linear(context, w_key, b_key).mT
        return summed_scores / (self.num_heads * self.head_dim**0.5)

    def _project_inputs(self, x: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        if context is x:
            return linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        sizes = [self.embed_dim, 2 * self.embed_dim]
        w_query, w_key_value = self.in_proj_weight.split(sizes)
        b_query, b_key_value = self.in_proj_bias.split(sizes)
        return linear(x, w_query, b_query), *linear(context, w_key_value, b_key_value).chunk(2, -1)

    def _project_output(self, attended: Tensor) -> Tensor:
        return linear(attended, self.out_proj.weight, self.out_proj.bias)

    def _split_heads(self, x: Tensor) -> Tensor:
        # A CPU's product would otherwise copy the heads itself, more slowly and again for the backward pass.
        heads = split_heads(x, self.num_heads)
        return heads.contiguous() if x.is_cpu else heads

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, reach: int | None = None
    ) -> Tensor:
        query = self._split_heads(query)
        key = self._split_heads(key)
        value = self._split_heads(value)
        dropout_rate = self.dropout if self.training else 0
        # A CPU's fused kernel is slower on short videos, and has no dropout and, in torch 2.11, no FLOP
        # formula.
        use_explicit_kernel = is_exporting() or (
            query.is_cpu and (dropout_rate or mask.shape[1] <= layers.MAX_UNBLOCKED_LENGTH or is_tracing())
        )
        if use_explicit_kernel or reach is not None:
            return merge_heads(_attend_explicitly(query, key, value, mask, dropout_rate, reach))
        return merge_heads(_attend_with_sdpa(query, key, value, mask, dropout_rate))

    # Fast paths

    def _should_fuse_projections(self, element_count: int) -> bool:
        """Return whether the input is large enough to amortise the two (d, d) products of weight fusion."""
        return self.num_heads == 1 and not is_exporting() and element_count > 2 * self.embed_dim**2

    def _project_with_fused_weights(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return queries for the unprojected context, and values that are already projected to the output.

        With one head, Wq and Wk act only as their product, and so do Wv and Wo; the key bias cancels in the
        softmax. Multiplying the weights first halves the work.
        """
        w_query, w_key, w_value = self.in_proj_weight.chunk(3)
        b_query, _, b_value = self.in_proj_bias.chunk(3)
        w_out = self.out_proj.weight
        query = linear(x, linear(w_key.T, w_query.T), b_query @ w_key)
        value = linear(context, linear(w_out, w_value.T), w_out @ b_value)
        return query, value

    def _attend_with_fused_weights(
        self, query: Tensor, context: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        return self._attend(query, context, value, mask) + self.out_proj.bias.to(value.dtype)

    def attend_to_other_modality(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return `self(x, x.flip(0), mask)` for (2, B, T, d), from one projection where that is faster."""
        if self._should_fuse_projections(x.numel()):
            return self(x, x.flip(0), mask)
        query, key, value = self._project_inputs(x, x)
        return self._project_output(self._attend(query.flip(0), key, value, mask).flip(0))

    def attend_with_prefix_tokens(self, tokens: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        """Return `self(j, j, mask)`, where j is (1, C, d) tokens followed by each video of (B, T, d)."""
        joined = prepend_tokens(tokens, x)
        if not self._should_fuse_projections(joined.numel()):
            return self(joined, joined, mask)
        # Every video has the same tokens, so they are projected once.
        flat_input = torch.cat([tokens[0].to(x.dtype), rearrange(x, "b t d -> (b t) d")])

        def to_batch(projected: Tensor) -> Tensor:
            token_projections, segment_projections = projected.split(
                [tokens.shape[1], len(flat_input) - tokens.shape[1]]
            )
            return prepend_tokens(token_projections[None], segment_projections.view_as(x))

        query, value = self._project_with_fused_weights(flat_input, flat_input)
        return self._attend_with_fused_weights(to_batch(query), joined, to_batch(value), mask)


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout_rate: float
) -> tuple[Tensor, Tensor]:
    """Return softmax(Q Kᵀ / √d) V, and the (..., queries, keys) weights.

    Args:
        attention_mask: True for a key that may not be attended to. It broadcasts to
            (..., keys, 1 or queries).
        dropout_rate: The dropout rate on the weights.
    """
    query_count = query.shape[-2]
    if attention_mask is None or attention_mask.shape[-1] == 1:
        query = pad_to_vector_length(query)
    # Keys are on the second-to-last axis: the softmax vectorises poorly along a short last axis.
    scores = (key @ query.mT).mul_(query.shape[-1] ** -0.5)
    if attention_mask is not None:
        scores.masked_fill_(attention_mask, -torch.inf)
    weights = dropout(scores.softmax(-2), dropout_rate, dropout_rate > 0)
    if query.shape[-2] == query_count:
        return weights.mT @ value, weights.mT
    # In this order the padded weights and their gradient share one layout, which dropout reads faster.
    attended = value.mT @ weights
    return attended[..., :query_count].mT, weights[..., :query_count].mT


def _attend_explicitly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_rate: float, reach: int | None
) -> Tensor:
    padding = rearrange(~mask, "b keys -> b 1 keys 1")

    def attend_block(block: Tensor, start: int) -> Tensor:
        attention_mask: Tensor | None = padding
        if reach is not None:
            positions = torch.arange(mask.shape[1], device=mask.device)
            distance = (positions[:, None] - positions[start : start + block.shape[-2]]).abs()
            # A padded segment still attends to itself, so that its softmax is finite.
            attention_mask = (padding | (distance > reach)) & (distance > 0)
        elif mask.is_cpu and not is_tracing() and mask.all():  # On a GPU, this would synchronise.
            attention_mask = None
        return _compute_attention(block, key, value, attention_mask, dropout_rate)[0]

    return apply_in_time_blocks(attend_block, query)


def _attend_with_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_rate: float) -> Tensor:
    batch_shape = query.shape[:-3]
    key_mask = rearrange(mask.expand(*batch_shape, -1), "... keys -> (...) 1 1 keys")
    query, key, value = (rearrange(tensor, "... h t d -> (...) h t d") for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, key_mask, dropout_rate).unflatten(0, batch_shape)
