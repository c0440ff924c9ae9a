"""A branch's named loss terms, each with its weight and its epochs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from avvp_zoo.errors import AVVPError
from avvp_zoo.models.assembly import ModuleConfig, build_module
from avvp_zoo.models.layers import disable_autocast
from avvp_zoo.registry import MODELS, validate_module_config
from avvp_zoo.structures import Clock, DataSpec, Step


class _LossSchedule(NamedTuple):
    weight: float
    first_epoch: int
    last_epoch: float


class Objective(nn.Module):
    """The weighted terms that apply in a step's epoch.

    Args:
        losses: The loss configs by name. In addition to its arguments, a loss takes `weight`, and
            `epochs=(first, last)` with None for no end.
        spec: The data's classes and inputs.
        width: d.
    """

    def __init__(self, losses: Mapping[str, ModuleConfig | None], spec: DataSpec, width: int) -> None:
        super().__init__()
        if not isinstance(losses, Mapping) or "type" in losses:
            raise AVVPError(
                "Each loss needs a name. Write them as losses=dict(video=dict(type='VideoBCE')), where "
                "`video` is a name of your choice."
            )
        self.terms = nn.ModuleDict()
        self.schedules: dict[str, _LossSchedule] = {}
        for name, config in losses.items():
            if config is None:
                continue
            validate_module_config(MODELS, config, extra_keys=["weight", "epochs"])
            module_config = dict(config)
            try:
                weight = float(module_config.pop("weight", 1))
                first_epoch, last_epoch = module_config.pop("epochs", (1, None))
            except (TypeError, ValueError) as error:
                raise AVVPError(
                    f"The loss {name!r} has an invalid weight or epochs. weight must be a number, and "
                    "epochs a pair (first, last), where last may be None."
                ) from error
            self.terms[f"loss_{name}"] = build_module("losses", module_config, spec, width)
            self.schedules[f"loss_{name}"] = _LossSchedule(weight, first_epoch, last_epoch or math.inf)

    def replay_key(self, clock: Clock) -> tuple[str, ...]:
        """Return the names of the terms that apply in this epoch."""
        return tuple(
            name
            for name, schedule in self.schedules.items()
            if schedule.first_epoch <= clock.epoch <= schedule.last_epoch
        )

    def needs_teacher(self, clock: Clock) -> bool:
        return any(getattr(self.terms[name], "needs_teacher", False) for name in self.replay_key(clock))

    def forward(self, step: Step) -> dict[str, Tensor]:
        terms = {}
        with disable_autocast(step.labels):
            for name in self.replay_key(step.clock):
                term = self.terms[name](step)
                if term is not None:
                    terms[name] = self.schedules[name].weight * term
        return terms
