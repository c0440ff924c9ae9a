"""Logging, progress bars and text formatting. Logs go to stderr, so that stdout holds only results."""

import logging
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from avvp_zoo.utils.notebook import show_notebook_line

logger = logging.getLogger("avvp_zoo")

_LOG_LINE_SECONDS = 15
_NOTEBOOK_BAR_WIDTH = 15
# Control codes, line separators and undecodable bytes; and the controls that reverse the direction of text.
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = ("LRO", "RLO", "LRE", "RLE", "LRI", "RLI")


@contextmanager
def show_progress(
    description: str, total: float, get_details: Callable[[], str] | None = None
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. Where stderr cannot show one, a line is logged periodically.

    Args:
        get_details: Returns the text that follows the bar in a notebook, where such a bar stays at its end.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    is_interactive = console.is_interactive and logger.isEnabledFor(logging.INFO)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()]
    bar = Progress(
        *columns, TimeRemainingColumn(), "left", console=console, transient=True, disable=not is_interactive
    )
    task = bar.add_task(description, total=total)
    start_time = last_log_time = time.monotonic()

    def get_fraction() -> float:
        return min(1, bar.tasks[0].completed / max(total, 1e-9))

    def format_notebook_line(is_running: bool) -> str:
        fraction = get_fraction()
        elapsed = time.monotonic() - start_time
        if not is_running:
            outcome = "in" if fraction > 0.999 else "stopped after"
            timing = f"{outcome} {timedelta(seconds=round(elapsed))}"
        else:
            timing = f"{estimate_remaining_time(elapsed, fraction) if fraction else '-:--:--'} left"
        cells = ("█" * round(fraction * _NOTEBOOK_BAR_WIDTH)).ljust(_NOTEBOOK_BAR_WIDTH, "░")
        details = get_details() if get_details else ""
        return escape_unprintable(f"{description} {cells} {fraction:4.0%} {timing}  {details}".rstrip())

    def advance(amount: float) -> None:
        nonlocal last_log_time
        bar.advance(task, amount)
        refresh_notebook()
        now = time.monotonic()
        fraction = get_fraction()
        if not is_interactive and fraction and now - last_log_time > _LOG_LINE_SECONDS:
            last_log_time = now
            logger.info(
                f"{description}: {fraction:.0%}, {estimate_remaining_time(now - start_time, fraction)} left"
            )

    with (
        show_notebook_line(format_notebook_line, is_transient=get_details is None) as refresh_notebook,
        bar if is_interactive else nullcontext(),
    ):
        yield advance


def estimate_remaining_time(elapsed: float, fraction_done: float) -> timedelta:
    return timedelta(seconds=round(elapsed * (1 - fraction_done) / fraction_done))


def escape_unprintable(text: str) -> str:
    """Escape the characters that a terminal would interpret."""
    return "".join(
        ascii(c)[1:-1]
        if unicodedata.category(c) in _UNPRINTABLE or unicodedata.bidirectional(c) in _DIRECTION_OVERRIDES
        else c
        for c in text
    )


def escape_unprintable_lines(message: str) -> str:
    """Make a message safe for a terminal, whatever names it quotes. Its line breaks stay."""
    return "\n".join(map(escape_unprintable, message.split("\n")))


def truncate_name(name: str, limit: int = 32) -> str:
    return name if len(name) <= limit else f"{name[: limit - 1]}…"


def format_columns(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Lay out rows in columns: text to the left, numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = (
        [c.ljust(w) if i < text_columns else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths))]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)
