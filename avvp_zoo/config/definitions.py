"""Hashing a user-defined class with only the functions, classes and constants that it refers to.

Names are resolved in the running process. The hash is therefore the same whether the class is in a module, a
script or a notebook, and is unaffected by the rest of its file. Checkpoints store it, so a change to the
serialization needs a migration.
"""

import ast
import dis
import inspect
import re
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from mmengine.registry import Registry

from avvp_zoo.config.code_hashing import (
    DATACLASS_SCOPE,
    compute_versioned_hash,
    hash_user_code,
    is_installed,
    iter_imports,
    serialize_bytecode,
)
from avvp_zoo.config.plugins import is_external_module
from avvp_zoo.config.syntax import serialize_syntax
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.local_paths import strip_directories

type Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef

# Class attributes that Python generates, or that only training reads.
_IGNORED_ATTRIBUTE = re.compile(r"_abc_impl|_is_protocol|__annotate_func__|replayable|training_settings")
_MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps)(:\d+)?")

_parse_source = lru_cache(maxsize=32)(ast.parse)


def iter_definitions(node: ast.AST, scope: str = "") -> Iterator[tuple[str, Definition]]:
    """Yield each function, lambda and class under `node`, with its qualified name."""
    for child in ast.iter_child_nodes(node):
        child_scope = scope
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            name = scope + getattr(child, "name", "<lambda>")
            yield name, child
            child_scope = f"{name}." if isinstance(child, ast.ClassDef) else f"{name}.<locals>."
        yield from iter_definitions(child, child_scope)


@lru_cache(maxsize=4096)
def find_syntax(function: FunctionType, code: CodeType, qualified_name: str) -> Definition | None:
    """Return the definition of `qualified_name` in the file or notebook cell of `function`, if it has one.

    The result is cached by `function` and its `code`, because an edit to the file changes neither.
    """
    try:
        tree = _parse_source("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None

    def get_line_distance(node: Definition) -> int:
        first_line = min(child.lineno for child in [node, *getattr(node, "decorator_list", [])])
        return max(first_line - code.co_firstlineno, code.co_firstlineno - (node.end_lineno or 0), 0)

    matches = [node for name, node in iter_definitions(tree) if name == qualified_name]
    return min(matches, key=get_line_distance, default=None)


def _serialize_without_annotations(node: ast.AST) -> str:
    node = deepcopy(node)
    for child in ast.walk(node):
        vars(child).update(annotation=None, returns=None)
    return serialize_syntax(node)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _iter_mutated_names(node: ast.AST) -> Iterator[str]:
    """Yield each variable that `node` modifies as `NAME`, and each attribute as `.NAME`."""
    for child in ast.walk(node):
        match child:
            case ast.Global(names) | ast.Nonlocal(names):
                yield from names
                continue
            case ast.Subscript(target, ctx=ast.Store()):
                pass
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATING_METHODS:
                pass
            case ast.AugAssign(ast.Attribute() as target):
                pass
            case ast.Attribute(owner, ctx=ast.Store()) if getattr(owner, "id", None) != "self":
                target = child
            case _:
                continue
        if isinstance(target, ast.Name | ast.Attribute):
            yield target.id if isinstance(target, ast.Name) else f".{target.attr}"


class _DefinitionGraph:
    """The serialized definitions that are reachable from a class."""

    def __init__(self, cls: type) -> None:
        self._root_packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
        self._entries: set[tuple[str, str, str]] = set()  # (owner, name, serialized value)
        self._mutated_names: set[str] = set()
        self._visited: set[type | FunctionType] = set()
        self._active_ids: set[int] = set()  # of the values being serialized, which may contain themselves
        self._serialize(cls)

    def get_entries(self) -> list[tuple[str, str, str]]:
        """Return the entries without the counters and caches that the code modifies as it runs."""
        return sorted(entry for entry in self._entries if entry[1] not in self._mutated_names)

    def _is_user_module(self, module: str) -> bool:
        is_in_root_package = module.partition(".")[0] in self._root_packages
        return is_external_module(module) and (is_in_root_package or not is_installed(module))

    def _is_user_function(self, value: object) -> bool:
        return (
            isinstance(value, FunctionType)
            and self._is_user_module(value.__globals__.get("__name__", "__main__"))
            and not value.__code__.co_qualname.startswith(DATACLASS_SCOPE)
        )

    def _add_entry(self, owner: str, name: str, value: object, used_names: Collection[str] = ()) -> None:
        self._entries.add((owner, name, hash_values(self._serialize(value, used_names))))

    def _visit_class(self, cls: type) -> None:
        self._add_entry(cls.__qualname__, "<bases>", cls.__bases__)
        for name, member in vars(cls).items():
            is_special = name.startswith("_") and name.endswith("_")
            if not _IGNORED_ATTRIBUTE.fullmatch(name) and (
                not is_special or self._is_user_function(inspect.unwrap(member))
            ):
                self._add_entry(cls.__qualname__, f".{name}", member)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        owner = code.co_qualname
        code_objects = list(_iter_code_objects(code))
        if (node := find_syntax(function, code, owner)) is None:
            self._entries.add((owner, "<code>", hash_values(serialize_bytecode(code))))
        else:
            self._entries.add((owner, "<code>", _serialize_without_annotations(node)))
            self._mutated_names.update(_iter_mutated_names(node))
            # A module that the function imports may not be loaded yet, so its entire file is hashed.
            imports = iter_imports(node, function.__globals__.get("__package__") or "")
            self._add_entry(owner, "<imports>", hash_user_code([], filter(self._is_user_module, imports)))
        self._add_entry(owner, "<defaults>", [function.__defaults__, function.__kwdefaults__])
        variables = {
            instruction.argval: function.__globals__[instruction.argval]
            for child in code_objects
            for instruction in dis.get_instructions(child)
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__
        }
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        used_names = {
            name
            for child in code_objects
            for name in (*child.co_names, *child.co_consts)
            if isinstance(name, str)
        }
        for name, value in variables.items():
            if not name.startswith("__"):
                self._add_entry(owner, name, value, used_names)

    def _serialize(self, value: Any, used_names: Collection[str] = ()) -> object:
        """Serialize `value`. Of a module, a namespace or a registry, only the `used_names` are included."""
        if id(value) in self._active_ids:
            return getattr(value, "__qualname__", None)
        self._active_ids.add(id(value))
        try:
            return self._serialize_definition(value) or self._serialize_data(value, used_names)
        finally:
            self._active_ids.remove(id(value))

    def _serialize_definition(self, value: Any) -> str | None:
        """Visit a user-defined class or function and return its name. Return None for other values."""
        is_user_class = isinstance(value, type) and self._is_user_module(value.__module__)
        if not (is_user_class or self._is_user_function(value)):
            return None
        if value not in self._visited:
            self._visited.add(value)
            # The definition may use other attributes of the module that it was reached through.
            outer_ids, self._active_ids = self._active_ids, set()
            (self._visit_class if is_user_class else self._visit_function)(value)
            self._active_ids = outer_ids
        return value.__qualname__

    def _serialize_data(self, value: Any, used_names: Collection[str]) -> object:
        serialize = partial(self._serialize, used_names=used_names)
        match value:
            case Enum():
                return [value.name, serialize(value.value)]
            case str() | PurePath():  # Devices and directories differ between machines.
                return "device" if _DEVICE_NAME.fullmatch(str(value)) else strip_directories(str(value))
            case float():  # A computed constant's last digits do too.
                return f"{value:.12g}"
            case None | int() | complex() | bytes() | range() | slice() | re.Pattern():
                return ascii(value)
            case list() | tuple():
                return list(map(serialize, value))
            case Set():
                return sorted(hash_values(serialize(element)) for element in value)
            case Mapping():
                return [[serialize(key), serialize(child)] for key, child in value.items()]
            case Registry():
                return [
                    serialize(cls) for name, cls in sorted(value.module_dict.items()) if name in used_names
                ]
            case ModuleType() if not self._is_user_module(value.__name__):
                return value.__name__
            case ModuleType() | Namespace() | SimpleNamespace():
                for name in vars(value).keys() & used_names:
                    self._add_entry("<namespace>", f".{name}", vars(value)[name], used_names)
                return "namespace"
            case property():
                return serialize([value.fget, value.fset, value.fdel])
            case cached_property():
                return serialize(value.func)
            case partial():
                return serialize([value.func, value.args, value.keywords])
            case MethodType():
                return serialize([value.__func__, value.__self__])
            case type():
                return value.__name__
        if self._is_user_module(type(value).__module__):
            attributes = getattr(value, "__dict__", {}).items()
            return serialize([type(value), {name: child for name, child in attributes if name[0] != "_"}])
        if hasattr(value, "__wrapped__"):
            return serialize(value.__wrapped__)
        if hasattr(value, "tolist"):  # an array or a tensor
            return hash_values(value.tolist())
        if type(value).__name__ == "dtype":
            return str(value)
        return getattr(value, "__name__", type(value).__name__.lstrip("_"))


def hash_definition(cls: type) -> str | None:
    """Return the hash of a user-defined class and of all that it refers to, or None for a built-in class."""
    if not is_external_module(cls.__module__):
        return None
    return compute_versioned_hash(_DefinitionGraph(cls).get_entries())
