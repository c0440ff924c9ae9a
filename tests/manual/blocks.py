"""Reading and running the code blocks of a page. CONTRIBUTING.md says how they are marked."""

import multiprocessing
import os
import re
import runpy
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(
    r'(?:^<!-- (?P<directive>fails|not run)[^\n]*-->\n)?^```(?P<language>\w*)(?: title="(?P<title>.*?)")?\n'
    r"(?P<text>(?s:.*?))^```$",
    re.MULTILINE,
)
_TIMEOUT = 240

# Each command gets a process of its own, as a reader's does. They share the import of torch, to save time.
_PROCESSES = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_PROCESSES.set_forkserver_preload(["avvp_zoo.engine.training", "torch._dynamo"])


@dataclass
class Block:
    directive: str | None
    language: str
    title: str | None
    text: str

    def parse_commands(self):
        """Return the arguments of each command in a `bash` block."""
        lines = self.text.replace("\\\n", "").replace(" && ", "\n").splitlines()
        return [argv for line in lines if (argv := shlex.split(line, comments=True))]


def parse_blocks(page):
    return [Block(**match.groupdict()) for match in _BLOCK.finditer(page.read_text(encoding="utf-8"))]


def _run_in_process(argv, directory, environment, log):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    os.chdir(directory)
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True, encoding="utf-8")  # as on a terminal
    if argv[0] == "avvp":
        sys.argv = argv
        runpy.run_module("avvp_zoo", run_name="__main__", alter_sys=True)
    elif argv[0] == "python":
        sys.argv = argv[1:]
        sys.path.insert(0, str(Path(argv[1]).parent.resolve()))
        runpy.run_path(argv[1], run_name="__main__")
    else:
        os.execvp(argv[0], argv)


def run_command(argv):
    """Run a command in the current directory, and return whether it succeeded and what it printed.

    A server is interrupted once it says how to stop it.
    """
    log = Path.cwd() / ".printed"
    log.write_text("")
    process = _PROCESSES.Process(target=_run_in_process, args=(argv, Path.cwd(), dict(os.environ), log))
    process.start()
    try:
        for _ in range(_TIMEOUT):
            process.join(1)
            printed = log.read_text(encoding="utf-8")
            if not process.is_alive():
                return process.exitcode == 0, printed
            if "Press Ctrl-C" in printed:
                os.kill(process.pid, signal.SIGINT)
                process.join(_TIMEOUT)
                return True, printed
        raise TimeoutError(f"{shlex.join(argv)} is still running, and has printed:\n{printed}")
    finally:
        process.kill()


def _strip_numbers(text):
    """Drop what depends on the machine: numbers, the precision, and the highlighting of best scores."""
    text = re.sub(r"\b(bf16|fp32)\b|(\B[-+])?\d[\d.,:_]*(e-\d+)?", "#", text)
    return re.sub(r"\s|\*|\\textbf|\\underline|[{}]", "", text)


def find_missing_lines(expected, printed):
    """Return the lines of an output block that were not printed in that order. `...` stands for anything."""
    remaining = [_strip_numbers(line) for line in printed.splitlines()]
    missing = []
    for line in expected.splitlines():
        if line.strip() in ("", "..."):
            continue
        pattern = ".*".join(re.escape(_strip_numbers(piece)) for piece in line.split("..."))
        indices = [index for index, text in enumerate(remaining) if re.fullmatch(pattern, text)]
        if indices:
            del remaining[: indices[0] + 1]
        else:
            missing.append(line)
    return missing
