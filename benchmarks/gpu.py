"""Run every check and timing that needs a GPU, and end with a short report. `make test-gpu` calls this."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

REPOSITORY = Path(__file__).resolve().parents[1]
_TESTS = ["-m", "pytest", "-q", "-m", "gpu", "tests/engine/test_cuda_graphs.py"]
_MEMORY_TEST = "live_tensor_count"
_FAILURE_TEST = "failed_capture"
# Each title has its arguments to Python, and how many of its last lines go into the report.
STEPS = {
    "CUDA graphs give the weights of eager mode": (
        [*_TESTS, "-k", f"not {_MEMORY_TEST} and not {_FAILURE_TEST}"],
        1,
    ),
    "Memory stays flat": ([*_TESTS, "-k", _MEMORY_TEST], 1),
    # A failed capture gets a process of its own, so that it cannot affect the other checks.
    "A run survives a failed capture": ([*_TESTS, "-k", _FAILURE_TEST], 1),
    "Epoch times, on 1,280 videos": (["benchmarks/speed.py", "replay"], 6),
    "Extraction speed": (["benchmarks/extraction.py", "rate"], 4),
}


def run_step(title: str, arguments: list[str], reported_lines: int) -> tuple[bool, str]:
    """Return whether the step passed, and its section of the report. Its output is streamed."""
    print(f"\n== {title}", flush=True)
    start_time = time.monotonic()
    lines = []
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(
        command, cwd=REPOSITORY, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if line.strip():
                lines.append(f"    {line.rstrip()}")
    passed = process.returncode == 0
    heading = f"{'ok    ' if passed else 'FAILED'} {title} ({time.monotonic() - start_time:.0f} s)"
    return passed, "\n".join([heading, *lines[-reported_lines:]])


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA GPU, so nothing was checked.", file=sys.stderr)
        return 1
    passed, reports = zip(*(run_step(title, *step) for title, step in STEPS.items()))
    print(f"\n== Report: {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("\n".join(reports))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
