"""The F-scores of LLP's official code, for any length and any number of classes.

For one video and class, F = 2 TP / (predicted + true), counting segments or events. A video scores the
mean over the classes that are predicted or true in it, or 1 if there is none. A set scores the mean
over its videos.
"""

from dataclasses import dataclass

import numpy as np

from avvp_zoo.errors import AVVPError
from avvp_zoo.metrics import spans

LEVELS = ("segment", "event")
SCORE_TYPES = ("A", "V", "AV", "Type@AV", "Event@AV")
MAIN_SCORES = [f"{level}/{score_type}" for level in LEVELS for score_type in SCORE_TYPES]
EXCLUSIVE_SCORES = [f"{level}/{score_type}" for level in LEVELS for score_type in ("Ao", "Vo")]
AUDIO_VISUAL_SCORES = [f"{level}/AV" for level in LEVELS]
# CoLeaF selects its epoch by the mean of the main scores, with Ao and Vo instead of A and V.
EXCLUSIVE_MEAN = "exclusive_mean"
VIDEO_SCORE = "video/F"


@dataclass(frozen=True)
class Counts:
    hits: np.ndarray  # (N, C): true positives
    total: np.ndarray  # (N, C): predicted + true

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.hits + other.hits, self.total + other.total)

    def compute_per_video(self) -> np.ndarray:
        active_class_count = np.count_nonzero(self.total, axis=1)
        f_sum = 2 * (self.hits / np.maximum(self.total, 1)).sum(1)
        return 100 * np.where(active_class_count > 0, f_sum / np.maximum(active_class_count, 1), 1)

    def compute_per_class(self) -> list[float | None]:
        """Return F from each class's counts pooled over videos, or None if it is never predicted or true."""
        pooled = zip(self.hits.sum(0).tolist(), self.total.sum(0).tolist())
        return [200 * hits / total if total else None for hits, total in pooled]


def _count_matches(predicted: np.ndarray, true: np.ndarray, shape: tuple[int, int]) -> dict[str, Counts]:
    def count_per_cell(starts: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(spans.get_cell_index(starts), weights, shape[0] * shape[1]).reshape(shape)

    intersection = spans.intersect(predicted, true)
    starts = intersection[::2]
    overlap = spans.get_run_lengths(intersection)
    # Each shared run belongs to one predicted and one true run. Runs are maximal, so none can reach an
    # IoU of 0.5 with two others, and counting matched pairs equals the official matching.
    length_sum = sum(
        spans.get_run_lengths(timeline)[timeline.searchsorted(starts, "right") // 2]
        for timeline in (predicted, true)
    )
    matched = 2 * overlap >= length_sum - overlap
    all_runs = np.concatenate([predicted, true])
    return {
        "segment": Counts(
            count_per_cell(starts, overlap), count_per_cell(all_runs[::2], spans.get_run_lengths(all_runs))
        ),
        "event": Counts(count_per_cell(starts[matched]), count_per_cell(all_runs[::2])),
    }


class FScores:
    """Compares predicted with true (audio, visual) timelines of N videos and C classes.

    Args:
        scored_modality: `A`, `V` or `AV`, if only that modality is annotated.
    """

    def __init__(
        self,
        predicted: list[np.ndarray],
        true: list[np.ndarray],
        shape: tuple[int, int],
        scored_modality: str | None = None,
    ) -> None:
        self.predicted = predicted
        self.true = true
        self.shape = shape
        self.scored_modality = scored_modality
        pairs = zip([*predicted, *spans.partition(*predicted)], [*true, *spans.partition(*true)])
        self.counts = {
            f"{level}/{score_type}": counts
            for score_type, pair in zip(("A", "V", "AV", "Ao", "Vo"), pairs)
            if scored_modality in (None, score_type)
            for level, counts in _count_matches(*pair, shape).items()
        }

    def replace_predictions(self, predicted: list[np.ndarray]) -> "FScores":
        """Return the same comparison for other predictions."""
        return type(self)(predicted, self.true, self.shape, self.scored_modality)

    def _compute_level_scores(self, level: str, audio_type: str, visual_type: str) -> list[np.ndarray]:
        audio, visual, audio_visual = (
            self.counts[f"{level}/{score_type}"] for score_type in (audio_type, visual_type, "AV")
        )
        modality_scores = [
            audio.compute_per_video(),
            visual.compute_per_video(),
            audio_visual.compute_per_video(),
        ]
        return [*modality_scores, np.mean(modality_scores, axis=0), (audio + visual).compute_per_video()]

    def compute_per_video(self) -> dict[str, np.ndarray]:
        """Return every score for each video, in percent."""
        if self.scored_modality:
            scores = {key: counts.compute_per_video() for key, counts in self.counts.items()}
            return scores | {"mean": np.mean(list(scores.values()), axis=0)}
        main_scores = [values for level in LEVELS for values in self._compute_level_scores(level, "A", "V")]
        exclusive = {key: self.counts[key].compute_per_video() for key in EXCLUSIVE_SCORES}
        return dict(zip(MAIN_SCORES, main_scores)) | {"mean": np.mean(main_scores, axis=0)} | exclusive

    def compute_means(self) -> dict[str, float]:
        return {key: float(values.mean()) for key, values in self.compute_per_video().items()}

    def compute_exclusive_mean(self) -> float:
        return float(np.mean([self._compute_level_scores(level, "Ao", "Vo") for level in LEVELS]))

    def compute_per_class(self, classes: list[str]) -> dict[str, dict[str, float | None]]:
        columns = {
            key: self.counts[key].compute_per_class()
            for key in (*MAIN_SCORES, VIDEO_SCORE)
            if key in self.counts
        }
        return {
            name: {key: values[label] for key, values in columns.items()}
            for label, name in enumerate(classes)
        }


class EventLevelScores(FScores):
    """The same scores, but the `mean` is that of the three F-scores that LFAV reports."""

    def compute_per_video(self) -> dict[str, np.ndarray]:
        scores = super().compute_per_video()
        return scores | {"mean": scores[f"event/{self.scored_modality or 'Type@AV'}"]}


class VideoScores(FScores):
    """Compares (N, C) predicted with true video labels, for a split that has no event times."""

    def __init__(self, predicted: np.ndarray, true: np.ndarray) -> None:
        self.counts = {VIDEO_SCORE: Counts((predicted & true).astype(int), predicted.astype(int) + true)}

    def compute_per_video(self) -> dict[str, np.ndarray]:
        return dict.fromkeys([VIDEO_SCORE, "mean"], self.counts[VIDEO_SCORE].compute_per_video())


def f_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Compute LLP's F-scores from two arrays, with no dataset.

    Args:
        predicted: The decisions, 0 or 1, with the shape (N videos, T segments, 2, C classes). Audio is at
            index 0 of the third axis, and visual at index 1. Pad shorter videos with zeros.
        true: The ground truth, in the same form.

    Returns:
        The scores in percent, under keys such as `segment/A`, `event/Type@AV` and `mean`.
    """
    predicted = np.asarray(predicted)
    true = np.asarray(true)
    if predicted.shape != true.shape or true.ndim != 4 or true.shape[2] != 2 or not true.size:
        raise AVVPError(f"Expected two (N, T, 2, C) arrays, but got {predicted.shape} and {true.shape}.")
    video_count, length, _, class_count = true.shape
    lengths = np.full(video_count, length)
    timelines = [
        spans.from_decisions(to_decisions(array).reshape(-1, 2, class_count), lengths)
        for array in (predicted, true)
    ]
    return FScores(timelines[0], timelines[1], (video_count, class_count)).compute_means()


def to_decisions(array: np.ndarray) -> np.ndarray:
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise AVVPError("Decisions must be 0 or 1. Apply a threshold to probabilities first.")
    return array.astype(bool, copy=False)
