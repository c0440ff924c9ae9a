"""Initialising a model from another's checkpoint: compatible modules, and classes matched by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.data.tables import Lookup
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.building import build_model, get_parser_class
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.slots import BRANCH_SLOTS, SLOTS
from avvp_zoo.registry import MODELS, is_registered
from avvp_zoo.structures import DataSpec
from avvp_zoo.utils.devices import fork_random_state

Weights = dict[str, Tensor]


class _ModuleKey(NamedTuple):
    """Identifies a module independently of its index in the list of its slot."""

    slot: str  # such as "reference.temporal"
    type: str
    occurrence: int = 0

    def __str__(self) -> str:
        return f"{self.slot.removeprefix('branch.')} ({self.type})"


def _get_weight_prefixes(
    model_config: Mapping[str, Any], parser: type[SingleBranchParser]
) -> dict[_ModuleKey, str]:
    """Return the `state_dict` prefix of each module."""
    slots = {name: model_config.get(name) for name, slot in SLOTS.items() if not slot.in_branch}
    del slots["losses"], slots["teacher"]  # Losses are named below, and a teacher starts from its student.
    prefixes = {}
    for branch, branch_config in parser.get_branch_slots(model_config).items():
        slots |= {f"{branch}.{name}": branch_config.get(name) for name in BRANCH_SLOTS}
        prefixes[_ModuleKey(f"{branch}.text", "PromptProjection")] = f"{branch}.text."
    for group, attribute in parser.loss_groups.items():
        slots |= {
            f"{attribute}.terms.loss_{name}": loss for name, loss in (model_config.get(group) or {}).items()
        }
    for slot, slot_config in slots.items():
        type_counts = Counter[str]()
        for index, module_config in enumerate(ensure_list(slot_config)):
            prefix = f"{slot}.{index}." if isinstance(slot_config, list | tuple) else f"{slot}."
            prefixes[_ModuleKey(slot, module_config["type"], type_counts[module_config["type"]])] = prefix
            type_counts[module_config["type"]] += 1
    return prefixes


def find_class_axes(model_config: Mapping[str, Any], spec: DataSpec) -> dict[str, list[int]]:
    """Return, by `state_dict` key, the axes whose size depends on the number of classes.

    They are found by building the model again with one more class.
    """
    extended_spec = replace(
        spec,
        classes=[*spec.classes, ""],
        prompts={modality: np.concatenate([table, table[-1:]]) for modality, table in spec.prompts.items()},
        noise_ratios=None,
    )
    model_config = {
        **model_config,
        "decoder": {"type": "JointGateDecoder"},
    }  # Its thresholds may be listed by class.
    with fork_random_state(0):
        state, extended_state = (
            build_model(model_config, data_spec).state_dict() for data_spec in (spec, extended_spec)
        )
    axes = {
        key: np.flatnonzero(np.not_equal(value.shape, extended_state[key].shape)).tolist()
        for key, value in state.items()
    }
    return {key: indices for key, indices in axes.items() if indices}


def _copy_shared_classes(
    old: Tensor, new: Tensor, axes: list[int], rows_per_class: int, pairs: Tensor, old_class_count: int
) -> Tensor | None:
    """Return `new` with `old`'s rows for the shared classes, whose (new, old) indices are `pairs`."""
    expected = [
        rows_per_class * old_class_count if axis in axes else size for axis, size in enumerate(new.shape)
    ]
    if list(old.shape) != expected:
        return None
    new_rows, old_rows = (rows_per_class * pairs[..., None] + torch.arange(rows_per_class)).flatten(1)

    def build_index_grid(class_rows: Tensor) -> tuple[Tensor, ...]:
        return torch.meshgrid(
            [class_rows if axis in axes else torch.arange(size) for axis, size in enumerate(new.shape)],
            indexing="ij",
        )

    return new.index_put(build_index_grid(new_rows), old[build_index_grid(old_rows)])


def _drop_incomplete_layers(compatible: Weights, required: Weights) -> Weights:
    """Drop every tensor of a layer whose weight is incompatible, since a bias is useless without it."""
    incomplete_layers = {
        key.rpartition(".")[0] for key in required if key not in compatible and key.endswith("weight")
    }
    return {
        key: value for key, value in compatible.items() if key.rpartition(".")[0] not in incomplete_layers
    }


def _select_by_prefix(weights: Weights, prefix: str | None) -> Weights:
    return {
        key.removeprefix(prefix): value for key, value in weights.items() if prefix and key.startswith(prefix)
    }


def load_compatible_weights(
    checkpoint: Checkpoint, model: SingleBranchParser, settings: Mapping[str, Any], same_features: bool
) -> list[str]:
    """Load each module that `checkpoint` has in the same slot. Return a warning for everything skipped."""
    classes = model.spec.classes
    old_classes = checkpoint.spec.classes
    old_indices = [Lookup(old_classes).find_index(name) for name in classes] if classes != old_classes else []
    pairs = (
        torch.tensor([(new, old) for new, old in enumerate(old_indices) if old is not None])
        .view(-1, 2)
        .T.long()
    )
    axes = find_class_axes(settings, model.spec) if old_indices else {}
    state = model.state_dict()
    stored_config = checkpoint.config["model"]
    stored_prefixes = _get_weight_prefixes(
        stored_config,
        get_parser_class(stored_config) if is_registered(MODELS, stored_config) else type(model),
    )

    def iter_compatible_weights(
        module: nn.Module, prefix: str, stored: Weights
    ) -> Iterator[tuple[str, Tensor]]:
        for name, new in module.state_dict().items():
            if (old := stored.get(name)) is None:
                continue
            if not (weight_axes := axes.get(prefix + name)):
                if old.shape == new.shape:
                    yield name, old
                continue
            rows_per_class = (
                new.shape[weight_axes[0]] // len(classes) if name in getattr(module, "class_major", ()) else 1
            )
            if all(new.shape[axis] == rows_per_class * len(classes) for axis in weight_axes):
                merged = _copy_shared_classes(old, new, weight_axes, rows_per_class, pairs, len(old_classes))
                if merged is not None:
                    yield name, merged

    loaded = dict[str, Tensor]()
    warnings = []
    for module_key, prefix in _get_weight_prefixes(settings, type(model)).items():
        required = _select_by_prefix(state, prefix)
        stored = _select_by_prefix(checkpoint.state_dict, stored_prefixes.pop(module_key, None))
        if not required:
            continue
        slot = SLOTS.get(module_key.slot.rpartition(".")[2])
        if not stored:
            warnings.append(f"{module_key} is new, so it starts from random weights")
        elif slot and slot.reads_inputs and not same_features:
            warnings.append(f"{module_key} was trained on other features, so it starts from random weights")
        else:
            compatible = _drop_incomplete_layers(
                dict(iter_compatible_weights(model.get_submodule(prefix[:-1]), prefix, stored)), required
            )
            loaded |= {prefix + name: value for name, value in compatible.items()}
            if mismatched_keys := [name for name in required if name not in compatible]:
                warnings.append(
                    f"in {module_key}, {format_truncated_list(mismatched_keys, 2)} do not fit, so they start "
                    "from random values"
                )
    warnings += [
        f"the checkpoint's {module_key} is not used"
        for module_key, prefix in stored_prefixes.items()
        if _select_by_prefix(checkpoint.state_dict, prefix)
    ]
    if new_classes := [name for name, old in zip(classes, old_indices) if old is None]:
        warnings.append(f"the checkpoint lacks the class(es) {format_truncated_list(new_classes, 10)}")
    # The new run trains and records the current code, so a change is no error here.
    if changed_modules := checkpoint.find_changed_modules(settings):
        warnings.append(
            f"the code of {format_truncated_list(changed_modules)} has changed since its training"
        )
    _check_loaded_weights(checkpoint, model, loaded, warnings)
    model.load_state_dict(loaded, strict=False)
    return warnings


def _check_loaded_weights(
    checkpoint: Checkpoint, model: SingleBranchParser, loaded: Weights, warnings: list[str]
) -> None:
    """Raise if no parameter was loaded, or if a frozen parameter would stay random."""
    if not any(key in loaded for key, _ in model.named_parameters()):
        raise AVVPError(
            f"No weight of {checkpoint.path} fits this model: {format_truncated_list(warnings)}. Check "
            "load_from and model.width."
        )
    frozen = {weight for module in model.get_frozen_modules() for weight in module.parameters()}
    for key, parameter in model.named_parameters():
        if key not in loaded and parameter in frozen:
            raise AVVPError(
                f"{key} is frozen, but {checkpoint.path} has no such weight, so it would stay random. "
                "Remove its module from model.frozen."
            )
