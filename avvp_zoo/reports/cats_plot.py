"""The figure of CATS's hops and decay, beside the classes' true durations."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator

from avvp_zoo.reports.cats_statistics import CATSStatistics, ClassDurations, compute_rank_correlation
from avvp_zoo.reports.figure import COLOURS, PAPER_WIDTH, TRUTH_COLOUR, format_label, open_figure

_ROW_HEIGHT = 0.135  # inches
_MAX_HOP_TICKS = 5


def _draw_hop_preferences(axes: Axes, statistics: CATSStatistics, order: np.ndarray) -> None:
    hop_count = len(statistics.hop_seconds)
    # White is the uniform distribution, from which a short schedule moves the preferences very little.
    mesh = axes.pcolormesh(
        np.arange(hop_count + 1) - 0.5,
        np.arange(len(order) + 1) - 0.5,
        statistics.hop_prob.mean(0)[order],
        cmap="RdBu_r",
        norm=CenteredNorm(1 / hop_count),
    )
    seed_fraction = statistics.is_selected.mean(0)[order]
    rows, hops = seed_fraction.nonzero()
    axes.scatter(hops, rows, 14 * seed_fraction[rows, hops], "black", edgecolors="white", linewidths=0.3)
    ticks = range(0, hop_count, -(-hop_count // _MAX_HOP_TICKS))
    axes.set_xticks(ticks, [f"{statistics.hop_seconds[hop]:.3g}" for hop in ticks])
    axes.set(title="Hop preference\n● selected, by fraction of seeds", xlabel="hop (s)")
    height = _ROW_HEIGHT * len(order)
    colorbar_axes = axes.inset_axes((0, -0.52 / height, 1, 0.06 / height))
    axes.figure.colorbar(mesh, colorbar_axes, orientation="horizontal", ticks=MaxNLocator(3), format="%.4g")
    colorbar_axes.set_xlabel("probability")


def _draw_seeds(axes: Axes, title: str, values: np.ndarray, median_durations: np.ndarray) -> None:
    """Draw the (S, C) `values` of each seed, and their mean."""
    rows = np.arange(values.shape[1])
    axes.hlines(rows, values.min(0), values.max(0), COLOURS[4], linewidth=0.8)
    axes.plot(values.T, rows, "|", color=COLOURS[4], markersize=4)
    axes.plot(values.mean(0), rows, "o", color=COLOURS[0], markersize=3)
    correlation = compute_rank_correlation(values.mean(0), median_durations)
    axes.set_title(title + ("\n" if np.isnan(correlation) else f"\nρ = {correlation:+.2f} with duration"))


def draw_cats_statistics(
    path: Path, classes: list[str], durations: ClassDurations, statistics: CATSStatistics, label: str
) -> Path:
    """Draw a row for each class, in ascending order of median duration."""
    order = durations.quartiles[1].argsort(kind="stable")
    lower, median, upper = durations.quartiles[:, order]
    rows = np.arange(len(classes))
    with open_figure(path, PAPER_WIDTH, 1.45 + _ROW_HEIGHT * len(classes), font_size=7) as fig:
        panels = fig.subplots(1, 4, sharey=True, width_ratios=[1, 1.35, 1, 1])
        duration_axes, preference_axes, hop_axes, decay_axes = panels
        duration_axes.hlines(rows, lower, upper, "#AAAAAA", linewidth=2.5)
        duration_axes.plot(median, rows, "o", color=TRUTH_COLOUR, markersize=3)
        duration_axes.set(title="True duration\nmedian and quartiles", xlabel="duration (s)", xlim=(0, None))
        duration_axes.set_yticks(rows, [format_label(classes[index], 28) for index in order])
        duration_axes.set_ylim(len(classes) - 0.5, -0.5)
        _draw_hop_preferences(preference_axes, statistics, order)
        _draw_seeds(hop_axes, "Mean selected hop", statistics.mean_selected_hop[:, order], median)
        hop_axes.set(xlabel="hop (s)", xlim=(0, 1.05 * statistics.hop_seconds[-1]))
        _draw_seeds(decay_axes, "Decay", statistics.decay[:, order], median)
        decay_axes.set_xlabel("λ (1/s)")
        for axes in (duration_axes, hop_axes, decay_axes):
            axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.grid(color="#EEEEEE", linewidth=0.5)
            axes.set_axisbelow(True)
        for axes in panels:
            axes.tick_params(axis="y", length=0)
            axes.title.set_fontsize(7)
        seed_count = len(statistics.decay)
        fig.suptitle(f"{format_label(label, 90)} ({seed_count} seed{'s' * (seed_count > 1)})")
    return path
