"""The optimizer wrapper, which applies the training precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS


@contextmanager
def override_param_groups(groups: list[dict[str, Any]], overrides: list[dict[str, Any]]) -> Iterator[None]:
    """Apply one dict of `overrides` to each of an optimizer's parameter groups, and restore them on exit."""
    originals = [{key: group[key] for key in override} for group, override in zip(groups, overrides)]
    for group, override in zip(groups, overrides):
        group.update(override)
    try:
        yield
    finally:
        for group, original in zip(groups, originals):
            group.update(original)


@OPTIM_WRAPPERS.register_module()
class AutocastOptimWrapper(OptimWrapper):
    """bf16 autocast on any device. MMEngine's `AmpOptimWrapper` rejects CPUs, and bf16 needs no scaler.

    Args:
        precision: `fp32` or `bf16`.
        round_lr_to_fp32: Whether to round the learning rate to fp32, as a CUDA graph reads it, so that eager
            mode uses the same value.
    """

    def __init__(self, precision: str = "fp32", round_lr_to_fp32: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.precision = precision
        self.round_lr_to_fp32 = round_lr_to_fp32

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        device = self.param_groups[0]["params"][0].device.type
        with super().optim_context(model), torch.autocast(device, torch.bfloat16, self.precision == "bf16"):
            yield

    def step(self, **kwargs: Any) -> None:
        groups = [
            group
            for group in self.optimizer.param_groups
            if self.round_lr_to_fp32 and type(group["lr"]) is float
        ]
        with override_param_groups(groups, [{"lr": float(np.float32(group["lr"]))} for group in groups]):
            super().step(**kwargs)

    def _clip_grad(self) -> None:
        """Clip without logging the norm, which would synchronize the host with the device."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.clip_func(parameters, **self.clip_grad_kwargs)
