"""Finding what a set of runs sweeps over, and drawing the validation score against it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avvp_zoo.reports.figure import COLOURS, add_legend_below, open_figure
from avvp_zoo.utils.console import truncate_name
from avvp_zoo.utils.hashing import hash_values


class Trial(NamedTuple):
    name: str  # of its config
    settings: Mapping[str, Any]  # by dotted key
    means: list[float]  # each seed's validation mean
    display_name: str = ""  # if its row was renamed


# By the name of a line: (the field's value, the seeds' means).
Curves = dict[str, list[tuple[Any, list[float]]]]


def _build_curves(trials: list[Trial], field: str) -> Curves:
    """Group the trials that differ only in `field`."""
    groups = defaultdict[str, list[Trial]](list)
    for trial in (trial for trial in trials if field in trial.settings):
        groups[hash_values({**trial.settings, field: None})].append(trial)
    lines = [
        group for group in groups.values() if len({hash_values(trial.settings[field]) for trial in group}) > 1
    ]
    curves = {}
    for first, *others in lines:
        differing = [
            f"{key.rpartition('.')[2]}={value}"
            for key, value in first.settings.items()
            if key not in (field, "config") and any(line[0].settings.get(key) != value for line in lines)
        ]
        name = " ".join([first.name, *differing[:3]])
        # A line joins several rows. If more than one is renamed, each name describes just one point.
        if len(display_names := {trial.display_name for trial in (first, *others)} - {""}) == 1:
            name = display_names.pop()
        curves[name] = [(trial.settings[field], trial.means) for trial in (first, *others)]
    return curves


def _draw_sweep(path: Path, field: str, curves: Curves) -> None:
    values = list({str(value): value for points in curves.values() for value, _ in points}.values())
    is_numeric = all(type(value) in (int, float) for value in values)
    values.sort(key=None if is_numeric else str)
    positions = {str(value): value if is_numeric else index for index, value in enumerate(values)}
    with open_figure(path, 7, 3.8 + 0.07 * len(curves)) as fig:
        axes = fig.subplots()
        for index, points in enumerate(curves.values()):
            xs, seeds = zip(*sorted(((positions[str(value)], means) for value, means in points)))
            deviations = [np.std(means, ddof=1) if len(means) > 1 else 0 for means in seeds]
            style: dict[str, Any] = {
                "color": COLOURS[index % len(COLOURS)],
                "linestyle": "-" if is_numeric else "",
            }
            axes.errorbar(xs, [np.mean(means) for means in seeds], deviations, marker="o", capsize=3, **style)
        if is_numeric and values[0] > 0 and values[-1] >= 20 * values[0]:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(list(positions.values()), [truncate_name(name, 24) for name in positions])
        axes.set(xlabel=field, ylabel="validation mean ± s.d. over seeds", xmargin=0.1)
        add_legend_below(fig, axes.containers, list(curves))


def draw_sweeps(trials: list[Trial], output_directory: Path, suffix: str) -> Iterator[Path]:
    fields = dict.fromkeys(key for trial in trials for key in trial.settings if key != "config")
    swept = {field: curves for field in fields if (curves := _build_curves(trials, field))}
    short_names = [field.rpartition(".")[2] for field in swept]
    for (field, curves), short_name in zip(swept.items(), short_names):
        name = field if short_names.count(short_name) > 1 else "k" if short_name == "top_k" else short_name
        safe_name = "".join(character for character in name if character.isalnum() or character in "._")
        path = output_directory / f"sweep_{safe_name}.{suffix}"
        _draw_sweep(path, field, curves)
        yield path
