"""The figures of `avvp analyze`. Each grows with the number of classes, so that names stay legible."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from avvp_zoo.reports.figure import COLOURS, add_legend_below, draw_grouped_bars, open_figure
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import truncate_name

_LINE_STYLES = ["-", "--", ":", "-."]


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _LINE_STYLES[index // len(COLOURS) % 4]}


def draw_training_curves(path: Path, histories: Mapping[str, list[dict[str, Any]]]) -> Path:
    with open_figure(path, 10, 3.6 + 0.07 * len(histories)) as fig:
        loss_axes, score_axes = fig.subplots(1, 2)
        for index, history in enumerate(histories.values()):
            style = {"marker": ".", **_get_line_style(index)}
            loss_axes.plot(
                [entry["epoch"] for entry in history], [entry["losses"]["loss"] for entry in history], **style
            )
            validated = [entry for entry in history if entry["val"]]
            score_axes.plot(
                [entry["epoch"] for entry in validated],
                [entry["val"]["mean"] for entry in validated],
                **style,
            )
        loss_axes.set(title="Training loss", xlabel="epoch", yscale="log")
        loss_axes.yaxis.set_major_formatter("{x:g}")
        loss_axes.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(loss_axes.get_ylim())) < 1.2 else "")
        score_axes.set(title="Validation mean F-score", xlabel="epoch")
        for axes in (loss_axes, score_axes):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        add_legend_below(fig, loss_axes.lines, list(histories))
    return path


def draw_per_class_bars(
    path: Path, classes: list[str], models: Mapping[str, Mapping[str, np.ndarray]]
) -> Path:
    keys = list(next(iter(models.values())))
    with open_figure(path, 4 + 2.2 * len(keys), 1.4 + 0.2 * len(classes)) as fig:
        for axes, key in zip(fig.subplots(1, len(keys), sharey=True, squeeze=False)[0], keys):
            draw_grouped_bars(
                axes, list(map(truncate_name, classes)), [scores[key] for scores in models.values()]
            )
            axes.set(title=f"{key} F-score", xlim=(0, 100), axisbelow=True)
            axes.grid(axis="x", color="#dddddd")
        add_legend_below(fig, axes.containers, list(models))
    return path


def draw_similarity_maps(
    path: Path, classes: list[str], models: Mapping[str, np.ndarray], modalities: tuple[str, ...] = MODALITIES
) -> Path:
    side_inches = 2.8 + 0.105 * len(classes)
    names = [truncate_name(name, 24) for name in classes]
    font_size = 8 if len(classes) <= 30 else 7
    with open_figure(path, len(modalities) * side_inches + 0.6, len(models) * side_inches) as fig:
        grid = fig.subplots(len(models), len(modalities), sharex=True, sharey=True, squeeze=False)
        for row, (label, maps) in zip(grid, models.items()):
            for axes, modality in zip(row, modalities):
                image = axes.imshow(maps[MODALITIES.index(modality)], cmap="RdBu_r", vmin=-1, vmax=1)
                axes.set_title(f"{truncate_name(label)}: {modality}")
                axes.set_xticks(range(len(names)), names, rotation=90, fontsize=font_size)
                axes.set_yticks(range(len(names)), names, fontsize=font_size)
        fig.colorbar(image, ax=grid, shrink=0.5, aspect=40, label="cosine between the classes' mean features")
    return path
