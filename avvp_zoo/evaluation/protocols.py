"""Comparing predicted events with a split's annotations, through the dataset's scorer."""

from dataclasses import dataclass, replace

import numpy as np

from avvp_zoo.data import Dataset
from avvp_zoo.data.tables import MODALITY_FLAGS
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.metrics.fscore import FScores, VideoScores
from avvp_zoo.metrics.scorers import RankingMetrics, ScorerInputs
from avvp_zoo.structures import MODALITIES, Events, Grid


@dataclass(frozen=True)
class Evaluation:
    names: list[str]  # the scored videos, in annotation order
    scores: dict[str, float]
    details: FScores
    classes: list[str]
    grid: Grid
    ranking_metrics: RankingMetrics | None = None  # None if there is no mAP
    timed_count: int | None = None  # the number of videos with event times, if some scored videos have none
    modality: str | None = None  # `audio` or `visual` if only that modality is scored


def get_available_modality(dataset: Dataset, predicted: tuple[str, ...] = MODALITIES) -> str | None:
    """Return the only modality of the dataset, or else of the predictions, or None if both have two."""
    return dataset.get_single_modality() or (predicted[0] if len(predicted) == 1 else None)


def get_scored_modality(dataset: Dataset, predicted: tuple[str, ...] = MODALITIES) -> str | None:
    """Return `audio` or `visual` if the annotations, features or predictions have only that modality.

    A dataset of audio-visual events keeps its metrics, because either modality can detect them.
    """
    return None if dataset.audio_visual_only else get_available_modality(dataset, predicted)


def keep_modality(events: Events, modality: str | None) -> Events:
    """Clear the other modality's flag in `events`. A `modality` of None keeps both."""
    flags = MODALITY_FLAGS[modality or "audio-visual"]
    return replace(events, modalities=events.modalities & np.array(flags))


def count_covering_segments(seconds: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the number of segments that cover each duration in `seconds`, which may be infinite."""
    return np.ceil(seconds / grid.seconds - 1e-6)  # 7 * 0.3 / 0.3 exceeds 7 in floating point.


def evaluate_events(
    events: Events,
    dataset: Dataset,
    split: str,
    names: list[str],
    grid: Grid,
    dump: Predictions | None = None,
    modalities: tuple[str, ...] = MODALITIES,
) -> Evaluation:
    """Score `events`, whose `video` column indexes `names`, on those videos only.

    If only some videos have event times, all are scored on their labels, and that subset also on its times.

    Args:
        dump: The segment predictions that `events` was derived from, in the order of `names` and of
            `dataset.classes`.
        modalities: The modalities that were predicted.
    """
    modality = get_scored_modality(dataset, modalities)
    split_timed_names = set(dataset.get_timed_names(split))
    timed_names = [name for name in names if name in split_timed_names]
    intervals = dump.intervals if dump else None
    if len(timed_names) == len(names):
        return _evaluate_times(events, dataset, split, names, grid, modality, intervals, dump)
    on_labels = _evaluate_labels(events, dataset, split, names)
    if not timed_names:
        return on_labels
    intervals = None if intervals is None else intervals.renumber(names, timed_names)
    on_times = _evaluate_times(
        events.renumber(names, timed_names), dataset, split, timed_names, grid, modality, intervals
    )
    primary = on_times if dataset.has_times(split) else on_labels
    scores = on_times.scores | on_labels.scores | primary.scores
    return replace(primary, scores=scores, timed_count=len(timed_names))


def _evaluate_labels(events: Events, dataset: Dataset, split: str, names: list[str]) -> Evaluation:
    true = dataset.videos(split).get_labels(names)
    predicted = np.zeros_like(true)
    nonempty = events.select(events.offset > events.onset)
    predicted[nonempty.video, nonempty.label] = True
    details = VideoScores(predicted, true)
    return Evaluation(names, details.compute_means(), details, dataset.classes, dataset.grid)


def _evaluate_times(
    events: Events,
    dataset: Dataset,
    split: str,
    names: list[str],
    grid: Grid,
    modality: str | None,
    intervals: Events | None,
    dump: Predictions | None = None,
) -> Evaluation:
    scored_modality = "AV" if dataset.audio_visual_only else None
    if modality:
        scored_modality = modality[0].upper()
    inputs = ScorerInputs(
        predicted=keep_modality(events, modality),
        true=keep_modality(dataset.events(split).renumber(dataset.videos(split).names, names), modality),
        class_count=len(dataset.classes),
        grid=grid,
        lengths=dataset.get_segment_counts(names, grid),
        durations=dataset.durations(names),
        audio_visual_only=dataset.audio_visual_only,
        scored_modality=scored_modality,
        predicted_lengths=dump.lengths if dump else None,
        segment_prob=dump.segment_prob if dump else None,
        intervals=intervals,
    )
    details, ranking_metrics = dataset.get_scorer().compute_metrics(inputs)
    scores = details.compute_means() | (ranking_metrics(np.ones(len(names), bool)) if ranking_metrics else {})
    return Evaluation(names, scores, details, dataset.classes, grid, ranking_metrics, modality=modality)
