"""A table's named columns, from a text file, a workbook or ActivityNet-style JSON."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from avvp_zoo.data.tables.activitynet import read_activitynet_rows
from avvp_zoo.data.tables.names import Lookup, normalize_name
from avvp_zoo.data.tables.records import Record, read_records, split_line
from avvp_zoo.data.tables.sheets import read_sheets
from avvp_zoo.data.tables.values import parse_number, parse_timestamp
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.utils.reading import read_text

_LABEL_COLUMN = "event_labels"
_HEADER_SEARCH_LINES = 20
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_DITTO_MARKS = ('"', "''", "〃", "”", "“", "„")

_TIME_UNITS = ("s", "sec", "secs", "second", "seconds", "ms", "msec", "milliseconds")
_MILLISECONDS = re.compile(r"([\W_](?i:ms|msec|milliseconds)|[a-z]Ms)\W*$")
Aliases = Mapping[str, Sequence[str]]


class MissingColumnError(AVVPError):
    """A table lacks a required column."""


@dataclass(frozen=True)
class Table:
    path: Path
    line_numbers: list[int]
    columns: dict[str, list[str]]
    headers: dict[str, str] = field(default_factory=dict)  # each column's header in the file
    unused_columns: dict[str, list[str]] = field(default_factory=dict)  # the other columns, by header

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    def get_location(self, row: int) -> str:
        if self.is_json:
            return f"{self.path}, video {self.columns['filename'][row]}"
        return f"{self.path}, line {self.line_numbers[row]}"

    def make_error(self, row: int, cause: str) -> AVVPError:
        return AVVPError(f"{self.get_location(row)}: {cause}")

    def select(self, rows: Sequence[int]) -> "Table":
        columns, unused_columns = (
            {name: [cells[row] for row in rows] for name, cells in group.items()}
            for group in (self.columns, self.unused_columns)
        )
        line_numbers = [self.line_numbers[row] for row in rows]
        return replace(self, line_numbers=line_numbers, columns=columns, unused_columns=unused_columns)

    def release_column(self, name: str) -> None:
        """Move the column `name` to `unused_columns`."""
        self.unused_columns[self.headers.pop(name)] = self.columns.pop(name)

    def find_timed_rows(self) -> list[int]:
        time_columns = [self.columns[name] for name in ("onset", "offset") if name in self.columns]
        rows = [row for row, cells in enumerate(zip(*time_columns)) if any(cells)]
        if rows and len(time_columns) == 1:
            raise AVVPError(f"{self.path} has only one of the columns onset and offset. Add the other.")
        return rows

    def _parse_number(self, row: int, column: str, examples: str) -> float:
        cell = self.columns[column][row]
        if _THOUSANDS.fullmatch(cell):
            raise self.make_error(
                row,
                f"{column} {cell!r} is ambiguous, since the comma could mark decimals or thousands. Write it "
                "without a comma.",
            )
        if (value := parse_number(cell)) is None:
            raise self.make_error(row, f"{column} {cell!r} is not a number. Write it like {examples}.")
        return value

    def parse_numbers(self, column: str) -> np.ndarray:
        return np.array(
            [self._parse_number(row, column, "3 or 2.5") for row in range(len(self.line_numbers))], np.float64
        )

    def parse_seconds(self, column: str) -> np.ndarray:
        """Parse seconds or `[h:]mm:ss` timestamps, or milliseconds if the header has that unit."""
        units_per_second = 1000 if _MILLISECONDS.search(self.headers.get(column, "")) else 1
        values = []
        for row, cell in enumerate(self.columns[column]):
            if (seconds := parse_timestamp(cell)) is not None:
                values.append(seconds)
            else:
                values.append(self._parse_number(row, column, "2.5, 1:05 or 0:01:05.5") / units_per_second)
        return np.array(values, np.float64)

    def parse_labels(self, row: int, classes: Lookup, column: str = _LABEL_COLUMN) -> list[int]:
        """Return the classes that a cell lists. A class name may itself hold commas."""
        cell = self.columns[column][row]
        if (exact_match := classes.find_index(cell)) is not None:
            return [exact_match]
        tokens = re.split(r"([,;\n])", cell)
        labels = []
        start = 0
        while start < len(tokens):
            for stop in range(len(tokens), start, -2):
                if (label := classes.find_index("".join(tokens[start:stop]).strip())) is not None:
                    labels.append(label)
                    break
            else:
                if name := tokens[start].strip():
                    raise self.make_error(row, f"unknown class {name!r}. {suggest_name(name, classes.names)}")
            start = stop + 1
        if cell and not labels:
            raise self.make_error(
                row, f"{cell!r} names no class. Write the classes out, or leave the cell empty."
            )
        return labels


def find_table(path: Path) -> Path:
    """Return `path`, or the same table saved as a workbook or as `.tsv`."""
    candidates = [path, *(path.with_suffix(suffix) for suffix in (".xlsx", ".tsv"))]
    existing = [candidate for candidate in dict.fromkeys(candidates) if candidate.exists()]
    if len(existing) > 1 and path.suffix != ".txt":
        # An export that is older than its workbook lacks the latest edits.
        newest = max(existing, key=lambda candidate: candidate.stat().st_mtime)
        if newest != existing[0] and _read_words(newest) != _read_words(existing[0]):
            raise AVVPError(
                f"{newest} is newer than {existing[0]} and differs from it, so it is unclear which to read. "
                "Keep only one of them."
            )
    return existing[0] if existing else path


def _read_words(path: Path) -> list[str]:
    """Return a table's words, ignoring the delimiters."""
    if path.suffix == ".xlsx":
        text = " ".join(cell for rows in read_sheets(path).values() for row in rows for cell in row)
    else:
        text = read_text(path)
    return re.findall(r"\w+", text)


@dataclass(frozen=True)
class _Layout:
    header: list[str]  # as written in the file
    column_indices: dict[str, int]
    delimiter: str | None  # None in a workbook or in JSON
    classes: Lookup | None

    def is_class(self, cell: str) -> bool:
        return self.classes is not None and self.classes.find_index(cell.strip(' "\n')) is not None

    def is_row(self, cells: list[str]) -> bool:
        """Return whether `cells` is a new row, as opposed to the continuation of a multi-line cell."""
        if len(cells) <= max(self.column_indices.values()) or cells[0].endswith('"'):
            return False
        if self.classes is None or _LABEL_COLUMN not in self.column_indices:
            return True
        labels = cells[self.column_indices[_LABEL_COLUMN]].strip()
        starts_with_class = self.is_class(labels) or self.is_class(re.split("[,;]", labels)[0])
        return starts_with_class or not labels


def split_header(header: str) -> list[str]:
    """Return a header's lower-case words, without punctuation."""
    return re.findall(r"[^\W_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)))


def _normalize_header(header: str) -> str:
    """Return a header without its case, spaces, punctuation or unit of time, as in `Start Time (s)`."""
    words = split_header(header)
    return "".join(words[:-1] if len(words) > 1 and words[-1] in _TIME_UNITS else words)


def _match_header(
    cells: list[str],
    required: Sequence[str],
    optional: Sequence[str],
    delimiter: str | None,
    classes: Lookup | None,
    aliases: Aliases,
) -> _Layout | None:
    """Return the layout of a table with the header `cells`, or None if a `required` column is absent."""
    header = [cell.strip() for cell in cells]
    keys = list(map(_normalize_header, header))
    column_indices: dict[str, int] = {}
    for name in (*required, *optional):
        for alias in aliases.get(name, [name]):
            candidates = [
                index
                for index, key in enumerate(keys)
                if key == _normalize_header(alias) and index not in column_indices.values()
            ]
            if candidates:
                column_indices[name] = next(
                    (index for index in candidates if header[index] == alias), candidates[0]
                )
                break
    if not set(required) <= column_indices.keys():
        return None
    while not header[-1]:
        header.pop()
    return _Layout(header, column_indices, delimiter, classes)


def _find_rows(
    path: Path, required: Sequence[str], optional: Sequence[str], classes: Lookup | None, aliases: Aliases
) -> tuple[_Layout, Iterable[Record]]:
    if (suffix := path.suffix.lower()) in (".xlsx", ".json"):
        sheets = read_sheets(path) if suffix == ".xlsx" else {"": read_activitynet_rows(path)}
        candidate_headers = [cells for rows in sheets.values() for cells in rows[:_HEADER_SEARCH_LINES]]
        matching_sheets = {
            title: (layout, [Record(line, row) for line, row in enumerate(rows[index + 1 :], index + 2)])
            for title, rows in sheets.items()
            for index, cells in reversed(list(enumerate(rows[:_HEADER_SEARCH_LINES])))
            if (layout := _match_header(cells, required, optional, None, classes, aliases))
        }
        if len(matching_sheets) > 1:
            raise AVVPError(
                f"{path} has the required columns on several sheets ({' and '.join(matching_sheets)}). Hide "
                "or delete all but one."
            )
        if matching_sheets:
            return matching_sheets.popitem()[1]
    else:
        lines = [f"{line}\n" for line in re.split(r"\r\n|\r|\n", read_text(path))]
        candidate_headers = [
            split_line(line, delimiter) for line in lines[:_HEADER_SEARCH_LINES] for delimiter in "\t,;|"
        ]
        for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
            for delimiter in "\t,;|":
                if layout := _match_header(
                    split_line(line, delimiter), required, optional, delimiter, classes, aliases
                ):
                    return layout, read_records(lines, index + 1, delimiter, layout.is_row)
    widest_row = max(
        ([cell.strip() for cell in row if cell.strip()] for row in candidate_headers), key=len, default=[]
    )
    raise MissingColumnError(
        f"{path} has no header row with the columns {', '.join(required)}; it has "
        f"{format_truncated_list(widest_row, 20) or 'nothing'}. Add or rename them, with tabs or commas "
        "between them."
    )


def _join_overflow_labels(record: Record, layout: _Layout) -> list[str]:
    """Return the row's cells, after rejoining an unquoted label list that overflowed into further cells."""
    cells = list(record.cells)
    width = len(layout.header)
    index = layout.column_indices.get(_LABEL_COLUMN)
    if index == width - 1:
        cells[index:] = [",".join(cells[index:]).strip(", ")] if len(cells) > index else []
    while index is not None and len(cells) > width and layout.is_class(cells[index + 1]):
        cells[index : index + 2] = [f"{cells[index]},{cells[index + 1]}"]
    return [cell.strip() for cell in cells] + [""] * (width - len(cells))


def _find_row_problem(record: Record, cells: list[str], layout: _Layout) -> str | None:
    """Return why a row cannot be parsed unambiguously, or None if it can."""
    ditto_columns = [name for name, index in layout.column_indices.items() if cells[index] in _DITTO_MARKS]
    if ditto_columns or (record.is_unclosed and len(record.cells) - 1 <= max(layout.column_indices.values())):
        return "a quotation mark is not closed. Close it, or if it is a ditto mark, write the value out."
    if layout.delimiter and len(record.cells) == 1 and re.search(r"[\t,;|`]", cells[0]):
        return f"the row does not use the header's separator, {layout.delimiter!r}. Use it between all cells."
    if any(cells[len(layout.header) :]):
        return (
            "the row has more cells than the header. Put quotes around any cell that contains the separator."
        )
    index = layout.column_indices.get(_LABEL_COLUMN)
    if index is None or layout.delimiter not in (",", ";") or index + 1 == len(layout.header):
        return None
    labels = cells[index]
    next_cell = cells[index + 1]
    if (
        layout.is_class(next_cell)
        and labels
        and normalize_name(next_cell) not in normalize_name(labels)
        and f'"{labels}"' not in record.text
    ):
        return (
            f"{next_cell!r} is a class, but stands in the column {layout.header[index + 1]!r}. As a label, "
            f"write "
            f'"{labels},{next_cell}" in quotes. Otherwise put that column before {_LABEL_COLUMN}.'
        )
    return None


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    classes: Lookup | None = None,
    aliases: Aliases | None = None,
) -> Table:
    """Read the named columns as stripped text, skipping title rows, empty rows and repeated headers.

    Args:
        classes: The valid values of `event_labels`. They distinguish a label from a note, and a row from the
            continuation of a multi-line cell.
        aliases: The accepted headers of each column, by descending priority.
    """
    layout, records = _find_rows(path, required, optional, classes, aliases or {})
    headers = {name: layout.header[index] for name, index in layout.column_indices.items()}
    if repeated := [
        name
        for name, header in headers.items()
        if list(map(normalize_name, layout.header)).count(normalize_name(header)) > 1
    ]:
        raise AVVPError(f"{path} has two columns named {repeated[0]!r}. Keep one.")
    unused_indices = {
        header: index
        for index, header in enumerate(layout.header)
        if header and header not in headers.values()
    }
    columns: dict[str, list[str]] = {name: [] for name in layout.column_indices}
    table = Table(path, [], columns, headers, {header: [] for header in unused_indices})
    for record in records:
        cells = _join_overflow_labels(record, layout)
        if not any(cells) or all(
            normalize_name(cells[index]) == normalize_name(headers[name])
            for name, index in layout.column_indices.items()
        ):
            continue
        table.line_numbers.append(record.line)
        for name, index in layout.column_indices.items():
            table.columns[name].append(cells[index])
        for header, index in unused_indices.items():
            table.unused_columns[header].append(cells[index])
        if problem := _find_row_problem(record, cells, layout):
            raise table.make_error(-1, problem)
    return table
