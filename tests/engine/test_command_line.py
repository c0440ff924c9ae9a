"""The help of the `avvp` command, and its behaviour in a pipeline."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from avvp_zoo import cli
from avvp_zoo.cli import COMMANDS, build_command_parser, main


@pytest.mark.parametrize("name", COMMANDS)
def test_argument_help_states_default(name):
    for action in build_command_parser(name)._actions:
        assert action.help, action.dest
        assert not action.help.startswith("default"), action.dest
        if action.nargs != 0 and action.default not in (None, []):
            default = action.default[0] if isinstance(action.default, list) else action.default
            assert f"(default: {default}".replace(os.sep, "/") in action.help, action.dest


@pytest.mark.parametrize("name", COMMANDS)
def test_command_examples_parse(name):
    parser = build_command_parser(name)
    heading, *examples = parser.epilog.split("\n")
    assert parser.description
    assert heading == "examples:"
    assert 1 <= len(examples) <= 3
    for example in examples:
        assert example.startswith(f"  avvp {name}")
        parser.parse_args(shlex.split(example)[2:])


def test_main_help_examples_parse():
    for example in cli.EXAMPLES:
        _, name, *arguments = shlex.split(example)
        build_command_parser(name).parse_args(arguments)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_flag_prints_parser_help(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    parser = build_command_parser(name)
    assert capsys.readouterr().out == parser.format_help()
    assert parser.epilog in parser.format_help()


def test_help_imports_no_heavy_library():
    code = "from avvp_zoo.cli import *; [build_command_parser(name).format_help() for name in COMMANDS]"
    process = subprocess.run([sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not re.search(r"\| +(torch|numpy|mmengine)$", process.stderr, re.MULTILINE)


def run_with_closed_stdout(*arguments, unbuffered="1"):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stdout:
        command = [sys.executable, "-m", "avvp_zoo", *arguments]
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows raises another error")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_stdout_exits_without_traceback(unbuffered):
    process = run_with_closed_stdout("list", "configs", unbuffered=unbuffered)
    assert (process.returncode, process.stderr) == (141, "")


def test_errors_writes_report_before_printing():
    Path("events.csv").write_text("filename,onset,offset,event_labels,modality\npark,0,4,Dog,audio\n")
    run_with_closed_stdout("errors", "events.csv", "--labels", "events.csv")
    assert "<html" in Path("errors.html").read_text(encoding="utf-8")
