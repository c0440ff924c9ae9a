"""A complete benchmark: training its unfinished runs, and writing its summary and tables."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.executors import check_executor_options, create_executor
from avvp_zoo.benchmark.experiments import list_experiments
from avvp_zoo.benchmark.missing import describe_missing_downloads
from avvp_zoo.benchmark.paper_tables import ScoreTable, TableOptions, build_score_table, expand_columns
from avvp_zoo.benchmark.rescoring import COMMON_DECODERS
from avvp_zoo.benchmark.row_details import add_row_details
from avvp_zoo.benchmark.run_evaluator import is_decoder_threshold
from avvp_zoo.benchmark.scheduling import list_seeds, train_unfinished_runs
from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.benchmark.summary import (
    SummaryRow,
    check_labels,
    describe_comparison,
    summarize_experiments,
    write_summary,
)
from avvp_zoo.benchmark.table_formats import archive_previous_tables, format_tables, write_tables
from avvp_zoo.config import CONFIG_DIR
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import PathLike

_ZOO_SCRIPT = CONFIG_DIR.parent / "tools" / "model_zoo.py"


@dataclass(frozen=True)
class BenchmarkResult:
    """The result of `run_benchmark`.

    Attributes:
        work_dir: The directory that holds the runs, the tables and `summary.json`.
        rows: The rows of `summary.json`. Each has a `label`, and for each seed its test `scores`, its `val`
            scores and its directory in `runs`, relative to `work_dir`.
        table: The table's rows and columns, which `format_table` renders.
        comparisons: A sentence for each score on which two rows were compared.
    """

    work_dir: Path
    rows: list[SummaryRow]
    table: ScoreTable
    comparisons: list[str]

    def format_table(self, format: str = "md") -> str:
        """Return the table as the command prints it.

        Args:
            format: `md`, `csv` or `tex`.

        Returns:
            The table's text.
        """
        return format_tables(self.table, format)


class FailedRunsError(AVVPError):
    """Some runs failed. `result` covers the others, or is None if no run is finished."""

    def __init__(self, failures: Sequence[str], result: BenchmarkResult | None) -> None:
        heading = f"{len(failures)} run(s) failed; the same command tries them again."
        super().__init__("\n".join([heading, *failures]))
        self.result = result


def _check_decoder(decoder: str, swept_keys: Iterable[str]) -> None:
    if decoder not in (valid_names := ["own", *COMMON_DECODERS, "tuned"]):
        raise AVVPError(f"There is no decoder {decoder!r}. {suggest_name(decoder, valid_names)}")
    if decoder != "own" and any(map(is_decoder_threshold, swept_keys)):
        raise AVVPError(
            f"--decoder {decoder} would replace the swept thresholds. Leave out either --decoder or the "
            "thresholds in --sweep."
        )


def _check_suite_downloads(configs: Sequence[str], data_root: str | None) -> None:
    for suite in filter(SUITES.__contains__, configs):
        message, some_rows_can_run = describe_missing_downloads(suite, data_root)
        if message and not some_rows_can_run:
            raise AVVPError(message)
        if message:
            logger.warning(f"{message}\nOnly the rows whose files are present will run now.")


def _update_zoo(summary_path: Path) -> None:
    command = [sys.executable, str(_ZOO_SCRIPT), "--add", str(summary_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise AVVPError(process.stderr.strip())
    logger.info(process.stdout.rstrip())


def run_benchmark(
    configs: PathLike | Sequence[PathLike],
    options: Mapping[str, Any] | None = None,
    *,
    seeds: int | Iterable[int] = 3,
    sweep: Mapping[str, Any] | None = None,
    work_dir: PathLike = "work_dirs/benchmark",
    executor: str = "local",
    slurm: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    imports: Sequence[PathLike] = (),
    decoder: str = "own",
    compare: Sequence[str] | None = None,
    compared_scores: Sequence[str] = ("mean",),
    update_zoo: bool = False,
    weights: Mapping[str, str] | None = None,
    **table_options: Any,
) -> BenchmarkResult:
    """Train configs with several seeds, and tabulate their test scores.

    This is `avvp benchmark` in Python. Finished runs are reused, and interrupted ones resume. The runs train
    in other processes, so your own modules must be in files that `imports` or `custom_imports` names.

    Args:
        configs: The rows: config files, names of built-in configs or suites, or directories of finished runs.
        options: Overrides for every config by dotted key, as in `{"data_root": "data/llp"}`.
        seeds: A count N for the seeds 1 to N, or the seeds themselves.
        sweep: Lists of values by dotted key. Every combination is trained, and one is chosen on validation.
        work_dir: The directory for the runs and the tables.
        executor: `local` for worker processes on this machine, or `slurm` for a job array.
        slurm: The resources of each Slurm job, as in `{"partition": "gpu", "gpus_per_node": 1, "time": 120}`.
        jobs: How many runs train at the same time. The default is one for each GPU, or 256 on Slurm.
        imports: Modules or .py files that register your own modules.
        decoder: `own`, `han`, `coleaf` or `tuned`, as for `--decoder`.
        compare: The labels of two rows, whose difference is estimated with a confidence interval.
        compared_scores: The scores on which they are compared.
        update_zoo: Whether to add the scores to the model zoo, in a clone of the repository.
        weights: The `hf://OWNER/NAME` addresses of published weights by row label, for the model zoo.
        **table_options: The fields of `TableOptions`, such as `columns`, `names` and `baseline`.

    Returns:
        The rows, the table and any comparisons.

    Raises:
        AVVPError: If an argument is invalid, or a run failed. The other runs' tables are written first.
    """
    configs = [str(config) for config in ([configs] if isinstance(configs, str | os.PathLike) else configs)]
    options, sweep, weights, work_dir = options or {}, sweep or {}, weights or {}, Path(work_dir)
    compared_labels = list(compare or [])
    if not configs or len(compared_labels) not in (0, 2):
        raise AVVPError(f"Expected at least one config and 0 or 2 rows to compare, got {configs}, {compare}.")
    if update_zoo and not _ZOO_SCRIPT.exists():
        raise AVVPError(
            "--update-zoo edits model_zoo.md, so it needs a clone of the repository. Install from one with "
            "`pip install -e .`."
        )
    seeds = list_seeds(seeds)
    check_executor_options(executor, slurm, jobs)
    _check_decoder(decoder, sweep)
    score_keys = expand_columns(compared_scores)
    module_names = [str(name) for name in imports]
    import_modules(module_names)
    layout = TableOptions(**table_options)
    referenced_labels = [*compared_labels, *layout.list_referenced_labels()]
    experiments = list_experiments(configs, options, sweep, referenced_labels)
    labels = [experiment.label for experiment in experiments]
    check_labels([*compared_labels, *weights], labels)
    is_suite = any(name in SUITES for name in configs)
    layout = replace(layout.resolve_labels(labels), reproduces=layout.reproduces or is_suite)
    if is_suite and not any(experiment.features_dir for experiment in experiments):
        _check_suite_downloads(configs, options.get("data_root"))

    failures = []
    if any(experiment.config for experiment in experiments):
        with closing(create_executor(executor, slurm, jobs, options.get("device"), work_dir)) as job_executor:
            failures = train_unfinished_runs(experiments, seeds, work_dir, job_executor, module_names)
    rows, evaluations = summarize_experiments(experiments, decoder, work_dir)
    if not rows:
        raise FailedRunsError(failures, None)
    rows = [replace(row, weights=weights.get(row.label, "")) for row in rows]
    rows = add_row_details(rows, experiments, evaluations, layout, module_names)
    table = build_score_table(rows, layout)
    # Not held during training, so that several commands can train runs in one directory in parallel.
    with lock_directory(work_dir, "tables"):
        archive_previous_tables(work_dir, rows)
        write_summary(work_dir / "summary.json", rows)
        write_tables(work_dir, table)
        if update_zoo:
            _update_zoo(work_dir / "summary.json")
    comparisons = [
        describe_comparison(evaluations, compared_labels[0], compared_labels[1], key)
        for key in score_keys
        if compared_labels and set(compared_labels) <= evaluations.keys()
    ]
    result = BenchmarkResult(work_dir, rows, table, comparisons)
    if failures:
        raise FailedRunsError(failures, result)
    return result
