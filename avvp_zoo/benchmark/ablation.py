"""Finding the modules that differ between a table's rows, from their stored model configs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple


class _ModuleKey(NamedTuple):
    path: str  # as in `losses.video`, without list indices
    type: str
    occurrence: int  # from 1, among the modules with this path and type


type _Modules = dict[_ModuleKey, dict[str, Any]]  # each module's arguments, without its submodules


def _iter_modules(config: Any, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(config, list):
        for child in config:
            yield from _iter_modules(child, path)
    elif isinstance(config, Mapping) and not ("losses." in path and config.get("weight") == 0):
        if "type" in config:
            yield path, config
        for key, child in config.items():
            yield from _iter_modules(child, f"{path}.{key}".lstrip("."))


def _collect_modules(protocol: Mapping[str, Any]) -> _Modules:
    """Return the modules that take effect in a run. The decoder is omitted, since it has its own column."""
    model = protocol["model"]
    # `get_effective_config` would need user-defined modules to be imported.
    is_unused = {
        "decoder": True,
        "text_source": not protocol["text_source"],
        "gate": not model.get("temporal"),
    }
    modules: _Modules = {}
    counts = Counter[tuple[str, str]]()
    for path, config in _iter_modules({key: model[key] for key in model if not is_unused.get(key)}, ""):
        counts[path, config["type"]] += 1
        modules[_ModuleKey(path or "model", config["type"], counts[path, config["type"]])] = {
            key: value
            for key, value in config.items()
            if not isinstance(value, Mapping) and not any(_iter_modules(value, key))
        }
    return modules


def _list_distinguishing_arguments(key: _ModuleKey, models: Sequence[_Modules]) -> list[str]:
    """Return the module's arguments that differ between models that consist of the same modules."""
    return sorted(
        {
            argument
            for first, second in combinations(models, 2)
            if key in first and first.keys() == second.keys()
            for argument in first[key].keys() | second[key].keys()
            if first[key].get(argument) != second[key].get(argument)
        }
    )


def _format_value(value: Any) -> str:
    return ",".join(map(_format_value, value)) if isinstance(value, list) else str(value)


def find_differing_modules(protocols: Sequence[Mapping[str, Any]]) -> list[dict[str, bool]]:
    """Return for each run whether it has each module that only some of the runs have, by column title.

    If runs have the same modules with other arguments, each set of those arguments gets a column.
    """
    models = [_collect_modules(protocol) for protocol in protocols]
    columns = dict[tuple[_ModuleKey, str], list[bool]]()
    for key in dict.fromkeys(key for modules in models for key in modules):
        arguments = _list_distinguishing_arguments(key, models)
        variants = [
            ", ".join(f"{name}={_format_value(modules[key].get(name))}" for name in arguments)
            if key in modules
            else None
            for modules in models
        ]
        if len(set(variants)) > 1:
            columns |= {
                (key, variant): [other == variant for other in variants]
                for variant in variants
                if variant is not None
            }

    def format_title(key: _ModuleKey, variant: str) -> str:
        is_ambiguous = any(other.type == key.type and other.path != key.path for other, _ in columns)
        prefix = f"{key.path}: " if is_ambiguous else ""
        number = f" #{key.occurrence}" if key.occurrence > 1 else ""
        return f"{prefix}{key.type}{number}{variant and f' ({variant})'}"

    return [
        {format_title(*column): ticks[index] for column, ticks in columns.items()}
        for index in range(len(models))
    ]
