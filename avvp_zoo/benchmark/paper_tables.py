"""Choosing a table's rows and columns from a benchmark's summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from avvp_zoo.benchmark.published import (
    PUBLISHED,
    REPORTED_SCORES,
    Setting,
    describe_split_deviation,
    get_feature_name,
    get_published_results,
)
from avvp_zoo.benchmark.row_names import check_latex_name, convert_latex_to_text, list_splits, resolve_names
from avvp_zoo.benchmark.summary import SummaryRow, check_labels
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.baselines import BASELINES
from avvp_zoo.metrics.accuracy import ACCURACY
from avvp_zoo.metrics.fscore import EXCLUSIVE_SCORES, LEVELS, MAIN_SCORES, VIDEO_SCORE
from avvp_zoo.metrics.segment_map import OVERALL, SEGMENT_MAP_SCORES
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.costs import COSTS, DEFAULT_SEGMENTS, check_segment_count, describe_conditions, round_cost

VALIDATION = "validation mean"
MEASURED = ""
AS_PUBLISHED = "As published"
NO_MODEL = "No model"
ORACLE = "Test labels reach these rows"
_PRECISIONS = [*SEGMENT_MAP_SCORES, *(f"mAP@0.{tenth}" for tenth in range(1, 10))]
SCORES = [*MAIN_SCORES, *EXCLUSIVE_SCORES, VIDEO_SCORE, "mean", ACCURACY, *_PRECISIONS, OVERALL]
COPIED_MEAN = "copied_mean"
TIMING_GAIN = "timing_gain"
_PER_CLASS_SCORES = [*(f"{level}/{name}" for level in LEVELS for name in ("A", "V", "AV")), VIDEO_SCORE]


class ScoreStatistics(NamedTuple):
    mean: float
    std: float | None = None  # the sample standard deviation over seeds

    @classmethod
    def from_seeds(cls, seed_scores: Sequence[Mapping[str, float]], key: str) -> "ScoreStatistics":
        values = [scores[key] for scores in seed_scores]
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


@dataclass(frozen=True)
class TableRow:
    name: str
    section: str
    values: dict[str, ScoreStatistics]
    seeds: int | None = None
    decoder: str = ""
    notes: list[str] = field(default_factory=list)
    published: tuple[float, ...] = ()  # the means that papers report for this config
    gap: float | None = None  # the measured mean minus the first published mean
    setting: Setting | None = None  # only in a table with published rows
    modalities: tuple[str, ...] = MODALITIES
    segment_seconds: float = 1.0
    latex_name: str = ""  # replaces `name` in LaTeX, unescaped
    modules: Mapping[str, bool] = field(default_factory=dict)  # the ticks of an ablation, by column
    cost_note: str = ""  # the conditions under which its costs were measured

    def is_comparable(self, other: "TableRow") -> bool:
        """Return whether both rows have the same setting, and are scored on the same modalities and grid."""
        return (self.setting, self.modalities, self.segment_seconds) == (
            other.setting,
            other.modalities,
            other.segment_seconds,
        )

    @property
    def heading(self) -> str:
        if self.setting is None:
            return self.section
        return f"{self.section or 'Measured'}: {self.setting}"


@dataclass(frozen=True)
class ScoreTable:
    columns: list[str]
    rows: list[TableRow]
    baseline: TableRow | None = None
    per_class: Mapping[str, "ScoreTable"] = field(default_factory=dict)  # all with the same rows and columns

    @property
    def module_columns(self) -> list[str]:
        return list(dict.fromkeys(title for row in self.rows for title in row.modules))

    def list_column_notes(self) -> list[str]:
        """Return the sentences that explain the columns that are not a benchmark's scores."""
        notes = {
            COPIED_MEAN: "Copied mean: the mean if each predicted class is copied to every segment.",
            TIMING_GAIN: "Timing gain: the mean minus the mean with each predicted class in every segment.",
        }
        cost_notes = dict.fromkeys(row.cost_note for row in self.rows if row.cost_note)
        return [*(notes[key] for key in self.columns if key in notes), *cost_notes]

    def compute_difference(self, row: TableRow, key: str) -> float | None:
        baseline = self.baseline
        if baseline is None or baseline is row or key not in row.values.keys() & baseline.values.keys():
            return None
        return row.values[key].mean - baseline.values[key].mean

    def compute_rank(self, row: TableRow, key: str) -> int | None:
        """Return the rank of `row` in column `key`, from 0 for the best, after rounding as in the table.

        The lowest cost is the best. Oracles and model-free baselines are not ranked, and ranks are among
        comparable rows.
        """
        ranked_rows = [other for other in self.rows if other.section in (MEASURED, AS_PUBLISHED)]
        competitors = [other for other in ranked_rows if other.is_comparable(row) and key in other.values]
        if row not in competitors or len(competitors) < 2:
            return None

        def get_sort_value(competitor: TableRow) -> float:
            mean = competitor.values[key].mean
            return round_cost(mean) if key in COSTS else -round(mean, 1)

        return sorted(set(map(get_sort_value, competitors))).index(get_sort_value(row))


@dataclass(frozen=True)
class TableOptions:
    """The rows and columns of a benchmark's table. A row's label is its name before any renaming.

    Attributes:
        columns: Score names, `copied_mean`, `timing_gain`, `parameters`, `flops` or `latency`. A score
            without a level, such as `Ao`, selects both levels.
        names: Plain-text row names, by label.
        baseline: The label of the row from which the others' differences are shown.
        published_rows: Whether to add rows with the scores that papers report.
        all_test_scores: Whether to show the test scores of a sweep's unselected rows too.
        reproduces: Whether to show the published mean even beside changed settings.
        latex_names: Row names that are written to LaTeX unescaped, by label.
        ablation: Whether to add a tick column for each module that differs between the rows.
        per_class: The scores of a second table, by class. An empty list selects the event-level scores, and
            None omits that table.
        no_model_rows: Whether to show the baselines that use no model.
        profile_segments: The number of segments in the video on which costs are measured.
    """

    columns: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    baseline: str | None = None
    published_rows: bool = False
    all_test_scores: bool = False
    reproduces: bool = False
    latex_names: Mapping[str, str] = field(default_factory=dict)
    ablation: bool = False
    per_class: Sequence[str] | None = None
    no_model_rows: bool = True
    profile_segments: int = DEFAULT_SEGMENTS

    def get_name(self, label: str) -> str:
        """Return the plain-text name of a renamed row, or "" for any other."""
        return self.names.get(label) or convert_latex_to_text(self.latex_names.get(label, ""))

    def list_referenced_labels(self) -> list[str]:
        """Return every label that these options may refer to. ROW=NAME may be split at any `=`."""
        pairs = [*self.names.items(), *self.latex_names.items()]
        labels = [prefix for label, name in pairs for prefix, _ in list_splits(f"{label}={name}")]
        return [*labels, *filter(None, [self.baseline])]

    def resolve_labels(self, labels: Sequence[str]) -> Self:
        """Validate the options for a benchmark with these row `labels`, and return them normalised."""
        papers = [paper for papers in PUBLISHED.values() for paper in papers if self.published_rows]
        valid_labels = [*labels, *(paper.name for paper in papers), *BASELINES]
        check_labels(list(filter(None, [self.baseline])), valid_labels)
        check_segment_count(self.profile_segments)
        if self.baseline in BASELINES and not self.no_model_rows:
            raise AVVPError(
                f"--hide-no-model removes the --baseline row, {self.baseline!r}. Omit one of the two options."
            )
        latex_names = resolve_names(self.latex_names, valid_labels)
        for latex_name in latex_names.values():
            check_latex_name(latex_name)
        return replace(
            self,
            columns=expand_columns(self.columns),
            names=resolve_names(self.names, valid_labels),
            latex_names=latex_names,
            per_class=self.per_class and expand_columns(self.per_class, _PER_CLASS_SCORES),
        )


def expand_columns(
    requested_names: Sequence[str], valid_keys: Sequence[str] = (*SCORES, COPIED_MEAN, TIMING_GAIN, *COSTS)
) -> list[str]:
    """Return the column keys for `requested_names`, grouped by level."""
    columns = []
    for name in requested_names:
        candidates = [name, f"{name}_ms", *(f"{level}/{name}" for level in LEVELS)]
        if not (matches := [key for key in candidates if key in valid_keys]):
            raise AVVPError(f"There is no score {name!r}. {suggest_name(name, valid_keys)}")
        columns += matches
    order = {"segment": 0, "event": 1}
    return sorted(dict.fromkeys(columns), key=lambda key: order.get(key.partition("/")[0], 2))


def list_deviations(row: SummaryRow) -> list[str]:
    """Return notes on how `row` deviates from its paper's experiment."""
    is_modified = get_published_results(row.config) and not row.built_in
    notes = [
        "not the built-in settings" if is_modified else "",
        describe_split_deviation(row.dataset, row.videos),
    ]
    return list(filter(None, notes))


def _get_setting(row: SummaryRow) -> Setting:
    supervision = row.supervision
    papers = [paper.setting.supervision for paper in get_published_results(row.config)]
    # A run records that it read pseudo labels, but not whether they derive from video labels, as MA's do.
    if (
        supervision in ("video labels", "pseudo labels")
        and papers
        and papers[0] not in ("labels by modality", "pseudo labels as input")
    ):
        supervision = papers[0]
    # The suffix keeps a description apart from the papers' name for their features.
    features = f"{row.replaced_features} (not the published features)" if row.replaced_features else ""
    return Setting(features or get_feature_name(row.dataset, row.features), supervision)


def _build_table_row(row: SummaryRow, options: TableOptions, is_sweep: bool) -> TableRow:
    shows_test_scores = row.chosen or options.all_test_scores
    values = {key: ScoreStatistics.from_seeds(row.scores, key) for key in row.scores[0] if shows_test_scores}
    if is_sweep and row.val:
        values[VALIDATION] = ScoreStatistics.from_seeds(row.val, "mean")
    if shows_test_scores and row.copied_scores:
        seeds = [
            {COPIED_MEAN: copied["mean"], TIMING_GAIN: scores["mean"] - copied["mean"]}
            for scores, copied in zip(row.scores, row.copied_scores)
        ]
        values |= {key: ScoreStatistics.from_seeds(seeds, key) for key in seeds[0]}
    values |= {key: ScoreStatistics(row.costs[key]) for key in COSTS if row.costs.get(key) is not None}
    name = options.get_name(row.label) or row.display_name
    latex_name = options.latex_names.get(row.label, row.latex_name)
    if not row.config:
        return TableRow(name, NO_MODEL, values, latex_name=latex_name)
    notes = list(row.notes)
    if row.swept and row.chosen and is_sweep and row.val:
        notes.append("chosen on validation")
    papers = (
        get_published_results(row.config)
        if shows_test_scores and (row.built_in or (options.reproduces and not row.replaced_features))
        else []
    )
    published = tuple(paper.scores["mean"] for paper in papers)
    gap = values["mean"].mean - published[0] if papers else None
    if papers or options.published_rows:
        notes += list_deviations(row)
    if papers and papers[0].caveat:
        notes.append(f"published: {papers[0].caveat}")
    section = ORACLE if row.uses_test_labels else MEASURED
    # A score on other videos is ranked against no paper.
    is_comparable = section == MEASURED and not describe_split_deviation(row.dataset, row.videos)
    setting = _get_setting(row) if options.published_rows and is_comparable else None
    return TableRow(
        name,
        section,
        values,
        len(row.scores),
        row.decoder,
        notes,
        published,
        gap,
        setting,
        tuple(row.modalities),
        row.segment_seconds,
        latex_name,
        row.modules,
        " ".join(describe_conditions(row.costs, options.columns)) if row.costs else "",
    )


def _build_published_rows(rows: Sequence[SummaryRow], options: TableOptions) -> list[tuple[str, TableRow]]:
    """Return the rows of the dataset's published results, each with its label."""
    datasets = {row.dataset for row in rows if row.config}
    if len(datasets) != 1 or not datasets <= PUBLISHED.keys():
        raise AVVPError(
            "--published needs all runs to be on the same dataset, and one that has published scores: "
            f"{', '.join(PUBLISHED)}. Leave out --published."
        )
    return [
        (
            paper.name,
            TableRow(
                options.get_name(paper.name) or paper.name,
                AS_PUBLISHED,
                {key: ScoreStatistics(value) for key, value in paper.scores.items()},
                notes=[paper.source, *filter(None, [paper.caveat])],
                setting=paper.setting,
                latex_name=options.latex_names.get(paper.name, ""),
            ),
        )
        for paper in PUBLISHED[datasets.pop()]
    ]


def _get_sort_key(row: TableRow) -> tuple[object, ...]:
    """Order rows by setting, with measured rows above published ones, and the other sections last."""
    section = (MEASURED, AS_PUBLISHED, NO_MODEL, ORACLE).index(row.section)
    return row.section in (NO_MODEL, ORACLE), row.setting.get_sort_key() if row.setting else (), section


def _compute_class_statistics(row: SummaryRow, class_name: str) -> dict[str, ScoreStatistics]:
    """Return a class's scores, each over the seeds in which the class is predicted or true."""
    seeds = [
        {key: value for key, value in by_class.get(class_name, {}).items() if value is not None}
        for by_class in row.per_class
    ]
    return {
        key: ScoreStatistics.from_seeds([scores for scores in seeds if key in scores], key)
        for key in set[str]().union(*seeds)
    }


def _build_per_class_tables(
    rows: Sequence[tuple[SummaryRow, TableRow]], requested_scores: Sequence[str]
) -> dict[str, ScoreTable]:
    """Return a table for each class, of the rows whose test scores are shown."""
    rows = sorted(
        ((row, table_row) for row, table_row in rows if row.per_class and "mean" in table_row.values),
        key=lambda pair: _get_sort_key(pair[1]),
    )
    keys_by_class = [item for row, _ in rows for item in row.per_class[0].items()]
    available = [key for key in _PER_CLASS_SCORES if any(key in keys for _, keys in keys_by_class)]
    requested = expand_columns(requested_scores, _PER_CLASS_SCORES) or [
        key for key in available if not key.startswith("segment/")
    ]
    columns = [key for key in requested if key in available]
    if rows and not columns:
        raise AVVPError(
            f"These runs have no per-class {', '.join(requested)}. Give --per-class any of "
            f"{', '.join(available)}."
        )
    return {
        class_name: ScoreTable(
            columns,
            [
                replace(table_row, values=_compute_class_statistics(row, class_name), cost_note="")
                for row, table_row in rows
            ],
        )
        for class_name in dict(keys_by_class)
    }


def build_score_table(rows: Sequence[SummaryRow], options: TableOptions | None = None) -> ScoreTable:
    options = options or TableOptions()
    rows = [row for row in rows if row.config or options.no_model_rows]
    is_sweep = not all(row.chosen for row in rows)
    table_rows = [_build_table_row(row, options, is_sweep) for row in rows]
    by_label = dict(zip((row.label for row in rows), table_rows))
    per_class = _build_per_class_tables(list(zip(rows, table_rows)), options.per_class or ())
    if options.published_rows:
        published_rows = _build_published_rows(rows, options)
        table_rows += [table_row for _, table_row in published_rows]
        by_label = dict(reversed(published_rows)) | by_label
    datasets = {row.dataset for row in rows if row.config}
    reported = REPORTED_SCORES.get(datasets.pop()) if len(datasets) == 1 else None
    columns = expand_columns(options.columns) or reported or [*MAIN_SCORES, VIDEO_SCORE, "mean", "mAP"]
    columns = [
        key for key in (*columns, VALIDATION) if any(key in table_row.values for table_row in table_rows)
    ]
    table_rows.sort(key=_get_sort_key)
    return ScoreTable(columns, table_rows, by_label.get(options.baseline or ""), per_class)
