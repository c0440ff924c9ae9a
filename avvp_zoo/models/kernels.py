"""Drop-in layers for operations whose default CPU kernels are slow. Other devices use torch's kernels."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ONEDNN_MIN_PRODUCTS = 4_000_000
_BF16_VECTOR_LENGTH = 32

# An exported graph must be valid for any size and device, so it takes no fast path that depends on them.
is_exporting = torch.compiler.is_exporting


def is_tracing() -> bool:
    """Return whether a compiler, an exporter or a dispatch mode such as `FlopCounterMode` sees the operators.

    They need torch's standard operators. Registering a FLOP formula instead would import Triton at start-up,
    and would miss a counter that was created before it.
    """
    # `is_in_torch_dispatch_mode` reads a process-wide flag, which can remain set after its mode has exited.
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    """Return whether torch's private oneDNN operator exists and matches `F.linear` on a test input."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    x = torch.arange(6.0).view(2, 3)
    try:
        return torch.equal(_run_onednn_linear(x.T, x.T, x[0]), F.linear(x.T, x.T, x[0]))
    except (AttributeError, RuntimeError, TypeError):
        return False


class _OneDNNLinear(torch.autograd.Function):
    """A linear layer through oneDNN, which is twice as fast as torch's default, MKL, on AMD processors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        run_linear = F.linear if is_tracing() else _run_onednn_linear
        return (
            run_linear(grad, weight.T) if needs_grad[0] else None,
            run_linear(grad.T, x.T) if needs_grad[1] else None,
            grad.sum(0) if needs_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_tracing():
        return F.linear(x, weight, bias)
    is_cpu_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_cpu_fp32 and x.numel() * len(weight) >= _ONEDNN_MIN_PRODUCTS and _has_onednn():
        flat_input = x.reshape(-1, x.shape[-1]).contiguous()
        # oneDNN is many times slower on a slice of a weight's columns.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        run_linear = _OneDNNLinear.apply if torch.is_grad_enabled() else _run_onednn_linear
        return run_linear(flat_input, weight, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Apply dropout. On the CPU it draws 16 random bits for each value, where torch draws a double."""
    if not (training and x.is_cpu and 0 < p < 1) or torch.compiler.is_compiling():
        return F.dropout(x, p, training)
    # Seeding from torch's generator makes the mask follow `torch.manual_seed`.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    random_bits = generator.random_raw(-(-x.numel() // 4)).view(np.int16)[: x.numel()]
    # torch compares only signed integers. Flipping the top bit keeps the unsigned order.
    signed_bits = torch.from_numpy(random_bits).view(x.shape).bitwise_xor_(-(2**15))
    keep_mask = signed_bits.ge_(min(round(p * 2**16), 2**16 - 1) - 2**15)
    scale = torch.tensor(1 / (1 - p), dtype=x.dtype)
    if x.dtype == torch.bfloat16:  # Writing the scale's 16 bits in place saves a slow conversion.
        return x * keep_mask.mul_(scale.view(torch.int16)).view(x.dtype)
    return x * keep_mask.to(x.dtype).mul_(scale)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def pad_to_vector_length(queries: Tensor) -> Tensor:
    """Zero-pad (..., n, d) queries to a multiple of the SIMD vector length, if few are missing.

    A bf16 softmax takes 32 queries at a time, and any remainder one by one, about ten times as slowly.
    """
    if not queries.is_cpu or queries.dtype != torch.bfloat16 or is_tracing():
        return queries
    padding_count = -queries.shape[-2] % _BF16_VECTOR_LENGTH
    return (
        F.pad(queries, (0, 0, 0, padding_count)) if 0 < padding_count < _BF16_VECTOR_LENGTH / 2 else queries
    )


class _ELU(torch.autograd.Function):
    """ELU through exp. `F.elu` uses expm1, which is many times slower on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # exp(x) - 1 would lose small values in bf16.
        y = x.clamp(max=0).float().exp_().sub_(1).to(x.dtype).clamp_(min=x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return torch.addcmul(grad, grad, ctx.saved_tensors[0].clamp(max=0))


def elu(x: Tensor) -> Tensor:
    return _ELU.apply(x) if x.is_cpu and not is_exporting() else F.elu(x)
