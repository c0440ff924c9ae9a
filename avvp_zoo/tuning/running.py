"""A complete hyperparameter search: its trials, `best_config.py`, the table and the plot."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.executors import check_executor_options, create_executor
from avvp_zoo.benchmark.table_formats import format_markdown_table
from avvp_zoo.config import find_config, load_config, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.data.tables.writing import format_csv
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.tuning.output import build_trial_cells, rank_trials, write_best_config
from avvp_zoo.tuning.plot import draw_trials
from avvp_zoo.tuning.scheduling import TrialScheduler
from avvp_zoo.tuning.space import Params, list_probes, parse_space
from avvp_zoo.tuning.study import Trial
from avvp_zoo.tuning.trial_job import TrialJob
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import write_text

_DEFAULT_SLURM_JOB_COUNT = 4


@dataclass(frozen=True)
class TuningResult:
    """The result of `run_tuning`. It holds no test score.

    Attributes:
        work_dir: The directory that holds the trials, `trials.md`, `trials.csv` and `trials.png`.
        best_config: The path of `best_config.py`, which `train` and `run_benchmark` accept.
        best_trial: The complete trial with the highest validation score.
        trials: All trials, in order.
        metric: The name of the validation score that was maximised.
        table: The trials from best to worst, as Markdown.
    """

    work_dir: Path
    best_config: Path
    best_trial: Trial
    trials: list[Trial]
    metric: str
    table: str


def _check_arguments(
    settings: Settings, options: Mapping[str, Any], space: Mapping[str, Any], counts: Mapping[str, int | None]
) -> None:
    for flag, value in counts.items():
        if value is not None and value < 1:
            raise AVVPError(f"{flag} must be an integer >= 1, got {value}.")
    if {"work_dir", "resume"} & options.keys():
        raise AVVPError("A search sets each trial's work_dir and resume itself. Use --work-dir instead.")
    if fixed_keys := sorted(space.keys() & options.keys()):
        raise AVVPError(f"{fixed_keys[0]} is in both --space and --cfg-options. Remove it from one of them.")
    if not settings.validate:
        raise AVVPError("A search chooses on the validation split, so it needs validate=True.")


def run_tuning(
    config: PathLike,
    space: Mapping[str, Any],
    trials: int = 20,
    options: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    min_epochs: int | None = None,
    work_dir: PathLike | None = None,
    executor: str = "local",
    slurm: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    imports: Sequence[PathLike] = (),
) -> TuningResult:
    """Search a config's hyperparameters on the validation split, and write the best as `best_config.py`.

    This is `avvp tune` in Python. A second call on the same work directory continues the search. The trials
    train in other processes, so your own modules must be in files that `imports` or `custom_imports` names.

    Args:
        config: The path of a config file, or the name of a built-in config.
        space: By dotted key, a list of values, `"LOW:HIGH"` or `"log:LOW:HIGH"`.
        trials: The total number of trials, including those of previous calls.
        options: Overrides for every trial by dotted key, as in `{"data_root": "data/llp"}`.
        seed: The seed of the sampler and of every trial. The default is the config's, or else 1.
        min_epochs: The epochs that a trial trains before it can be pruned. The default is a quarter of its
            `train_cfg.max_epochs`.
        work_dir: The directory for the trials and the results. The default is `work_dirs/tune/CONFIG`.
        executor: `local` for worker processes on this machine, or `slurm` for a job for each trial.
        slurm: The resources of each Slurm job, as for `run_benchmark`.
        jobs: How many trials train at the same time. The default is one for each GPU, or 4 on Slurm.
        imports: Modules or .py files that register your own modules.

    Returns:
        The trials, the best of them, and the path of its config.

    Raises:
        AVVPError: If an argument is invalid, the work directory holds another search, or every trial failed.
    """
    config = find_config(config)
    work_dir = Path(work_dir or Path("work_dirs", "tune", config.stem))
    module_names = [str(name) for name in imports]
    options = dict(options or {})
    settings = load_settings(config, options, imports=False)
    _check_arguments(settings, options, space, {"--trials": trials, "--min-epochs": min_epochs})
    check_executor_options(executor, slurm, jobs)
    seed = next(value for value in (seed, settings.randomness.seed, 1) if value is not None)
    stage_dir = Path(settings.stage_dir or work_dir / "stages").absolute()
    options |= {"randomness.seed": seed, "stage_dir": str(stage_dir)}
    # The results come from this copy, because the file may be edited while the last trials train.
    base_config = load_config(config, options)

    def load_trial_settings(params: Params) -> Settings:
        return load_settings(base_config, params, imports=False)

    def count_max_epochs(params: Params) -> int:
        return load_trial_settings(params).train_cfg.max_epochs

    dimensions = parse_space(space, settings)
    for params in list_probes(dimensions):  # Report an unknown key before a worker starts.
        load_trial_settings(params)
    for key, dimension in dimensions.items():
        logger.info(f"{key} is {dimension}.")
    jobs = jobs or (_DEFAULT_SLURM_JOB_COUNT if executor == "slurm" else None)
    with (
        closing(create_executor(executor, slurm, jobs, settings.device, work_dir)) as job_executor,
        lock_directory(work_dir, blocking=False),
    ):
        base_job = TrialJob(config, options, module_names)
        scheduler = TrialScheduler(base_job, dimensions, min_epochs, count_max_epochs, work_dir, job_executor)
        all_trials = scheduler.run_trials(trials)
        best_trial = rank_trials(all_trials)[0]
        if best_trial.state != "complete":
            raise AVVPError(
                f"Every trial failed; the same command tries them again. Trial {best_trial.number}: "
                f"{best_trial.error}"
            )
        protocol = RunDirectory(work_dir / f"trial_{best_trial.number}").read_results()["protocol"]
        metric = protocol["selection_metric"] or "mean"
        best_settings = load_trial_settings(best_trial.params)
        # The default data root is relative to the current directory, except the demo's.
        if best_settings.data_root is None and best_settings.dataset["type"] != "Demo":
            best_settings = replace(best_settings, data_root=protocol["data_root"])
        best_config = work_dir / "best_config.py"
        write_best_config(best_config, best_settings, module_names, best_trial)
        table = format_markdown_table(build_trial_cells(all_trials, metric))
        write_text(work_dir / "trials.md", table)
        write_text(work_dir / "trials.csv", format_csv(build_trial_cells(all_trials, metric, exact=True)))
        draw_trials(work_dir / "trials.png", all_trials, dimensions, metric)
    return TuningResult(work_dir, best_config, best_trial, all_trials, metric, table)
