"""The `avvp` command.

Each subcommand is a module with `DESCRIPTION`, `EXAMPLES`, `add_arguments(parser)` and `run(args)`. Modules
import the rest of the package inside `run`, so that `--help` is instant.
"""

import argparse
import gc
import io
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module

from avvp_zoo import __version__
from avvp_zoo.cli.options import is_main_process
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.allocator import keep_freed_memory
from avvp_zoo.utils.console import escape_unprintable_lines

COMMANDS = {
    "train": "train a model, and test its best epoch",
    "test": "score a checkpoint on the test or validation split",
    "score": "score saved predictions against the ground truth",
    "errors": "show which types of error lower a model's score",
    "prepare": "download and verify a dataset",
    "check": "check a config and its data without training",
    "convert": "convert a checkpoint from a method's original code",
    "publish": "package a model for sharing, and optionally upload it",
    "export": "export a model to ONNX",
    "init": "create a data root from your own videos and labels",
    "extract": "extract features from videos",
    "import-features": "import another tool's features into a data root",
    "label": "make pseudo labels for the training split",
    "noise": "estimate JoMoLD's noise ratios for a dataset",
    "predict": "find the events in video or audio files",
    "search": "search saved features with a text query or an example clip",
    "review": "correct predictions in your browser",
    "benchmark": "train configs with several seeds, and tabulate the scores",
    "profile": "measure the parameters, FLOPs and latency of inference",
    "tune": "search a config's hyperparameters on the validation split",
    "analyze": "draw figures from finished runs",
    "list": "list the built-in configs and the registered modules",
}
DESCRIPTION = (
    "A toolbox for audio-visual video parsing: finding which events are heard, seen or both in each second "
    "of a video, with models that learn from video-level labels. To start, run `avvp train tencats_demo`, "
    "which trains and tests a model on synthetic data and needs no download. `avvp COMMAND --help` explains "
    "each command."
)
EXAMPLES = (
    "avvp train tencats_demo",
    "avvp predict clip.mp4 --classes dog,rain",
    "avvp list configs",
)
_EXAMPLES_HEADING = "examples:"
_CLOSED_PIPE_STATUS = 141  # what a shell reports for a program that SIGPIPE ended


class _HelpFormatter(argparse.HelpFormatter):
    """Leaves the examples as they are, and wraps other text without breaking a flag at its hyphens."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        if text.startswith(_EXAMPLES_HEADING):
            return text
        return textwrap.indent("\n".join(self._split_lines(text, width - len(indent))), indent)


class _ConsoleHandler(logging.Handler):
    """Prints log messages to stderr, and each warning only once."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_warnings: set[str] = set()  # A benchmark opens the same tables for each of its rows.

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed_warnings:
            print(escape_unprintable_lines(message), file=sys.stderr)
        if record.levelno == logging.WARNING:
            self._printed_warnings.add(message)


def _escape_dashed_path(argument: str) -> str:
    """Put `./` before a file's name that begins with a dash, as those from YouTube often do."""
    is_file = argument.startswith("-") and "." in argument and os.path.isfile(argument)  # noqa: PTH113
    return f"./{argument}" if is_file else argument


def _set_help_text(parser: argparse.ArgumentParser, description: str, examples: Sequence[str]) -> None:
    parser.description = description
    parser.epilog = "\n  ".join([_EXAMPLES_HEADING, *examples])
    parser.formatter_class = _HelpFormatter


def _define_command(parser: argparse.ArgumentParser, name: str) -> None:
    module = import_module(f"{__name__}.{name.replace('-', '_')}")
    _set_help_text(parser, module.DESCRIPTION, module.EXAMPLES)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)


def build_command_parser(name: str) -> argparse.ArgumentParser:
    """Return the full parser of one of `COMMANDS`, as `avvp NAME --help` shows it."""
    parser = argparse.ArgumentParser(prog=f"avvp {name}")
    _define_command(parser, name)
    return parser


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    argv = [_escape_dashed_path(argument) for argument in argv]
    parser = argparse.ArgumentParser(prog="avvp")
    _set_help_text(parser, DESCRIPTION, EXAMPLES)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if argv[:1] == [name]:
            _define_command(subparser, name)
    return parser.parse_args(argv)


def _run_command(args: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows, it cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing torch makes a million long-lived objects, which the default threshold rescans many times.
    gc.set_threshold(100_000)
    keep_freed_memory()

    logger = logging.getLogger("avvp_zoo")
    handler = _ConsoleHandler()
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO if is_main_process(args) else logging.ERROR)
    try:
        if modules := vars(args).get("imports"):
            import_module("avvp_zoo.config.plugins").import_modules(modules)
        args.run(args)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            _run_command(_parse_arguments(sys.argv[1:] if argv is None else argv))
        finally:
            if sys.stdout:  # Flush here, so that a closed pipe is noticed where it can be handled.
                sys.stdout.flush()
    except BrokenPipeError:  # as after `avvp list | head`; workers and downloads report their own
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        return _CLOSED_PIPE_STATUS
    except (AVVPError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. What was finished is kept.", file=sys.stderr)
        return 130
    return 0
