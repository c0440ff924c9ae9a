"""Recomputing version 1 of the code hashes, to recognise user-defined code that has not changed since.

Version 1 hashed `ast.unparse` of a module, whose f-strings are quoted in one of three ways:

| Python | `f"{row['a']}"` | Rule |
|---|---|---|
| 3.11 | `f"{row['a']}"` | Replacement fields contain neither the enclosing quote nor a backslash. |
| 3.12.0 to 3.12.8, 3.13.0, 3.13.1 | `f'{row['a']}'` | Only the literal text decides the quote. |
| Later | `f"{row['a']}"` | Replacement fields avoid the enclosing quote where they can. |
"""

import ast
import inspect
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from avvp_zoo.config.code_hashing import find_user_code, hash_user_code
from avvp_zoo.config.plugins import is_external_module
from avvp_zoo.utils.hashing import hash_values

_QUOTES = ("'", '"', '"""', "'''")  # in order of preference
_ANNOTATE_METHOD = "__annotate_func__"  # A class with annotations has it only since Python 3.14.


def _escape_text(text: str, verbatim: str = "") -> str:
    """Escape backslashes, and the unprintable characters that are not in `verbatim`."""
    return "".join(char if char in verbatim else repr(char)[1:-1] for char in text)


def _quote_text(text: str, constraints: Iterable[str], prefix: str, original: ast.expr) -> ast.expr:
    """Return a node that unparses to `text` in the first quote that suits every string of `constraints`."""
    quotes = list(_QUOTES)
    for piece in constraints:
        quotes = [quote for quote in quotes if quote not in piece and (len(quote) == 3 or "\n" not in piece)]
        quotes.sort(key=lambda quote: piece.endswith(quote[0]))
    return ast.Name(f"{prefix}{quotes[0]}{text}{quotes[0]}") if quotes else original


class _LegacyFStrings(ast.NodeTransformer):
    """Replaces each f-string with its text from Python 3.11, or else from the first releases of 3.12."""

    def __init__(self, is_python_311: bool) -> None:
        self.is_python_311 = is_python_311
        self.depth = 0  # of replacement fields

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.depth += 1
        node.value = self.visit(node.value)
        self.depth -= 1
        for value in getattr(node.format_spec, "values", []):
            self.visit(value)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not (self.is_python_311 and self.depth and isinstance(node.value, str)):
            return node
        text = _escape_text(node.value, verbatim="\n\t")
        return _quote_text(text, [text], node.kind or "", node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        is_nested_in_311 = self.is_python_311 and self.depth > 0
        pieces = []
        constraints = []
        for value in node.values:
            if isinstance(value, ast.Constant):
                text = str(value.value).replace("{", "{{").replace("}", "}}")
                pieces.append(_escape_text(text, verbatim="\n\t" if is_nested_in_311 else ""))
            else:
                pieces.append(ast.unparse(self.visit(value)))
            if self.is_python_311 or isinstance(value, ast.Constant):
                constraints.append(pieces[-1])
        text = "".join(pieces)
        return _quote_text(text, [text] if is_nested_in_311 else constraints, "f", node)


def _hash_module(file: Path, transformer: ast.NodeTransformer) -> str:
    return hash_values(ast.unparse(transformer.visit(ast.parse(file.read_bytes()))))


def _hash_class(cls: type, excluded_method: str | None) -> str:
    """Hash the raw source of the plain methods of a class from a script or a notebook, and its constants."""
    pieces = []
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and name != excluded_method:
            try:
                pieces.append(inspect.getsource(member))
            except OSError:
                code = member.__code__
                constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
                pieces.append(f"{code.co_code.hex()} {code.co_names} {constants}")
        elif isinstance(member, int | float | str | tuple) and not name.startswith("__"):
            pieces.append(f"{name} = {member!r}")
    return hash_values("\n".join(pieces))


def iter_version_1_hashes(classes: Iterable[type], modules: Iterable[str] = ()) -> Iterator[dict[str, str]]:
    """Yield the version 1 hashes of the user-defined code by name, as each Python version computed them."""
    origins = find_user_code(classes, modules)
    script_classes = {name: cls for name, cls in origins.items() if isinstance(cls, type)}
    files = {name: file for name, file in origins.items() if isinstance(file, Path)}
    for transformer, excluded_method in [
        (ast.NodeTransformer(), _ANNOTATE_METHOD),
        (_LegacyFStrings(is_python_311=True), _ANNOTATE_METHOD),
        (_LegacyFStrings(is_python_311=False), _ANNOTATE_METHOD),
        (ast.NodeTransformer(), None),
    ]:
        class_hashes = {name: _hash_class(cls, excluded_method) for name, cls in script_classes.items()}
        yield class_hashes | {name: _hash_module(file, transformer) for name, file in files.items()}


def matches_file_hashes(cls: type, stored_hashes: Mapping[str, str]) -> bool:
    """Return whether the code of `cls` is that in a checkpoint from before format version 4.

    Such a checkpoint has a hash of each entire file, and of each class from a script or a notebook.
    """
    user_bases = [base for base in cls.__mro__ if is_external_module(base.__module__)]
    if not user_bases:
        return True
    # Values are compared without their names, because a file may have been renamed.
    stored_values = set(stored_hashes.values())
    candidates = [hash_user_code([cls]), *iter_version_1_hashes([cls])]
    if all(any(hashes[name] in stored_values for hashes in candidates) for name in candidates[0]):
        return True
    # A script's class may now be imported from a module.
    return all(
        stored_hashes.get(base.__qualname__) in (_hash_class(base, _ANNOTATE_METHOD), _hash_class(base, None))
        for base in user_bases
    )
