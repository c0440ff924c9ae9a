"""The figure of a search: its learning curves, and the score against the trial number and each key."""

import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from avvp_zoo.reports.figure import COLOURS, add_legend_below, open_figure
from avvp_zoo.tuning.output import format_value, rank_trials
from avvp_zoo.tuning.space import Choices, Interval, Space
from avvp_zoo.tuning.study import Trial
from avvp_zoo.utils.console import truncate_name

_MAX_COLUMNS = 3
_STYLES: dict[str, dict[str, Any]] = {
    "best": {"color": COLOURS[1], "marker": "*", "markersize": 12, "zorder": 4},
    "complete": {"color": COLOURS[0], "marker": "o", "markersize": 4, "zorder": 3},
    "pruned": {"color": "#888888", "marker": "o", "markersize": 4, "fillstyle": "none"},
    "failed": {"color": "black", "marker": "x", "markersize": 5, "clip_on": False},
}


def _draw_scores(axes: Axes, groups: dict[str, list[Trial]], positions: dict[int, float]) -> None:
    """Draw each trial's score at `positions[trial.number]`, and failed trials on the x axis."""
    for name, trials in groups.items():
        xs = [positions[trial.number] for trial in trials]
        transform = axes.get_xaxis_transform() if name == "failed" else axes.transData
        scores = [trial.score or 0 for trial in trials]
        axes.plot(xs, scores, linestyle="", transform=transform, label=name, **_STYLES[name])


def _format_axis(axes: Axes, key: str, dimension: Choices | Interval) -> None:
    axes.set_xlabel(key if len(key) <= 40 else f"…{key[-39:]}")
    if isinstance(dimension, Choices):
        labels = [truncate_name(format_value(value), 24) for value in dimension.values]
        rotation: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(" ".join(labels)) > 32 else {}
        axes.set_xticks(range(len(labels)), labels, **rotation)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        return
    if dimension.log:
        axes.set_xscale("log")
        axes.minorticks_off()
        powers = range(math.ceil(math.log10(dimension.low)), math.floor(math.log10(dimension.high)) + 1)
        ticks = [10.0**power for power in powers] if len(powers) > 1 else [dimension.low, dimension.high]
        ticks = ticks[:: math.ceil(len(ticks) / 5)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=isinstance(dimension.low, int)))


def draw_trials(path: Path, trials: Sequence[Trial], space: Space, metric: str) -> None:
    best_trial, *other_trials = rank_trials(trials)
    groups = {"best": [best_trial]}
    for trial in other_trials:
        groups.setdefault(trial.state, []).append(trial)
    panel_count = 2 + len(space)
    column_count = 2 if panel_count == 4 else _MAX_COLUMNS
    row_count = math.ceil(panel_count / column_count)
    with open_figure(path, 3.2 * column_count, 0.4 + 2.6 * row_count) as fig:
        grid = fig.subplots(row_count, column_count, squeeze=False)
        curve_axes, progress_axes, *key_axes = grid.flat
        for name, group in groups.items():
            for trial in (trial for trial in group if trial.curve):
                curve_axes.plot(*zip(*trial.curve), linewidth=1, markevery=[-1], **_STYLES[name])
        curve_axes.set(xlabel="epoch", ylabel=f"best validation {metric} so far")
        _draw_scores(progress_axes, groups, {trial.number: trial.number for trial in trials})
        numbers, scores = zip(*((trial.number, trial.score) for trial in trials if trial.score is not None))
        progress_axes.step(
            numbers, list(accumulate(scores, max)), where="post", color=COLOURS[1], linewidth=1
        )
        progress_axes.set_xlabel("trial")
        for axes in (curve_axes, progress_axes):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        for axes, (key, dimension) in zip(key_axes, space.items()):
            _draw_scores(
                axes, groups, {trial.number: dimension.encode_value(trial.params[key]) for trial in trials}
            )
            _format_axis(axes, key, dimension)
        for axes in (progress_axes, *key_axes):
            axes.set_ylabel(f"validation {metric}")
        for axes in key_axes[len(space) :]:
            axes.remove()
        add_legend_below(fig, *progress_axes.get_legend_handles_labels())
