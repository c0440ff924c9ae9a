"""Choosing where jobs run: in local worker processes, or on a Slurm cluster."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from avvp_zoo.benchmark.jobs import Job, JobPool, JobResult, build_worker_environments
from avvp_zoo.errors import AVVPError, suggest_name

_EXECUTOR_NAMES = ("local", "slurm")


class Executor(Protocol):
    """Runs jobs in parallel. A failed job does not stop the others.

    Attributes:
        parallelism: The maximum number of jobs that run at the same time.
    """

    parallelism: int

    def plan_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Run jobs that have no `run_dir` on this machine, and return their results in order."""

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        """Queue training jobs, whose run directories must differ."""

    def wait_for_result(self) -> tuple[Job, JobResult]:
        """Block until a submitted job has ended. Each job is returned once."""

    def close(self) -> None: ...


def check_executor_options(name: str, slurm_options: Mapping[str, Any] | None, job_count: int | None) -> None:
    if name not in _EXECUTOR_NAMES:
        raise AVVPError(f"There is no executor {name!r}. {suggest_name(name, _EXECUTOR_NAMES)}")
    if slurm_options and name != "slurm":
        raise AVVPError("--slurm has no effect with the local executor. Add --executor slurm.")
    if job_count is not None and job_count < 1:
        raise AVVPError(f"--jobs must be an integer >= 1, got {job_count}.")


def create_executor(
    name: str,
    slurm_options: Mapping[str, Any] | None,
    job_count: int | None,
    device: str | None,
    work_dir: Path,
) -> Executor:
    """Return the executor for options that `check_executor_options` accepts."""
    if name == "local":
        return JobPool(build_worker_environments(job_count, device))
    from avvp_zoo.benchmark.slurm.executor import SlurmExecutor

    return SlurmExecutor(work_dir / "slurm", slurm_options or {}, job_count, device)
