"""Building the modules of a slot, and checking their dependencies on extras."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from avvp_zoo.errors import AVVPError
from avvp_zoo.models.modalities import check_modality_support
from avvp_zoo.models.slots import SLOTS, get_slot_name
from avvp_zoo.registry import MODELS, get_registered_class
from avvp_zoo.structures import DataSpec

ModuleConfig = Mapping[str, Any]
INJECTED_ARGUMENTS = ("spec", "width", "num_classes", "class_embeddings", "data_modalities")


def get_injected_arguments(spec: DataSpec, width: int) -> dict[str, Any]:
    """Return the arguments that are passed to every module constructor that declares them."""
    # By modality: (C, E), L2-normalised. The last prompt is "no event".
    embeddings = {
        m: F.normalize(torch.tensor(spec.prompts[m][:-1]), dim=-1)
        for m in spec.modalities
        if m in spec.prompts
    }
    return dict(zip(INJECTED_ARGUMENTS, (spec, width, len(spec.classes), embeddings, spec.modalities)))


def ensure_list(slot_value: Any) -> list[Any]:
    """Return a slot's modules or configs as a list, whether `slot_value` is None, one value or a list."""
    if slot_value is None:
        return []
    return list(slot_value) if isinstance(slot_value, list | tuple | nn.ModuleList) else [slot_value]


def get_named_slot_modules(slot: str, slot_value: Any) -> list[tuple[str, nn.Module]]:
    """Return (module path, module) pairs, with paths such as `temporal`, or `temporal.0` in a list."""
    if isinstance(slot_value, nn.ModuleList):
        return [(f"{slot}.{index}", module) for index, module in enumerate(slot_value)]
    return [(slot, module) for module in ensure_list(slot_value)]


def build_module(slot: str, config: ModuleConfig, spec: DataSpec, width: int) -> Any:
    cls = get_registered_class(MODELS, config)
    if (expected_slot := get_slot_name(cls)) not in (None, slot):
        raise AVVPError(
            f"{config['type']} is not a module for model.{slot}. It belongs in model.{expected_slot}."
        )
    check_modality_support(cls, f"model.{slot}", spec.modalities)
    return MODELS.build(config, **get_injected_arguments(spec, width))


def build_slot(slot: str, config: Any, spec: DataSpec, width: int) -> Any:
    """Return None, a module, or a `ModuleList` if `config` is a list."""
    if not ensure_list(config):
        if SLOTS[slot].required:
            raise AVVPError(f"A model needs a module in model.{slot}. Set it, as the built-in configs do.")
        return None
    if not isinstance(config, list | tuple):
        return build_module(slot, config, spec, width)
    if not SLOTS[slot].accepts_list:
        raise AVVPError(f"model.{slot} holds one module, not a list. Write it as dict(type=...).")
    return nn.ModuleList(build_module(slot, module_config, spec, width) for module_config in config)


def find_extra_providers(extra: str) -> list[str]:
    return [name for name, cls in MODELS.module_dict.items() if extra in getattr(cls, "provides", ())]


def check_extras(modules: Iterable[nn.Module]) -> None:
    """Raise an AVVPError if a module needs an extra that no preceding module provides."""
    available: set[str] = set()
    for module in modules:
        for extra in getattr(module, "needs", ()):
            if extra not in available:
                hint = (
                    f"Put {' or '.join(find_extra_providers(extra))} before it"
                    if find_extra_providers(extra)
                    else "Add a module that does"
                )
                raise AVVPError(
                    f"{type(module).__name__} needs the extra {extra!r}, an output that no preceding module "
                    f"provides. {hint}."
                )
        available.update(getattr(module, "provides", ()))
