"""Progress lines in a Jupyter notebook. A cell gets one plain-text output, which is updated in place."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

_REFRESH_SECONDS = 0.25
_TRANSIENT_DELAY_SECONDS = 2.0  # A shorter transient line creates no output.
_MAX_FINISHED_LINES = 12


@dataclass(eq=False)
class _Line:
    format_text: Callable[[bool], str]
    indent: str
    final_text: str | None = None


class _CellOutput:
    """The progress lines of the running cell."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, _cell_info: Any = None) -> None:
        self.lines = list[_Line]()
        self.display_handle: Any = None
        self.refresh_time = 0.0

    def publish(self) -> None:
        from IPython.display import display

        finished_lines = [line for line in self.lines if line.final_text is not None]
        self.lines = [line for line in self.lines if line not in finished_lines[:-_MAX_FINISHED_LINES]]
        text = "\n".join(line.indent + (line.final_text or line.format_text(True)) for line in self.lines)
        if self.display_handle is None:
            self.display_handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self.display_handle.update({"text/plain": text}, raw=True)
        self.refresh_time = time.monotonic()


@cache
def _create_cell_output(shell: Any) -> _CellOutput:
    output = _CellOutput()
    shell.events.register("pre_run_cell", output.reset)
    return output


def _get_cell_output() -> _CellOutput | None:
    """Return None outside a Jupyter kernel, or if the package's logger is set above INFO."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel") or logging.getLogger("avvp_zoo").level > logging.INFO:
        return None
    return _create_cell_output(shell)


@contextmanager
def show_notebook_line(
    format_text: Callable[[bool], str], is_transient: bool = False
) -> Iterator[Callable[[], None]]:
    """Show a line, indented under the running ones, and yield a rate-limited function that refreshes it.

    Outside a notebook, this does nothing.

    Args:
        format_text: Returns the line's text, given whether the block is still running.
        is_transient: Whether to remove the line when the block ends.
    """
    if (output := _get_cell_output()) is None:
        yield lambda: None
        return
    line = _Line(format_text, "  " * sum(other.final_text is None for other in output.lines))
    output.lines.append(line)
    start_time = time.monotonic()

    def refresh() -> None:
        now = time.monotonic()
        if output.display_handle is None and now - start_time < _TRANSIENT_DELAY_SECONDS:
            return
        if now - output.refresh_time >= _REFRESH_SECONDS:
            output.publish()

    try:
        if not is_transient:
            output.publish()
        yield refresh
    finally:
        line.final_text = format_text(False)
        if is_transient and line in output.lines:
            output.lines.remove(line)
        if not is_transient or output.refresh_time > start_time:
            output.publish()
