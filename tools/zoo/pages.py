"""`model_zoo.md`, its chart and `model-index.yml`, from the configs and the result files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from avvp_zoo.benchmark.paper_tables import ScoreStatistics
from avvp_zoo.benchmark.published import PUBLISHED, PUBLISHED_VIDEOS
from avvp_zoo.benchmark.summary import SummaryRow, read_summary, write_summary
from avvp_zoo.benchmark.table_formats import format_markdown_table
from avvp_zoo.checkpoints.locations import parse_hub_address
from avvp_zoo.config import CONFIG_DIR
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.evaluation.baselines import BASELINES
from avvp_zoo.reports.figure import COLOURS, add_legend_below, open_figure
from avvp_zoo.utils.costs import format_cost
from avvp_zoo.utils.writing import write_text
from zoo.costs import COST_HEADER, Costs, describe_processors, format_cost_cells, read_costs, update_costs
from zoo.model_index import BENCHMARKS, Entry, list_benchmark_configs, list_entries, render_index

REPOSITORY = CONFIG_DIR.parent
RESULTS = REPOSITORY / "benchmarks" / "results"
_MIN_VIDEO_FRACTION = 0.8  # of a published split
_HEADLINES = {
    "collage_tuned": "Collage, tuned",
    "collage_cue_tuned": "With a scene cue, tuned",
    "collage": "Collage, own thresholds",
}
_METHOD_COLUMNS = _HEADLINES | {"audioset20": "AudioSet-20, tuned"}
# The sections of the AudioSet-20 table, by the name of their file.
_AUDIOSET_GROUPS = {
    "audioset20": "From video labels alone",
    "audioset20_timed": "From event times",
    "audioset20_baselines": "With no model",
}
# A method's `learns` in methods.yml names one of these.
_GROUPS = {
    "labels": "From video labels alone",
    "pseudo labels": "With pseudo labels from CLAP and CLIP",
    "times": "With pseudo labels that are fitted to validation events",
    "nothing": "From no training labels",
}
_DETAIL = {
    "segment/A": "A",
    "segment/V": "V",
    "segment/AV": "AV",
    "event/Type@AV": "Event Type@AV",
    "mean": "Mean",
}

Summaries = Mapping[str, Sequence[SummaryRow]]  # by the name of their file


def _read_results(results: Path) -> tuple[Summaries, dict[str, dict[str, Any]]]:
    summaries = {path.stem: read_summary(path) for path in results.glob("*.json")}
    return summaries, yaml.safe_load((results / "methods.yml").read_text(encoding="utf-8"))


def _find_mean_score(summaries: Summaries, name: str, config: str | None) -> ScoreStatistics | None:
    return next(
        (
            ScoreStatistics.from_seeds(row.scores, "mean")
            for row in summaries.get(name, ())
            if row.config == config
        ),
        None,
    )


def _format_mean(value: ScoreStatistics | None) -> str:
    return f"{value.mean:.1f}" if value else ""


def _format_grouped_table(header: Sequence[str], groups: Mapping[str, Sequence[Sequence[str]]]) -> str:
    grid = [header]
    for heading, rows in groups.items():
        grid += [[f"**{heading}**", *[""] * (len(header) - 1)], *rows] if rows else []
    return format_markdown_table(grid, escape=False)


def _format_method_table(summaries: Summaries, methods: Mapping[str, dict[str, Any]]) -> str:
    """Group the methods by what they learn from, and rank each group by its tuned score."""

    def get_scores(key: str) -> list[ScoreStatistics | None]:
        return [_find_mean_score(summaries, name, f"{key}_custom") for name in _METHOD_COLUMNS]

    groups: dict[str, list[Sequence[str]]] = {heading: [] for heading in _GROUPS.values()}
    for key in sorted(methods, key=lambda key: -(get_scores(key)[0] or ScoreStatistics(0)).mean):
        metadata = methods[key]
        link = f"[{metadata['name']}](docs/methods/{metadata.get('page', key)}.md)"
        description = [link, str(metadata.get("year", "")), metadata["idea"], metadata["parity"]]
        groups[_GROUPS[metadata["learns"]]].append(
            [*description, *map(_format_mean, get_scores(key)), metadata.get("speed", "")]
        )
    header = ["Method", "Year", "Idea", "Parity", *_METHOD_COLUMNS.values(), "Speed"]
    return _format_grouped_table(header, groups)


def _format_method_cost_table(methods: Mapping[str, dict[str, Any]], costs: Costs) -> str:
    configs = sorted(
        filter(costs.__contains__, (f"{key}_custom" for key in methods)),
        key=lambda name: costs[name]["flops"],
    )
    grid = [[f"`{config}`", *format_cost_cells(costs, config)] for config in configs]
    return format_markdown_table([["", *COST_HEADER], *grid], escape=False)


def _format_row_name(row: SummaryRow) -> str:
    return f"`{row.label}`" if row.config else row.label


def _format_timing_cells(row: SummaryRow) -> list[str]:
    """Return an audio-only row's scores, the score of its copied classes, and its gain over that copy."""
    scores = [ScoreStatistics.from_seeds(row.scores, key) for key in ("segment/A", "event/A", "mean")]
    copy_cells = ["", ""]
    if row.copied_scores:
        copied = ScoreStatistics.from_seeds(row.copied_scores, "mean")
        copy_cells = [str(copied), f"{scores[-1].mean - copied.mean:+.1f}".replace("-", "−")]
    return [_format_row_name(row), *map(str, scores), *copy_cells]


def _format_audioset_tables(summaries: Summaries) -> dict[str, str]:
    header = ["", "Segment A", "Event A", "Mean", "Classes copied", "Gain from timing"]
    groups = {
        heading: list(map(_format_timing_cells, summaries[name]))
        for name, heading in _AUDIOSET_GROUPS.items()
    }
    ablations = map(_format_timing_cells, summaries["audioset20_temporal"])
    return {
        "audioset20": _format_grouped_table(header, groups),
        "audioset20_temporal": format_markdown_table([header, *ablations], escape=False),
    }


def _format_published_table(dataset: str, summaries: Summaries) -> str:
    groups = {}
    for setting, papers in groupby(
        PUBLISHED.get(BENCHMARKS[dataset].dataset, []), lambda paper: paper.setting
    ):
        groups[str(setting)] = [
            [
                paper.name,
                f"{paper.scores['mean']:.1f}",
                _format_mean(_find_mean_score(summaries, dataset, paper.config)),
                paper.config and f"`{paper.config}`",
                "; ".join(filter(None, [paper.source, paper.caveat])),
            ]
            for paper in papers
        ]
    return _format_grouped_table(["Method", "Published", "Ours", "Config", "Source"], groups)


def _format_detail_table(rows: Sequence[SummaryRow]) -> str:
    """No published figure stands beside these, which are from other data."""
    grid = [["", *_DETAIL.values()]]
    for row in rows:
        grid.append(
            [_format_row_name(row), *(str(ScoreStatistics.from_seeds(row.scores, key)) for key in _DETAIL)]
        )
    return format_markdown_table(grid, escape=False)


def _format_detector_table(summaries: Summaries) -> str:
    grid = [["", "Data", "mAP", "Mean F-score"]]
    for name, title in {"audioset20_timed": "AudioSet-20", "collage_timed": "Collage"}.items():
        for row in (row for row in summaries.get(name, ()) if "mAP" in row.scores[0]):
            scores = [str(ScoreStatistics.from_seeds(row.scores, key)) for key in ("mAP", "mean")]
            grid.append([_format_row_name(row), title, *scores])
    return format_markdown_table(grid, escape=False)


def _format_weights_link(row: SummaryRow) -> str:
    address = parse_hub_address(row.weights)
    return f"[`{row.weights}`]({address.get_url()})" if address else ""


def _format_config_table(title: str, entries: Sequence[Entry], summaries: Summaries, costs: Costs) -> str:
    grid = [
        [f"{title} config", "Features", "Parameters in training", *COST_HEADER, "Ours", "Weights", "Notes"]
    ]
    for entry in entries:
        measured = ["", "", ""]
        for row in (row for row in summaries.get(entry.dataset, ()) if row.config == entry.name):
            measured = [
                str(ScoreStatistics.from_seeds(row.scores, "mean")),
                _format_weights_link(row),
                "; ".join(row.notes),
            ]
        sizes = [format_cost("parameters", entry.parameters), *format_cost_cells(costs, entry.name)]
        grid.append([f"`{entry.name}`", ", ".join(entry.features), *sizes, *measured])
    return format_markdown_table(grid, escape=False)


def _format_baseline_table(summaries: Summaries) -> str:
    columns = [{row.label: row for row in summaries[f"{dataset}_baselines"]} for dataset in BENCHMARKS]
    grid = [
        [
            label,
            *(
                str(ScoreStatistics.from_seeds(rows[label].scores, "mean")) if label in rows else ""
                for rows in columns
            ),
        ]
        for label in BASELINES
    ]
    return format_markdown_table([["", *(benchmark.title for benchmark in BENCHMARKS.values())], *grid])


def render(results: Path) -> dict[str, str]:
    """Return both files' text by name. `results` holds `template.md` and the summaries that it names."""
    summaries, methods = _read_results(results)
    tables = {
        name: _format_detail_table(rows)
        for name, rows in summaries.items()
        if not name.startswith((*BENCHMARKS, "audioset20"))
    } | _format_audioset_tables(summaries)
    costs = read_costs(results)
    entries = {dataset: list_entries(dataset) for dataset in BENCHMARKS}
    for dataset, benchmark in BENCHMARKS.items():
        tables[f"{dataset}_configs"] = _format_config_table(
            benchmark.title, entries[dataset], summaries, costs
        )
        tables[f"{dataset}_published"] = _format_published_table(dataset, summaries)
    tables |= {
        "methods": _format_method_table(summaries, methods),
        "detector": _format_detector_table(summaries),
        "method_costs": _format_method_cost_table(methods, costs),
        "processor": describe_processors(costs.values()),
        "baselines": _format_baseline_table(summaries),
    }
    tables["llp_status"] = (
        "" if "llp" in summaries else "**Nothing here has been trained on the real LLP features.**"
    )
    return {
        "model_zoo.md": (results / "template.md").read_text(encoding="utf-8").format_map(tables),
        "model-index.yml": render_index([entry for group in entries.values() for entry in group], summaries),
    }


def _draw_chart(path: Path, results: Path) -> None:
    summaries, methods = _read_results(results)
    means = {}
    for key, metadata in methods.items():
        values = [_find_mean_score(summaries, name, f"{key}_custom") for name in _HEADLINES]
        if all(values):
            means[metadata["name"]] = list(filter(None, values))
    names = sorted(means, key=lambda name: means[name][0].mean)
    copied = summaries["collage"][-1]
    width = 0.8 / len(_HEADLINES)
    with open_figure(path, 10, 4) as canvas:
        axes = canvas.subplots()
        for index in range(len(_HEADLINES)):
            heights = [means[name][index].mean for name in names]
            spreads = [means[name][index].std or 0 for name in names]
            positions = np.arange(len(names)) + width * (index + 0.5) - 0.4
            axes.bar(
                positions, heights, width, yerr=spreads, color=COLOURS[index], error_kw={"linewidth": 0.8}
            )
        bars = [container for container in axes.containers if hasattr(container, "patches")]
        line = axes.axhline(copied.scores[0]["mean"], color="black", linestyle=":", linewidth=1)
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
        axes.set(ylabel="test mean of ten F-scores", ylim=(0, 100), xmargin=0.01)
        add_legend_below(canvas, [*bars, line], [*_HEADLINES.values(), copied.label])


def write_zoo() -> None:
    for name, text in render(RESULTS).items():
        write_text(REPOSITORY / name, text)
    _draw_chart(REPOSITORY / "docs" / "images" / "zoo.png", RESULTS)


def measure_costs(collage_root: Path | None) -> None:
    """Profile the benchmarks' configs and, given Collage's data root, the methods that have a score on it."""
    data_roots: dict[str, Path | None] = dict.fromkeys(
        config for dataset in BENCHMARKS for config in list_benchmark_configs(dataset)
    )
    if collage_root:
        data_roots |= {
            row.config: collage_root for row in read_summary(RESULTS / "collage.json") if row.config
        }
    update_costs(RESULTS, data_roots)


def _matches_published_protocol(row: SummaryRow) -> bool:
    """Many of LLP's videos have left YouTube, so a row may lack some. Its notes then say how many."""
    splits = PUBLISHED_VIDEOS.get(row.dataset, {})
    is_nearly_complete = all(
        _MIN_VIDEO_FRACTION <= row.videos.get(split, 0) / count <= 1 for split, count in splits.items()
    )
    return bool(splits) and is_nearly_complete and row.built_in and row.decoder.startswith("own")


def add_to_zoo(rows: Sequence[SummaryRow]) -> None:
    """Record rows that are their papers' experiments, in place of any earlier ones of their configs."""
    files = {benchmark.dataset: RESULTS / f"{name}.json" for name, benchmark in BENCHMARKS.items()}
    new_rows = [replace(row, label=row.config, runs=[]) for row in rows if row.config]
    if rejected_labels := [row.label for row in new_rows if not _matches_published_protocol(row)]:
        raise AVVPError(
            f"The zoo takes only built-in configs, unchanged, on a benchmark's published splits. "
            f"That leaves out {format_truncated_list(rejected_labels)}, so it was not updated."
        )
    for dataset in {row.dataset for row in new_rows}:
        stored_rows = read_summary(files[dataset]) if files[dataset].exists() else []
        merged = {row.config: row for row in (*stored_rows, *new_rows) if row.dataset == dataset}
        write_summary(files[dataset], list(merged.values()))
    write_zoo()
    print(f"{REPOSITORY / 'model_zoo.md'} has these scores now. Commit it with {RESULTS}.")
