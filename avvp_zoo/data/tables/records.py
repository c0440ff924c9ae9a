"""Splitting text into records, such that an unbalanced quote does not consume the following rows."""

import csv
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


class Record(NamedTuple):
    line: int  # 1-based
    cells: list[str]
    text: str = ""  # the raw text; empty for a workbook
    is_unclosed: bool = False  # whether the last cell opens a quote and never closes it


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def _find_closing_line(
    lines: Sequence[str], first: int, delimiter: str, is_row: Callable[[str], bool]
) -> int | None:
    """Return the index of the line that closes the quote opened in `lines[first]`, or None if none does."""
    for last in range(first + 1, len(lines)):
        if is_row(lines[last]):
            return None
        if '"' in lines[last].replace('""', ""):
            if split_line(f'"{lines[last]}', delimiter)[-1].endswith("\n"):
                continue  # Another multi-line cell begins here.
            return last
    return None


def read_records(
    lines: Sequence[str], first: int, delimiter: str, is_row: Callable[[list[str]], bool]
) -> Iterator[Record]:
    """Yield the rows from `lines[first]` on. Each line must end in a newline.

    A quoted cell may span several lines, as a spreadsheet saves it, unless `is_row` accepts one of them.
    """

    def is_row_line(line: str) -> bool:
        return is_row(split_line(line, delimiter))

    index = first
    while index < len(lines):
        line = lines[index]
        last = index
        cells = split_line(line, delimiter)
        is_unclosed = bool(cells) and cells[-1].endswith("\n")
        # A mark with nothing after it on its line is a ditto mark.
        may_span = is_unclosed and cells[-1].strip(f"{delimiter} \n")
        if may_span and (closing := _find_closing_line(lines, index, delimiter, is_row_line)) is not None:
            line = "".join(lines[index : closing + 1])
            last = closing
            is_unclosed = False
            cells = split_line(line, delimiter)
        yield Record(index + 1, cells, line, is_unclosed)
        index = last + 1
