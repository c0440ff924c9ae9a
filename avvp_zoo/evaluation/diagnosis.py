"""Where a model's score comes from, and where it is lost. docs/reference/scores.md explains each figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.error_types import ErrorAnalysis, EventPairs
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.protocols import count_covering_segments
from avvp_zoo.evaluation.scoring import Evaluation, evaluate_predictions
from avvp_zoo.metrics.fscore import LEVELS, Counts, FScores, VideoScores
from avvp_zoo.structures import Events
from avvp_zoo.utils.paths import PathLike

FORMAT_VERSION = 1
_LENGTH_GROUPS = {
    "up to 1 s": 1,
    "2 to 3 s": 3,
    "4 to 6 s": 6,
    "7 to 10 s": 10,
    "11 to 30 s": 30,
    "longer": np.inf,
}
_OVERLAP_GROUPS = ("alone", "with 1 other", "with 2 or more")
_MODALITY_GROUPS = ("only heard", "only seen", "heard and seen")
_WORST_VIDEO_COUNT = 8

Metrics = dict[str, float | None]


def _compute_percentage(numerator: float, denominator: float) -> float | None:
    return 100 * float(numerator) / float(denominator) if denominator else None


def _compute_metrics(correct: float, predicted: float, detected: float, true: float) -> Metrics:
    precision = _compute_percentage(correct, predicted)
    recall = _compute_percentage(detected, true)
    f_score = None
    if precision is not None and recall is not None:
        f_score = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return {
        "precision": precision,
        "recall": recall,
        "F": f_score,
        "predicted": int(predicted),
        "true": int(true),
    }


def _compute_pooled_metrics(counts: Counts, self_counts: Counts, classes: Any = slice(None)) -> Metrics:
    """Return precision, recall and F over all videos. `self_counts` matches the predictions to themselves."""
    hits = counts.hits[:, classes].sum()
    predicted = self_counts.hits[:, classes].sum()
    return _compute_metrics(hits, predicted, hits, counts.total[:, classes].sum() - predicted)


def _compute_precision_recall(
    scores: FScores, classes: list[str]
) -> tuple[dict[str, Metrics], dict[str, Any]]:
    self_counts = FScores(scores.predicted, scores.predicted, scores.shape, scores.scored_modality).counts
    pooled = {key: _compute_pooled_metrics(counts, self_counts[key]) for key, counts in scores.counts.items()}
    modalities = [scores.scored_modality] if scores.scored_modality else ["A", "V"]
    keys = [f"{level}/{modality}" for level in LEVELS for modality in modalities]
    by_class = {
        name: {key: _compute_pooled_metrics(scores.counts[key], self_counts[key], label) for key in keys}
        for label, name in enumerate(classes)
    }
    return pooled, by_class


def _compute_group_metrics(
    errors: ErrorAnalysis, names: Sequence[str], groups: Sequence[np.ndarray]
) -> dict[str, Metrics]:
    """Return event-level metrics. `groups` holds each predicted and each true event's index into `names`."""
    predicted, true = groups
    correct = predicted[errors.pairs.first[errors.hits]]
    detected = true[errors.pairs.second[errors.hits]]
    counts = (
        np.bincount(group_indices, minlength=len(names))
        for group_indices in (correct, predicted, detected, true)
    )
    return {name: _compute_metrics(*group_counts) for name, *group_counts in zip(names, *counts)}


def _group_by_length(events: Events, seconds: float) -> np.ndarray:
    return np.searchsorted(list(_LENGTH_GROUPS.values()), np.round((events.offset - events.onset) * seconds))


def _group_by_overlap(events: Events, true: Events) -> np.ndarray:
    """Count the other classes with a true event that overlaps each event, in the same modality."""
    pairs = EventPairs.from_events(events, true)
    is_other_class = pairs.same_modality & ~pairs.same_class & (pairs.iou > 0)
    event_indices: np.ndarray = pairs.first[is_other_class]
    other_labels: np.ndarray = true.label[pairs.second[is_other_class]]
    distinct = np.unique(np.column_stack([event_indices, other_labels]), axis=0)
    return np.bincount(distinct[:, 0], minlength=len(events)).clip(max=len(_OVERLAP_GROUPS) - 1)


def _group_by_modality(events: Events) -> np.ndarray:
    pairs = EventPairs.from_events(events, events)
    group = events.modalities[:, 1].astype(np.int64)
    group[pairs.first[pairs.same_class & ~pairs.same_modality & (pairs.iou > 0)]] = 2
    return group


class Diagnosis:
    def __init__(self, evaluation: Evaluation, dataset: Dataset, split: str) -> None:
        if not dataset.has_times(split):
            raise AVVPError(
                f"The {split} split in {dataset.root} has few or no event times, which the error analysis "
                "needs. Add the start and end of the events in its videos."
            )
        self.evaluation = evaluation
        self.errors = ErrorAnalysis(evaluation.details)
        self.labels = dataset.videos(split).get_labels(evaluation.names)
        # A video of unknown length is taken to end with its last event.
        seconds = dataset.get_end_times(evaluation.names)
        self.lengths = np.where(np.isfinite(seconds), count_covering_segments(seconds, evaluation.grid), 1)
        for events in (self.errors.predicted, self.errors.true):
            np.maximum.at(self.lengths, events.video, events.offset)

    def _build_full_length_events(self, labels: np.ndarray) -> Events:
        video, label = np.nonzero(labels)
        return Events(video, label, np.zeros(len(video)), self.lengths[video], np.ones((len(video), 2), bool))

    def compute_recognition_scores(self) -> dict[str, float]:
        errors = self.errors
        predicted = self.errors.predicted
        true = self.errors.true
        predicted_labels = np.zeros_like(self.labels)
        predicted_labels[predicted.video, predicted.label] = True
        is_true_class = self.labels[predicted.video, predicted.label]
        variants = {
            "its_classes_throughout": [self._build_full_length_events(predicted_labels)],
            "true_classes_throughout": [self._build_full_length_events(self.labels)],
            "true_classes_its_timing": [
                predicted.select(is_true_class),
                self._build_full_length_events(self.labels & ~predicted_labels),
            ],
            "its_classes_true_timing": [
                predicted.select(~is_true_class),
                true.select(predicted_labels[true.video, true.label]),
            ],
        }
        scores = {name: errors.score_events(Events.join(event_sets)) for name, event_sets in variants.items()}
        from_timing = self.evaluation.scores["mean"] - scores["its_classes_throughout"]
        return {
            "video_F": VideoScores(predicted_labels, self.labels).compute_means()["mean"],
            "from_timing": from_timing,
            **scores,
        }

    def find_worst_videos(self) -> dict[str, float]:
        means = self.evaluation.details.compute_per_video()["mean"]
        worst = np.argsort(means, kind="stable")[:_WORST_VIDEO_COUNT]
        return {self.evaluation.names[video]: float(means[video]) for video in worst if means[video] < 100}

    def compute_summary(self) -> dict[str, Any]:
        evaluation = self.evaluation
        errors = self.errors
        event_sets = (errors.predicted, errors.true)
        pooled, by_class = _compute_precision_recall(evaluation.details, evaluation.classes)
        lengths = [_group_by_length(events, evaluation.grid.seconds) for events in event_sets]
        modalities = (
            None
            if evaluation.details.scored_modality
            else [_group_by_modality(events) for events in event_sets]
        )
        return {
            "format_version": FORMAT_VERSION,
            "videos": len(evaluation.names),
            "scores": evaluation.scores,
            "gains": errors.compute_gains(),
            "counts": errors.count_errors(),
            "recognition": self.compute_recognition_scores(),
            "pooled": pooled,
            "by_length": _compute_group_metrics(errors, list(_LENGTH_GROUPS), lengths),
            "by_overlap": _compute_group_metrics(
                errors, _OVERLAP_GROUPS, [_group_by_overlap(events, errors.true) for events in event_sets]
            ),
            "by_modality": _compute_group_metrics(errors, _MODALITY_GROUPS, modalities) if modalities else {},
            "by_class": by_class,
            "confusion": {
                "classes": evaluation.classes,
                "events": errors.compute_confusion_matrix().tolist(),
            },
            "worst_videos": self.find_worst_videos(),
        }


def diagnose(
    predictions: Predictions | PathLike,
    dataset: Dataset | str,
    data_root: PathLike | None = None,
    split: str = "test",
    skip_missing: bool = False,
    min_score: float | None = None,
    segment_seconds: float | None = None,
) -> dict[str, Any]:
    """Analyse where predictions lose their score, as `avvp errors` does. The split needs event times.

    The result holds the `scores`, the `counts` of five error types, and the `gains` in the mean score
    from correcting each type. It also breaks precision and recall down by class, event length, overlap and
    modality. docs/reference/scores.md explains every key.

    Args:
        predictions: The result of `predict_split`, or the path of a `.npz` file from `avvp test --dump` or of
            an event table.
        dataset: A dataset from `open_dataset`, or the name of one, such as `llp`.
        data_root: The dataset's directory, if `dataset` is a name. By default it is `data/NAME`.
        split: The split that was predicted, `val` or `test`.
        skip_missing: Whether to analyse only the predicted videos if some of the split's are absent, as in
            `score`.
        min_score: The lowest `score` at which a row of an event table counts, as in `score`.
        segment_seconds: The length of the segments on which an event table is scored, as in `score`.

    Returns:
        The dictionary that `avvp errors --json` prints.
    """
    if isinstance(dataset, str):
        dataset = open_dataset(dataset, data_root)
    evaluation = evaluate_predictions(
        predictions, dataset, split, skip_missing, min_score=min_score, segment_seconds=segment_seconds
    )
    return Diagnosis(evaluation, dataset, split).compute_summary()
