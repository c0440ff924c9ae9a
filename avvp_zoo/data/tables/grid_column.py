"""The column in which `events.tsv` and `reviewed.tsv` record a segment length other than 1 s."""

from collections.abc import Sequence

from avvp_zoo.data.tables.table import Table
from avvp_zoo.data.tables.values import parse_number
from avvp_zoo.errors import AVVPError

GRID_COLUMN = "segment_seconds"
_MIN_SEGMENT_SECONDS = 0.01
_MAX_SEGMENT_SECONDS = 3600


def check_segment_seconds(value: float | None, source: str) -> float:
    """Return `value`, or raise an error that names `source` if it is not a valid segment length."""
    if value is None or not _MIN_SEGMENT_SECONDS <= value <= _MAX_SEGMENT_SECONDS:
        raise AVVPError(
            f"{source} must be a number of seconds from {_MIN_SEGMENT_SECONDS} to {_MAX_SEGMENT_SECONDS}."
        )
    return value


def append_grid_column(table: list[list[str]], row_seconds: Sequence[float]) -> list[list[str]]:
    """Return the header and rows in `table` with each row's segment length, unless all lengths are 1 s."""
    if all(seconds == 1 for seconds in row_seconds):
        return table
    cells = [GRID_COLUMN, *(f"{seconds:.15g}" for seconds in row_seconds)]
    return [[*row, cell] for row, cell in zip(table, cells, strict=True)]


def parse_grid_column(table: Table) -> float | None:
    """Return the shortest segment length in `table`, or None if it records none."""
    cells = set(table.unused_columns.get(GRID_COLUMN, [])) - {""}
    lengths = (
        check_segment_seconds(parse_number(cell), f"{table.path}: {cell!r} in the column {GRID_COLUMN}")
        for cell in cells
    )
    return min(lengths, default=None)
