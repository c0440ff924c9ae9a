"""Mask-aware building blocks. Time is the second-to-last axis, and `mask` is (B, T)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from avvp_zoo.models.kernels import Dropout, Linear, is_exporting
from avvp_zoo.structures import InputSpec

# Above this length, terms that are quadratic in T are computed in blocks, with activation checkpointing.
MAX_UNBLOCKED_LENGTH = 256
_BLOCK_VALUES = 1 << 22


def run_checkpointed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function` with activation checkpointing, which stores no intermediate results for backward."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False)


def apply_in_time_blocks(function: Callable[[Tensor, int], Tensor], query: Tensor) -> Tensor:
    """Return `function(query, 0)`, which compares (..., T, d) queries with T keys, in bounded memory.

    `function` receives a block of queries and the index of its first segment, and returns (..., block, any).
    """
    length = query.shape[-2]
    if is_exporting() or length <= MAX_UNBLOCKED_LENGTH:
        return function(query, 0)
    block_size = max(1, _BLOCK_VALUES // query.shape[:-1].numel())
    blocks = zip(query.split(block_size, -2), range(0, length, block_size))
    return torch.cat([run_checkpointed(function, block, start) for block, start in blocks], -2)


def disable_autocast(reference: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if reference.is_meta else reference.device.type, enabled=False)


@contextmanager
def disable_weight_cache() -> Iterator[None]:
    """Disable autocast's cache of the weights that it has cast.

    With the cache, a weight that is used twice sums its two gradients in bf16. Without it they are summed in
    fp32, as in a captured CUDA graph, which cannot use the cache.
    """
    if torch.compiler.is_compiling():  # torch 2.11 cannot trace the setter, and `forward` has called it.
        yield
        return
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def softmax_over_time(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.float().masked_fill(~rearrange(mask, "b t -> b t 1"), -torch.inf).softmax(-2)


def mean_over_time(values: Tensor, mask: Tensor) -> Tensor:
    weights = (mask.float() / mask.sum(-1, keepdim=True)).to(values.dtype)
    return (values * rearrange(weights, "b t -> b t 1")).sum(-2)


def average_over_frames(x: Tensor) -> Tensor:
    """Average (B, T, [frames,] D) over any frames."""
    return reduce(x, "b t frames d -> b t d", "mean") if x.ndim == 4 else x


def mean_over_segments(values: Tensor, mask: Tensor) -> Tensor:
    """Average (..., B, T) over all unpadded segments of the batch."""
    return values.masked_fill(~mask, 0).sum((-2, -1)) / mask.sum()


def blend_by_gate(gate: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return gate · first + (1 − gate) · second, with one product."""
    return second + gate * (first - second)


def _compute_inverse_norm(x: Tensor) -> Tensor:
    return torch.linalg.vecdot(x, x).float().clamp(min=1e-16).rsqrt()


def normalise_l2(x: Tensor) -> Tensor:
    return x * _compute_inverse_norm(x)[..., None]


def cosine_similarity(x: Tensor, y: Tensor) -> Tensor:
    """Return the cosine similarity along the last axis, without the cost of normalising the features."""
    return (x * y).sum(-1).float() * _compute_inverse_norm(x) * _compute_inverse_norm(y)


def sample_gumbel_noise(reference: Tensor) -> Tensor:
    return -torch.empty_like(reference).exponential_().clamp_(min=1e-20).log()


def to_modality_pair(name: str, values: Sequence[float]) -> tuple[float, float]:
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != 2:
        raise ValueError(f"{name} must be a pair (audio, visual), got {values!r}")
    return float(values[0]), float(values[1])


def to_modality_tensor(values: Sequence[float], reference: Tensor) -> Tensor:
    """Return one constant for each modality, shaped to broadcast over `reference`."""
    return torch.stack([reference.new_full([1] * (reference.ndim - 1), value) for value in values])


def prepend_tokens(tokens: Tensor, x: Tensor) -> Tensor:
    """Prepend the same (1, C, d) tokens to each video of (B, T, d)."""
    return torch.cat([tokens.to(x.dtype).expand(x.shape[0], -1, -1), x], 1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "... t (h d) -> ... h t d", h=heads)


def merge_heads(x: Tensor) -> Tensor:
    return rearrange(x, "... h t d -> ... t (h d)")


def check_vectors(inputs: Sequence[InputSpec]) -> None:
    if any(len(spec.shape) > 2 for spec in inputs):
        raise ValueError("it reads feature vectors, and these features are raw frames (use ConvEncoder)")


def check_heads(width: int, heads: int) -> None:
    if heads < 1 or width % heads:
        raise ValueError(f"the width {width} is not a multiple of {heads} heads")


class MLP(nn.Module):
    """Linear layers of `widths`, input width first, with an activation and dropout between them."""

    def __init__(
        self, widths: Sequence[int], activation: Callable[[Tensor], Tensor] = F.relu, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(*sizes) for sizes in pairwise(widths))
        self.activation = activation
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            x = self.dropout(self.activation(layer(x)))
        return output_layer(x)


class Standardise(nn.Module):
    """Gives each feature zero mean and unit variance on the training split.

    Args:
        spec: The stream's statistics.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        # A converted checkpoint has no statistics; any others arrive again with the weights.
        mean = torch.zeros(spec.width) if spec.mean is None else torch.tensor(spec.mean).float()
        std = torch.ones(spec.width) if spec.std is None else torch.tensor(spec.std).float()
        self.register_buffer("mean", mean)
        # The offset keeps the noise of a nearly constant feature from being amplified.
        self.register_buffer("scale", 1 / (std + 0.05 * std.mean() + 1e-12))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale
