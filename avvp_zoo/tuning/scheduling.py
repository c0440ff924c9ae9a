"""Sampling, submitting and recording the trials of a search."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.executors import Executor
from avvp_zoo.benchmark.jobs import STALE_PLAN_MESSAGE, JobResult
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.tuning.algorithms import sample_params
from avvp_zoo.tuning.output import format_params
from avvp_zoo.tuning.space import Params, Space, list_probes
from avvp_zoo.tuning.study import Trial, read_trials, write_trials
from avvp_zoo.tuning.trial_job import PruningRule, TrialJob, compute_curve
from avvp_zoo.utils.console import logger


class TrialScheduler:
    """Runs the trials of the search in `work_dir`, which the caller has locked.

    With J parallel jobs, a trial uses the results of all preceding trials but the last 2(J - 1), whether or
    not those have ended. The search therefore does not depend on the order in which jobs end.

    Args:
        base_job: The job that each trial's values are added to.
        count_max_epochs: Returns the length of the schedule at a point of the space.
    """

    def __init__(
        self,
        base_job: TrialJob,
        space: Space,
        min_epochs: int | None,
        count_max_epochs: Callable[[Params], int],
        work_dir: Path,
        executor: Executor,
    ) -> None:
        self._space = space
        self._min_epochs = min_epochs
        self._count_max_epochs = count_max_epochs
        self._work_dir = work_dir
        self._executor = executor
        self._seed = base_job.options["randomness.seed"]
        self._base_job, fingerprints = self._plan_probes(base_job)
        self._identity: Mapping[str, Any] = {
            "space": {key: str(dimension) for key, dimension in space.items()},
            "seed": self._seed,
            "min_epochs": min_epochs,
            "fingerprints": fingerprints,
        }
        self._trials = read_trials(work_dir, self._identity)

    def _plan_probes(self, base_job: TrialJob) -> tuple[TrialJob, list[str]]:
        """Validate the space. Return `base_job` with a probe to check each trial by, and all fingerprints."""
        probes = list_probes(self._space)
        jobs = [replace(base_job, options={**base_job.options, **params}) for params in probes]
        results = self._executor.plan_jobs(jobs)
        valid_probes = [(job, result) for job, result in zip(jobs, results) if not result.error_message]
        if not valid_probes:
            raise AVVPError(str(results[0].error_message).removeprefix("error: "))
        for params, result in zip(probes, results):
            if result.error_message:
                logger.warning(f"A trial with {format_params(params)} would fail: {result.error_message}")
        job, result = valid_probes[0]
        checked_job = replace(base_job, probe_options=job.options, fingerprint=result.fingerprint)
        return checked_job, [result.fingerprint for result in results]

    def _build_job(self, trial: Trial) -> TrialJob:
        history = self._trials[: trial.history_count]
        complete_curves = [previous.curve for previous in history if previous.state == "complete"]
        return replace(
            self._base_job,
            options={**self._base_job.options, **trial.params},
            run_dir=self._work_dir / f"trial_{trial.number}",
            pruning_rule=PruningRule(complete_curves, self._min_epochs),
        )

    def _find_next_trial(self, active_trials: Collection[Trial], trial_count: int) -> Trial | None:
        """Return the next unfinished or new trial, unless it needs the result of an active one."""
        unfinished = [trial for trial in self._trials if trial.state == "running"]
        trial = next((trial for trial in unfinished if trial not in active_trials), None)
        lag = 2 * (self._executor.parallelism - 1)
        history_count = trial.history_count if trial else max(len(self._trials) - lag, 0)
        if unfinished and unfinished[0].number <= history_count:
            return None
        if trial is None and len(self._trials) < trial_count:
            params = sample_params(self._space, self._trials, history_count, self._seed)
            trial = Trial(len(self._trials) + 1, params, history_count)
            self._trials.append(trial)
        return trial

    def _record_result(self, trial: Trial, job: TrialJob, result: JobResult) -> None:
        assert job.run_dir is not None
        if STALE_PLAN_MESSAGE in (result.error_message or ""):
            raise AVVPError(
                "The config, its data or its code changed during the search. Undo the change and run the "
                "command again, or start a new search in another --work-dir."
            )
        run_dir = RunDirectory(job.run_dir)
        history = run_dir.read_history() if (job.run_dir / "history.json").exists() else []
        trial.epochs, trial.curve = len(history), compute_curve(history)
        if result.error_message:
            trial.state, trial.error = "failed", result.error_message.removeprefix("error: ")
            outcome = f"failed ({job.log_path}): {trial.error}"
        else:
            is_pruned = job.pruning_rule.should_prune(history, self._count_max_epochs(trial.params))
            trial.state = "pruned" if is_pruned else "complete"
            # A model without weights has no epochs.
            trial.score = trial.curve[-1][1] if trial.curve else run_dir.read_results()["val"]["mean"]
            outcome = f"{trial.state} after {trial.epochs} epoch(s), validation score {trial.score:.1f}"
        for warning in result.warnings:
            logger.warning(warning)
        logger.info(f"Trial {trial.number} ({format_params(trial.params)}): {outcome}")

    def run_trials(self, trial_count: int) -> list[Trial]:
        """Extend the search to `trial_count` trials, and return all of them. Failed ones are retried."""
        point_count = math.prod(dimension.count_values() for dimension in self._space.values())
        if point_count < trial_count:
            logger.info(f"The space has only {point_count} points, so there are that many trials.")
            trial_count = int(point_count)
        self._trials = [
            Trial(trial.number, trial.params, trial.history_count) if trial.state == "failed" else trial
            for trial in self._trials
        ]
        ended_count = sum(trial.state != "running" for trial in self._trials)
        logger.info(
            f"{max(trial_count, len(self._trials)) - ended_count} trial(s) to do, up to "
            f"{self._executor.parallelism} at a time."
        )
        active_trials = dict[Path | None, Trial]()
        while True:
            new_jobs = []
            while len(active_trials) < self._executor.parallelism and (
                trial := self._find_next_trial(active_trials.values(), trial_count)
            ):
                new_jobs.append(self._build_job(trial))
                active_trials[new_jobs[-1].run_dir] = trial
            # A trial is recorded before it is submitted, so a killed command submits the same one again.
            write_trials(self._work_dir, self._identity, self._trials)
            if not active_trials:
                return self._trials
            self._executor.submit_jobs(new_jobs)
            job, result = self._executor.wait_for_result()
            trial = active_trials.pop(job.run_dir)
            self._record_result(trial, self._build_job(trial), result)
