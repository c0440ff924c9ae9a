"""Adding to a benchmark's rows what its table options ask for: names, modules, per-class scores and costs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from avvp_zoo.benchmark.ablation import find_differing_modules
from avvp_zoo.benchmark.experiments import Experiment
from avvp_zoo.benchmark.paper_tables import TableOptions
from avvp_zoo.benchmark.summary import SummaryRow
from avvp_zoo.config import load_settings
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.scoring import Evaluation
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.costs import COSTS, LATENCY
from avvp_zoo.utils.workers import LocalWorker, ProcessWorker, Worker

type _ProfileRequest = tuple[Experiment, TableOptions, Sequence[str]]  # with the modules to import


def _profile_experiments(requests: Iterator[_ProfileRequest]) -> Iterator[dict[str, Any]]:
    """Yield the costs of each experiment's first seed."""
    from avvp_zoo.engine.profiling import profile_model

    for experiment, options, imports in requests:
        import_modules(imports)
        if experiment.config:
            load_settings(experiment.config, experiment.options)  # This imports its `custom_imports`.
        profile = profile_model(
            experiment.list_finished_runs()[0],
            segments=options.profile_segments,
            device=experiment.options.get("device"),
            latency=LATENCY in options.columns,
            allow_code_changes=experiment.options.get("allow_code_changes", False),
        )
        yield asdict(profile)


def _measure_costs(experiment: Experiment, options: TableOptions, imports: Sequence[str]) -> dict[str, Any]:
    config = experiment.config
    # Two configs may register different modules under one name, so each such config gets its own process.
    has_imports = config and load_settings(config, experiment.options, imports=False).custom_imports.modules
    worker: Worker = (
        ProcessWorker(_profile_experiments, {}) if has_imports else LocalWorker(_profile_experiments)
    )
    with closing(worker):
        worker.send((experiment, options, imports))
        try:
            return worker.receive()
        except AVVPError as error:
            raise AVVPError(f"Cannot measure the costs of {experiment.label}. {error}") from error


def add_row_details(
    rows: Sequence[SummaryRow],
    experiments: Sequence[Experiment],
    evaluations: Mapping[str, Sequence[Evaluation]],
    options: TableOptions,
    imports: Sequence[str] = (),
) -> list[SummaryRow]:
    """Return `rows` with the fields that `options` needs. This measures latency, so nothing may be training.

    Args:
        evaluations: Each row's test evaluations by label, from `summarize_experiments`.
        imports: The user-defined modules that `--import` names.
    """
    trained = [experiment for experiment in experiments if experiment.label in evaluations]
    details: dict[str, dict[str, Any]] = {
        row.label: {"name": options.get_name(row.label), "latex_name": options.latex_names.get(row.label, "")}
        for row in rows
    }
    if options.ablation and trained:
        run_dirs = [experiment.list_finished_runs()[0] for experiment in trained]
        ticks = find_differing_modules([RunDirectory(path).read_results()["protocol"] for path in run_dirs])
        if not ticks[0]:
            logger.warning("All rows have the same modules, so --ablation adds no column.")
        for experiment, modules in zip(trained, ticks):
            details[experiment.label]["modules"] = modules
    for experiment in trained:
        if options.per_class is not None:
            details[experiment.label]["per_class"] = [
                evaluation.details.compute_per_class(evaluation.classes)
                for evaluation in evaluations[experiment.label]
            ]
        if set(options.columns) & set(COSTS):
            details[experiment.label]["costs"] = _measure_costs(experiment, options, imports)
    return [replace(row, **details[row.label]) for row in rows]
