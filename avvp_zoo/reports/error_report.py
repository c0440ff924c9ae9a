"""The terminal summary and the HTML report of `avvp errors`."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from avvp_zoo.evaluation.diagnosis import Diagnosis
from avvp_zoo.reports import error_plots
from avvp_zoo.reports.error_plots import Summaries
from avvp_zoo.reports.timeline import TRUTH, Timeline, draw_timelines
from avvp_zoo.review.pages import render_document
from avvp_zoo.structures import Events
from avvp_zoo.utils.console import escape_unprintable, format_columns

type Summary = dict[str, Any]
type TableRows = list[list[str]]  # The first row is the header.

_VARIANT_LABELS = {
    "its_classes_throughout": "predicted classes, in every second",
    "true_classes_throughout": "true classes, in every second",
    "true_classes_its_timing": "true classes, predicted timing",
    "its_classes_true_timing": "predicted classes, true timing",
}
# Each row's label, its two keys into a summary, and its format specification.
_OVERVIEW_ROWS = (
    ("Mean score", "scores", "mean", ".1f"),
    ("from recognising each video's classes", "recognition", "its_classes_throughout", ".1f"),
    ("from timing and modality", "recognition", "from_timing", "+.1f"),
    ("Video-level F", "recognition", "video_F", ".1f"),
)
_BREAKDOWN_TITLES = {"by_length": "By length", "by_overlap": "By overlap", "by_modality": "By modality"}
_MAX_LISTED_CONFUSIONS = 15


def _map_summaries[T](summaries: Summaries, function: Callable[[Summary], T]) -> dict[str, T]:
    return {model: function(summary) for model, summary in summaries.items()}


def _get_gains(summary: Summary) -> dict[str, float]:
    return {error_type.replace("_", " "): gain for error_type, gain in summary["gains"].items()}


def _get_variant_scores(summary: Summary) -> dict[str, float]:
    variants = {label: summary["recognition"][key] for key, label in _VARIANT_LABELS.items()}
    return {"as predicted": summary["scores"]["mean"], **variants}


def _get_class_metrics(summary: Summary) -> dict[str, Any]:
    return {
        f"{name}, {key}": metrics
        for name, class_metrics in summary["by_class"].items()
        for key, metrics in class_metrics.items()
    }


def format_errors(summaries: Summaries) -> str:
    rows = [["", *map(escape_unprintable, summaries)]]
    sections = [("Mean score", _get_variant_scores, ".1f"), ("Gain if fixed", _get_gains, "+.1f")]
    for title, get_values, format_spec in sections:
        columns = [get_values(summary) for summary in summaries.values()]
        rows.append([title, *[""] * len(columns)])
        for name in columns[0]:
            rows.append([f"  {name}", *(format(column[name], format_spec) for column in columns)])
    return format_columns(rows)


def _encode_png(draw: Callable[..., object], *args: Any) -> str:
    """Return the PNG file that `draw(path, *args)` writes, in base64."""
    with TemporaryDirectory() as directory:
        draw(path := Path(directory, "figure.png"), *args)
        return b64encode(path.read_bytes()).decode()


def _build_precision_table(summaries: Summaries, get_metrics: Callable[[Summary], Any]) -> TableRows:
    """Return the precision and recall of each group in `get_metrics(summary)`, without the empty groups."""
    keys = ("precision", "recall")
    by_model = [get_metrics(summary) for summary in summaries.values()]
    prefixes = [f"{model}: " if len(summaries) > 1 else "" for model in summaries]
    rows = [["", "true", *(f"{prefix}{key}" for prefix in prefixes for key in keys)]]
    for name, metrics in by_model[-1].items():
        if metrics["true"] or any(groups[name]["predicted"] for groups in by_model):
            values = (groups[name][key] for groups in by_model for key in keys)
            cells = ("–" if value is None else f"{value:.1f}" for value in values)
            rows.append([name, f"{metrics['true']:,}", *cells])
    return rows


def _build_confusion_context(summaries: Summaries) -> dict[str, Any]:
    """Return the template variables of the class confusion section."""
    matrices = error_plots.get_confusion_matrices(summaries)
    classes = next(iter(summaries.values()))["confusion"]["classes"]
    pairs = error_plots.find_largest_confusions(summaries, len(classes) ** 2)
    plotted_classes = set(error_plots.select_confused_classes(summaries))
    rows = [
        [
            f"{classes[true]} taken for {classes[predicted]}",
            *(f"{matrix[true, predicted]:,}" for matrix in matrices),
        ]
        for true, predicted in pairs[:_MAX_LISTED_CONFUSIONS]
    ]
    return {
        "confusion_png": _encode_png(error_plots.draw_confusion_matrices, summaries),
        "confusion_table": [["Largest confusions", *summaries], *rows],
        "class_count": len(classes),
        "plotted_class_count": len(plotted_classes),
        "pair_count": len(pairs),
        "plotted_pair_count": sum(set(pair) <= plotted_classes for pair in pairs),
    }


def _select_video_events(diagnosis: Diagnosis, events: Events, name: str) -> Events:
    """Return the events of the video `name`, with their times converted from segments to seconds."""
    grid = diagnosis.evaluation.grid
    events = events.renumber(diagnosis.evaluation.names, [name])
    return replace(events, onset=grid.to_seconds(events.onset), offset=grid.to_seconds(events.offset))


def _encode_worst_videos(diagnosis: Diagnosis, diagnoses: Mapping[str, Diagnosis]) -> str | None:
    """Return a PNG of all models' timelines on the worst videos of `diagnosis`, or None if there are none."""
    evaluation = diagnosis.evaluation
    timelines = []
    for name, score in diagnosis.find_worst_videos().items():
        sources = {TRUTH: _select_video_events(diagnosis, diagnosis.errors.true, name)}
        for model, model_diagnosis in diagnoses.items():
            sources[model] = _select_video_events(model_diagnosis, model_diagnosis.errors.predicted, name)
        seconds = evaluation.grid.to_seconds(diagnosis.lengths[evaluation.names.index(name)])
        timelines.append(Timeline(f"{escape_unprintable(name)}: {score:.0f}", float(seconds), sources))
    classes = [escape_unprintable(name) for name in evaluation.classes]
    return _encode_png(draw_timelines, timelines, classes) if timelines else None


def render_report(diagnoses: Mapping[str, Diagnosis], summaries: Summaries, subtitle: str) -> str:
    is_unimodal = any(diagnosis.evaluation.modality for diagnosis in diagnoses.values())
    overview_rows = [
        [
            label.removesuffix(" and modality") if is_unimodal else label,
            *(format(summary[section][key], format_spec) for summary in summaries.values()),
        ]
        for label, section, key, format_spec in _OVERVIEW_ROWS
    ]
    titles = {
        key: title
        for key, title in _BREAKDOWN_TITLES.items()
        if any(summary[key] for summary in summaries.values())
    }
    gains = _map_summaries(summaries, _get_gains)
    variant_scores = _map_summaries(summaries, _get_variant_scores)
    environment = Environment(
        loader=PackageLoader("avvp_zoo.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    body = environment.get_template("error_report.html.jinja").render(
        subtitle=subtitle,
        is_unimodal=is_unimodal,
        overview_table=[["", *summaries], *overview_rows],
        gains_png=_encode_png(error_plots.draw_model_bars, gains, "rise in the mean score", "%+.1f"),
        variants_png=_encode_png(error_plots.draw_model_bars, variant_scores, "mean score"),
        breakdowns_png=_encode_png(error_plots.draw_breakdowns, summaries, titles),
        breakdown_table=_build_precision_table(
            summaries, lambda summary: {name: row for key in titles for name, row in summary[key].items()}
        ),
        pooled_table=_build_precision_table(summaries, lambda summary: summary["pooled"]),
        class_table=_build_precision_table(summaries, _get_class_metrics),
        worst_video_pngs={
            model: _encode_worst_videos(diagnosis, diagnoses) for model, diagnosis in diagnoses.items()
        },
        **_build_confusion_context(summaries),
    )
    return render_document(f"Errors of {' and '.join(summaries)}", body)
