"""Parsing row names, which may contain `=`, and converting a LaTeX name to plain text."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

from avvp_zoo.errors import AVVPError, suggest_name

_REFERENCE = re.compile(r"[~\s]*\\(?:\w*cite\w*|ref|label|footnote)\*?(?:\[[^]]*])*\{(?:[^{}]|\{[^{}]*})*}")
_TOKEN = re.compile(r"\\([A-Za-z]+)|\\(.)|[{}$^]|~")
_SYMBOLS = {"dagger": "†", "dag": "†", "ddagger": "‡", "ddag": "‡", "ast": "*", "star": "*"}
_SYMBOLS |= {"times": "×", "pm": "±", "to": "→", "rightarrow": "→", "lambda": "λ", "Lambda": "Λ"}
_ACCENTS = {"'": "\u0301", "`": "\u0300", "^": "\u0302", "~": "\u0303", '"': "\u0308"}


def list_splits(text: str) -> list[tuple[str, str]]:
    """Return (prefix, suffix) for each `=` in `text`, from left to right."""
    return [(text[: match.start()], text[match.end() :]) for match in re.finditer("=", text)]


def split_named_directories(argument: str) -> tuple[str, list[Path]]:
    """Split NAME=DIR,DIR at the first `=` that is followed by the most existing directories."""
    candidates = [(name, list(map(Path, suffix.split(",")))) for name, suffix in list_splits(argument)]
    return max(candidates, key=lambda candidate: sum(map(Path.is_dir, candidate[1])))


def resolve_names(names: Mapping[str, str], labels: Collection[str]) -> dict[str, str]:
    """Return `names` by label. ROW=NAME is split again, at the longest label, if its ROW is not a label."""
    resolved = {}
    for label, name in names.items():
        splits = [(label, name), *reversed(list_splits(f"{label}={name}"))]
        if not (matches := [split for split in splits if split[0] in labels]):
            raise AVVPError(f"There is no row {label!r}. {suggest_name(label, list(labels))}")
        row_label, row_name = matches[0]
        if not row_name.strip():
            raise AVVPError(f"The new name of the row {row_label!r} is empty. Write it as ROW=NAME.")
        resolved[row_label] = row_name
    return resolved


def check_latex_name(latex: str) -> None:
    """Reject a name that would break the rest of its table."""
    unescaped = re.sub(r"\\.", "", latex)
    while (reduced := re.sub(r"\{([^{}]*)}", r"\1", unescaped)) != unescaped:
        unescaped = reduced
    if re.search(r"[{}%&#\\]", unescaped) or unescaped.count("$") % 2:
        raise AVVPError(
            f"The LaTeX name '{latex}' has an unmatched brace or $, an unescaped %, & or #, or a trailing "
            "backslash. Correct it, or use --names for plain text."
        )


def _convert_token(match: re.Match[str]) -> str:
    command, character = match.groups()
    if command is None:
        return " " if match[0] == "~" or character in tuple(",;: \\") else character or ""
    case = "CAPITAL" if command[0].isupper() else "SMALL"
    try:
        return _SYMBOLS.get(command) or unicodedata.lookup(f"GREEK {case} LETTER {command}")
    except KeyError:  # A formatting command, whose argument is kept.
        return ""


def convert_latex_to_text(latex: str) -> str:
    """Return `latex` without its citations and markup, as in `MUG` for `MUG~\\cite{mug}`."""
    text = re.sub(r"""\\(['`^~"])\{?([A-Za-z])""", lambda match: match[2] + _ACCENTS[match[1]], latex)
    text = _TOKEN.sub(_convert_token, _REFERENCE.sub("", text))
    return unicodedata.normalize("NFC", " ".join(text.split()))
