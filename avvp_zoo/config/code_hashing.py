"""Hashing the code behind a set of classes, ignoring comments, docstrings and formatting."""

import ast
import dis
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType

from avvp_zoo.config.plugins import find_module_file, is_external_module
from avvp_zoo.config.syntax import serialize_syntax
from avvp_zoo.utils.hashing import hash_values

HASH_VERSION = "v2"  # Hashes of version 1 have no prefix.

# Packages that compute no result. The modules of stored zero-shot checkpoints do.
_UNHASHED_PACKAGES = ("avvp_zoo.config", "avvp_zoo.errors", "avvp_zoo.utils", "avvp_zoo.migrations")
_HASHED_SUBPACKAGE = "avvp_zoo.migrations.zero_shot"
_SITE_PACKAGES = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
# Methods that Python 3.13 and 3.14 add to a class, and the function in which `dataclass` defines methods.
_GENERATED_METHODS = ("__replace__", "__annotate_func__")
DATACLASS_SCOPE = "__create_fn__"


def compute_versioned_hash(value: object) -> str:
    return f"{HASH_VERSION}:{hash_values(value)}"


def iter_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield each name in an import statement that may be a module."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.expr):
            yield from iter_imports(node, package)


@cache
def _analyze_module(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return the hash of a module's code, and the modules that it imports."""
    tree = ast.parse(source)
    return compute_versioned_hash(serialize_syntax(tree)), list(iter_imports(tree, package))


def _hash_modules(modules: Iterable[str], should_hash: Callable[[str], bool]) -> dict[str, str]:
    """Return the hashes of `modules` and their transitive imports, as far as `should_hash` accepts them."""
    hashes: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in hashes and should_hash(module) and (file := find_module_file(module)) is not None:
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            hashes[module], imports = _analyze_module(file.read_bytes(), package)
            pending += imports
    return hashes


def serialize_bytecode(code: CodeType) -> list[object]:
    """Return the instructions of `code` with their operands, but not its docstring or line numbers."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "NOP"]
    serialized: list[object] = [code.co_varnames]
    for instruction in instructions:
        operand = instruction.argval
        if instruction.opcode in dis.hasjrel:  # The offsets depend on NOPs, which depend on line breaks.
            operand = sum(other.offset < instruction.argval for other in instructions)
        elif isinstance(operand, CodeType):
            operand = serialize_bytecode(operand)
        elif isinstance(operand, frozenset):
            operand = sorted(map(ascii, operand))
        serialized.append(f"{instruction.opname} {operand!a}")
    return serialized


def _is_plain_value(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | tuple)


def _serialize_function(function: FunctionType) -> object:
    """Serialize a function's source. One from `exec` has only bytecode, which varies by Python version."""
    # The source of a lambda is its whole line, which may be a fragment of a statement.
    with suppress(OSError, SyntaxError):
        source = inspect.getsource(function)
        # `textwrap.dedent` would alter multi-line strings.
        return serialize_syntax(ast.parse(f"if 1:\n{source}" if source[0].isspace() else source))
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return serialize_bytecode(function.__code__), [
        ascii(value) for value in filter(_is_plain_value, defaults)
    ]


def _iter_functions(member: object) -> Iterator[FunctionType]:
    """Yield the functions behind a class attribute, such as a method or a property, unless generated."""
    if isinstance(member, property):
        candidates = [member.fget, member.fset, member.fdel]
    else:
        candidates = [member.func if isinstance(member, cached_property) else member]  # type: ignore[list-item]
    for function in map(inspect.unwrap, candidates):  # type: ignore[arg-type]
        if inspect.isfunction(function) and not function.__code__.co_qualname.startswith(DATACLASS_SCOPE):
            yield function


def _hash_class(cls: type) -> str:
    """Hash the methods and constants of a class from a script or a notebook, without the surrounding code."""
    members: dict[str, object] = {}
    for name, member in vars(cls).items():
        if name not in _GENERATED_METHODS and (functions := list(_iter_functions(member))):
            members[name] = [_serialize_function(function) for function in functions]
        elif _is_plain_value(member) and not name.startswith("__"):
            members[name] = ascii(member)
    return compute_versioned_hash(members)


def is_installed(module: str) -> bool:
    """Return whether `module` is in site-packages, and not in the user's own directories."""
    file = getattr(sys.modules.get(module), "__file__", None) or find_module_file(module)
    return file is not None and any(map(Path(file).is_relative_to, _SITE_PACKAGES))


def is_script_module(module: str) -> bool:
    """Return whether `module` is a script or a notebook, which another process cannot import."""
    return module == "__main__" or (is_external_module(module) and not find_module_file(module))


def _hash_user_modules(modules: list[str]) -> dict[str, str]:
    root_packages = {module.partition(".")[0] for module in modules}

    def is_user_module(module: str) -> bool:
        if not is_external_module(module) or find_module_file(module) is None:
            return False
        return module.partition(".")[0] in root_packages or not is_installed(module)

    return _hash_modules(modules, is_user_module)


def _split_by_origin(classes: Iterable[type]) -> tuple[dict[str, type], list[str]]:
    """Split `classes` and their bases into those from a script or notebook, and the others' modules."""
    script_classes = {}
    modules = []
    for base in (base for cls in classes for base in cls.__mro__):
        if is_script_module(module := base.__module__):
            script_classes[base.__qualname__] = base
        else:
            modules.append(module)
    return script_classes, modules


def hash_user_code(classes: Iterable[type], modules: Iterable[str] = ()) -> dict[str, str]:
    """Return, by name, the hashes of the user-defined code behind `classes` and `modules`, and its imports.

    An installed library is excluded, unless it defines one of `classes` or contains one of `modules`.
    """
    script_classes, class_modules = _split_by_origin(classes)
    class_hashes = {name: _hash_class(cls) for name, cls in script_classes.items()}
    return class_hashes | _hash_user_modules([*modules, *class_modules])


def find_user_code(classes: Iterable[type], modules: Iterable[str] = ()) -> dict[str, type | Path | None]:
    """Return the class or the source file behind each user-defined code hash, by the same names."""
    script_classes, class_modules = _split_by_origin(classes)
    user_modules = _hash_user_modules([*modules, *class_modules])
    return {**script_classes, **{module: find_module_file(module) for module in user_modules}}


def hash_built_in_code(classes: Iterable[type], modules: Iterable[str] = ()) -> str:
    """Return one hash of this package's code behind `classes` and `modules`, and its imports."""

    def computes_results(module: str) -> bool:
        is_excluded = module.startswith(_UNHASHED_PACKAGES) and not module.startswith(_HASHED_SUBPACKAGE)
        return module.startswith("avvp_zoo.") and not is_excluded

    class_modules = [base.__module__ for cls in classes for base in cls.__mro__]
    return compute_versioned_hash(_hash_modules([*class_modules, *modules], computes_results))
