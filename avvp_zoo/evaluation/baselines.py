"""The scores of baselines that need no model."""

import numpy as np

from avvp_zoo.data import Dataset, Videos
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.protocols import count_covering_segments, evaluate_events
from avvp_zoo.structures import Events

BASELINES = ("Predict nothing", "Copy the true video labels", "Copy each modality's true labels")


def _build_baseline_labels(videos: Videos) -> dict[str, np.ndarray]:
    """Return each baseline's (N, 2, C) labels, which it predicts in every segment."""
    union_labels = np.stack([videos.labels, videos.labels], 1)
    baseline_labels = [np.zeros_like(union_labels), union_labels]
    if (modality_labels := videos.modality_labels) is not None:
        baseline_labels.append(np.where(modality_labels.any(1, keepdims=True), modality_labels, union_labels))
    return dict(zip(BASELINES, baseline_labels))


def _build_random_ranking(labels: np.ndarray, names: list[str], dataset: Dataset) -> Predictions:
    """Return probabilities that rank the labelled segments first, with ties broken at random."""
    lengths = count_covering_segments(dataset.get_end_times(names), dataset.grid).astype(np.int64)
    decisions = np.repeat(labels, lengths, axis=0)
    noise = np.random.default_rng(0).random(decisions.shape)
    prob = np.where(decisions, 0.9, 0.1) + 0.01 * noise
    return Predictions(names, dataset.classes, lengths, decisions, prob, grid=dataset.grid)


def compute_baseline_scores(dataset: Dataset, split: str = "test") -> dict[str, dict[str, float]]:
    """Return each baseline's scores, or an empty dict if the video lengths or event times are unknown."""
    videos = dataset.videos(split)
    end_times = dataset.get_end_times(videos.names)
    ranks_segments = dataset.get_scorer().ranks_segments
    if not np.isfinite(end_times[videos.labels.any(1) | ranks_segments]).all() or not dataset.has_times(
        split
    ):
        return {}
    scores = {}
    for name, labels in _build_baseline_labels(videos).items():
        video, label = np.nonzero(labels.any(1))
        events = Events(video, label, np.zeros(len(video)), end_times[video], labels[video, :, label])
        dump = _build_random_ranking(labels, videos.names, dataset) if ranks_segments else None
        scores[name] = evaluate_events(events, dataset, split, videos.names, dataset.grid, dump).scores
    return scores
