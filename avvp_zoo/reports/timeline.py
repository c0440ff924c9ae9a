"""Timelines of events: truth and predictions, class by class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from avvp_zoo.benchmark.run_evaluator import RunEvaluator
from avvp_zoo.data import Dataset
from avvp_zoo.evaluation.protocols import get_scored_modality, keep_modality
from avvp_zoo.reports.figure import COLOURS, TRUTH_COLOUR, add_legend_below, open_figure
from avvp_zoo.structures import Events
from avvp_zoo.utils.console import truncate_name

TRUTH = "truth"
DEFAULT_VIDEO_COUNT = 4
_MAX_ROWS = 10


@dataclass(frozen=True)
class Timeline:
    """One video's events, from each source. Their `video` column is ignored."""

    title: str
    seconds: float
    sources: Mapping[str, Events]

    def rank_rows(self) -> list[tuple[int, int]]:
        """Return the (class, modality) pairs with an event, by descending disagreement of the sources."""
        activity: dict[tuple[int, int], np.ndarray] = {}
        edges = np.unique(
            np.concatenate(
                [times for events in self.sources.values() for times in (events.onset, events.offset)]
            )
        )
        durations = np.diff(edges)
        shape = (len(self.sources), len(durations))
        for lane, events in enumerate(self.sources.values()):
            for row, modality in np.argwhere(events.modalities).tolist():
                is_active = activity.setdefault((int(events.label[row]), modality), np.zeros(shape, bool))
                is_active[lane, slice(*edges.searchsorted([events.onset[row], events.offset[row]]))] = True
        return sorted(
            activity, key=lambda row: -durations[activity[row].any(0) & ~activity[row].all(0)].sum()
        )

    def select_rows(self) -> list[tuple[int, int]]:
        return sorted(self.rank_rows()[:_MAX_ROWS])


def describe_synthetic_data(dataset: Dataset) -> str:
    return "Synthetic demo data" if dataset.synthetic else ""


def _draw_timeline(axes: Axes, timeline: Timeline, classes: list[str], colours: Mapping[str, str]) -> None:
    rows = timeline.select_rows()
    thickness = 0.76 / len(colours)
    for y, (label, modality) in enumerate(rows):
        if y % 2 == 0:
            axes.axhspan(y - 0.5, y + 0.5, color="#f3f3f3", linewidth=0)
        for lane, (source, events) in enumerate(timeline.sources.items()):
            row_events = events.select((events.label == label) & events.modalities[:, modality])
            bars = list(zip(row_events.onset, row_events.offset - row_events.onset))
            axes.broken_barh(bars, (y - 0.38 + lane * thickness, 0.9 * thickness), facecolor=colours[source])
    if not rows:
        axes.text(0.5, 0.5, "no events", transform=axes.transAxes, ha="center", va="center", color="gray")
    axes.set_yticks(
        range(len(rows)),
        [f"{truncate_name(classes[label])} ({('heard', 'seen')[modality]})" for label, modality in rows],
    )
    axes.set(xlim=(0, timeline.seconds), ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True))
    axes.tick_params(axis="y", length=0)
    title = truncate_name(timeline.title, 60)
    if (count := len(timeline.rank_rows())) > len(rows):
        title += f" (the {len(rows)} of its {count} rows that differ most)"
    axes.set_title(title, loc="left", fontsize=10)


def draw_timelines(path: Path, timelines: Sequence[Timeline], classes: list[str], title: str = "") -> None:
    sources = [source for source in timelines[0].sources if source != TRUTH]
    palette = {TRUTH: TRUTH_COLOUR} | {
        source: COLOURS[index % len(COLOURS)] for index, source in enumerate(sources)
    }
    colours = {source: palette[source] for source in timelines[0].sources}
    heights = [max(len(timeline.select_rows()), 1) * (0.12 + 0.1 * len(colours)) for timeline in timelines]
    with open_figure(path, 9, sum(heights) + 0.55 * len(timelines) + 0.8) as fig:
        column = fig.subplots(len(timelines), 1, height_ratios=heights, squeeze=False)[:, 0]
        for axes, timeline in zip(column, timelines):
            _draw_timeline(axes, timeline, classes, colours)
        column[-1].set_xlabel("seconds")
        if len(colours) > 1:
            add_legend_below(fig, [Patch(color=colour) for colour in colours.values()], list(colours))
        if title:
            fig.suptitle(title)


def collect_timelines(runs: Mapping[str, RunEvaluator], videos: Sequence[str]) -> list[Timeline]:
    """Return the true events of each of the test `videos`, and each run's."""
    dataset = next(iter(runs.values())).dataset
    dumps = {
        f"{name} (model)" if name == TRUTH else name: run.load_predictions().select_classes(dataset.classes)
        for name, run in runs.items()
    }
    first = next(iter(dumps.values()))
    sources = {}
    if set(videos) <= set(dataset.get_timed_names("test")):
        sources[TRUTH] = (dataset.videos("test").names, dataset.events("test"))
    modalities = ["audio", "visual", *["audio-visual"] * dataset.audio_visual_only]
    sources |= {name: (dump.names, dump.events(modalities)) for name, dump in dumps.items()}
    modality = get_scored_modality(dataset)
    timelines = []
    for video in videos:
        events = {
            name: keep_modality(source_events.renumber(names, [video]), modality)
            for name, (names, source_events) in sources.items()
        }
        timelines.append(
            Timeline(video, float(first.grid.to_seconds(first.lengths[first.names.index(video)])), events)
        )
    return timelines


def list_comparable_videos(runs: Sequence[RunEvaluator]) -> list[str]:
    """Return the test videos that have event times, and predictions in every run."""
    predicted_names = set.intersection(*(set(run.load_predictions().names) for run in runs))
    return [name for name in runs[0].dataset.get_timed_names("test") if name in predicted_names]


def draw_truth_against_runs(path: Path, runs: Mapping[str, RunEvaluator]) -> None:
    """Draw the first test videos with event times, or else only the predictions for the first ones."""
    run = next(iter(runs.values()))
    videos = list_comparable_videos(list(runs.values())) or run.load_predictions().names
    timelines = collect_timelines(runs, videos[:DEFAULT_VIDEO_COUNT])
    draw_timelines(path, timelines, run.dataset.classes, describe_synthetic_data(run.dataset))
