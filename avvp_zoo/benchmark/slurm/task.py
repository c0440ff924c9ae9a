"""What a Slurm job runs, and the JSON file in which it reports its result."""

import os
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import Checkpointable

from avvp_zoo.benchmark.jobs import Job, JobResult, handle_jobs
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 1


@dataclass
class SlurmTask(Checkpointable):
    """Trains one run. submitit requeues a `Checkpointable`, and the run then resumes from its last epoch."""

    job: Job
    result_path: Path

    def __call__(self) -> None:
        # Without this, torch may start a thread for each core of the node.
        os.environ.setdefault("OMP_NUM_THREADS", os.environ["SLURM_CPUS_ON_NODE"])
        result = next(handle_jobs(iter([(self.job, True)])))
        record = {"error_message": result.error_message, "warnings": result.warnings}
        write_json(self.result_path, {"format_version": FORMAT_VERSION, **record})
        if result.error_message:
            raise SystemExit(f"{result.error_message}\nSee {self.job.log_path}.")  # Slurm reports FAILED.


def read_task_result(path: Path) -> JobResult:
    record = read_json(path)
    check_format_version(path, record.get("format_version"), FORMAT_VERSION)
    return JobResult(record["error_message"], warnings=record["warnings"])
