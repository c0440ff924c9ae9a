"""Class lists: `classes.txt`, with one name per line, and the value of `--classes`."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.tables import normalize_name, parse_modality
from avvp_zoo.data.tables.records import split_line
from avvp_zoo.data.tables.sheets import read_sheets
from avvp_zoo.data.tables.values import parse_number
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MAX_CLASSES
from avvp_zoo.utils.reading import read_text

_COMMENT = re.compile(r"^(#|//).*|\s(#|//)(\s.*|$)")
_HEADER = re.compile(
    r"(class|label|category|name|events?|(class|label|category|event) (names?|labels?|list))"
    r"|.*\b(classes|labels|categories)\b.*|.*:"
)
_DESCRIPTION = re.compile(r"(?P<name>.*?)\s*(\((?P<only>heard|seen)\))?\s*(=(?P<phrases>.*))?", re.I | re.S)
# The headers of the name column in a table with several, by descending priority.
_NAME_HEADERS = (
    "display name", "class name", "label name", "category name", "name", "class", "label", "category",
    "event", "classes", "labels",
)  # fmt: skip
_SUPPORTED_SUFFIXES = (".txt", ".csv", ".tsv", ".xlsx")
_UNSUPPORTED_SUFFIXES = (".json", ".yaml", ".yml", ".xls", ".ods", ".xml")

ClassListLike = str | Path | Sequence[str]


class ClassList(NamedTuple):
    names: list[str]
    prompts: dict[str, list[str]]  # by class, for those with custom prompts
    modalities: dict[str, str]  # by class, the modality of those that are restricted to one


def _clean_line(line: str) -> str:
    # A spreadsheet pads a column with separators, and quotes names that hold one.
    name = line.strip().rstrip(",;").strip()
    if name.startswith('"') and name.endswith('"'):
        name = next(csv.reader([name], delimiter="\0"))[0].strip()
    return _COMMENT.sub("", name).strip()


def _select_name_column(path: Path, rows: list[list[str]]) -> list[str]:
    """Return the cell of each row that holds the class name. A table with several columns needs a header."""
    filled_columns = sorted({index for row in rows for index, cell in enumerate(row) if cell.strip()})
    columns = {index: [row[index] if index < len(row) else "" for row in rows] for index in filled_columns}
    if len(columns) <= 1:
        return next(iter(columns.values()), [])
    text_columns = [cells for cells in columns.values() if parse_number(cells[-1].strip()) is None]
    for header in _NAME_HEADERS:
        for cells in text_columns:
            if normalize_name(cells[0]) == header:
                return ["classes", *cells[1:]]
    # A workbook's cells are unambiguous, but in text a comma could also be part of a name.
    if path.suffix.lower() == ".xlsx" and text_columns:
        return text_columns[0]
    raise AVVPError(
        f"{path} has several columns, and none has the header name. Add that header above the class names, "
        "or list one class on each line of a .txt file."
    )


def _read_lines(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise AVVPError(f"Cannot read classes from {path}. List one class on each line of a .txt file.")
    if suffix == ".xlsx":
        return _select_name_column(path, next(iter(read_sheets(path).values())))
    lines = read_text(path).splitlines()
    if suffix not in (".csv", ".tsv"):
        return lines
    lines = [line if _clean_line(line) else "" for line in lines]
    delimiters = "\t" if suffix == ".tsv" else "\t;,"
    delimiter = next(
        (mark for mark in delimiters if any(len(split_line(line, mark)) > 1 for line in lines)), "\t"
    )
    first_index = next((index for index, line in enumerate(lines) if line), 0)
    rows = [split_line(line, delimiter) for line in "\n".join(lines[first_index:]).rstrip().split("\n")]
    return [""] * first_index + _select_name_column(path, rows)


def _is_file_name(text: str) -> bool:
    has_file_suffix = text.lower().endswith((*_SUPPORTED_SUFFIXES, *_UNSUPPORTED_SUFFIXES))
    # Unlike Path.is_file, os.path.isfile accepts any string.
    return has_file_suffix or (bool(re.search(r"[./\\]", text)) and os.path.isfile(text))  # noqa: PTH113


def read_classes(path: Path) -> list[str]:
    """Read the names, without comments and without a header or title."""
    lines = _read_lines(path)
    numbered_names = [(number, name) for number, name in enumerate(map(_clean_line, lines), 1) if name]
    if numbered_names and _HEADER.fullmatch(normalize_name(numbered_names[0][1])):
        del numbered_names[0]
    first_occurrences: dict[str, tuple[int, str]] = {}
    for number, name in numbered_names:
        line, spelling = first_occurrences.setdefault(normalize_name(name), (number, name))
        if line != number:
            raise AVVPError(
                f"{path}, line {number}: {name!r} is also on line {line}, as {spelling!r}. Keep one."
            )
    if not 0 < len(numbered_names) <= MAX_CLASSES:
        raise AVVPError(
            f"{path} lists {len(numbered_names):,} classes. List 1 to {MAX_CLASSES:,}, one a line."
        )
    return [name for _, name in numbered_names]


def format_classes(names: Sequence[str]) -> str:
    """Return the text that `read_classes` parses to `names`."""
    if invalid_names := [name for name in names if _clean_line(name) != name or len(name.splitlines()) > 1]:
        raise AVVPError(
            f"The class name {invalid_names[0]!r} cannot be written to classes.txt, where a comment mark, a "
            "line break, enclosing quotes or a final comma or semicolon would be misread. Rename the class."
        )
    # Without a header, a first name that looks like one would be skipped.
    header = "classes\n" if _HEADER.fullmatch(normalize_name(names[0])) else ""
    return header + "".join(f"{name}\n" for name in names)


def parse_class_list(choice: ClassListLike | None) -> ClassList:
    """Parse names or descriptions, as in `Dog (heard) = a dog barking | a puppy`. None gives LLP's classes.

    A string is a comma-separated list, or the path of a text file or a table with one class per line.
    """
    if choice is None:
        choice = [row.name for row in LLP_CLASSES]
    elif isinstance(choice, str | Path):
        is_file = isinstance(choice, Path) or _is_file_name(choice)
        choice = read_classes(Path(choice)) if is_file else str(choice).split(",")
    names = dict[str, str]()
    class_list = ClassList([], {}, {})
    for text in filter(normalize_name, choice):
        match = _DESCRIPTION.fullmatch(text.strip())
        if not match or not normalize_name(match["name"]):
            raise AVVPError(
                f"{text!r} names no class. Write it as in 'Dog (heard) = a dog barking | a puppy'."
            )
        name = names.setdefault(normalize_name(match["name"]), match["name"])
        if prompts := [prompt.strip() for prompt in (match["phrases"] or "").split("|") if prompt.strip()]:
            class_list.prompts.setdefault(name, []).extend(prompts)
        if (
            match["only"]
            and class_list.modalities.setdefault(name, modality := str(parse_modality(match["only"])))
            != modality
        ):
            raise AVVPError(f"{name!r} is marked as only heard and as only seen. List it once, with no mark.")
    if not 0 < len(names) <= MAX_CLASSES:
        raise AVVPError(f"Got {len(names):,} classes. Give 1 to {MAX_CLASSES:,}, as in --classes dog,rain.")
    return class_list._replace(names=list(names.values()))
