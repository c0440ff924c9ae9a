"""The registries, and building from a config with every name validated."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from mmengine.registry import MODELS as MMENGINE_MODELS
from mmengine.registry import Registry

from avvp_zoo.errors import AVVPError, suggest_name

_SCOPE = "avvp_zoo"
_get_signature = inspect.signature
if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Evaluating an annotation would raise NameError for a name imported under TYPE_CHECKING.
    _get_signature = partial(inspect.signature, annotation_format=Format.STRING)


def _iter_descendants(registry: Registry) -> Iterator[Registry]:
    yield registry
    for child in registry.children.values():
        yield from _iter_descendants(child)


def _list_search_registries(registry: Registry, name: str) -> list[Registry]:
    """Return the registries that MMEngine searches for `name`: `registry` and its parents, or its scope's."""
    scope, _ = registry.split_scope_key(name)
    if scope is not None:
        return [candidate for candidate in _iter_descendants(registry.root) if candidate.scope == scope][:1]
    return [
        registry,
        *(_list_search_registries(registry.parent, name) if registry.parent is not None else []),
    ]


def _find_class(registry: Registry, name: str) -> Any:
    """Return the class of a name such as `HANAttention` or `mmaction.ResNet3d`, or None.

    `Registry.get` would import a dotted name. Configs also come from checkpoints, so this searches only
    the registries that are already imported.
    """
    _, class_name = registry.split_scope_key(name)
    for candidate in _list_search_registries(registry, name):
        if candidate.scope != "mmengine":
            candidate.import_from_location()
        if class_name in candidate.module_dict:
            return candidate.module_dict[class_name]
    if registry is MODELS:
        return import_module("avvp_zoo.migrations.zero_shot").LEGACY_MODULES.get(
            name.removeprefix("avvp_zoo.")
        )
    return None


def is_registered(registry: Registry, config: Mapping[str, Any]) -> bool:
    return _find_class(registry, str(config["type"])) is not None


def get_registered_class(registry: Registry, config: Mapping[str, Any]) -> Any:
    """Return the class that `config["type"]` names."""
    if not isinstance(config, Mapping) or not isinstance(name := config.get("type"), str):
        raise AVVPError(
            f"Each {registry.name} needs a type, and is written dict(type='Name', ...), but the config has "
            f"{config!r}."
        )
    if (cls := _find_class(registry, name)) is None:
        valid_names = (_list_search_registries(registry, name) or [registry])[0].module_dict
        hint = suggest_name(name.rpartition(".")[2], valid_names)
        raise AVVPError(
            f"No {registry.name} is registered as {name!r}. {hint} `avvp list` shows the built-in ones. If "
            "it is your own, name its module with --import or in the config's custom_imports."
        )
    return cls


def _iter_constructor_parameters(cls: type) -> Iterator[list[inspect.Parameter]]:
    """Yield the parameters of `cls`, and of each base that it forwards `**kwargs` to."""
    for base in cls.__mro__:
        # `nn.Module` and `object` declare `**kwargs` but accept none.
        if "__init__" in vars(base) and base.__module__ not in ("torch.nn.modules.module", "builtins"):
            yield (parameters := list(_get_signature(vars(base)["__init__"]).parameters.values())[1:])
            if not _accepts_var_keyword(parameters):
                return


def _accepts_var_keyword(parameters: list[inspect.Parameter]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters)


def get_constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    all_parameters = (p for parameters in reversed([*_iter_constructor_parameters(cls)]) for p in parameters)
    return {p.name: p for p in all_parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def validate_module_config(
    registry: Registry, config: Mapping[str, Any], extra_keys: Sequence[str] = ()
) -> None:
    """Reject an unknown type, or a key that is neither a constructor parameter nor in `extra_keys`."""
    cls = get_registered_class(registry, config)
    # A class that accepts `**kwargs` may list the valid keywords.
    keyword_names = getattr(cls, "other_settings", ())
    if _accepts_var_keyword([[], *_iter_constructor_parameters(cls)][-1]) and not keyword_names:
        return
    valid_keys = [*get_constructor_parameters(cls), *keyword_names, *extra_keys]
    if unknown_keys := [key for key in config if key not in ("type", *valid_keys)]:
        hint = " To replace a module and drop its inherited settings, add _delete_=True."
        hint = "" if registry is EXTRACTORS else hint  # These are chosen by flags, not by configs.
        hint = suggest_name(unknown_keys[0], valid_keys) + hint
        for name, variant in registry.module_dict.items():
            if getattr(variant, "__base__", None) is cls and unknown_keys[0] in get_constructor_parameters(
                variant
            ):
                hint = f"Its variant {name} has it, so set type={name!r}."
        raise AVVPError(f"{config['type']} has no setting {unknown_keys[0]!r}. {hint}")


def fill_constructor_defaults(
    registry: Registry, config: Mapping[str, Any], excluded_keys: Sequence[str] = ()
) -> dict[str, Any]:
    """Return `config` with every constructor default that is plain data."""
    parameters = get_constructor_parameters(get_registered_class(registry, config)).values()
    defaults = {
        p.name: p.default for p in parameters if p.name not in excluded_keys and _is_plain_data(p.default)
    }
    return {"type": config["type"], **defaults, **config}


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return value is None or type(value) in (bool, int, float, str)


def build_from_config(config: Mapping[str, Any], registry: Registry, **injected_arguments: Any) -> Any:
    """Build from `config`, adding the `injected_arguments` (such as sizes) that the class declares."""
    validate_module_config(registry, config)
    cls = get_registered_class(registry, config)
    parameters = get_constructor_parameters(cls)
    arguments = {key: value for key, value in config.items() if key != "type"}
    arguments = {key: value for key, value in injected_arguments.items() if key in parameters} | arguments
    if missing_names := [
        name for name, p in parameters.items() if p.default is p.empty and name not in arguments
    ]:
        raise AVVPError(
            f"{config['type']} needs a value for {', '.join(missing_names)}. Set it in the config."
        )
    try:
        return cls(**arguments)
    except (TypeError, ValueError) as error:
        raise AVVPError(f"Cannot build {config['type']}: {error}. Check its settings.") from error


class _Registry(Registry):
    def __init__(self, name: str, *locations: str, parent: Registry | None = None) -> None:
        super().__init__(name, build_from_config, parent, scope=_SCOPE)
        self.locations = locations

    def import_from_location(self) -> None:
        """Import the built-in modules. MMEngine's method also starts a logger, which imports torch."""
        for location in self.locations:
            import_module(location)

    def register_module(self, name: Any = None, force: bool = False, module: Any = None) -> Any:
        """Register a class. A rerun notebook cell, or a reloaded module, replaces its previous definition."""
        if module is None and (name is None or isinstance(name, str | list)):
            return partial(self.register_module, name, force)
        previous = self.module_dict.get(name if isinstance(name, str) else getattr(module, "__name__", ""))
        is_redefinition = repr(previous) == repr(module)  # the same name in the same module
        return super().register_module(name, force or is_redefinition, module)


# Through their common parent, other MMEngine projects build our modules, and we build theirs.
MODELS = _Registry("module", "avvp_zoo.models", "avvp_zoo.text.encoders", parent=MMENGINE_MODELS)
"""The registry of model modules. Decorate a class with `@MODELS.register_module()` to use it in configs."""

DATASETS = _Registry("dataset", "avvp_zoo.data")
"""The registry of datasets, which a config names in `dataset.type`."""

STAGES = _Registry("stage", "avvp_zoo.stages")
"""The registry of stages: the steps, such as training a teacher, that a config lists in `stages`."""

EXTRACTORS = _Registry("extractor", "avvp_zoo.extraction.extractors")
"""The registry of feature extractors, which `avvp extract` and `avvp predict` choose by name."""
