"""Finding and importing user-defined modules."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, invalidate_caches
from itertools import count
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger

_LIBRARIES = (
    "avvp_zoo",
    "mmengine",
    "torch",
    "torch_geometric",
    "transformers",
    "numpy",
    *sys.stdlib_module_names,
)


def find_import_file(name: str, directory: Path | None) -> Path | None:
    """Return the .py file that `name` refers to, in `directory` or else in the current directory."""
    relative = name if name.endswith(".py") else f"{name}.py"
    candidates = [Path(parent, relative) for parent in (directory, Path.cwd()) if parent]
    return next((file.resolve() for file in candidates if file.is_file()), None)


def _import_file(file: Path) -> str:
    """Import a file and return its module's name. That is its stem, unless another module has that name."""
    for name in (file.stem.replace(".", "_") + "_" * suffix_length for suffix_length in count()):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec is not None and spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        if (module_file := find_module_file(name)) is not None and module_file.resolve() == file:
            break
    return import_module(name).__name__


def _import_module(name: str) -> str:
    if name.endswith(".py"):
        raise ImportError("there is no such file")
    return import_module(name).__name__


def import_modules(
    names: Sequence[str], directory: Path | None = None, allow_failures: bool = False
) -> list[str]:
    """Import .py files, or modules from `directory`, the current one or PYTHONPATH. Return the names."""
    imported = []
    for name in names:
        import_module("avvp_zoo.utils.workarounds")  # The module is likely to import MMEngine's hooks.
        file = find_import_file(name, directory)
        search_paths = [str(path.resolve()) for path in (directory, file and file.parent, Path.cwd()) if path]
        sys.path += [path for path in dict.fromkeys(search_paths) if path not in sys.path]
        invalidate_caches()
        try:
            imported.append(_import_file(file) if file else _import_module(name))
        except ImportError as error:
            if not allow_failures:
                raise AVVPError(
                    f"Cannot import {name!r} ({error}). Put it beside the config, in the current "
                    "directory or on PYTHONPATH."
                ) from error
            logger.warning(
                f"Cannot import {name} ({error}). Continuing without it, because allow_failed_imports is set."
            )
    return imported


def _iter_scopes(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(name := value.get("type"), str) and "." in name:
            yield name.partition(".")[0]
        value = list(value.values())
    if isinstance(value, list | tuple):
        for child in value:
            yield from _iter_scopes(child)


def import_scopes(config: Mapping[str, Any]) -> None:
    """Import `SCOPE.registry` for each type of the form `SCOPE.Name`, as MMEngine does."""
    for scope in set(_iter_scopes(config)):
        try:
            import_module(f"{scope}.registry")
        except ModuleNotFoundError as error:
            # A project may define its registry elsewhere. An unknown scope is reported at build time.
            if error.name not in (scope, f"{scope}.registry"):
                raise AVVPError(
                    f"Cannot import {scope}.registry ({error}), which the config needs for its {scope}.* "
                    "types. Install the missing package."
                ) from error


def is_external_module(module: str) -> bool:
    """Return whether `module` is outside this package, its main dependencies and the standard library."""
    return module.partition(".")[0] not in _LIBRARIES


def find_module_file(module: str) -> Path | None:
    """Find a module's source without importing it."""
    if file := getattr(sys.modules.get(module), "__file__", None):
        return Path(file) if file.endswith(".py") else None
    parent = sys.modules.get(module.rpartition(".")[0])
    if parent is not None and "__path__" not in vars(parent):  # `module` is a name defined in a plain module.
        return None
    package, *submodules = module.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    stems = [Path(location, *submodules) for location in spec.submodule_search_locations or []]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    files += [Path(spec.origin)] if spec.origin and not submodules else []
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)
