"""Scheduling the unfinished runs of a benchmark."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from avvp_zoo.benchmark.executors import Executor
from avvp_zoo.benchmark.experiments import Experiment
from avvp_zoo.benchmark.jobs import Job
from avvp_zoo.config.settings import RandomnessConfig
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger, show_progress


def list_seeds(seeds: int | Iterable[int]) -> list[int]:
    """Return the seeds 1 to `seeds` for a count, or else the distinct listed seeds in ascending order."""
    seed_list = list(range(1, seeds + 1) if isinstance(seeds, int) else seeds)
    if not seed_list or not all(isinstance(seed, int) for seed in seed_list):
        raise AVVPError(f"--seeds must be an integer >= 1 or a list of integers, got {seeds!r}.")
    for seed in seed_list:
        RandomnessConfig(seed)  # Validates the range.
    return sorted(set(seed_list))


def train_unfinished_runs(
    experiments: Sequence[Experiment],
    seeds: Sequence[int],
    work_dir: Path,
    executor: Executor,
    imports: Sequence[str] = (),
) -> list[str]:
    """Set each experiment's `run_dirs`, train or resume the unfinished runs, and return the error messages.

    Directory names contain the plan's fingerprint, so no run is reused after its config, data or code change.
    """
    planning_jobs = [
        (
            experiment,
            Job(experiment.config, {"stage_dir": str(work_dir / "stages"), **experiment.options}, imports),
        )
        for experiment in experiments
        if experiment.config
    ]
    # Rows that differ only in their decoder's thresholds share a job.
    unique_jobs = {repr(job): job for _, job in planning_jobs}
    planning_results = dict(zip(unique_jobs, executor.plan_jobs(list(unique_jobs.values()))))
    failures = []
    labels = dict[Path | None, str]()
    training_jobs = []
    for experiment, job in planning_jobs:
        result = planning_results[repr(job)]
        if result.error_message:
            failures.append(f"{experiment.label}: {result.error_message}")
            continue
        for seed in seeds:
            run_dir = work_dir / f"{job.config.stem}-{result.fingerprint[:8]}" / f"seed_{seed}"
            experiment.run_dirs[seed] = run_dir
            if run_dir not in labels and run_dir not in experiment.list_finished_runs():
                labels[run_dir] = f"{experiment.label}, seed {seed}"
                options = {**job.options, "randomness.seed": seed}
                training_jobs.append(
                    replace(job, options=options, run_dir=run_dir, fingerprint=result.fingerprint)
                )

    # Sorted by seed, so that an interrupted benchmark has a result for every row.
    training_jobs.sort(key=lambda job: job.options["randomness.seed"])
    parallelism = min(executor.parallelism, max(len(training_jobs), 1))
    logger.info(f"{len(training_jobs)} run(s) to do, {parallelism} at a time.")
    executor.submit_jobs(training_jobs)
    run_failures = {}
    with show_progress("Benchmark", len(training_jobs)) as advance:
        for _ in training_jobs:
            job, result = executor.wait_for_result()
            label = labels[job.run_dir]
            for warning in result.warnings:
                logger.warning(warning)
            logger.info(f"{label}: {'failed' if result.error_message else 'done'}")
            if result.error_message:
                run_failures[job.run_dir] = f"{label} ({job.log_path}): {result.error_message}"
            advance(1)
    return failures + [run_failures[run_dir] for run_dir in labels if run_dir in run_failures]
