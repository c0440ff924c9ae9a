"""Submitting jobs to Slurm, reattaching to those of a previous command, and polling for their results."""

import shutil
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.jobs import Job, JobPool, JobResult
from avvp_zoo.benchmark.slurm.options import build_submitit_parameters, requests_gpu
from avvp_zoo.benchmark.slurm.submission import (
    QueueEntry,
    SlurmCommandError,
    Submission,
    query_queue,
    run_slurm_command,
)
from avvp_zoo.benchmark.slurm.task import read_task_result
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory

_DEFAULT_PARALLELISM = 256
_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001.
_FILE_POLL_SECONDS = 0.5
_QUEUE_POLL_SECONDS = 15.0
_FILE_VISIBILITY_TIMEOUT = 90.0  # in seconds. NFS may hide another machine's new file for a minute.
# A job ends in one of these if Slurm stopped it without a signal in advance, and did not requeue it.
_RESUBMITTED_STATES = ("PREEMPTED", "NODE_FAIL", "TIMEOUT")


@dataclass
class _SubmittedJob:
    job: Job
    submission: Submission
    index: int
    job_id: str
    was_ending: bool = False  # when this process attached to it, as just after `scancel`
    end_time: float | None = None  # when it was first seen to have ended


def _resolve_run_dir(job: Job) -> Path:
    assert job.run_dir is not None
    return job.run_dir.resolve()


class SlurmExecutor:
    """Runs each job as a task of a Slurm job array. The jobs outlive this process.

    Args:
        directory: Receives a subdirectory for each submission.
        options: The values of `--slurm`.
        job_count: The maximum number of an array's tasks that run at the same time.
        device: The device that the jobs request.
    """

    def __init__(
        self, directory: Path, options: Mapping[str, Any], job_count: int | None, device: str | None
    ) -> None:
        self.parallelism = job_count or _DEFAULT_PARALLELISM
        self._directory = directory.resolve()
        self._parameters = build_submitit_parameters(options) | {"array_parallelism": self.parallelism}
        self._lacks_gpu = device != "cpu" and not requests_gpu(self._parameters)
        self._submitted_jobs = dict[Path, _SubmittedJob]()
        self._results = deque[tuple[Job, JobResult]]()
        self._resubmission_counts = Counter[Path]()
        self._last_query_time = time.monotonic()
        if missing_programs := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
            raise AVVPError(
                f"--executor slurm needs {missing_programs[0]}, which is not on PATH. Run the command on a "
                "login node of the cluster, or use --executor local."
            )
        if set("%\\\n") & set(str(self._directory)):
            raise AVVPError(
                f"Slurm cannot write logs to {self._directory}, because the path contains %, a backslash or "
                "a line break. Choose another --work-dir."
            )

    def plan_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        # A login node may have no GPU, and the device does not affect a fingerprint.
        with closing(JobPool([{}])) as pool:
            return pool.plan_jobs([replace(job, options={**job.options, "device": "cpu"}) for job in jobs])

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        with lock_directory(self._directory):
            new_jobs = {_resolve_run_dir(job): job for job in jobs}
            self._attach_active_jobs(new_jobs)
            # This follows the query, because a job that has left the queue has written its results.
            for run_dir in [run_dir for run_dir in new_jobs if RunDirectory(run_dir).is_finished()]:
                self._results.append((new_jobs.pop(run_dir), JobResult(None)))
            if new_jobs and self._lacks_gpu:
                logger.warning("The jobs request no GPU. Add --slurm gpus_per_node=1, or pass --device cpu.")
            for run_dirs in batched(new_jobs, _MAX_ARRAY_SIZE):
                submission = Submission.create(self._directory, run_dirs)
                job_ids = submission.submit_jobs([new_jobs[path] for path in run_dirs], self._parameters)
                for index, (run_dir, job_id) in enumerate(zip(run_dirs, job_ids)):
                    self._submitted_jobs[run_dir] = _SubmittedJob(
                        new_jobs[run_dir], submission, index, job_id
                    )
                logger.info(f"Submitted {len(run_dirs)} run(s) as Slurm job {job_ids[0].partition('_')[0]}.")

    def _attach_active_jobs(self, new_jobs: dict[Path, Job]) -> None:
        """Track the jobs that another command has submitted for `new_jobs`, and remove them from it."""
        submissions = {
            submission.job_name: submission
            for submission in Submission.read_all(self._directory)
            if not new_jobs.keys().isdisjoint(submission.run_dirs)
        }
        attached_count = 0
        incomplete_job_ids = []
        for (job_name, index), entry in query_queue(list(submissions)).items():
            submission = submissions[job_name]
            run_dir = submission.run_dirs[index]
            if not entry.is_active or submission.get_result_path(index).exists():
                continue
            # submitit moves this file into place after `sbatch`, so a killed command may not have done so.
            if not submission.get_job_paths(entry.job_id).submitted_pickle.exists():
                incomplete_job_ids.append(entry.job_id)
            elif job := new_jobs.pop(run_dir, None):
                is_ending = entry.state == "COMPLETING"
                self._submitted_jobs[run_dir] = _SubmittedJob(job, submission, index, entry.job_id, is_ending)
                attached_count += 1
        if incomplete_job_ids:
            run_slurm_command("scancel", *incomplete_job_ids)
        if attached_count:
            logger.info(f"{attached_count} run(s) are already in Slurm's queue, and are not submitted again.")

    def wait_for_result(self) -> tuple[Job, JobResult]:
        while not self._results:
            time.sleep(_FILE_POLL_SECONDS)
            self._poll_jobs()
        return self._results.popleft()

    def _poll_jobs(self) -> None:
        queue = None
        if time.monotonic() - self._last_query_time >= _QUEUE_POLL_SECONDS:
            self._last_query_time = time.monotonic()
            try:
                queue = query_queue(list({job.submission.job_name for job in self._submitted_jobs.values()}))
            except SlurmCommandError as error:  # The controller may be restarting or overloaded.
                logger.warning(f"{error}\nRetrying every {_QUEUE_POLL_SECONDS:g} s.")
        # One listing for each submission is cheaper on a network file system than a lookup for each job.
        directories = {job.submission.directory for job in self._submitted_jobs.values()}
        result_paths = {path for directory in directories for path in directory.glob("result_*.json")}
        stopped_jobs = []
        for run_dir, submitted in list(self._submitted_jobs.items()):
            result_path = submitted.submission.get_result_path(submitted.index)
            result = read_task_result(result_path) if result_path in result_paths else None
            if result and (result.error_message or RunDirectory(run_dir).is_finished()):
                self._finish_job(run_dir, result)
            elif queue is not None:
                entry = queue.get((submitted.submission.job_name, submitted.index))
                if self._should_resubmit(run_dir, entry):
                    stopped_jobs.append(self._submitted_jobs.pop(run_dir).job)
                elif error_message := self._diagnose_missing_result(submitted, entry):
                    is_finished = RunDirectory(run_dir).is_finished()
                    self._finish_job(run_dir, JobResult(None if is_finished else error_message))
        self._resubmission_counts.update(map(_resolve_run_dir, stopped_jobs))
        self.submit_jobs(stopped_jobs)

    def _should_resubmit(self, run_dir: Path, entry: QueueEntry | None) -> bool:
        if self._submitted_jobs[run_dir].was_ending and not (entry and entry.is_active):
            return True
        has_attempts_left = self._resubmission_counts[run_dir] < self._parameters["max_num_timeout"]
        return entry is not None and entry.state in _RESUBMITTED_STATES and has_attempts_left

    def _diagnose_missing_result(self, submitted: _SubmittedJob, entry: QueueEntry | None) -> str | None:
        """Return an error message if the job has ended, and no result file can still appear."""
        if entry and entry.is_active:
            submitted.end_time = None
            return None
        if entry is None or entry.state == "COMPLETED":
            submitted.end_time = submitted.end_time or time.monotonic()
            if time.monotonic() - submitted.end_time < _FILE_VISIBILITY_TIMEOUT:
                return None
        return f"error: The job {f'ended as {entry.state}' if entry else 'left the queue'} without a result."

    def _finish_job(self, run_dir: Path, result: JobResult) -> None:
        submitted = self._submitted_jobs.pop(run_dir)
        if result.error_message:
            log_path = submitted.submission.get_job_paths(submitted.job_id).stdout
            location = f"log {log_path}"
            if not log_path.exists():
                location = "no log: it did not start, or its node cannot write to the work directory"
            message = f"{result.error_message} (Slurm job {submitted.job_id}, {location})"
            result = result._replace(error_message=message)
        self._results.append((submitted.job, result))

    def close(self) -> None:
        if self._submitted_jobs:
            array_ids = dict.fromkeys(job.job_id.partition("_")[0] for job in self._submitted_jobs.values())
            logger.warning(
                f"{len(self._submitted_jobs)} Slurm job(s) stay queued or running. Run the same command "
                f"again to collect their results, or cancel them with: scancel {' '.join(array_ids)}"
            )
