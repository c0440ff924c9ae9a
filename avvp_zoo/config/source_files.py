"""Collecting the source of user-defined classes as text, so that it can be published with their weights."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.util import decode_source
from pathlib import Path
from symtable import SymbolTable, symtable
from types import FunctionType, ModuleType
from typing import Any

from avvp_zoo.config.code_hashing import find_user_code, is_installed, is_script_module
from avvp_zoo.config.definitions import find_syntax, iter_definitions
from avvp_zoo.config.plugins import is_external_module
from avvp_zoo.utils.local_paths import strip_directories

SCRIPT_FILENAME = "script_definitions.py"
MISSING_SOURCE_COMMENT = "# Not included:"


def _find_import(name: str, value: object) -> str | None:
    """Return a statement that binds `name` to `value`, if an imported module has it as an attribute."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}")
    # The defining package comes first, because any other module may have imported the value too.
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    for module in sorted(
        sys.modules, key=lambda key: (key.partition(".")[0] != package, key.count("."), key)
    ):
        for attribute in (name, getattr(value, "__name__", name)):
            is_match = getattr(sys.modules[module], "__dict__", {}).get(attribute) is value
            if is_match and not is_script_module(module):
                return f"from {module} import {attribute}" + ("" if attribute == name else f" as {name}")
    return None


def _is_literal(value: object) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def _format_assignment(name: str, value: Any) -> str | None:
    """Return a statement that binds `name` to `value`, if that is a literal, a tensor or an array."""
    if type(value).__name__ == "Tensor":
        return f"import torch\n{name} = torch.tensor({value.tolist()}, dtype={value.dtype})"
    if type(value).__name__ == "ndarray":
        return f"import numpy\n{name} = numpy.array({value.tolist()}, '{value.dtype}')"
    return f"{name} = {strip_directories(value)!r}" if _is_literal(value) else None


def _iter_global_names(scope: SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for child in scope.get_children():
        yield from _iter_global_names(child)


def _find_class_without_methods(cls: Any) -> ast.AST | None:
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(inspect.getsource(cls))
    # `linecache` has each cell of a notebook, in the order of execution and with no modification time.
    for filename in reversed([name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]):
        with suppress(SyntaxError):
            definitions = dict(iter_definitions(ast.parse("".join(linecache.getlines(filename)))))
            if cls.__qualname__ in definitions:
                return definitions[cls.__qualname__]
    return None


class _ScriptExcerpt:
    """An importable excerpt of a script or a notebook: some of its classes, and the globals that they use."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.imported_modules: list[str] = []
        self._bound_names: set[str] = set()

    def add_global(self, name: str, value: Any) -> None:
        if name in self._bound_names:
            return
        self._bound_names.add(name)
        definition = inspect.unwrap(value) if callable(value) else value
        if isinstance(definition, type | FunctionType) and is_script_module(definition.__module__):
            statement = self._format_definition(name, definition)
        elif is_dataclass(value) and is_script_module(value.__module__):
            self.add_global(type(value).__name__, type(value))
            arguments = strip_directories({item.name: getattr(value, item.name) for item in fields(value)})
            statement = (
                f"{name} = {type(value).__name__}(**{arguments!r})" if _is_literal(arguments) else None
            )
        elif not (statement := _format_assignment(name, value)) and (statement := _find_import(name, value)):
            self.imported_modules.append(statement.split()[1])
        self.statements.append(statement or f"{MISSING_SOURCE_COMMENT} {name}")

    def _format_definition(self, name: str, definition: type | FunctionType) -> str | None:
        """Return the source of `definition`, after adding the globals that it refers to."""
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        node: ast.AST | None = None
        namespace = getattr(sys.modules.get(definition.__module__), "__dict__", {})
        # `inspect` cannot find a class in a notebook, but it finds the cell of any of its methods.
        for function in (inspect.unwrap(member) for member in members if callable(member)):
            if isinstance(function, FunctionType) and (
                node := find_syntax(function, function.__code__, definition.__qualname__)
            ):
                namespace = function.__globals__
                break
        else:
            node = _find_class_without_methods(definition)
        if node is None:
            return None
        for global_name in _iter_global_names(symtable(ast.unparse(node), name, "exec")):
            if global_name in namespace and not global_name.startswith("__"):
                self.add_global(global_name, namespace[global_name])
        if isinstance(node, ast.Lambda):
            return f"{name} = {ast.unparse(node)}"
        return ast.unparse(node) + (
            "" if definition.__name__ == name else f"\n{name} = {definition.__name__}"
        )


def collect_source_files(classes: Iterable[type]) -> dict[str, str]:
    """Return the source behind the user-defined `classes` by relative path, without installed packages.

    A module is copied in full. A script or a notebook also holds its author's commands and paths, so only
    the definitions that `classes` need are taken from it.
    """
    classes = list(classes)
    excerpt = _ScriptExcerpt()
    for cls in classes:
        if is_script_module(cls.__module__):
            excerpt.add_global(cls.__name__, cls)
    files = {}
    if excerpt.statements:
        files[SCRIPT_FILENAME] = (
            "\n\n".join(["from __future__ import annotations", *excerpt.statements]) + "\n"
        )
    imported_modules = [
        module
        for module in excerpt.imported_modules
        if is_external_module(module) and not is_installed(module)
    ]
    for module, file in find_user_code(classes, imported_modules).items():
        if isinstance(file, Path) and not is_installed(module):
            suffix = "/__init__.py" if file.stem == "__init__" else ".py"
            files[module.replace(".", "/") + suffix] = decode_source(file.read_bytes())
    return files
