"""The device, its precision, its memory and its random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from mmengine.device import get_device

from avvp_zoo.errors import AVVPError, suggest_name

PRECISIONS = ("auto", "fp32", "bf16")


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or else a GPU if there is one."""
    try:
        device = torch.device(str(name or get_device()))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0][:150]
        raise AVVPError(
            f"The device {name or get_device()} is not available ({cause}). "
            "Choose one with --device: cpu, cuda, cuda:N or mps."
        ) from error
    return device


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Private to torch. Without it a CPU trains in fp32, which is only slower.
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and supported is not None and supported()


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision not in PRECISIONS:
        raise AVVPError(f"Unknown precision {precision!r}. {suggest_name(str(precision), PRECISIONS)}")
    if precision == "auto":
        return "bf16" if has_native_bf16(device) else "fp32"
    return precision


@contextmanager
def fork_random_state(seed: int | None = None) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators on exit, and seed them on entry if `seed` is set."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def explain_out_of_memory(hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # A CPU's allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise AVVPError(f"Memory ran out. {hint}") from error
        raise
