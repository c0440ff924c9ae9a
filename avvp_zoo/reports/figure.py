"""The style, file output and drawing helpers that all figures use."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from numpy.typing import ArrayLike

from avvp_zoo.reports.fonts import find_font_families, uses_only_truetype
from avvp_zoo.utils.console import escape_unprintable, truncate_name
from avvp_zoo.utils.writing import atomic_write

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
TRUTH_COLOUR = "#555555"
PAPER_WIDTH = 7.0  # inches, across both columns of a paper
_STYLE = {
    # Class and file names stay text: a dollar sign must not start a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def format_label(name: str, limit: int = 32) -> str:
    """Return a user's name as one line of at most `limit` characters."""
    return truncate_name(escape_unprintable(name), limit)


@contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    """Silence Matplotlib's warning for each glyph. `find_font_families` warns once."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@_ignore_missing_glyphs()
def measure_text_width(text: str, font_size: float) -> float:
    """Return the width of the longest line of `text`, in inches."""
    font = FontProperties(family=find_font_families(text), size=font_size)
    lines = text.split("\n")
    return max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in lines) / 72


@contextmanager
def open_figure(path: Path, width: float, height: float, font_size: float = 9) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, and save it in the format of `path`'s suffix."""
    style: dict[Any, Any] = {**_STYLE, "font.size": font_size}
    with matplotlib.rc_context(style):
        fig = Figure((width, height), layout="constrained")
        yield fig
        texts = [text for text in fig.findobj(Text) if not text.get_text().isascii()]
        families = find_font_families("".join(text.get_text() for text in texts))
        for text in texts:
            text.set_fontfamily(families)
            # Matplotlib would embed a CFF font as if it were TrueType, which viewers show as blanks.
            if path.suffix == ".pdf" and not uses_only_truetype(text.get_text()):
                text.set_path_effects([Normal()])  # This draws the glyphs as paths.
        with atomic_write(path) as file, _ignore_missing_glyphs():
            dpi = min(130 * (9 / font_size) ** 2, 16_000 / max(width, height))  # Small text needs more.
            fig.savefig(file, format=path.suffix[1:], dpi=dpi)


def draw_grouped_bars(axes: Axes, names: Sequence[str], by_model: Sequence[ArrayLike]) -> list[BarContainer]:
    """Draw a row for each name, from the top down, with a bar for each model."""
    rows = np.arange(len(names))
    thickness = 0.8 / len(by_model)
    bars = [
        axes.barh(rows - 0.4 + index * thickness, values, thickness, align="edge", color=COLOURS[index])
        for index, values in enumerate(by_model)
    ]
    axes.set_yticks(rows, names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return bars


def add_legend_below(fig: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    names = [format_label(label, 50) for label in labels]
    fig.legend(handles, names, loc="outside lower center", ncols=3 if len(names) != 5 else 5, frameon=False)
