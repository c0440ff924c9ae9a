"""NREP's encoder of CLAP's token map."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.data.features.resampling import compute_token_map_windows
from avvp_zoo.models.encoders.projection import ELUEncoder
from avvp_zoo.models.kernels import Linear, is_tracing
from avvp_zoo.models.layers import disable_autocast
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec, Streams

_BANDS = 2
_BLOCK_COLUMNS = 1024  # A second's 104 points then take 416 KiB, which fits in an L2 cache.


class _PooledELU(torch.autograd.Function):
    """y = pool · ELU(resize · z) for each second's window z of tokens, in cache-sized blocks on the CPU.

    With x = resize · z and e = exp(min(x, 0)), which is the ELU's derivative:

        y = pool · (x − min(x, 0) + e − 1);  ∂y/∂z = (pool ⊙ resize)ᵀ e

    The forward pass computes both, so the points, which are 13 times as many as the tokens, are never stored.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, starts: list[int], resize: Tensor, pool: Tensor) -> Tensor:
        """Return (T, N) from (steps, N) `tokens`, (T, P, W) `resize`, (T, P) `pool` and T window `starts`."""
        window_size = resize.shape[-1]
        pooled_resize = pool[..., None] * resize
        # Row 0 gives pool · e, and the others give the derivative.
        reduction = pool[:, None]
        if ctx.needs_input_grad[0]:
            reduction = torch.cat([reduction, pooled_resize.mT], 1)
        reduced = tokens.new_empty(*reduction.shape[:2], tokens.shape[1])
        y = tokens.new_empty(len(starts), 1, tokens.shape[1])
        for t, start in enumerate(starts):
            window = tokens[start : start + window_size]
            torch.mm(pooled_resize[t].sum(0, keepdim=True), window, out=y[t])
            # The points are scaled for `exp2`, which is faster than `exp`.
            scaled_resize, pool_row, reduction_rows = resize[t] / math.log(2), pool[t, None], reduction[t]
            for z, y_block, reduced_block in zip(
                *(tensor.split(_BLOCK_COLUMNS, 1) for tensor in (window, y[t], reduced[t]))
            ):
                negative_part = (scaled_resize @ z).clamp_(max=0)
                y_block.addmm_(pool_row, negative_part, alpha=-math.log(2))
                torch.mm(reduction_rows, negative_part.exp2_(), out=reduced_block)
        ctx.save_for_backward(reduced[:, 1:])
        ctx.starts, ctx.token_shape = starts, tokens.shape
        return y[:, 0] + (reduced[:, 0] - pool.sum(1, keepdim=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        token_grad = grad.new_zeros(ctx.token_shape)
        for start, derivative, second_grad in zip(ctx.starts, ctx.saved_tensors[0], grad):
            token_grad[start : start + len(derivative)].addcmul_(derivative, second_grad)
        return token_grad, None, None, None


def _merge_windows(windows: Tensor, map_starts: list[int]) -> tuple[Tensor, list[int]]:
    """Return the (steps, B, band, D) tokens of (T, W, B, band, D) `windows`, and each window's first step.

    Tokens that neighbouring windows share appear once, unless a transform or padding has made them differ.

    Args:
        map_starts: Each window's first step in its ten-second map.
    """
    window_size = windows.shape[1]
    pieces, starts = [windows[0]], [0]
    for (previous, window), (previous_start, start) in zip(pairwise(windows), pairwise(map_starts)):
        shift = start - previous_start
        # An input's gradient must reach each copy of a token.
        can_merge = 0 <= shift < window_size and not windows.requires_grad
        if not (can_merge and torch.equal(previous[shift:], window[: window_size - shift])):
            shift = window_size
        pieces.append(window[window_size - shift :])
        starts.append(starts[-1] + shift)
    return torch.cat(pieces), starts


class _TokenMapProjection(nn.Module):
    resize: Tensor
    pool: Tensor

    def __init__(self, inputs: list[InputSpec], width: int) -> None:
        super().__init__()
        windows = compute_token_map_windows()
        if [spec.shape[:-1] for spec in inputs] != [(_BANDS * windows.steps.shape[1],)]:
            raise ValueError("it reads only LLP's 'clip_clap_tokens' features; use ELUEncoder for any others")
        self.projections = nn.ModuleList([Linear(inputs[0].width, width)])
        self.register_buffer("resize", torch.tensor(windows.resize), persistent=False)
        self.register_buffer("pool", torch.tensor(windows.pool) / _BANDS, persistent=False)
        self.map_starts: list[int] = windows.steps[:, 0].tolist()

    def forward(self, inputs: list[Tensor]) -> Tensor:
        # Resizing is linear, so the few tokens are projected, and not the many points.
        (x,) = inputs
        window_indices = torch.arange(x.shape[1], device=x.device) % len(self.resize)
        resize, pool = self.resize[window_indices], self.pool[window_indices]
        if x.is_cpu and not is_tracing():
            return self._forward_in_blocks(x, resize, pool)
        tokens = rearrange(self.projections[0](x), "b t (band step) d -> t step (b band d)", band=_BANDS)
        pooled = pool[:, None] @ F.elu(resize @ tokens)
        return rearrange(pooled, "t 1 (b band d) -> b t band d", b=x.shape[0], band=_BANDS).sum(2)

    def _forward_in_blocks(self, x: Tensor, resize: Tensor, pool: Tensor) -> Tensor:
        """Return the same as `forward`, with each distinct token projected once."""
        windows = rearrange(x, "b t (band step) d -> t step b band d", band=_BANDS)
        map_starts = [self.map_starts[t % len(self.map_starts)] for t in range(len(windows))]
        tokens, starts = _merge_windows(windows, map_starts)
        projected = self.projections[0](tokens)
        with disable_autocast(x):
            pooled = _PooledELU.apply(projected.flatten(1).to(resize.dtype), starts, resize, pool)
        return (
            rearrange(pooled, "t (b band d) -> b t band d", b=len(x), band=_BANDS).sum(2).to(projected.dtype)
        )


@MODELS.register_module()
class TokenMapEncoder(ELUEncoder):
    """NREP's encoder: an `ELUEncoder` whose audio input is CLAP's token map.

    The map is resized to 1,024 steps, projected, passed through an ELU, and then pooled into segments. The
    tokens of neighbouring seconds overlap, so the extra `mean_audio` (B, D) holds the mean in which each
    token counts once.

    Args:
        spec: The data's description, with the shapes of the features.
        width: The model's width, d.
    """

    replayable = True
    supports_one_modality = True
    provides = ("mean_audio",)
    token_shares: Tensor

    def __init__(self, spec: DataSpec, width: int) -> None:
        super().__init__(spec, width)
        self.audio = _TokenMapProjection(list(spec.get_inputs("audio").values()), width)
        steps = compute_token_map_windows().steps
        token_weights = np.tile(1 / np.bincount(steps.ravel())[steps], _BANDS)
        self.register_buffer("token_shares", torch.tensor(token_weights).float(), persistent=False)

    def forward(self, batch: Batch) -> Streams:
        streams = super().forward(batch)
        window_indices = torch.arange(batch.mask.shape[1], device=batch.mask.device) % len(self.token_shares)
        token_weights = self.token_shares.index_select(0, window_indices) * batch.mask[..., None]
        token_weights = rearrange(
            token_weights / token_weights.sum((1, 2), keepdim=True), "b t token -> b 1 (t token)"
        )
        with disable_autocast(token_weights):
            mean_audio = (token_weights @ batch.inputs["audio"][0].flatten(1, 2))[:, 0]
        return streams.replace(streams.values, mean_audio=mean_audio)
