"""Training jobs, and the worker processes that run them. A worker reuses its imports and features."""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from queue import LifoQueue, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from mmengine.registry import HOOKS, OPTIMIZERS, PARAM_SCHEDULERS

from avvp_zoo.config import load_settings
from avvp_zoo.config.plugins import import_modules, is_external_module
from avvp_zoo.config.settings import Settings
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import DATASETS, MODELS, STAGES
from avvp_zoo.utils.allocator import keep_freed_memory
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory
from avvp_zoo.utils.workers import ProcessWorker, WorkerDiedError

if TYPE_CHECKING:
    from avvp_zoo.engine.plan_types import Plan

STALE_PLAN_MESSAGE = "The config, its data or its code changed after the run was scheduled."


@dataclass(frozen=True)
class Job:
    """A run to train in `run_dir`. If `run_dir` is None, the job only builds the plan."""

    config: Path
    options: Mapping[str, Any]
    imports: Sequence[str] = ()
    run_dir: Path | None = None
    fingerprint: str = ""  # the expected one, from the planning job

    @property
    def log_path(self) -> Path | None:
        return self.run_dir and RunDirectory(self.run_dir).console_log

    def build_plan(self, settings: Settings) -> "Plan":
        from avvp_zoo.engine.plan import make_plan

        plan = make_plan(settings)
        if "test" not in plan.data:
            raise AVVPError(f"{plan.dataset.root} has no test split to benchmark on. Add one.")
        if self.run_dir and plan.fingerprint != self.fingerprint:
            raise AVVPError(f"{STALE_PLAN_MESSAGE} Run the command again to train with the new version.")
        return plan

    def build_hooks(self) -> list[Any]:
        """Return the hook objects to train with, in addition to the config's."""
        return []


class JobResult(NamedTuple):
    error_message: str | None
    fingerprint: str = ""
    is_worker_reusable: bool = False  # the process holds no state that could affect another run
    warnings: Sequence[str] = ()
    is_locked: bool = False  # another process is training the run, so the job did nothing


def _has_user_defined_modules() -> bool:
    registries = (MODELS, DATASETS, STAGES, HOOKS, OPTIMIZERS, PARAM_SCHEDULERS)
    return any(
        is_external_module(cls.__module__) for registry in registries for cls in registry.module_dict.values()
    )


def _execute_job(job: Job, device_cache: Any) -> JobResult:
    from avvp_zoo.engine.training import run_plan  # isort: skip  # First, for its fast MMEngine import.
    from avvp_zoo.checkpoints.user_code import USER_CODE_PREFIX
    from avvp_zoo.engine.runner.process import join_process_group, preserve_global_state

    import_modules(job.imports)
    run_options = job.run_dir and {
        "work_dir": str(job.run_dir),
        "resume": bool(RunDirectory(job.run_dir).list_saved_epochs()),
    }
    settings = load_settings(job.config, {**job.options, **(run_options or {})})
    with preserve_global_state(), join_process_group(settings) as device:
        plan = job.build_plan(settings)
        if job.run_dir:
            run_plan(plan, device, device_cache=device_cache, hooks=job.build_hooks())
    uses_plugins = any(key.startswith(USER_CODE_PREFIX) for key in plan.contents)
    has_user_code = (
        job.imports or settings.custom_imports.modules or uses_plugins or _has_user_defined_modules()
    )
    return JobResult(None, plan.fingerprint, is_worker_reusable=not has_user_code)


@contextmanager
def _redirect_output(log_path: Path) -> Iterator[None]:
    """Append stdout and stderr to `log_path`, which holds the output of any previous attempt."""
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log_path.open("ab") as log_file:
        for descriptor in saved_descriptors:
            os.dup2(log_file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, saved_descriptor in saved_descriptors.items():
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)


def _execute_with_log(job: Job, wait_for_lock: bool, device_cache: Any) -> JobResult:
    """Execute `job` with its output redirected to its log, and return any exception as the error message."""
    with ExitStack() as stack:
        if job.run_dir and job.log_path:
            try:  # Another command or Slurm job may be training the same run.
                stack.enter_context(lock_directory(job.run_dir, "console", blocking=wait_for_lock))
            except AVVPError as error:
                is_locked = isinstance(error, DirectoryLockedError)
                return JobResult(f"error: {error}", is_worker_reusable=True, is_locked=is_locked)
            if RunDirectory(job.run_dir).is_finished():
                return JobResult(None, job.fingerprint, is_worker_reusable=True)
            stack.enter_context(_redirect_output(job.log_path))
        try:
            result = _execute_job(job, device_cache)
        except AVVPError as error:
            result = JobResult(f"error: {error}")
        except Exception as error:
            traceback.print_exc()
            result = JobResult(f"{type(error).__name__}: {error}")
        if job.log_path:
            print(result.error_message or "Done.", flush=True)
        return result


def handle_jobs(requests: Iterator[tuple[Job, bool]]) -> Iterator[JobResult]:
    """Execute jobs sequentially, in a worker process or a Slurm job.

    Args:
        requests: Each job, and whether it waits for another process that holds its run's lock.
    """
    gc.set_threshold(100_000)  # Speeds up the imports, as in the CLI.
    keep_freed_memory()
    from avvp_zoo.data.loader import DeviceCache

    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    # A run's output goes to its log, so its warnings are also returned for the command's console.
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    device_cache = DeviceCache()
    for job, wait_for_lock in requests:
        result = _execute_with_log(job, wait_for_lock, device_cache)
        # A runner has reference cycles, so only a collection frees its model. Later ones skip the survivors.
        gc.collect()
        gc.freeze()
        yield result._replace(warnings=[record.getMessage() for record in warnings.buffer])
        warnings.flush()


def build_worker_environments(job_count: int | None, device: str | None = None) -> list[dict[str, str]]:
    """Return each worker's environment variables, which set its GPU and its number of CPU threads."""
    import torch

    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu_count = torch.cuda.device_count() if device in (None, "cuda") else 0
    gpus = visible_devices[:gpu_count] if visible_devices[0] else [str(index) for index in range(gpu_count)]
    worker_count = max(job_count or len(gpus), 1)
    thread_limit = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // worker_count, 1))}
    return [
        thread_limit | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(worker_count)
    ]


class _JobWorker:
    """Runs jobs in a worker process, which it replaces after any job that could affect the next."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.process: ProcessWorker | None = None

    def run_job(self, job: Job, wait_for_lock: bool) -> JobResult:
        self.process = self.process or ProcessWorker(handle_jobs, self.environment)
        self.process.send((job, wait_for_lock))
        try:
            result: JobResult = self.process.receive()
        except WorkerDiedError as error:
            result = JobResult(str(error))
        if not result.is_worker_reusable:
            self.stop_process()
        return result

    def stop_process(self) -> None:
        process = self.process
        self.process = None
        if process is not None:
            process.close()


class JobPool:
    """The local executor: runs jobs in a worker process for each of `environments`."""

    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self.parallelism = len(environments)
        self._workers = [_JobWorker(environment) for environment in environments]
        self._executor = ThreadPoolExecutor(self.parallelism)
        self._idle_workers = LifoQueue[_JobWorker]()  # The last one used has its libraries imported.
        self._finished_jobs = SimpleQueue[tuple[Job, Future[JobResult]]]()
        for worker in reversed(self._workers):
            self._idle_workers.put(worker)

    def _run_on_idle_worker(self, job: Job, wait_for_lock: bool = False) -> JobResult:
        worker = self._idle_workers.get()
        try:
            return worker.run_job(job, wait_for_lock)
        finally:
            self._idle_workers.put(worker)

    def _enqueue_job(self, job: Job, wait_for_lock: bool) -> None:
        future = self._executor.submit(self._run_on_idle_worker, job, wait_for_lock)
        future.add_done_callback(lambda _: self._finished_jobs.put((job, future)))

    def plan_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        return list(self._executor.map(self._run_on_idle_worker, jobs))

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._enqueue_job(job, wait_for_lock=False)

    def wait_for_result(self) -> tuple[Job, JobResult]:
        while True:
            job, future = self._finished_jobs.get()
            if not future.result().is_locked:
                return job, future.result()
            # It goes behind the unlocked runs, so that two commands on one work directory share those.
            self._enqueue_job(job, wait_for_lock=True)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            if worker.process is not None:
                worker.process.kill()
        self._executor.shutdown()
        for worker in self._workers:
            worker.stop_process()
