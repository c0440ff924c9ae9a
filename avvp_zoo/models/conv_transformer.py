"""The layers of the UnAV detector: temporal convolutions of kernel size 3, and a convolutional Transformer.

Features are (N, T, d). The authors' code zero-pads every video to a fixed length, and its convolutions read
the first padded step after a layer norm has made it nonzero. That value is a constant of the weights, so
these layers take it as `padding_value`, and never read a padded step.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear, linear
from avvp_zoo.models.layers import check_heads, merge_heads, split_heads
from avvp_zoo.structures import Streams

_KERNEL_SIZE = 3
_INITIAL_RESIDUAL_SCALE = 1e-4
# With more real steps than this, gathering them costs more than it saves.
_MAX_PACKED_FRACTION = 0.95
# Without AVX-512, oneDNN gains nothing at these sizes, and its backward pass takes 1.7 times as long.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"
_linear = linear if _USES_ONEDNN else F.linear


class StepMasks(NamedTuple):
    """The (N, T) masks that describe each step's neighbours. T may hold several scales end to end."""

    is_real: Tensor
    has_previous: Tensor
    has_next: Tensor
    precedes_padding: Tensor  # The step is a video's last one, and reads `padding_value` as its next.

    @classmethod
    def from_mask(cls, mask: Tensor, padded_length: Tensor | None = None, stride: int = 1) -> "StepMasks":
        """Describe one scale, whose steps last `stride` segments. `padded_length` is (N,), in segments."""
        has_next = F.pad(mask, (0, 1))[:, 1:]
        has_previous = mask & (torch.arange(mask.shape[1], device=mask.device) > 0)
        if padded_length is None:
            return cls(mask, has_previous, has_next, torch.zeros_like(mask))
        is_padded = mask.sum(1) * stride < padded_length
        return cls(mask, has_previous, has_next, mask & ~has_next & is_padded[:, None])

    def map(self, function: Callable[[Tensor], Tensor]) -> "StepMasks":
        return StepMasks(*map(function, self))


def build_scale_masks(streams: Streams) -> list[StepMasks]:
    padded_length = streams.extras.get("padded_length")
    return [
        StepMasks.from_mask(scale.mask, padded_length, 2**level) for level, scale in enumerate(streams.scales)
    ]


def concatenate_masks(masks: Sequence[StepMasks]) -> StepMasks:
    return StepMasks(*(torch.cat(tensors, 1) for tensors in zip(*masks)))


def concatenate_scales(streams: Streams) -> Tensor:
    """Return (B, steps of all scales, 2d) features, with the visual channels first, as the authors have."""
    values = torch.cat([scale.values for scale in streams.scales], 2)
    return torch.cat(values.unbind()[::-1], -1)


def can_skip_padding(x: Tensor) -> bool:
    """Return whether shapes may depend on a mask. On a GPU that would synchronise with the host."""
    return x.is_cpu and not torch.compiler.is_compiling()  # Exporting counts as compiling.


def apply_to_real_steps(function: Callable[[Tensor], Tensor], x: Tensor, mask: Tensor) -> Tensor:
    """Apply a `function` that treats each of the (N, T) steps separately. Padded outputs are arbitrary."""
    if not can_skip_padding(x) or int(mask.sum()) > _MAX_PACKED_FRACTION * mask.numel():
        return function(x)
    indices = mask.flatten().nonzero()[:, 0]
    output = function(x.flatten(0, 1).index_select(0, indices))
    padded = output.new_zeros(mask.numel(), *output.shape[1:]).index_copy_(0, indices, output)
    return padded.unflatten(0, mask.shape)


def _shift_forward(x: Tensor, masks: StepMasks) -> Tensor:
    return F.pad(x, (0, 0, 1, -1)) * masks.has_previous[..., None].to(x.dtype)


def _shift_backward(x: Tensor, masks: StepMasks, padding_value: Tensor | None = None) -> Tensor:
    shifted = F.pad(x, (0, 0, -1, 1)) * masks.has_next[..., None].to(x.dtype)
    if padding_value is None:
        return shifted
    return shifted.addcmul(masks.precedes_padding[..., None].to(x.dtype), padding_value.to(x.dtype))


def gather_taps(x: Tensor, masks: StepMasks, padding_value: Tensor | None, stride: int = 1) -> list[Tensor]:
    """Return the previous, the current and the next step of every `stride`-th step."""
    taps = [_shift_forward(x, masks), x, _shift_backward(x, masks, padding_value)]
    return taps if stride == 1 else [tap[:, ::stride] for tap in taps]


def _build_linear(input_width: int, output_width: int) -> nn.Linear:
    layer = (Linear if _USES_ONEDNN else nn.Linear)(input_width, output_width)
    nn.init.zeros_(layer.bias)
    return layer


class TemporalConv(nn.Linear):
    """A convolution of kernel size 3, as a linear map over its concatenated taps."""

    def __init__(self, input_width: int, output_width: int, bias: bool = False) -> None:
        super().__init__(_KERNEL_SIZE * input_width, output_width, bias)
        if bias:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, masks: StepMasks, padding_value: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if padding_value is not None or self.bias is not None or x.shape[-1] <= self.out_features:
            taps = torch.cat(gather_taps(x, masks, padding_value), -1)
            return apply_to_real_steps(
                lambda rows: _linear(rows, self.weight, self.bias), taps, masks.is_real
            )
        # The output is narrower than the input, so shifting after the product moves less memory.
        weight = self.weight.view(_KERNEL_SIZE * self.out_features, -1)
        products = apply_to_real_steps(lambda rows: _linear(rows, weight), x, masks.is_real)
        previous, current, following = products.unflatten(-1, (-1, _KERNEL_SIZE)).unbind(-1)
        return _shift_forward(previous, masks) + current + _shift_backward(following, masks)


class ConvStack(nn.Module):
    """Convolutions of `widths`, input width first, each followed by a layer norm and a ReLU."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(TemporalConv(*sizes) for sizes in pairwise(widths))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths[1:])

    def forward(self, x: Tensor, masks: StepMasks) -> tuple[Tensor, Tensor | None]:
        """Return the output, and its padding value."""
        padding_value = None
        for conv, norm in zip(self.convs, self.norms):
            x = norm(conv(x, masks, padding_value)).relu()
            padding_value = F.relu(norm.get_parameter("bias"))
        return x, padding_value


class _ConvProjection(nn.Module):
    """A depthwise convolution, a layer norm and a linear map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = _KERNEL_SIZE**-0.5  # as in `nn.Conv1d`
        self.kernel = nn.Parameter(torch.empty(width, _KERNEL_SIZE).uniform_(-bound, bound))
        self.norm = nn.LayerNorm(width)
        self.linear = _build_linear(width, width)

    def forward(self, taps: Sequence[Tensor], mask: Tensor) -> Tensor:
        weights = self.kernel.T.contiguous().unbind()
        x = (taps[0] * weights[0]).addcmul(taps[1], weights[1]).addcmul(taps[2], weights[2])
        return apply_to_real_steps(lambda rows: self.linear(self.norm(rows)), x, mask)


class ConvTransformerBlock(nn.Module):
    """A pre-norm Transformer block whose queries, keys and values pass through depthwise convolutions.

    The queries come from a second input. The keys, the values and the skip connection come from the first.

    Args:
        width: The width of the inputs and of the output.
        heads: The number of attention heads.
        hidden_width: The MLP's hidden width.
        drop_path: The probability of dropping a residual branch for one sequence.
        stride: 1, or 2 to halve the number of steps.
    """

    def __init__(self, width: int, heads: int, hidden_width: int, drop_path: float, stride: int = 1) -> None:
        super().__init__()
        check_heads(width, heads)
        if not 0 <= drop_path < 1:
            raise ValueError(f"drop_path must be >= 0 and < 1, got {drop_path!r}")
        self.heads = heads
        self.drop_path = drop_path
        self.stride = stride
        self.input_norm = nn.LayerNorm(width)
        self.query_input_norm = nn.LayerNorm(width)
        self.query = _ConvProjection(width)
        self.key = _ConvProjection(width)
        self.value = _ConvProjection(width)
        self.output = _build_linear(width, width)
        self.attention_scale = nn.Parameter(torch.full((width,), _INITIAL_RESIDUAL_SCALE))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            _build_linear(width, hidden_width),
            nn.GELU(),
            _build_linear(hidden_width, width),
        )
        self.mlp_scale = nn.Parameter(torch.full((width,), _INITIAL_RESIDUAL_SCALE))

    def _add_residual(self, x: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        if self.training and self.drop_path:
            scale = scale * F.dropout(scale.new_ones(len(x), 1, 1), self.drop_path)
        return x.addcmul(residual, scale)

    def _gather_normalised_taps(
        self, norm: nn.LayerNorm, x: Tensor, masks: StepMasks, padding_value: Tensor | None
    ) -> list[Tensor]:
        return gather_taps(
            norm(x), masks, norm.bias if padding_value is None else norm(padding_value), self.stride
        )

    def forward(
        self, x: Tensor, query_input: Tensor, masks: StepMasks, padding_value: Tensor | None = None
    ) -> Tensor:
        """Return (N, ⌈T / stride⌉, d). `padding_value` is that of both inputs, by default zero."""
        mask = masks.is_real[:, :: self.stride]
        taps = self._gather_normalised_taps(self.input_norm, x, masks, padding_value)
        query_taps = self._gather_normalised_taps(self.query_input_norm, query_input, masks, padding_value)
        projected = (self.query(query_taps, mask), self.key(taps, mask), self.value(taps, mask))
        query, key, value = (split_heads(features, self.heads) for features in projected)
        attended = merge_heads(F.scaled_dot_product_attention(query, key, value, mask[:, None, None]))
        if self.stride > 1:  # Max pooling, in which the step after a video's end counts as zero.
            previous, current, following = gather_taps(x, masks, None, self.stride)
            previous = previous.where(masks.has_previous[:, :: self.stride, None], current)
            x = current.maximum(previous).maximum(following)
        x = self._add_residual(x, apply_to_real_steps(self.output, attended, mask), self.attention_scale)
        return self._add_residual(x, apply_to_real_steps(self.mlp, x, mask), self.mlp_scale)
