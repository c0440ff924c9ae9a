"""Scoring predictions against a dataset's annotations, joined by name."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from avvp_zoo.data import Custom, Dataset, open_dataset
from avvp_zoo.data.datasets.annotation_checks import find_annotation_problems
from avvp_zoo.data.datasets.subset import ClassSubset
from avvp_zoo.data.splits import DataError
from avvp_zoo.data.tables import Lookup, Table, VideoLookup
from avvp_zoo.data.tables.events import parse_events, read_prediction_table
from avvp_zoo.data.tables.grid_column import check_segment_seconds, parse_grid_column
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.evaluation.candidates import select_decisions
from avvp_zoo.evaluation.export_manifest import read_exported_modalities
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.protocols import (
    Evaluation,
    evaluate_events,
    get_available_modality,
    get_scored_modality,
)
from avvp_zoo.structures import MIN_TAIL_SECONDS, MODALITIES, Events, Grid
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.paths import PathLike

_MIN_COVERAGE = 0.5
_LENGTH_TOLERANCE = 0.05  # Extractors treat a video's end differently.
# Cached, because validation scores the same split after every epoch.
_CHECKED_SPLITS = WeakKeyDictionary[Dataset, set[str]]()


def _resolve_video_names(source: str, predicted_names: list[str], dataset: Dataset, split: str) -> list[str]:
    """Return each name as the annotations spell it. Raise for unknown videos, and warn for other splits'."""
    lookup = VideoLookup(dataset.get_all_names())
    indices = [lookup.find_index(name) for name in predicted_names]
    if unknown := [name for name, index in zip(predicted_names, indices) if index is None]:
        raise AVVPError(
            f"{source} names {len(unknown):,} unknown video(s): {format_truncated_list(unknown)}. "
            f"{suggest_name(unknown[0], dataset.videos(split).names)} Use the video names of the dataset's "
            "annotations."
        )
    resolved_names = [lookup.names[index] for index in indices if index is not None]
    split_names = set(dataset.videos(split).names)
    if other_split_names := [name for name in resolved_names if name not in split_names]:
        if len(other_split_names) == len(resolved_names):
            raise AVVPError(
                f"{source} names no video of the {split} split. Use --split to name the split that was "
                "predicted."
            )
        logger.warning(
            f"{source}: ignoring {len(other_split_names):,} video(s) that are not in the {split} split: "
            f"{format_truncated_list(other_split_names)}."
        )
    return resolved_names


def _check_times(source: str, events: Events, names: list[str], dataset: Dataset) -> None:
    end_times = dataset.get_end_times(names)
    late_indices = np.flatnonzero(events.offset > end_times[events.video] + 1e-6)
    if len(late_indices):
        first = events.video[late_indices[0]]
        raise AVVPError(
            f"{source}: {len(late_indices):,} event(s) are out of range. One ends at "
            f"{events.offset[late_indices[0]]:g} s in {names[first]}, which lasts {end_times[first]:g} s. "
            "Give times in seconds, within the video."
        )
    reversed_events = events.select(events.offset < events.onset)
    if len(reversed_events) > dataset.published_faults * len(events):
        raise AVVPError(
            f"{source}: {len(reversed_events):,} event(s) end before they start, one in "
            f"{names[reversed_events.video[0]]}. The column offset is the time of an event's end, not its "
            "duration."
        )
    if empty_count := int((events.offset <= events.onset).sum()):
        logger.warning(f"{source}: ignoring {empty_count:,} event(s) that do not end after they start.")


def _check_coverage(
    source: str, grid: Grid, lengths: np.ndarray, names: list[str], dataset: Dataset, split: str
) -> None:
    """Raise if a dump is shorter or longer than its videos."""
    covered_seconds = grid.to_seconds(lengths)
    end_times = dataset.get_end_times(names)
    truth = dataset.events(split).renumber(dataset.videos(split).names, names)
    # A video of unknown length lasts at least until its last event ends.
    min_durations = np.where(np.isfinite(end_times), end_times, 0)
    np.maximum.at(min_durations, truth.video, truth.offset)
    # A non-default grid can end up to one segment off, in addition to the rounding to integer seconds.
    grids = {grid, dataset.grid} if isinstance(dataset, Custom) else {grid}
    rounding = 0 if grids == {Grid()} else 1 + max(other.seconds for other in grids) + grid.start
    tolerance = _LENGTH_TOLERANCE * min_durations + rounding
    mismatched = np.flatnonzero(
        (covered_seconds < min_durations - tolerance) | (covered_seconds > end_times + tolerance)
    )
    # Without its length, a published video whose event overruns is indistinguishable from a short dump.
    if np.isfinite(end_times[mismatched]).any() or len(mismatched) > dataset.published_faults * len(names):
        first = mismatched[0]
        raise AVVPError(
            f"The predictions do not match the length of {len(mismatched):,} video(s). {source} covers "
            f"{covered_seconds[first]:g} s of {names[first]}, which lasts "
            f"{'' if np.isfinite(end_times[first]) else 'at least '}{min_durations[first]:g} s. Predict each "
            "video to its end. If a segment is not one second long, save its length in the array "
            "segment_seconds."
        )


def _require_valid_annotations(dataset: Dataset, split: str) -> None:
    checked_splits = _CHECKED_SPLITS.setdefault(dataset, set())
    if split not in checked_splits:
        dataset.videos(split)
        if problems := find_annotation_problems(dataset, split):
            raise DataError(dataset, problems)
        checked_splits.add(split)


def _choose_table_grid(table: Table, dataset: Dataset, segment_seconds: float | None) -> Grid:
    """Return the requested grid, or else the dataset's. A table's own grid replaces a data root's default."""
    if segment_seconds is None and isinstance(dataset, Custom) and dataset.grid == Grid():
        segment_seconds = parse_grid_column(table)
    if segment_seconds is None or segment_seconds == dataset.grid.seconds:
        return dataset.grid
    return Grid(segment_seconds)


def _evaluate_table(
    path: Path, dataset: Dataset, split: str, min_score: float | None, segment_seconds: float | None
) -> Evaluation:
    # Sound event detections and ActivityNet's format have no modality, and some datasets need none.
    default_modality = get_scored_modality(dataset)
    if default_modality is None and (dataset.audio_visual_only or path.suffix.lower() == ".json"):
        default_modality = "audio-visual"
    table = read_prediction_table(path, Lookup(dataset.classes), needs_modality=default_modality is None)
    if len(models := sorted(set(table.columns.get("model", [])))) > 1:
        raise AVVPError(
            f"{path} mixes the predictions of several models: {format_truncated_list(models)}. Predict all "
            "videos with one model, or keep only one model's rows."
        )
    predicted_names, events = parse_events(table, dataset.classes, default_modality)
    names = dataset.videos(split).names
    resolved_names = _resolve_video_names(str(path), predicted_names, dataset, split)
    if (covered_count := len(set(resolved_names) & set(names))) < _MIN_COVERAGE * len(names):
        logger.warning(
            f"{path} has events for only {covered_count:,} of the {len(names):,} videos. The others are "
            "scored as if nothing was found in them."
        )
    events = events.renumber(resolved_names, names)
    modalities = read_exported_modalities(path)
    if dataset.audio_visual_only and (modality := get_available_modality(dataset, modalities)):
        index = MODALITIES.index(modality)
        events = replace(events, modalities=events.modalities[:, [index, index]])
    grid = _choose_table_grid(table, dataset, segment_seconds)
    if parse_grid_column(table) not in (None, dataset.grid.seconds):
        # The last segment of another grid may cover a tail of the video that the dataset's grid omits.
        end_times = dataset.get_end_times(names)[events.video]
        is_in_tail = (events.offset > end_times) & (events.offset <= end_times + MIN_TAIL_SECONDS)
        events = replace(events, offset=np.where(is_in_tail, end_times, events.offset))
        events = events.select(~is_in_tail | (events.onset < end_times))
    _check_times(str(path), events, names, dataset)
    scorer = dataset.get_scorer()
    scorer.check_end_times(dataset.get_end_times(names), dataset.root)
    lengths = dataset.get_segment_counts(names, grid)

    def evaluate_rows(rows: Events) -> Evaluation:
        scored_events = scorer.filter_events(rows, len(dataset.classes), grid, lengths)
        return evaluate_events(scored_events, dataset, split, names, grid, modalities=modalities)

    decisions = select_decisions(table, events, min_score, scorer_uses_scores=dataset.audio_visual_only)
    evaluation = evaluate_rows(decisions)
    # mAP ranks every candidate, whatever the threshold.
    has_candidates = dataset.audio_visual_only and len(decisions) < len(events)
    if has_candidates and (ranking_metrics := evaluate_rows(events).ranking_metrics):
        scores = evaluation.scores | ranking_metrics(np.ones(len(names), bool))
        return replace(evaluation, scores=scores, ranking_metrics=ranking_metrics)
    return evaluation


def _evaluate_dump(
    source: str, dump: Predictions, dataset: Dataset, split: str, skip_missing: bool
) -> Evaluation:
    resolved_names = _resolve_video_names(source, dump.names, dataset, split)
    classes = Lookup(dataset.classes)
    counts = Counter(resolved_names)
    split_names = dataset.videos(split).names
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise AVVPError(
            f"{source} holds {format_truncated_list(repeated)} more than once. Keep one entry for each video."
        )
    if (missing := [name for name in split_names if name not in counts]) and not skip_missing:
        raise AVVPError(
            f"{source} lacks {len(missing):,} of the {len(split_names):,} {split} videos: "
            f"{format_truncated_list(missing)}. Predict them too, or score the rest with --skip-missing."
        )
    labels = [classes.find_index(name) for name in dump.classes]
    if None in labels:
        name = dump.classes[labels.index(None)]
        raise AVVPError(f"{source} has the unknown class {name!r}. {suggest_name(name, dataset.classes)}")
    if mismatched_classes := [name for label, name in enumerate(dataset.classes) if labels.count(label) != 1]:
        raise AVVPError(
            f"{source} must hold each class of the dataset once, but lacks or repeats "
            f"{format_truncated_list(mismatched_classes)}. Predict every class, or add --shared-classes to "
            "score only the classes that both have."
        )
    names = [name for name in split_names if name in counts]
    video_indices = {name: index for index, name in enumerate(resolved_names)}
    dump = dump.select_videos([video_indices[name] for name in names]).select_classes(dataset.classes)
    _check_coverage(source, dump.grid, dump.lengths, names, dataset, split)
    if dataset.audio_visual_only and (modality := get_available_modality(dataset, dump.modalities)):
        indices = [MODALITIES.index(modality)] * 2
        segment_prob = None if dump.segment_prob is None else dump.segment_prob[:, indices]
        dump = replace(dump, decisions=dump.decisions[:, indices], segment_prob=segment_prob)
        if (intervals := dump.intervals) is not None:
            dump = replace(dump, intervals=replace(intervals, modalities=intervals.modalities[:, indices]))
    dump = replace(dump, decisions=dataset.get_scorer().filter_decisions(dump.decisions, dump.segment_prob))
    events = dump.events(["audio-visual"] if dataset.audio_visual_only else ["audio", "visual"])
    return evaluate_events(events, dataset, split, names, dump.grid, dump, dump.modalities)


def evaluate_predictions(
    predictions: Predictions | PathLike,
    dataset: Dataset,
    split: str = "test",
    skip_missing: bool = False,
    shared_classes: bool = False,
    min_score: float | None = None,
    segment_seconds: float | None = None,
) -> Evaluation:
    """Score predictions in memory, a dump (`.npz`) or an event table.

    Args:
        skip_missing: Whether to score the predicted videos only, if a dump lacks some of the split's.
        shared_classes: Whether to score only the classes that both the dump and the dataset have.
        min_score: The lowest `score` at which a row of an event table counts in the F-scores.
        segment_seconds: The length of the segments on which an event table is scored.
    """
    if segment_seconds is not None:
        check_segment_seconds(segment_seconds, f"--segment-seconds is {segment_seconds:g}, but")
    _require_valid_annotations(dataset, split)
    if isinstance(predictions, Predictions):
        source = "The prediction set"
        dump = predictions
    elif Path(predictions).suffix.lower() == ".npz":
        source = str(predictions)
        dump = Predictions.load(predictions)
    elif shared_classes:
        raise AVVPError(
            f"--shared-classes needs the model's list of classes, which the event table {predictions} does "
            "not have. Score the .npz file from `avvp test --dump` instead."
        )
    else:
        return _evaluate_table(Path(predictions), dataset, split, min_score, segment_seconds)
    if min_score is not None:
        raise AVVPError(
            f"--min-score applies to the score column of an event table. {source} already holds decisions, "
            "so omit it."
        )
    if segment_seconds not in (None, dump.grid.seconds):
        raise AVVPError(
            f"--segment-seconds applies to an event table. {source} is scored on its own segments of "
            f"{dump.grid.seconds:g} s, so omit it."
        )
    if shared_classes and dump.classes != dataset.classes:
        dataset = ClassSubset(dataset, dump.classes)
        dump = dump.select_classes(dataset.classes)
    return _evaluate_dump(source, dump, dataset, split, skip_missing)


def score(
    predictions: Predictions | PathLike,
    dataset: Dataset | str,
    data_root: PathLike | None = None,
    split: str = "test",
    skip_missing: bool = False,
    min_score: float | None = None,
    segment_seconds: float | None = None,
) -> dict[str, float]:
    """Score predictions against a dataset's annotations, as `avvp score` does.

    Videos and classes are matched by name, and the metrics are those of the dataset's benchmark.

    Args:
        predictions: The result of `predict_split`, the path of a `.npz` file from `avvp test --dump`, or the
            path of an event table with the columns `filename`, `onset`, `offset`, `event_labels` and
            `modality`, or of ActivityNet-style JSON.
        dataset: A dataset from `open_dataset`, or the name of one, such as `llp`.
        data_root: The dataset's directory, if `dataset` is a name. By default it is `data/NAME`.
        split: The split that was predicted, `val` or `test`.
        skip_missing: Whether to score only the predicted videos if some of the split's are absent. It does
            not apply to an event table, where a video with no row counts as having no predicted events.
        min_score: The lowest `score` at which a row of an event table counts in the F-scores. mAP uses every
            row. It is required if the table holds a detector's low-scoring candidates.
        segment_seconds: The length of the segments on which an event table is scored. By default it is that
            of the dataset's grid, or for a `custom` data root on 1 s, the one that the table records.

    Returns:
        The scores in percent, under keys such as `segment/A`, `event/Type@AV` and `mean`.
    """
    if isinstance(dataset, str):
        dataset = open_dataset(dataset, data_root)
    return evaluate_predictions(
        predictions, dataset, split, skip_missing, min_score=min_score, segment_seconds=segment_seconds
    ).scores
