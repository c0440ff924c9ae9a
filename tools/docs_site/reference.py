"""The generated sections of the reference pages.

A section lies between `<!-- generated: NAME [ARGUMENT ...] -->` and `<!-- end -->`. NAME is a key of
`_RENDERERS`, or a dotted path in the package followed by the members to show.
"""

import argparse
import re
from collections.abc import Callable

from avvp_zoo.cli import COMMANDS, build_command_parser
from avvp_zoo.models.slots import SLOTS, get_slot_name
from avvp_zoo.registry import DATASETS, EXTRACTORS, MODELS, STAGES
from docs_site.docstrings import escape_prose, render_definition

_SECTION = re.compile(r"^(<!-- generated: (.+) -->)\n(?s:.*?)^<!-- end -->", re.MULTILINE)


def _format_invocation(action: argparse.Action) -> str:
    formatter = argparse.HelpFormatter("avvp")
    # argparse has no public way to format one argument. Unlike `--help`, this has no colors.
    metavar = action.dest.upper() if action.option_strings else action.dest
    values = formatter._format_args(action, metavar) if action.nargs != 0 else ""
    return " ".join(filter(None, [", ".join(action.option_strings), values]))


def _format_help(action: argparse.Action) -> str:
    return escape_prose(str(action.help) % vars(action)).replace("|", "&#124;")


def _render_command(name: str) -> str:
    parser = build_command_parser(name)
    rows = [
        f"| `{_format_invocation(action)}` | {_format_help(action)} |"
        for group in parser._action_groups
        for action in group._group_actions
        if action.dest != "help" and action.help != argparse.SUPPRESS
    ]
    examples = [line.strip() for line in str(parser.epilog).splitlines()[1:]]
    heading = [f"## avvp {name}", "", escape_prose(str(parser.description)), ""]
    return "\n".join(
        [*heading, "```bash", *examples, "```", "", "| Argument | Meaning |", "|---|---|", *rows]
    )


def _render_commands() -> str:
    overview = [f"| [`{name}`](#avvp-{name}) | {summary} |" for name, summary in COMMANDS.items()]
    table = "\n".join(["| Command | Use it to |", "|---|---|", *overview])
    return "\n\n".join([table, *map(_render_command, COMMANDS)])


def _render_class(cls: type, *members: str) -> str:
    return render_definition(f"{cls.__module__}.{cls.__name__}", members, cls.__name__)


def _render_slots() -> str:
    return "\n\n".join(_render_class(slot.base, "forward") for slot in SLOTS.values())


def _render_modules() -> str:
    for registry in (MODELS, STAGES, DATASETS, EXTRACTORS):
        registry.import_from_location()
    models = MODELS.module_dict.values()
    groups = {f"`{slot}`": [cls for cls in models if get_slot_name(cls) == slot] for slot in SLOTS}
    groups["Parsers, text encoders and other modules"] = [cls for cls in models if get_slot_name(cls) is None]
    for title, registry in {"Stages": STAGES, "Datasets": DATASETS, "Extractors": EXTRACTORS}.items():
        groups[title] = list(registry.module_dict.values())
    sections = []
    for title, classes in groups.items():
        sections += [f"## {title}", *map(_render_class, sorted(classes, key=lambda cls: cls.__name__))]
    return "\n\n".join(sections)


_RENDERERS: dict[str, Callable[[], str]] = {
    "commands": _render_commands,
    "slots": _render_slots,
    "modules": _render_modules,
}


def update_generated_sections(page: str) -> str:
    """Return the Markdown `page` with each generated section rendered from the current code."""

    def render_section(match: re.Match[str]) -> str:
        name, *members = match[2].split()
        body = _RENDERERS[name]() if name in _RENDERERS else render_definition(name, members)
        return f"{match[1]}\n\n{body}\n\n<!-- end -->"

    return _SECTION.sub(render_section, page)
