"""A benchmark's scores over seeds, and its `summary.json`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.benchmark.experiments import Experiment
from avvp_zoo.benchmark.published import Supervision
from avvp_zoo.benchmark.rescoring import describe_decoder, rescore_run
from avvp_zoo.benchmark.run_evaluator import RunEvaluator, deduplicate_datasets
from avvp_zoo.data import Dataset
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.baselines import compute_baseline_scores
from avvp_zoo.evaluation.comparison import MIN_SEED_COUNT, compute_difference
from avvp_zoo.evaluation.score_table import list_caveats
from avvp_zoo.evaluation.scoring import Evaluation
from avvp_zoo.migrations.supervision import upgrade_summary_row
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import to_json_compatible, write_json

FORMAT_VERSION = 5

Scores = dict[str, float]
ClassScores = dict[str, float | None]  # None if the class is never predicted or true


@dataclass(frozen=True)
class SummaryRow:
    label: str
    config: str
    decoder: str
    scores: list[Scores]  # on the test split, one for each seed
    notes: list[str] = field(default_factory=list)
    uses_test_labels: bool = False
    precision: str | None = None
    runs: list[str] = field(default_factory=list)  # run directories, relative to the summary's directory
    built_in: bool = False  # it has the settings of the built-in `config`, so published scores apply
    val: list[Scores] = field(default_factory=list)  # one for each seed; none if it was not validated
    swept: dict[str, Any] = field(default_factory=dict)
    chosen: bool = True  # no other setting of its sweep is better on validation
    dataset: str = ""
    videos: dict[str, int] = field(default_factory=dict)  # by split
    features: str = ""  # the dataset's `features` option
    supervision: Supervision = "video labels"
    weights: str = ""  # the address of a published checkpoint, as hf://OWNER/NAME
    replaced_features: str = ""  # a description of the features in `dataset.features_dir`, if that is set
    modalities: list[str] = field(default_factory=lambda: list(MODALITIES))  # that have features
    segment_seconds: float = 1.0
    # One for each seed: the test scores of the run's predicted classes, copied to every segment.
    copied_scores: list[Scores] = field(default_factory=list)
    # `add_row_details` sets the remaining fields, each only if the table needs it.
    name: str = ""  # plain text
    latex_name: str = ""
    modules: dict[str, bool] = field(default_factory=dict)  # whether it has each module that differs
    per_class: list[dict[str, ClassScores]] = field(default_factory=list)  # one for each seed, by class
    costs: dict[str, Any] = field(default_factory=dict)  # the fields of a `Profile`

    @property
    def display_name(self) -> str:
        """The row's name in tables and figures, as plain text."""
        return self.name or self.label

    @property
    def validation_mean(self) -> float:
        return float(np.mean([scores["mean"] for scores in self.val]))


def build_baseline_rows(dataset: Dataset) -> list[SummaryRow]:
    return [
        SummaryRow(name, "", "no model", [scores])
        for name, scores in compute_baseline_scores(dataset).items()
    ]


def _get_supervision(protocol: Mapping[str, Any]) -> Supervision:
    if protocol["uses_test_labels"]:
        return "pseudo labels as input"
    if protocol["timed_videos"] or protocol["labels_tuned_on_validation"]:
        return "event times"
    if protocol["modality_labels"]:
        return "labels by modality"
    return "pseudo labels" if protocol.get("pseudo_labels") else "video labels"


def _build_row(
    experiment: Experiment, runs: Sequence[RunEvaluator], decoder: str, work_dir: Path
) -> tuple[SummaryRow, list[Evaluation]]:
    evaluations, decoders, copied_evaluations = zip(*(rescore_run(run, decoder) for run in runs))
    decoder_kind = {"own": "own", "tuned": "tuned on validation"}.get(decoder, f"common ({decoder})")
    protocol = runs[0].protocol
    is_validated = all(run.results["val"] for run in runs)
    row = SummaryRow(
        label=experiment.label,
        config=protocol["config"],
        decoder=f"{decoder_kind}: {', '.join(dict.fromkeys(map(describe_decoder, decoders)))}",
        scores=[evaluation.scores for evaluation in evaluations],
        notes=list_caveats(protocol),
        uses_test_labels=protocol["uses_test_labels"],
        precision=protocol["precision"],
        runs=[os.path.relpath(run.run_dir, work_dir) for run in runs],
        built_in=protocol["built_in"] and runs[0].decoder == protocol["decoder"],
        val=[run.compute_validation_scores(decoder_config) for run, decoder_config in zip(runs, decoders)]
        if is_validated
        else [],
        swept=to_json_compatible(experiment.swept),
        dataset=protocol["dataset"]["type"],
        videos=protocol["videos"],
        features=protocol["dataset"].get("features", ""),
        supervision=_get_supervision(protocol),
        replaced_features=protocol["replaced_features"] or "",
        modalities=protocol["modalities"],
        segment_seconds=protocol["grid"]["seconds"],
        copied_scores=[evaluation.scores for evaluation in copied_evaluations]
        if runs[0].dataset.has_times("test")
        else [],
    )
    return row, list(evaluations)


def _rank_sweep(sweep: list[SummaryRow]) -> list[SummaryRow]:
    """Sort one config's rows by validation mean, and mark only the best as `chosen`."""
    if len(sweep) < 2:
        return sweep
    if not all(row.val for row in sweep):
        logger.warning(
            f"{sweep[0].config} was not validated, so no setting of the sweep is chosen. Do not choose one "
            "by its test score, which would overstate the result."
        )
        return sweep
    best, *others = sorted(sweep, key=lambda row: -row.validation_mean)
    return [best, *(replace(row, chosen=False) for row in others)]


def summarize_experiments(
    experiments: Sequence[Experiment], decoder: str, work_dir: Path
) -> tuple[list[SummaryRow], dict[str, list[Evaluation]]]:
    """Return a row for each experiment that has a finished run, and the evaluations behind them."""
    finished_runs = [
        (
            experiment,
            [
                RunEvaluator(
                    run_dir,
                    experiment.data_root,
                    to_json_compatible(experiment.swept),
                    features_dir=experiment.features_dir,
                )
                for run_dir in experiment.list_finished_runs()
            ],
        )
        for experiment in experiments
    ]
    datasets = deduplicate_datasets(run for _, runs in finished_runs for run in runs)
    sweeps = dict[object, list[SummaryRow]]()
    evaluations = dict[str, list[Evaluation]]()
    for experiment, runs in finished_runs:
        if runs:
            row, evaluations[experiment.label] = _build_row(experiment, runs, decoder, work_dir)
            sweeps.setdefault(experiment.config if experiment.swept else experiment.label, []).append(row)
    rows = [row for sweep in sweeps.values() for row in _rank_sweep(sweep)]
    # The baselines cover the whole test split, so they are added only if every row does too.
    scored_names = (
        evaluation.names for row_evaluations in evaluations.values() for evaluation in row_evaluations
    )
    if len(datasets) == 1 and all(names == datasets[0].videos("test").names for names in scored_names):
        rows += build_baseline_rows(datasets[0])
    return rows, evaluations


def write_summary(path: Path, rows: Sequence[SummaryRow]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "rows": [vars(row) for row in rows]})


def read_summary(path: Path) -> list[SummaryRow]:
    stored = read_json(path)
    check_format_version(path, stored.get("format_version"), FORMAT_VERSION)
    if stored["format_version"] < 5:
        for row in stored["rows"]:
            upgrade_summary_row(row)
    return [SummaryRow(**row) for row in stored["rows"]]


def check_labels(requested_labels: Sequence[str], labels: Sequence[str]) -> None:
    for label in requested_labels:
        if label not in labels:
            raise AVVPError(f"There is no row {label!r}. {suggest_name(label, labels)}")


def describe_comparison(
    evaluations: Mapping[str, Sequence[Evaluation]], first: str, second: str, key: str = "mean"
) -> str:
    first_evaluations = evaluations[first]
    second_evaluations = evaluations[second]
    comparison = compute_difference(first_evaluations, second_evaluations, key)
    prefix = f"{first} - {second}: {comparison.gap:+.1f} in {'the mean' if key == 'mean' else key}"
    first_evaluation, second_evaluation = first_evaluations[0], second_evaluations[0]
    if first_evaluation.grid != second_evaluation.grid:
        return f"{prefix}. The rows are scored on different segment grids, so nothing can be concluded."
    if key == "mean" and first_evaluation.modality != second_evaluation.modality:
        return (
            f"{prefix}. The means cover different modalities, so nothing can be concluded. Name a score that "
            "both rows have with --score."
        )
    seed_counts = f"{len(first_evaluations)} and {len(second_evaluations)} seeds"
    if comparison.interval is None:
        return (
            f"{prefix}. With {seed_counts} nothing can be concluded: a confidence interval needs at least "
            f"{MIN_SEED_COUNT} seeds of each row."
        )
    interval = f"95% interval {comparison.interval[0]:+.1f} to {comparison.interval[1]:+.1f}"
    verdict = (
        f"{first if comparison.gap > 0 else second} is better" if comparison.is_clear else "That may be noise"
    )
    video_count = len(first_evaluations[0].names)
    return f"{prefix} ({interval}, over {seed_counts} and {video_count:,} videos). {verdict}."
