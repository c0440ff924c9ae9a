"""The scoring rules of each benchmark. A dataset holds one of these objects in its `scorer` attribute."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from avvp_zoo.metrics import spans
from avvp_zoo.metrics.accuracy import ACCURACY, Accuracy, select_top_class
from avvp_zoo.metrics.event_map import compute_event_map
from avvp_zoo.metrics.fscore import (
    AUDIO_VISUAL_SCORES,
    EXCLUSIVE_MEAN,
    EXCLUSIVE_SCORES,
    MAIN_SCORES,
    EventLevelScores,
    FScores,
)
from avvp_zoo.metrics.intervals import find_audio_visual_events
from avvp_zoo.metrics.segment_map import OVERALL, SEGMENT_MAP_SCORES, compute_segment_map
from avvp_zoo.structures import Events, Grid
from avvp_zoo.utils.console import logger

DEFAULT_METRICS = (*MAIN_SCORES, *EXCLUSIVE_SCORES, "mean", EXCLUSIVE_MEAN)

# Computes the metrics that rank predictions across videos (mAP), over the videos in an (N,) boolean mask.
RankingMetrics = Callable[[np.ndarray], dict[str, float]]


@dataclass(frozen=True)
class ScorerInputs:
    """The predicted and true events of N videos and C classes.

    Attributes:
        predicted: The predicted events, in seconds.
        true: The annotated events, in seconds.
        class_count: C.
        grid: The segment grid on which events are compared.
        lengths: (N,) The annotated segment counts, or infinity where they are unknown.
        durations: (N,) The annotated durations in seconds, or infinity where they are unknown.
        audio_visual_only: Whether the dataset annotates only audio-visual events.
        scored_modality: `A`, `V` or `AV` if only that modality is annotated.
        predicted_lengths: (N,) The predictions' segment counts. An event table has none.
        segment_prob: The (sum of `predicted_lengths`, 2, C) probabilities, if they are known.
        intervals: A detector's scored intervals, which mAP ranks in place of `predicted`.
    """

    predicted: Events
    true: Events
    class_count: int
    grid: Grid
    lengths: np.ndarray
    durations: np.ndarray
    audio_visual_only: bool
    scored_modality: str | None
    predicted_lengths: np.ndarray | None = None
    segment_prob: np.ndarray | None = None
    intervals: Events | None = None

    def to_timelines(self) -> tuple[list[np.ndarray], list[np.ndarray], tuple[int, int]]:
        """Return the predicted and the true timelines, truncated to `lengths`, and (N, C)."""
        predicted, true = (
            spans.from_events(events, self.class_count, self.grid, self.lengths)
            for events in (self.predicted, self.true)
        )
        return predicted, true, (len(self.lengths), self.class_count)


def _build_event_map(tracks: list[tuple[Events, Events]]) -> RankingMetrics:
    """Return the event mAP, averaged over `tracks` of (predicted, true) events."""

    def compute_map(video_mask: np.ndarray) -> dict[str, float]:
        scores = [
            compute_event_map(
                predicted.select(video_mask[predicted.video]), true.select(video_mask[true.video])
            )
            for predicted, true in tracks
        ]
        return {key: float(np.mean([track_scores[key] for track_scores in scores])) for key in scores[0]}

    return compute_map


def _build_interval_map(intervals: Events, inputs: ScorerInputs) -> RankingMetrics:
    """Return the mAP of the audio-visual events, or else its mean over the annotated modalities."""
    if inputs.audio_visual_only:
        return _build_event_map([(find_audio_visual_events(intervals), inputs.true)])
    true = inputs.true.select(inputs.true.offset > inputs.true.onset)
    tracks = [
        (intervals.select(is_predicted), true.select(is_true))
        for is_predicted, is_true in zip(intervals.modalities.T, true.modalities.T)
        if is_true.any()
    ]
    return _build_event_map(tracks or [(intervals, true)])


class Scorer:
    """LLP's F-scores, with UnAV-100's event mAP for scored intervals or if all events are audio-visual.

    A subclass overrides the steps in which its benchmark differs.

    Attributes:
        mean_uses_probabilities: Whether `mean` depends on the segment probabilities, beside the decisions.
        ranks_segments: Whether a metric ranks every segment of every video by its probability.
        reports_interval_map: Whether the scores of a model that returns scored intervals include `mAP`.
    """

    reports_interval_map = True
    mean_uses_probabilities = False
    ranks_segments = False

    def list_metrics(self, audio_visual_only: bool) -> list[str]:
        """Return the valid values of `selection_metric`."""
        return [*AUDIO_VISUAL_SCORES, "mean", "mAP"] if audio_visual_only else list(DEFAULT_METRICS)

    def filter_decisions(self, decisions: np.ndarray, segment_prob: np.ndarray | None) -> np.ndarray:
        """Return the (S, 2, C) decisions that are scored."""
        return decisions

    def filter_events(self, events: Events, class_count: int, grid: Grid, lengths: np.ndarray) -> Events:
        """Return the events that are scored, out of those of an event table."""
        return events

    def check_end_times(self, end_times: np.ndarray, data_root: Path) -> None:
        """Warn if the infinite entries of `end_times` make the scores of an event table inexact."""

    def compute_metrics(self, inputs: ScorerInputs) -> tuple[FScores, RankingMetrics | None]:
        """Return the per-video scores, and the ranking metrics if `inputs` has the confidences for them."""
        f_scores = FScores(*inputs.to_timelines(), inputs.scored_modality)
        if inputs.intervals is not None:
            return f_scores, _build_interval_map(inputs.intervals, inputs)
        events = inputs.predicted
        if not inputs.audio_visual_only or events.score is None:
            return f_scores, None
        audio_visual = events.select(events.modalities.all(1) & (events.offset > events.onset))
        if len(events) and not len(audio_visual):
            return f_scores, None
        offset = np.minimum(audio_visual.offset, inputs.durations[audio_visual.video])
        return f_scores, _build_event_map([(replace(audio_visual, offset=offset), inputs.true)])


class LFAVScorer(Scorer):
    """LFAV's event-level F-scores and segment mAP."""

    reports_interval_map = False  # Its `mAP` ranks segments.
    ranks_segments = True

    def list_metrics(self, audio_visual_only: bool) -> list[str]:
        return [*DEFAULT_METRICS, *SEGMENT_MAP_SCORES, OVERALL]

    def check_end_times(self, end_times: np.ndarray, data_root: Path) -> None:
        if unknown_count := np.isinf(end_times).sum():
            logger.warning(
                f"The length of {unknown_count:,} video(s) is unknown, because {data_root} has no features "
                "for them, so their true events are not cut at the video's end. For the exact official "
                "scores, add the features, or score the .npz file from `avvp test --dump`."
            )

    def compute_metrics(self, inputs: ScorerInputs) -> tuple[FScores, RankingMetrics | None]:
        # True events may run past a video's end, which the official code takes from the predictions.
        if inputs.predicted_lengths is not None:
            inputs = replace(inputs, lengths=inputs.predicted_lengths)
        f_scores = EventLevelScores(*inputs.to_timelines(), inputs.scored_modality)
        if (segment_prob := inputs.segment_prob) is None:
            return f_scores, None
        lengths = inputs.lengths
        targets = spans.rasterize_events(inputs.true, inputs.class_count, inputs.grid, lengths)
        video_means = f_scores.compute_per_video()["mean"]

        def compute_map(video_mask: np.ndarray) -> dict[str, float]:
            segment_mask = np.repeat(video_mask, lengths)
            scores = compute_segment_map(segment_prob[segment_mask], targets[segment_mask])
            if inputs.scored_modality:
                key = f"mAP/{inputs.scored_modality}"
                scores = {key: scores[key], "mAP": scores[key]}
            return scores | {OVERALL: (scores["mAP"] + float(video_means[video_mask].mean())) / 2}

        return f_scores, compute_map


class AVEScorer(Scorer):
    """AVE's segment accuracy. Each segment keeps only its most confident audio-visual class."""

    reports_interval_map = False
    mean_uses_probabilities = True

    def list_metrics(self, audio_visual_only: bool) -> list[str]:
        return [*AUDIO_VISUAL_SCORES, "mean", ACCURACY]

    def filter_decisions(self, decisions: np.ndarray, segment_prob: np.ndarray | None) -> np.ndarray:
        return decisions if segment_prob is None else select_top_class(decisions, segment_prob)

    def filter_events(self, events: Events, class_count: int, grid: Grid, lengths: np.ndarray) -> Events:
        if events.score is None:
            return events
        lengths = lengths.astype(np.int64)
        confidence = np.full((lengths.sum(), 2, class_count), -np.inf)
        for index, event_score in zip(spans.iter_event_indices(events, grid, lengths), events.score):
            confidence[index] = confidence[index].clip(min=event_score)
        timeline, _ = spans.from_decisions(select_top_class(np.isfinite(confidence), confidence), lengths)
        runs = spans.to_events(timeline, class_count, (True, True))
        return replace(runs, onset=grid.to_seconds(runs.onset), offset=grid.to_seconds(runs.offset))

    def compute_metrics(self, inputs: ScorerInputs) -> tuple[FScores, RankingMetrics | None]:
        return Accuracy(*inputs.to_timelines(), inputs.lengths.astype(np.int64)), None


# The names that `Dataset.scorer` accepts instead of an object.
SCORERS = {"LLP": Scorer(), "LFAV": LFAVScorer(), "AVE": AVEScorer()}
