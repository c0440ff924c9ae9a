"""Classifying a parser's errors into five types, after TIDE (Bolya et al.) and DETAD (Alwassel et al.).

An event here is a maximal run of one class in one modality, with its times in segments.
"""

from dataclasses import dataclass

import numpy as np

from avvp_zoo.metrics import spans
from avvp_zoo.metrics.fscore import FScores
from avvp_zoo.structures import Events, Grid

ERROR_TYPES = ("wrong_class", "wrong_modality", "boundary", "false_event", "missed_event")
_WRONG_CLASS, _WRONG_MODALITY, _BOUNDARY, _FALSE_EVENT, _MISSED_EVENT = range(5)
_MATCH_IOU = 0.5  # the minimum IoU at which two events match, as in the event-level scores


def _extract_events(timelines: list[np.ndarray], num_classes: int, audio_visual_only: bool) -> Events:
    """Return the events of (audio, visual) timelines, in the order of their videos."""
    if audio_visual_only:
        by_flags = {(True, True): spans.intersect(*timelines)}
    else:
        by_flags = {(True, False): timelines[0], (False, True): timelines[1]}
    runs = Events.join(
        [spans.to_events(timeline, num_classes, flags) for flags, timeline in by_flags.items()]
    )
    return runs.select(np.argsort(runs.video, kind="stable"))


@dataclass(frozen=True)
class EventPairs:
    """All pairs of events, one from each of two tables, that overlap or touch in the same video."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray  # 0 where they only touch
    same_class: np.ndarray
    same_modality: np.ndarray

    @classmethod
    def from_events(cls, first: Events, second: Events) -> "EventPairs":
        index_pairs = [np.zeros((0, 2), np.int64)]
        for video in np.intersect1d(first.video, second.video):
            first_rows, second_rows = (
                slice(*events.video.searchsorted([video, video + 1])) for events in (first, second)
            )
            is_adjacent = (first.onset[first_rows, None] <= second.offset[second_rows]) & (
                second.onset[second_rows] <= first.offset[first_rows, None]
            )
            index_pairs.append(np.argwhere(is_adjacent) + np.array([first_rows.start, second_rows.start]))
        i, j = np.concatenate(index_pairs).T
        onsets: np.ndarray = np.stack([first.onset.take(i), second.onset.take(j)])
        offsets: np.ndarray = np.stack([first.offset.take(i), second.offset.take(j)])
        intersection = offsets.min(0) - onsets.max(0)
        union = offsets.max(0) - onsets.min(0)
        return cls(
            i,
            j,
            intersection / union,
            first.label[i] == second.label[j],
            first.modalities[i, 0] == second.modalities[j, 0],
        )


class ErrorAnalysis:
    """Assigns an error type to each predicted and each true event.

    The first rule that applies to a predicted event decides:

        boundary        it overlaps or touches a true event of its class and modality, possibly exactly
        wrong_modality  it overlaps a true event of its class in the other modality
        wrong_class     it matches a missed true event of its modality and another class
        false_event     otherwise

    A true event takes the type of the prediction paired with it, or else `missed_event`.
    """

    def __init__(self, scores: FScores) -> None:
        self.scores = scores
        is_unimodal = scores.scored_modality in ("A", "V")
        self.error_types = [name for name in ERROR_TYPES if not (is_unimodal and name == "wrong_modality")]
        self.predicted = _extract_events(scores.predicted, scores.shape[1], scores.scored_modality == "AV")
        self.true = _extract_events(scores.true, scores.shape[1], scores.scored_modality == "AV")
        self.pairs = pairs = EventPairs.from_events(self.predicted, self.true)
        self.predicted_types = np.full(len(self.predicted), _FALSE_EVENT)
        self.true_types = np.full(len(self.true), _MISSED_EVENT)

        same_category = pairs.same_class & pairs.same_modality
        self._assign_type(same_category, _BOUNDARY)
        self._assign_type(self._is_unassigned() & pairs.same_class & (pairs.iou > 0), _WRONG_MODALITY)
        is_missed = self.true_types[pairs.second] == _MISSED_EVENT
        is_colocated = pairs.same_modality & (pairs.iou >= _MATCH_IOU)
        self._confused = self._match_greedily(self._is_unassigned() & is_missed & is_colocated)
        self._assign_type(self._confused, _WRONG_CLASS)
        self.hits = same_category & (pairs.iou >= _MATCH_IOU)
        self._exact = same_category & (pairs.iou == 1)

    def _is_unassigned(self) -> np.ndarray:
        return self.predicted_types[self.pairs.first] == _FALSE_EVENT

    def _match_greedily(self, candidates: np.ndarray) -> np.ndarray:
        """Return a one-to-one subset of the `candidates` pairs, by descending IoU."""
        pair_mask = np.zeros_like(candidates)
        matched_events = set[tuple[int, int]]()
        for pair in sorted(np.flatnonzero(candidates).tolist(), key=lambda pair: -self.pairs.iou[pair]):
            if not matched_events & (
                pair_events := {(0, int(self.pairs.first[pair])), (1, int(self.pairs.second[pair]))}
            ):
                pair_mask[pair] = True
                matched_events |= pair_events
        return pair_mask

    def _assign_type(self, pair_mask: np.ndarray, error_type: int) -> None:
        self.predicted_types[self.pairs.first[pair_mask]] = error_type
        true = self.pairs.second[pair_mask]
        self.true_types[true[self.true_types[true] == _MISSED_EVENT]] = error_type

    def score_events(self, events: Events) -> float:
        """Return the mean score that these events would get."""
        video_count, class_count = self.scores.shape
        timelines = spans.from_events(events, class_count, Grid(), np.full(video_count, np.inf))
        return self.scores.replace_predictions(timelines).compute_means()["mean"]

    def correct_errors(self, *error_types: str) -> Events:
        """Return the predictions without the events of `error_types`, plus the true events of those types."""
        type_indices = [ERROR_TYPES.index(error_type) for error_type in error_types]
        remaining = self.predicted.select(~np.isin(self.predicted_types, type_indices))
        return Events.join([remaining, self.true.select(np.isin(self.true_types, type_indices))])

    def compute_gains(self) -> dict[str, float]:
        base_score = self.score_events(self.predicted)
        return {
            error_type: self.score_events(self.correct_errors(error_type)) - base_score
            for error_type in self.error_types
        }

    def count_errors(self) -> dict[str, int]:
        """Count the predicted events of each error type, and the missed true events."""
        counts = np.bincount(self.predicted_types, minlength=len(ERROR_TYPES))
        counts[_BOUNDARY] -= self._exact.sum()
        counts[_MISSED_EVENT] = (self.true_types == _MISSED_EVENT).sum()
        return {name: int(counts[ERROR_TYPES.index(name)]) for name in self.error_types}

    def compute_confusion_matrix(self) -> np.ndarray:
        """Count (C + 1, C + 1) events, true by predicted. Index C stands for false and missed ones."""
        background = self.scores.shape[1]
        predicted = self.predicted.label
        true = self.true.label
        pairs = self.pairs
        matrix = np.zeros((background + 1, background + 1), np.int64)
        detected = true[np.isin(self.true_types, (_BOUNDARY, _WRONG_MODALITY))]
        np.add.at(matrix, (detected, detected), 1)
        np.add.at(matrix, (true[pairs.second[self._confused]], predicted[pairs.first[self._confused]]), 1)
        np.add.at(matrix, (true[self.true_types == _MISSED_EVENT], background), 1)
        np.add.at(matrix, (background, predicted[self.predicted_types == _FALSE_EVENT]), 1)
        return matrix
