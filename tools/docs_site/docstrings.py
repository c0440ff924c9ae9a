"""Rendering the package's signatures and docstrings as Markdown that GitHub and the site both display."""

import html
import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import griffe

import avvp_zoo

_MAX_SIGNATURE_WIDTH = 100
_CODE = re.compile(r"(`[^`]*`|(?<=\n\n)(?: {4}.*(?:\n+|$))+)")


@cache
def _load_package() -> Any:
    return griffe.load("avvp_zoo", search_paths=[Path(avvp_zoo.__file__).parents[1]])


def escape_prose(text: str) -> str:
    """Escape HTML and emphasis in `text`, except in code spans and indented code blocks."""
    pieces = _CODE.split(text)
    pieces[::2] = [html.escape(piece, quote=False).replace("*", r"\*") for piece in pieces[::2]]
    return "".join(pieces)


def _format_parameters(definition: Any) -> Iterator[str]:
    prefixes = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    has_star = False
    for parameter in definition.parameters:
        has_star |= parameter.kind is griffe.ParameterKind.var_positional
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            has_star = True
            yield "*"
        if parameter.name not in ("self", "cls"):
            annotation = f": {parameter.annotation}" if parameter.annotation else ""
            has_default = parameter.default is not None and parameter.kind not in prefixes
            default = f" = {parameter.default}" if has_default else ""
            yield f"{prefixes.get(parameter.kind, '')}{parameter.name}{annotation}{default}"


def _format_signature(definition: Any) -> str:
    parameters = list(_format_parameters(definition))
    returns = f" -> {definition.returns}" if definition.is_function and definition.returns else ""
    signature = f"{definition.name}({', '.join(parameters)}){returns}"
    if len(signature) > _MAX_SIGNATURE_WIDTH:
        signature = "\n".join(
            [f"{definition.name}(", *(f"    {text}," for text in parameters), f"){returns}"]
        )
    return f"```python\n{signature}\n```"


def _format_sections(docstring: Any) -> Iterator[str]:
    for section in docstring.parse("google", warn_missing_types=False):
        title = section.kind.value.capitalize()
        if section.kind is griffe.DocstringSectionKind.text:
            yield escape_prose(section.value)
        elif section.kind is griffe.DocstringSectionKind.admonition:
            yield f"**{section.title}:** {escape_prose(section.value.description)}"
        elif section.kind is griffe.DocstringSectionKind.examples:
            yield from (f"```python\n{text}\n```" for _, text in section.value)
        elif title in ("Returns", "Yields"):
            # griffe reads each line as an item, and any text before a colon as its type.
            text = re.findall(rf"^{title}:\n((?: .*\n?)+)", docstring.value, re.MULTILINE)[0]
            yield f"**{title}:** {escape_prose(textwrap.dedent(text).strip())}"
        else:
            yield f"**{title}:**"
            yield "\n".join(
                f"- `{getattr(item, 'name', None) or item.annotation}`: "
                + textwrap.indent(escape_prose(item.description), "  ").lstrip()
                for item in section.value
            )


def render_definition(path: str, members: Sequence[str] = (), title: str = "", level: int = 3) -> str:
    """Return the heading, signature and docstring of the definition at the dotted `path`.

    Args:
        members: The names of the class's members to render below it.
        title: The heading, which defaults to `path`.
    """
    definition = _load_package()[path.removeprefix("avvp_zoo.")]
    blocks = [f"{'#' * level} `{title or path}`"]
    if definition.is_function or (definition.is_class and definition.parameters):
        blocks.append(_format_signature(definition))
    constructor = definition.members.get("__init__") if definition.is_class else None
    for docstring in filter(None, [definition.docstring, constructor and constructor.docstring]):
        blocks += _format_sections(docstring)
    blocks += [
        render_definition(f"{path}.{name}", (), f"{definition.name}.{name}", level + 1) for name in members
    ]
    return "\n\n".join(blocks)
