"""The options of `benchmark` and `tune` that choose where and how their runs train."""

import argparse

from avvp_zoo.cli.options import Arguments, add_device


def _parse_slurm_option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE, as in partition=gpu")
    return key, value


def add_executor_arguments(parser: Arguments, default_slurm_job_count: int) -> None:
    add = parser.add_argument
    add_device(parser)
    add(
        "--precision", choices=["auto", "fp32", "bf16"],
        help="the precision of training; auto uses bf16 if the hardware supports it natively, and fp32 "
        "otherwise (default: each config's precision, or else auto)",
    )  # fmt: skip
    add(
        "--jobs", type=int, metavar="N",
        help="how many runs to train at the same time (default: one for each GPU, 1 without a GPU, or "
        f"{default_slurm_job_count} on Slurm)",
    )  # fmt: skip
    add(
        "--executor", choices=["local", "slurm"], default="local",
        help="where the runs execute: in worker processes on this machine, or as Slurm jobs (default: local)",
    )  # fmt: skip
    add(
        "--slurm", nargs="+", action="extend", default=[], type=_parse_slurm_option, metavar="KEY=VALUE",
        help="the resources of each Slurm job, named as for sbatch, as in partition=gpu gpus_per_node=1 "
        "cpus_per_task=4 mem=16G time=120 (default: time=60, in minutes, and no GPU)",
    )  # fmt: skip
