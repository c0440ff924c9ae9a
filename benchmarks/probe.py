"""`python -m probe train ...` is `avvp train ...` with a hook available that times the run."""

import json
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch

USES_CPU_TIME = "AVVP_PROBE_CPU_TIME" in os.environ  # `speed.py --cpu-time` sets it.
read_time = time.process_time if USES_CPU_TIME else time.perf_counter
TORCH_IMPORTED = read_time()

import avvp_zoo.utils.workarounds  # noqa: E402, F401

# isort: split
from mmengine.hooks import Hook  # noqa: E402
from mmengine.registry import HOOKS  # noqa: E402

from avvp_zoo.cli import main  # noqa: E402
from avvp_zoo.models.kernels import linear  # noqa: E402
from avvp_zoo.structures import Clock  # noqa: E402


def read_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return read_time()


def measure_peak_flops(precision: str, device: torch.device) -> float:
    """Return the FLOP/s of the best large matrix product that torch offers here."""
    max_flops = 0.0
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    for size, repeats in ((1024, 10), (2048, 3)):
        x = torch.randn(size, size).to(device, dtype)
        for _ in range(repeats):
            start_time = read_synchronized_time()
            linear(x, x)
            max_flops = max(max_flops, 2 * size**3 / (read_synchronized_time() - start_time))
    return max_flops


def count_executed_flops(event: Any) -> int:
    """Return the FLOPs of a profiled product. `FlopCounterMode` would turn the CPU's fast paths off."""
    if event.name == "mkldnn::_linear_pointwise":
        input_shape, weight_shape = event.input_shapes[:2]
        return 2 * math.prod(input_shape) * weight_shape[0]
    return (event.flops or 0) if "mm" in event.name else 0


@HOOKS.register_module()
class Probe(Hook):
    """Writes `probe.json`, with the measurements of the last epoch but one.

    An epoch's files are written while the next one trains, so a whole epoch lasts until the next begins.
    CPU time does not depend on that overlap, so there the last epoch is measured.
    """

    replayable = True

    def __init__(self) -> None:
        self.measurements: dict[str, float] = {"peak_bytes": 0}
        self.epoch: dict[str, float] = {}
        self.epoch_start_time = read_synchronized_time()
        threading.Thread(target=self._sample_memory, daemon=True).start()

    def _sample_memory(self) -> None:
        while True:
            memory = psutil.Process().memory_info()
            self.measurements["peak_bytes"] = max(
                self.measurements["peak_bytes"], memory.rss - getattr(memory, "shared", 0)
            )
            time.sleep(0.1)

    def _record_epoch(self) -> None:
        whole_epoch_seconds = read_synchronized_time() - self.epoch_start_time
        self.measurements |= self.epoch | {"whole_epoch_seconds": whole_epoch_seconds}

    def before_train_epoch(self, runner: Any) -> None:
        self.measurements.setdefault("first_step_seconds", read_synchronized_time() - TORCH_IMPORTED)
        if self.epoch:
            self._record_epoch()
        self.epoch_start_time = read_synchronized_time()

    def after_train_epoch(self, runner: Any) -> None:
        self.epoch["epoch_seconds"] = read_synchronized_time() - self.epoch_start_time

    def before_val(self, runner: Any) -> None:
        self.validation_start_time = read_synchronized_time()

    def after_val(self, runner: Any) -> None:
        self.epoch["validation_seconds"] = read_synchronized_time() - self.validation_start_time

    def after_train(self, runner: Any) -> None:
        if USES_CPU_TIME:
            self._record_epoch()
        measurements = dict(self.measurements)
        batch = next(iter(runner.train_dataloader))["batch"]
        with (
            torch.profiler.profile(with_flops=True) as profile,
            torch.autocast(runner.device.type, torch.bfloat16, runner.precision == "bf16"),
        ):
            torch.stack([*runner.parser.train().loss(batch, Clock(runner.epoch)).values()]).sum().backward()
        measurements |= {
            "flops_per_video": sum(map(count_executed_flops, profile.events())) / len(batch.names),
            "videos": len(runner.train_dataloader.dataset),
            "bf16": runner.precision == "bf16",
            "gpu_bytes": torch.cuda.max_memory_reserved() if runner.device.type == "cuda" else 0,
            "peak_flops": measure_peak_flops(runner.precision, runner.device),
        }
        Path(runner.work_dir, "probe.json").write_text(json.dumps(measurements))


if __name__ == "__main__":
    sys.exit(main())
