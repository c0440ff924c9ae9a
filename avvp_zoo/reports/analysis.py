"""Collecting the data of each `avvp analyze` figure from finished runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.benchmark.run_evaluator import RunEvaluator, deduplicate_datasets
from avvp_zoo.benchmark.summary import check_labels, read_summary
from avvp_zoo.checkpoints.format import Checkpoint, load_model
from avvp_zoo.checkpoints.user_code import get_predicting_classes, hash_definitions
from avvp_zoo.data import Dataset
from avvp_zoo.engine.fingerprint import flatten_config
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.protocols import get_available_modality, get_scored_modality
from avvp_zoo.inference.splits import iter_batches, open_split_for_model
from avvp_zoo.reports import plots
from avvp_zoo.reports.cats_plot import draw_cats_statistics
from avvp_zoo.reports.cats_statistics import (
    compute_cats_statistics,
    compute_class_durations,
    has_cats,
    write_cats_table,
)
from avvp_zoo.reports.media_overview import MediaIndex, MediaOverview, read_media_overview
from avvp_zoo.reports.qualitative import draw_qualitative_figure
from avvp_zoo.reports.sweep_plot import Trial, draw_sweeps
from avvp_zoo.reports.timeline import (
    DEFAULT_VIDEO_COUNT,
    Timeline,
    collect_timelines,
    describe_synthetic_data,
    draw_timelines,
    list_comparable_videos,
)
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.media_container import MediaError
from avvp_zoo.utils.paths import iter_numbered_names, normalize_file_name

Runs = dict[str, list[RunEvaluator]]  # each model's seeds, by its display name
_MAX_TIMELINE_MODELS = 4
_DEFAULT_FRAME_COUNT = 10
_MAX_FRAME_COUNT = 100
_MAX_FILENAME_CHARACTERS = 48  # File systems allow 255 bytes, and a character takes up to 4.


@dataclass(frozen=True)
class Models:
    """The models to analyze.

    Attributes:
        runs: Each model's seeds, by its display name, which is unique.
        names_by_label: The display names, by the benchmark row's label or the work directory's name.
    """

    runs: Runs
    names_by_label: dict[str, str]

    def resolve_names(self, labels_or_names: Sequence[str]) -> list[str]:
        names = {name: name for name in self.runs} | self.names_by_label
        check_labels(labels_or_names, list(names))
        return list(dict.fromkeys(names[key] for key in labels_or_names))


@dataclass(frozen=True)
class FigureOptions:
    """The options of `avvp analyze`, under the names of its flags."""

    format: str | None = None
    compare: Sequence[str] = ()
    models: Sequence[str] = ()
    videos: Sequence[str] = ()
    media: Sequence[Path] = ()
    frames: int | None = None
    allow_code_changes: bool = False


def find_models(directories: Sequence[Path], data_root: Path | None = None) -> Models:
    runs_by_name: Runs = {}
    names_by_label = dict[str, str]()
    for directory in directories:
        groups = [(directory.resolve().name, directory.resolve().name, [RunEvaluator(directory, data_root)])]
        if (directory / "summary.json").exists():
            groups = [
                (
                    row.label,
                    row.display_name,
                    [RunEvaluator(directory / run, data_root, row.swept, row.chosen) for run in row.runs],
                )
                for row in read_summary(directory / "summary.json")
                if row.runs
            ]
        for label, name, runs in groups:
            name += " (oracle)" if runs[0].protocol["uses_test_labels"] and "oracle" not in name else ""
            if name in runs_by_name:
                name += f" ({directory if label in names_by_label else label})"
            runs_by_name[name] = runs
            names_by_label.setdefault(label, name)
    if len(deduplicate_datasets([run for runs in runs_by_name.values() for run in runs])) > 1:
        raise AVVPError("These runs are on different datasets. Analyze the runs of each dataset separately.")
    return Models(runs_by_name, names_by_label)


def _compute_per_class_scores(runs: Sequence[RunEvaluator]) -> dict[str, np.ndarray]:
    """Return each event-level score by class, as the mean over seeds."""
    dataset = runs[0].dataset
    tables = [run.evaluate(run.load_predictions()).details.compute_per_class(dataset.classes) for run in runs]
    keys = [key for key in tables[0][dataset.classes[0]] if key.startswith("event/")]
    return {
        key: np.mean([[row[key] or 0 for row in table.values()] for table in tables], axis=0) for key in keys
    }


@torch.no_grad()
def compute_class_similarity(run: RunEvaluator, allow_code_changes: bool = False) -> np.ndarray:
    """Return (2, C, C): cosines between the classes' mean features, over their true test segments."""
    model = load_model(run.directory.best, allow_code_changes)
    dataset = run.dataset
    data = open_split_for_model(model, dataset, "test", skip_missing=True)
    truth = dataset.events("test")
    width = model.width if model.has_weights else len(dataset.classes)
    names = dataset.videos("test").names
    sums = torch.zeros(2, len(dataset.classes), width)
    for batch in iter_batches(model, data):
        features = model(batch).features * batch.mask[..., None]
        events = truth.renumber(names, batch.names)
        spans = zip(
            events.video,
            events.label,
            events.modalities,
            *dataset.grid.to_segment_range(events.onset, events.offset),
        )
        for video, label, modalities, start, stop in spans:
            sums[:, label] += torch.from_numpy(modalities)[:, None] * features[:, video, start:stop].sum(1)
    directions = sums / sums.norm(dim=-1, keepdim=True)  # A class that never occurs becomes NaN, and blank.
    return (directions @ directions.mT).numpy()


def _collect_trials(models: Models) -> list[Trial]:
    """List the validated runs with their swept values, or else with their models' settings."""
    display_names = {name for label, name in models.names_by_label.items() if name != label}
    trials = []
    for name, seeds in models.runs.items():
        if not all(run.results["val"] for run in seeds):
            continue
        first = seeds[0]
        config = seeds[0].protocol["config"]
        settings = (
            {"config": config, **first.swept}
            if first.swept
            else flatten_config(first.protocol["model"], "model")
        )
        means = [run.compute_validation_scores()["mean"] for run in seeds]
        trials.append(Trial(config, dict(settings), means, name if name in display_names else ""))
    return trials


def _draw_cats(runs: Runs, output_directory: Path, suffix: str, allow_code_changes: bool) -> Iterator[Path]:
    """Draw the first model with CATS, and tabulate all of them."""
    models = {}
    for label, seeds in runs.items():
        if not has_cats(seeds[0]):
            continue
        try:
            models[label] = compute_cats_statistics(seeds, allow_code_changes)
        except AVVPError as error:
            logger.warning(f"The CATS figure and table need each run's best.pth, and omit {label}: {error}")
    if models:
        label = next(iter(models))
        dataset = runs[label][0].dataset
        durations = compute_class_durations(dataset)
        path = output_directory / f"cats.{suffix}"
        yield draw_cats_statistics(path, dataset.classes, durations, models[label], label)
        yield write_cats_table(path.with_suffix(".csv"), dataset.classes, durations, models)


def _check_module_code(run: RunEvaluator, allow_code_changes: bool) -> None:
    """Reject edited modules before any figure is drawn. Even stored predictions may be decoded again."""
    if run.directory.best.exists() and hash_definitions(get_predicting_classes(run.protocol["model"])):
        Checkpoint.load(run.directory.best, allow_code_changes).check_module_code()


def _select_videos(
    runs: Sequence[RunEvaluator], requested_videos: Sequence[str], media_index: MediaIndex | None
) -> dict[str, Path | None]:
    """Return the test videos to draw, each with its media file. By default they are the first with one."""
    names = list_comparable_videos(runs)
    for name in requested_videos:
        if name not in names:
            raise AVVPError(
                f"{name!r} is not a test video of every run, or has no event times. "
                f"{suggest_name(name, names)}"
            )
    if media_index is None:
        return dict.fromkeys(requested_videos or names[:DEFAULT_VIDEO_COUNT])
    files = ((name, media_index.find_file(name)) for name in requested_videos or names)
    if requested_videos:
        return dict(files)
    if not (files_by_name := dict(islice((pair for pair in files if pair[1]), DEFAULT_VIDEO_COUNT))):
        raise AVVPError(
            f"--media has no file of a test video. Name each file after its video, as in {names[0]}.mp4."
        )
    return files_by_name


def _read_overview(timeline: Timeline, file: Path | None, frame_count: int) -> MediaOverview | None:
    cause = f"--media has no file of it, such as {timeline.title}.mp4."
    try:
        if file is not None:
            return read_media_overview(file, timeline.seconds, frame_count)
    except MediaError as error:
        cause = str(error)
    logger.warning(f"The figure of {timeline.title!r} has no frames or waveform: {cause}")
    return None


def _draw_qualitative_figures(
    timelines: Sequence[Timeline],
    files: Mapping[str, Path | None],
    dataset: Dataset,
    output_directory: Path,
    options: FigureOptions,
) -> Iterator[Path]:
    modality = get_available_modality(dataset) or ("audio-visual" if dataset.audio_visual_only else None)
    used_stems = set[str]()
    for timeline in timelines:
        safe_name = re.sub(r'[\\/:*?"<>|\s\x00-\x1f]', "_", timeline.title)[:_MAX_FILENAME_CHARACTERS]
        stem = next(
            name for name in iter_numbered_names(safe_name) if normalize_file_name(name) not in used_stems
        )
        used_stems.add(normalize_file_name(stem))
        segment_count = round(timeline.seconds / dataset.grid.seconds)
        frame_count = options.frames or min(segment_count, _DEFAULT_FRAME_COUNT)
        yield draw_qualitative_figure(
            output_directory / f"qualitative_{stem}.{options.format or 'pdf'}",
            timeline,
            dataset.classes,
            [modality] if modality else MODALITIES,
            _read_overview(timeline, files[timeline.title], frame_count),
            describe_synthetic_data(dataset),
        )


def draw_figures(models: Models, output_directory: Path, options: FigureOptions) -> Iterator[Path]:
    """Draw every figure for which the runs have data, and yield its path."""
    if options.frames is not None and not 1 <= options.frames <= _MAX_FRAME_COUNT:
        raise AVVPError(f"--frames must be an integer from 1 to {_MAX_FRAME_COUNT}, got {options.frames}.")
    runs = models.runs
    suffix = options.format or "png"
    allow_code_changes = options.allow_code_changes
    for seeds in runs.values():
        _check_module_code(seeds[0], allow_code_changes)
    test_labels = [label for label, seeds in runs.items() if seeds[0].chosen]  # Only these are shown on test.
    pair = models.resolve_names(options.compare) or test_labels[:2]
    runs = {label: runs[label] for label in [*pair, *test_labels, *runs]}  # A model keeps its colour.
    default_labels = list(dict.fromkeys([*pair, *test_labels]))[:_MAX_TIMELINE_MODELS]
    timeline_runs = {
        label: runs[label][0] for label in models.resolve_names(options.models) or default_labels
    }
    dataset = runs[pair[0]][0].dataset
    classes = dataset.classes
    test_runs = [*(runs[label][0] for label in pair), *timeline_runs.values()]
    has_test_events = all(run.results["test"] for run in test_runs) and dataset.has_times("test")
    media_index = MediaIndex(options.media, dataset) if options.media else None
    files = (
        _select_videos(list(timeline_runs.values()), options.videos, media_index) if has_test_events else {}
    )

    # A model without trainable parameters has no epochs.
    if histories := {
        label: seeds[0].directory.read_history()
        for label, seeds in runs.items()
        if seeds[0].protocol["epoch"]
    }:
        yield plots.draw_training_curves(output_directory / f"curves.{suffix}", histories)
    yield from draw_sweeps(_collect_trials(models), output_directory, suffix)
    yield from _draw_cats(runs, output_directory, suffix, allow_code_changes)
    if not has_test_events:
        logger.warning("The other figures need a test split with event times, and are left out.")
        return
    yield plots.draw_per_class_bars(
        output_directory / f"per_class.{suffix}",
        classes,
        {label: _compute_per_class_scores(runs[label]) for label in pair},
    )
    timelines = collect_timelines(timeline_runs, list(files))
    path = output_directory / f"timelines.{suffix}"
    draw_timelines(path, timelines, classes, describe_synthetic_data(dataset))
    yield path
    if options.media:
        yield from _draw_qualitative_figures(timelines, files, dataset, output_directory, options)

    try:
        similarities = {label: compute_class_similarity(runs[label][0], allow_code_changes) for label in pair}
        modalities = (modality,) if (modality := get_scored_modality(dataset)) else dataset.modalities
        yield plots.draw_similarity_maps(
            output_directory / f"similarity.{suffix}", classes, similarities, modalities
        )
    except AVVPError as error:
        logger.warning(
            f"The similarity maps need each run's best.pth and features, and are left out: {error}"
        )
