"""Validating `--slurm KEY=VALUE`, and translating it into submitit's parameters."""

import math
import re
from collections.abc import Mapping
from typing import Any

from avvp_zoo.errors import AVVPError, suggest_name

_INTEGER_MINIMUMS = {"cpus_per_task": 1, "cpus_per_gpu": 1, "signal_delay_s": 1, "max_num_timeout": 0}
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")
_SUBMITIT_KEYS = (
    "partition", "time", *_GPU_KEYS, "mem", "account", "qos", "constraint", *_INTEGER_MINIMUMS, "setup",
    "mem_per_cpu", "mem_per_gpu", "nodelist", "exclude", "exclusive", "dependency", "comment", "wckey",
    "mail_type", "mail_user",
)  # fmt: skip
_PASS_THROUGH_PREFIX = "sbatch."
_RESERVED_KEY_HINTS = {
    **dict.fromkeys(
        ["nodes", "ntasks", "ntasks_per_node", "tasks_per_node"], "Each run is one process on one node."
    ),
    **dict.fromkeys(
        ["array", "array_parallelism"], "Each run is one array task, and --jobs limits how many run at once."
    ),
    **dict.fromkeys(["job_name", "name"], "The command finds its jobs by their name."),
    **dict.fromkeys(["output", "error", "open_mode"], "The logs are written to the work directory."),
    **dict.fromkeys(["signal", "no_requeue"], "Jobs are requeued signal_delay_s seconds before their limit."),
    "chdir": "Jobs run in the current directory.",
    "clusters": "Run the command on a login node of that cluster.",
    "timeout_min": "Use time, as in time=120.",
    "mem_gb": "Use mem, as in mem=16G.",
}
_DEFAULTS = {"time": 60, "signal_delay_s": 90, "max_num_timeout": 20}


def _parse_minutes(value: object) -> int:
    """Convert a time limit in any of sbatch's formats to minutes, rounded up."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", str(value))
    if not match:
        raise AVVPError(
            f"--slurm time must be in minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS, got {value!r}."
        )
    fields = [int(field) for field in match[2].split(":")]
    unit_seconds = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(field * unit for field, unit in zip(fields, unit_seconds))
    return math.ceil(seconds / 60)


def _parse_value(key: str, value: Any) -> Any:
    if key == "setup":
        return [value] if isinstance(value, str) else list(value)
    if key == "time":
        return _parse_minutes(value)
    text = str(value)
    if (minimum := _INTEGER_MINIMUMS.get(key)) is not None:
        if not text.isdecimal() or int(text) < minimum:
            raise AVVPError(f"--slurm {key} must be an integer >= {minimum}, got {value!r}.")
        return int(text)
    if not text or not text.isprintable():
        raise AVVPError(f"--slurm {key} must be a non-empty value on one line, got {value!r}.")
    return {"True": True, "False": None, "None": None}.get(text, text)  # True is a flag without a value.


def build_submitit_parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters of a `submitit.SlurmExecutor`, including its constructor's `max_num_timeout`."""
    parameters: dict[str, Any] = dict(_DEFAULTS)
    sbatch_options: dict[str, Any] = {"requeue": True}
    for full_key, value in options.items():
        key = full_key.removeprefix(_PASS_THROUGH_PREFIX).replace("-", "_")
        if key in _RESERVED_KEY_HINTS:
            raise AVVPError(f"--slurm does not accept {full_key}. {_RESERVED_KEY_HINTS[key]}")
        if key in _SUBMITIT_KEYS:
            parameters[key] = _parse_value(key, value)
        elif full_key.startswith(_PASS_THROUGH_PREFIX) and key.isidentifier():
            sbatch_options[key] = _parse_value(key, value)
        else:
            raise AVVPError(
                f"--slurm has no key {full_key!r}. {suggest_name(key, _SUBMITIT_KEYS)} Pass any other option "
                f"of sbatch as {_PASS_THROUGH_PREFIX}NAME=VALUE."
            )
    if parameters["time"] * 60 <= parameters["signal_delay_s"]:
        raise AVVPError(
            f"--slurm time is {parameters['time']} minute(s), but a job is requeued signal_delay_s="
            f"{parameters['signal_delay_s']} seconds before its limit, so it would never train. Raise time."
        )
    if cpu_count := parameters.get("cpus_per_task"):  # Since Slurm 22.05, srun may not inherit it.
        parameters["srun_args"] = [f"--cpus-per-task={cpu_count}"]
    sbatch_options = {key: value for key, value in sbatch_options.items() if value is not None}
    return parameters | {"additional_parameters": sbatch_options, "stderr_to_stdout": True}


def requests_gpu(parameters: Mapping[str, Any]) -> bool:
    keys = [*parameters, *parameters["additional_parameters"]]
    return any(key in (*_GPU_KEYS, "gpus") for key in keys)
