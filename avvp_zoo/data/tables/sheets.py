"""Reading an `.xlsx` workbook's cells as their displayed text."""

import datetime
import warnings
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        # Excel stores a typed 0:05 as five minutes, and shows it as it was typed.
        typed_without_hours = "h" in cell.number_format.lower() and "s" not in cell.number_format.lower()
        return f"{value.total_seconds() / (60 if typed_without_hours else 1):.3f}"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return each visible sheet's rows. A merged cell's value is repeated in every row that it covers."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            workbook = openpyxl.load_workbook(path, data_only=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A corrupt archive raises many exception types.
        raise AVVPError(f"{path} is not an Excel workbook ({error}). Save it again as .xlsx.") from error
    sheets = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows = [[_format_cell(cell) for cell in row] for row in sheet.iter_rows(min_row=1, min_col=1)]
        for merged in sheet.merged_cells.ranges:
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        sheets[sheet.title] = rows
    return sheets
