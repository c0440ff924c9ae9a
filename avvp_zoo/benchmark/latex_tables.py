"""Formatting a score table as LaTeX. All text is escaped, except a row's `latex_name`."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from avvp_zoo.benchmark.paper_tables import COPIED_MEAN, TIMING_GAIN, VALIDATION, ScoreTable, TableRow
from avvp_zoo.utils.costs import COSTS, LATENCY, format_cost

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
# pdfLaTeX rejects these characters in text, so they are set in math mode.
_MATH_COMMANDS = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "epsilon", "ζ": "zeta", "η": "eta",
    "θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu", "ν": "nu", "ξ": "xi", "π": "pi",
    "ρ": "rho", "σ": "sigma", "τ": "tau", "υ": "upsilon", "φ": "phi", "χ": "chi", "ψ": "psi", "ω": "omega",
    "Γ": "Gamma", "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi",
    "Ψ": "Psi", "Ω": "Omega", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty",
}  # fmt: skip
_GREEK_WORD_OR_SYMBOL = re.compile(r"[\u0370-\u03ff]+|[^\x00-\x7f]")
_LEVEL_TITLES = {"segment": "Segment", "event": "Event"}
_RANK_STYLES: dict[int | None, str] = {0: r"\textbf{%s}", 1: r"\underline{%s}"}
_COLUMN_TITLES = {
    "mean": "Mean",
    VALIDATION: "Validation",
    COPIED_MEAN: "Copied mean",
    TIMING_GAIN: "Timing gain",
    "parameters": "Parameters",
    "flops": "FLOPs",
    LATENCY: "Latency (ms)",
    "published": "Published",
    "gap": "Gap",
}
_MAX_UNROTATED_CHARACTERS = 50  # in the titles of all tick columns together


def _format_symbol(match: re.Match[str]) -> str:
    command = _MATH_COMMANDS.get(match[0])
    return rf"\ensuremath{{\{command}}}" if command else match[0]


def escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
    return _GREEK_WORD_OR_SYMBOL.sub(_format_symbol, escaped)


def _format_line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_name(row: TableRow) -> str:
    # At the start of a line, [ or * would be read as an argument of the preceding \\.
    return re.sub(r"^\s*(?=[\[*])", "{}", row.latex_name) or escape_latex(row.name)


def _format_group_header(groups: Sequence[tuple[str, int]], leading_cells: Sequence[str] = ()) -> list[str]:
    """Return the lines that span each (title, column count), after the first column and `leading_cells`."""
    cells = ["", *leading_cells]
    rules = []
    start = len(cells) + 1
    for title, size in groups:
        if title:
            cells.append(rf"\multicolumn{{{size}}}{{c}}{{{title}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + size - 1}}}")
        else:
            cells += [""] * size
        start += size
    return [_format_line(cells), " ".join(rules)] if rules else []


def _group_by_level(keys: Sequence[str]) -> list[tuple[str, int]]:
    groups = groupby(keys, lambda key: _LEVEL_TITLES.get(key.partition("/")[0], ""))
    return [(level, len(list(members))) for level, members in groups]


def _format_column_title(key: str) -> str:
    return _COLUMN_TITLES.get(key) or re.sub(r"^(segment|event)/", "", key)


def _format_cell(table: ScoreTable, row: TableRow, key: str) -> str:
    if (value := row.values.get(key)) is None:
        return "--"
    text = format_cost(key, value.mean).replace(" ", r"\,") if key in COSTS else f"{value.mean:.1f}"
    mean = _RANK_STYLES.get(table.compute_rank(row, key), "%s") % text.replace("-", "$-$")
    return mean + ("" if value.std is None else rf"{{\tiny$\pm${value.std:.1f}}}")


def _format_difference(key: str, difference: float | None) -> str:
    if difference is None:
        return ""
    text = format_cost(key, difference, signed=True) if key in COSTS else f"{difference:+.1f}"
    number, _, unit = text.partition(" ")
    return rf"{{\tiny$({number}{unit and rf'\,\mathrm{{{unit}}}'})$}}"


def _number_footnotes(table: ScoreTable) -> tuple[list[str], list[str]]:
    """Return each row's name with its footnote marks, and the footnotes in order."""
    decoders_differ = len({row.decoder.partition(":")[0] for row in table.rows if row.decoder} | {"own"}) > 1
    footnotes = dict[str, int]()
    names = []
    for row in table.rows:
        decoder = [f"decoder {row.decoder.partition(':')[0]}"] if decoders_differ and row.decoder else []
        numbers = [footnotes.setdefault(note, len(footnotes) + 1) for note in (*row.notes, *decoder)]
        names.append(_format_name(row) + (f"$^{{{','.join(map(str, sorted(numbers)))}}}$" if numbers else ""))
    return names, list(footnotes)


def _format_notes(table: ScoreTable, footnotes: Sequence[str], width: int) -> Iterator[str]:
    seeds = sorted({row.seeds for row in table.rows if row.seeds and row.seeds > 1})
    general_notes = (
        [f"Mean and standard deviation over {' or '.join(map(str, seeds))} seeds."] if seeds else []
    )
    if any(row.setting for row in table.rows):
        general_notes.append("Rows are ranked among those with the same features and supervision.")
    if table.baseline:
        general_notes.append(f"In brackets: the difference from {table.baseline.name}.")
    yield from map(escape_latex, textwrap.wrap(" ".join([*general_notes, *table.list_column_notes()]), width))
    for number, note in enumerate(footnotes, 1):
        for line_index, text in enumerate(textwrap.wrap(note, width)):
            yield ("" if line_index else f"$^{{{number}}}$") + escape_latex(text)


def _format_tabular(
    lines: Sequence[str], notes: Sequence[str], column_count: int, definitions: Sequence[str] = ()
) -> str:
    """Return a tabular of one text column and `column_count` centred ones, with `notes` below it."""
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            # In small type, all ten scores fit across a two-column page.
            r"\begingroup\footnotesize\setlength{\tabcolsep}{2.5pt}%",
            *definitions,
            rf"\begin{{tabular}}{{l*{{{column_count}}}{{c}}}}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            *(rf"\multicolumn{{{column_count + 1}}}{{l}}{{\scriptsize {note}}} \\" for note in notes),
            r"\end{tabular}%",
            r"\endgroup",
            "",
        ]
    )


def _format_header(modules: Sequence[str], keys: Sequence[str], rotate: bool) -> list[str]:
    groups = _group_by_level(keys)
    upper_cells = [""] * len(modules)
    lower_cells = [(r"\rotatebox{90}{%s}" if rotate else "%s") % escape_latex(title) for title in modules]
    if rotate and any(level for level, _ in groups):
        # In the lower line, tall titles would separate the levels from their scores.
        lowered = r"\raisebox{-1.8em}[\dimexpr\height-1.8em][0pt]{%s}"
        upper_cells, lower_cells = [lowered % cell for cell in lower_cells], upper_cells
    titles = ["Method", *lower_cells, *map(_format_column_title, keys)]
    return [*_format_group_header(groups, upper_cells), _format_line(titles)]


def to_latex(table: ScoreTable) -> str:
    """Return the table as LaTeX. A column's best value is bold, and its second best is underlined."""
    has_published = any(row.published for row in table.rows)
    keys = [*table.columns, *(["published", "gap"] if has_published else [])]
    modules = table.module_columns
    column_count = len(modules) + len(keys)
    definitions = [r"\providecommand{\checkmark}{$\surd$}% amssymb's, if it is loaded"] if modules else []
    if rotate := sum(map(len, modules)) > _MAX_UNROTATED_CHARACTERS:
        definitions.append(r"\providecommand{\rotatebox}[2]{#2}% graphicx's, if it is loaded")
    lines = _format_header(modules, keys, rotate)
    names, footnotes = _number_footnotes(table)
    for heading, named_rows in groupby(zip(names, table.rows), lambda named_row: named_row[1].heading):
        lines.append(r"\midrule")
        if heading:
            lines.append(rf"\multicolumn{{{column_count + 1}}}{{l}}{{\emph{{{escape_latex(heading)}}}}} \\")
        for name, row in named_rows:
            ticks = [r"\checkmark" if row.modules.get(title) else "" for title in modules]
            cells = [_format_cell(table, row, key) for key in table.columns]
            if has_published:
                cells += ["", ""] if row.gap is None else [str(row.published[0]), f"${row.gap:+.1f}$"]
            lines.append(_format_line([name, *ticks, *cells]))
            differences = [
                _format_difference(key, table.compute_difference(row, key)) for key in table.columns
            ]
            if any(differences):
                lines[-1] += "[-2pt]"
                lines.append(_format_line(["", *[""] * len(modules), *differences]))
    notes = list(_format_notes(table, footnotes, 24 + 7 * len(table.columns) + 3 * len(modules)))
    return _format_tabular(lines, notes, column_count, definitions)


def format_per_class_latex(tables: Mapping[str, ScoreTable]) -> str:
    """Return a line for each class and a group of columns for each method, ranked within each line."""
    first = next(iter(tables.values()))
    names, footnotes = _number_footnotes(first)
    lines = _format_group_header([(name, len(first.columns)) for name in names])
    lines += _format_group_header(_group_by_level(first.columns) * len(names))
    lines += [_format_line(["Class", *map(_format_column_title, first.columns * len(names))]), r"\midrule"]
    for class_name, table in tables.items():
        cells = [_format_cell(table, row, key) for row in table.rows for key in table.columns]
        lines.append(_format_line([escape_latex(class_name), *cells]))
    column_count = len(names) * len(first.columns)
    return _format_tabular(lines, list(_format_notes(first, footnotes, 24 + 7 * column_count)), column_count)
