"""A canonical form of Python source, which depends only on what the code does.

`ast.dump` and `ast.unparse` both vary between Python versions, so neither can be hashed. Stored hashes depend
on this form: a change to it needs a new `HASH_VERSION` in `code_hashing.py`, and a migration.
"""

import ast
from itertools import groupby

_IGNORED_FIELDS = frozenset({"ctx", "type_comment", "type_ignores"})


def _is_no_op(node: object) -> bool:
    """Return whether `node` is `pass` or a bare constant, such as a docstring or `...`."""
    return type(node) is ast.Pass or (type(node) is ast.Expr and type(node.value) is ast.Constant)


def _serialize_fstring(node: ast.JoinedStr) -> str:
    """Serialize an f-string with adjacent literals merged, because parsers split them differently."""
    pieces: list[str] = []
    for is_literal, values in groupby(node.values, lambda value: type(value) is ast.Constant):
        if not is_literal:
            pieces += map(serialize_syntax, values)
        elif text := "".join(value.value for value in values):  # type: ignore[attr-defined]
            pieces.append(ascii(text))
    return "+".join(pieces) or "''"


def serialize_syntax(node: object) -> str:
    """Return a syntax tree as text, without positions, docstrings or the spelling of its literals.

    Empty fields are omitted, so that a field added by a later Python version changes nothing.
    """
    if type(node) is ast.Constant or type(node) is ast.MatchSingleton:
        return ascii(node.value)  # `repr` depends on the Unicode version.
    if type(node) is ast.JoinedStr:
        return f"({_serialize_fstring(node)})"
    if type(node) is list:
        return f"[{','.join([serialize_syntax(child) for child in node if not _is_no_op(child)])}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={serialize_syntax(value)}"
        for name in sorted(node._fields)
        if name not in _IGNORED_FIELDS and (value := getattr(node, name, None))
    ]
    return f"{type(node).__name__}({','.join(fields)})"
