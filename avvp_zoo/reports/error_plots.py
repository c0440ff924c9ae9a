"""The figures of `avvp errors`, from each model's summary."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from avvp_zoo.reports.figure import add_legend_below, draw_grouped_bars, open_figure
from avvp_zoo.utils.console import truncate_name

Summaries = Mapping[str, dict[str, Any]]  # by model

_MAX_PLOTTED_CLASSES = 30


def _draw_labelled_bars(
    axes: Axes, names: Sequence[str], by_model: Sequence[Sequence[float]], number_format: str = "%.1f"
) -> None:
    for bars in draw_grouped_bars(axes, names, by_model):
        axes.bar_label(bars, fmt=number_format, padding=2, fontsize=8)
        for bar in (bar for bar in bars if np.isnan(bar.get_width())):
            axes.text(1, bar.get_y() + bar.get_height() / 2, "none predicted", size=7, va="center", c="gray")
    axes.margins(x=0.12)
    axes.tick_params(axis="y", length=0)


def draw_model_bars(
    path: Path, by_model: Mapping[str, Mapping[str, float]], title: str, number_format: str = "%.1f"
) -> None:
    names = list(next(iter(by_model.values())))
    with open_figure(path, 8, 1 + len(names) * (0.18 + 0.12 * len(by_model))) as fig:
        axes = fig.subplots()
        _draw_labelled_bars(
            axes, names, [list(values.values()) for values in by_model.values()], number_format
        )
        axes.set_xlabel(title)
        if len(by_model) > 1:
            add_legend_below(fig, axes.containers, list(by_model))


def draw_breakdowns(path: Path, summaries: Summaries, titles: Mapping[str, str]) -> None:
    with open_figure(path, 9, 3) as fig:
        for axes, (key, title) in zip(fig.subplots(1, len(titles)), titles.items()):
            names = [name for name, metrics in next(iter(summaries.values()))[key].items() if metrics["true"]]
            values = np.array(
                [[summary[key][name]["F"] for name in names] for summary in summaries.values()], float
            ).tolist()
            _draw_labelled_bars(axes, names or [""], [model_values or [0] for model_values in values], "%.0f")
            axes.set(title=title, xlim=(0, 112), xticks=[0, 50, 100], xlabel="event-level F")
        if len(summaries) > 1:
            add_legend_below(fig, axes.containers, list(summaries))


def get_confusion_matrices(summaries: Summaries) -> list[np.ndarray]:
    """Return each model's (C + 1, C + 1) event counts, true by predicted."""
    return [np.array(summary["confusion"]["events"]) for summary in summaries.values()]


def _get_misclassifications(summary: dict[str, Any]) -> np.ndarray:
    """Return (C, C): how often each true class was predicted as another class."""
    matrix = np.array(summary["confusion"]["events"])[:-1, :-1]
    return matrix - np.diag(matrix.diagonal())


def find_largest_confusions(summaries: Summaries, count: int) -> list[tuple[int, int]]:
    """Return the (true, predicted) classes that the models confuse most."""
    total = np.sum([_get_misclassifications(summary) for summary in summaries.values()], 0)
    pairs = sorted(
        ((true, predicted) for true, predicted in np.argwhere(total).tolist()), key=lambda pair: -total[pair]
    )
    return pairs[:count]


def select_confused_classes(summaries: Summaries) -> list[int]:
    """Return the classes of the largest confusions, and then those with the most other errors."""
    matrices = get_confusion_matrices(summaries)
    error_counts = np.sum([matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal() for matrix in matrices], 0)[
        :-1
    ]
    confused = [
        label for pair in find_largest_confusions(summaries, _MAX_PLOTTED_CLASSES**2) for label in pair
    ]
    return sorted(
        list(dict.fromkeys([*confused, *np.argsort(-error_counts, kind="stable").tolist()]))[
            :_MAX_PLOTTED_CLASSES
        ]
    )


def draw_confusion_matrices(path: Path, summaries: Summaries) -> None:
    """Draw the confusion matrix of `select_confused_classes`."""
    matrices = get_confusion_matrices(summaries)
    classes = next(iter(summaries.values()))["confusion"]["classes"]
    plotted = [*select_confused_classes(summaries), len(classes)]
    names = [truncate_name(classes[label], 22) for label in plotted[:-1]]
    side_inches = 2.5 + 0.2 * len(plotted)
    with open_figure(path, side_inches + 0.5, side_inches * len(matrices)) as fig:
        for axes, name, full_matrix in zip(
            fig.subplots(len(matrices), squeeze=False)[:, 0], summaries, matrices
        ):
            matrix = full_matrix[np.ix_(plotted, plotted)]
            shade = np.sqrt(matrix / full_matrix[plotted].sum(1, keepdims=True).clip(1))
            axes.imshow(shade, cmap="Blues", vmin=0, vmax=1)
            for row, column in np.argwhere(matrix):
                colour = "white" if shade[row, column] > 0.6 else "black"
                axes.text(
                    column,
                    row,
                    matrix[row, column],
                    ha="center",
                    va="center",
                    size=6,
                    c=colour,
                    in_layout=False,
                )
            axes.set_xticks(range(len(plotted)), [*names, "missed"], rotation=90)
            axes.set_yticks(range(len(plotted)), [*names, "false event"])
            axes.set(title=truncate_name(name, 60), xlabel="predicted", ylabel="true")
