"""Formatting a score table as Markdown and CSV, with names escaped, and writing it in every format."""

import re
from collections.abc import Mapping, Sequence
from itertools import count, groupby
from pathlib import Path

from avvp_zoo.benchmark.latex_tables import format_per_class_latex, to_latex
from avvp_zoo.benchmark.paper_tables import MEASURED, NO_MODEL, ScoreTable, TableRow
from avvp_zoo.benchmark.published import Setting
from avvp_zoo.benchmark.summary import SummaryRow, read_summary
from avvp_zoo.data.tables.writing import format_csv
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.costs import COSTS, LATENCY, format_cost
from avvp_zoo.utils.writing import write_text

Cells = Sequence[Sequence[str]]  # the header first

_PER_CLASS_STEM = "per_class"


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _drop_empty_columns(grid: Cells) -> Cells:
    has_content = [any(column[1:]) for column in zip(*grid)]
    return [[cell for cell, keep in zip(row, has_content) if keep] for row in grid]


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]$~&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def format_markdown_table(grid: Cells, escape: bool = True) -> str:
    lines = [[escape_markdown(cell) if escape else cell for cell in row] for row in _drop_empty_columns(grid)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_markdown(table: ScoreTable) -> str:
    def format_cell(row: TableRow, key: str) -> str:
        difference = table.compute_difference(row, key)
        if key in COSTS and key in row.values:
            cost = format_cost(key, row.values[key].mean)
            return cost if difference is None else f"{cost} ({format_cost(key, difference, signed=True)})"
        return f"{row.values.get(key, '')}{'' if difference is None else f' ({difference:+.1f})'}"

    grid = [
        [
            "method",
            *table.module_columns,
            *table.columns,
            "published mean",
            "gap",
            "seeds",
            "decoder",
            "notes",
        ]
    ]
    for heading, rows in groupby(table.rows, lambda row: row.heading):
        if heading not in (MEASURED, NO_MODEL):
            grid.append([heading, *[""] * (len(grid[0]) - 1)])
        for row in rows:
            extra_cells = [
                " or ".join(map(str, row.published)),
                _format_number(row.gap, "+.1f"),
                _format_number(row.seeds, "d"),
            ]
            scores = [format_cell(row, key) for key in table.columns]
            ticks = ["✓" if row.modules.get(title) else "" for title in table.module_columns]
            grid.append([row.name, *ticks, *scores, *extra_cells, row.decoder, "; ".join(row.notes)])
    notes = " ".join(table.list_column_notes())
    return format_markdown_table(grid) + (f"\n{escape_markdown(notes)}\n" if notes else "")


def to_csv(table: ScoreTable) -> str:
    """Return the table as CSV, with each score's mean, `std` and `diff` from the baseline."""
    scores = [f"{key}{suffix}" for key in table.columns for suffix in ("", " std", " diff")]
    grid = [
        [
            "method",
            *table.module_columns,
            *scores,
            "published mean",
            "gap",
            "seeds",
            "decoder",
            *Setting._fields,
            "notes",
        ]
    ]
    for row in table.rows:
        cells = [_format_number(row.modules.get(title), "d") for title in table.module_columns]
        cells += [
            _format_number(number, ".3f" if key == LATENCY else ".0f" if key in COSTS else ".2f")
            for key in table.columns
            for number in (*row.values.get(key, (None, None)), table.compute_difference(row, key))
        ]
        cells += [_format_number(number, ".2f") for number in (next(iter(row.published), None), row.gap)]
        notes = "; ".join(filter(None, [row.section.lower(), *row.notes, row.cost_note]))
        setting = row.setting or ("", "")
        grid.append([row.name, *cells, _format_number(row.seeds, "d"), row.decoder, *setting, notes])
    return format_csv(_drop_empty_columns(grid))


def format_per_class_markdown(tables: Mapping[str, ScoreTable]) -> str:
    """Return a line for each class and a column for each method and score, followed by the methods' notes."""
    first = next(iter(tables.values()))
    grid = [["class", *(f"{row.name}: {key}" for row in first.rows for key in first.columns)]]
    for class_name, table in tables.items():
        grid.append(
            [class_name, *(str(row.values.get(key, "")) for row in table.rows for key in table.columns)]
        )
    methods = [[row.name, str(row.seeds), row.decoder, "; ".join(row.notes)] for row in first.rows]
    return "\n".join(map(format_markdown_table, [grid, [["method", "seeds", "decoder", "notes"], *methods]]))


def format_per_class_csv(tables: Mapping[str, ScoreTable]) -> str:
    """Return a line for each class and method, with each score's mean and `std`."""
    columns = next(iter(tables.values())).columns
    scores = [f"{key}{suffix}" for key in columns for suffix in ("", " std")]
    grid = [["class", "method", *scores, "seeds", "decoder", "notes"]]
    for class_name, table in tables.items():
        for row in table.rows:
            numbers = [number for key in columns for number in row.values.get(key, (None, None))]
            cells = [_format_number(number, ".2f") for number in numbers]
            grid.append([class_name, row.name, *cells, str(row.seeds), row.decoder, "; ".join(row.notes)])
    return format_csv(_drop_empty_columns(grid))


_FORMATTERS = {
    "md": (to_markdown, format_per_class_markdown),
    "csv": (to_csv, format_per_class_csv),
    "tex": (to_latex, format_per_class_latex),
}


def _format_files(table: ScoreTable, suffix: str) -> dict[str, str]:
    format_table, format_per_class = _FORMATTERS[suffix]
    files = {f"table.{suffix}": format_table(table)}
    if table.per_class:
        files[f"{_PER_CLASS_STEM}.{suffix}"] = format_per_class(table.per_class)
    return files


def format_tables(table: ScoreTable, suffix: str) -> str:
    """Return the table, followed by its per-class table if it has one, as `md`, `csv` or `tex`."""
    return "\n".join(_format_files(table, suffix).values())


def archive_previous_tables(work_dir: Path, rows: Sequence[SummaryRow]) -> None:
    """Rename the summary and tables to `table-1.md` and so on, unless the summary already holds `rows`."""
    summary_path = work_dir / "summary.json"
    if not summary_path.exists() or read_summary(summary_path) == list(rows):
        return
    number = next(
        candidate for candidate in count(1) if not (work_dir / f"summary-{candidate}.json").exists()
    )
    per_class_paths = [work_dir / f"{_PER_CLASS_STEM}.{suffix}" for suffix in _FORMATTERS]
    for path in [*work_dir.glob("table.*"), *filter(Path.exists, per_class_paths), summary_path]:
        path.replace(path.with_stem(f"{path.stem}-{number}"))
    logger.info(f"The previous table is now {work_dir / f'table-{number}.md'}.")


def write_tables(work_dir: Path, table: ScoreTable) -> None:
    for suffix in _FORMATTERS:
        for name, text in _format_files(table, suffix).items():
            write_text(work_dir / name, text)
