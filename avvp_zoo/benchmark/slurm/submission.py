"""One call of `sbatch`: its directory and record, and its jobs' states in Slurm's queue."""

import os
import shlex
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from avvp_zoo.benchmark.jobs import Job
from avvp_zoo.benchmark.slurm.task import FORMAT_VERSION, SlurmTask
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

_RECORD_FILENAME = "submission.json"
_FINAL_STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "TIMEOUT",
)  # fmt: skip


class SlurmCommandError(AVVPError):
    """A Slurm client program exited with an error."""


class QueueEntry(NamedTuple):
    job_id: str  # ARRAY_INDEX for an array task
    state: str

    @property
    def is_active(self) -> bool:
        return self.state not in _FINAL_STATES


def run_slurm_command(*command: str) -> str:
    # These variables add filters, which would hide jobs.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SlurmCommandError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout


def query_queue(job_names: Sequence[str]) -> dict[tuple[str, int], QueueEntry]:
    """Return the jobs with those names, by name and array index. Slurm lists an ended job for a few minutes.

    Unlike `sacct`, which submitit polls, `squeue` works without an accounting database.
    """
    if not job_names:
        return {}
    flags = ["--noheader", "--all", "--array", "--states=all", "--format=%j %i %T"]
    lines = run_slurm_command("squeue", *flags, f"--name={','.join(job_names)}").splitlines()
    return {
        (name, int(job_id.partition("_")[2] or 0)): QueueEntry(job_id, state)
        for name, job_id, state in map(str.split, lines)
    }


@dataclass(frozen=True)
class Submission:
    """A job array whose task N trains `run_dirs[N]`. The directory's name is the job name in Slurm."""

    directory: Path
    run_dirs: tuple[Path, ...]

    @property
    def job_name(self) -> str:
        return self.directory.name

    def get_result_path(self, index: int) -> Path:
        return self.directory / f"result_{index}.json"

    def get_job_paths(self, job_id: str) -> JobPaths:
        return JobPaths(self.directory, job_id)

    @classmethod
    def create(cls, parent_dir: Path, run_dirs: Sequence[Path]) -> Self:
        """Record a submission before `sbatch` runs, so that its jobs are found after a kill at any point."""
        submission = cls(parent_dir / f"avvp-{uuid.uuid4().hex[:8]}", tuple(run_dirs))
        record = {"format_version": FORMAT_VERSION, "runs": [str(run_dir) for run_dir in run_dirs]}
        write_json(submission.directory / _RECORD_FILENAME, record)
        return submission

    @classmethod
    def read_all(cls, parent_dir: Path) -> list[Self]:
        submissions = []
        for path in sorted(parent_dir.glob(f"*/{_RECORD_FILENAME}")):
            record = read_json(path)
            check_format_version(path, record.get("format_version"), FORMAT_VERSION)
            submissions.append(cls(path.parent, tuple(map(Path, record["runs"]))))
        return submissions

    def submit_jobs(self, jobs: Sequence[Job], parameters: Mapping[str, Any]) -> list[str]:
        """Call `sbatch`, and return the job IDs."""
        parameters = dict(parameters)
        # The node imports from this process's `sys.path`, as a local worker does.
        python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        python = shlex.join(["env", f"PYTHONPATH={python_path}", sys.executable, "-P"])
        executor = submitit.SlurmExecutor(self.directory, parameters.pop("max_num_timeout"), python=python)
        executor.update_parameters(**parameters, job_name=self.job_name)
        tasks = [SlurmTask(job, self.get_result_path(index)) for index, job in enumerate(jobs)]
        # If this command runs in a job, the new jobs must not inherit that job's resources.
        client_variables = {
            name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))
        }
        try:
            with submitit.helpers.clean_env():
                os.environ.update(client_variables)
                return [slurm_job.job_id for slurm_job in executor.submit_array(tasks)]
        except FailedJobError as error:
            raise SlurmCommandError(
                f"Slurm rejected the submission. Check --slurm against your cluster's limits.\n{error}"
            ) from error
