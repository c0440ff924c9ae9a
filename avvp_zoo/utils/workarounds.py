"""Workarounds for what other libraries do when they are imported.

Importing this module imports MMEngine's training code, and defers two of its imports until they are used:

- `transformers` takes seconds, and MMEngine imports it only to register Adafactor.
- `cv2` fails on a server without libGL, and MMEngine uses it only to draw images.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS


class _Adafactor:
    def __new__(cls, params: Any, **kwargs: Any) -> Any:
        return import_module("transformers").Adafactor(params, **kwargs)

    def __init__(self, params: Any, **kwargs: Any) -> None:
        """Declare to config validation that any keyword is forwarded. This is never called."""


class _LazyModule(ModuleType):
    """Imports the real module on the first attribute access."""

    def __getattr__(self, name: str) -> Any:
        # The import system and `inspect` probe these on every entry of `sys.modules`.
        if name in ("__file__", "__path__"):
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


@contextmanager
def _substitute_module(name: str, substitute: ModuleType | None) -> Iterator[None]:
    """Make `import name` give `substitute`, or fail for None, unless that module is already imported."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = substitute  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


def import_without_transformers(name: str) -> ModuleType:
    """Import a module whose optional import of `transformers` serves nothing that we use."""
    with _substitute_module("transformers", None):
        return import_module(name)


def import_geometric_nn() -> ModuleType:
    """Import `torch_geometric.nn`, which is slow, so call this only once a graph module is built."""
    # On import it compiles two classes that we never use with `torch.jit.script`, which torch 2.16 removed.
    lacks_script = not hasattr(torch.jit, "script")
    if lacks_script:
        vars(torch.jit)["script"] = lambda uncompiled: uncompiled
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return import_without_transformers("torch_geometric.nn")
    finally:
        if lacks_script:
            del vars(torch.jit)["script"]


with _substitute_module("cv2", _LazyModule("cv2")):
    import_without_transformers("mmengine.runner")
if "Adafactor" not in OPTIMIZERS.module_dict:
    OPTIMIZERS.register_module("Adafactor", module=_Adafactor)
