"""Formatting tables as TSV and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from avvp_zoo.utils.writing import write_text

# A spreadsheet evaluates a cell that starts like a formula. Negative numbers are exempt.
_FORMULA = re.compile(r"^(?=[=+@\t\r-])(?!-\d+(\.\d+)?$)")


def _format_delimited(rows: Iterable[Sequence[object]], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_tsv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return _format_delimited([header, *rows], "\t")


def format_csv(table: Iterable[Sequence[str]]) -> str:
    """Return CSV for a spreadsheet. A cell that starts like a formula gets an apostrophe before it."""
    return _format_delimited(([_FORMULA.sub("'", cell) for cell in row] for row in table), ",")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, format_tsv(header, rows))
