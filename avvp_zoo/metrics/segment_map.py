"""mAP over segments, as LFAV's evaluator defines it."""

import numpy as np

SEGMENT_MAP_SCORES = ["mAP/A", "mAP/V", "mAP/AV", "mAP"]
OVERALL = "overall"  # the mean of LFAV's mAP and event-level F, by which its authors select an epoch


def _compute_average_precision(prob: np.ndarray, true: np.ndarray) -> float:
    """Return the area under one class's interpolated curve of precision against recall."""
    # The same sort as in the official code, so that ties are ordered identically.
    ranks = 1 + np.flatnonzero(true[np.argsort(prob)[::-1]])
    precision = np.arange(1, len(ranks) + 1) / ranks
    return float(np.maximum.accumulate(precision[::-1]).mean())


def _compute_class_mean(prob: np.ndarray, true: np.ndarray) -> float:
    present_labels = np.flatnonzero(true.any(1))
    return (
        100
        * sum(_compute_average_precision(prob[label], true[label]) for label in present_labels)
        / max(len(present_labels), 1)
    )


def compute_segment_map(prob: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Rank the (S, 2, C) segments of all videos together, in each class that occurs. Return percentages.

    An audio-visual probability is the product of the two modalities'.
    """
    audio_prob, visual_prob = np.ascontiguousarray(prob.transpose(1, 2, 0))
    audio_true, visual_true = np.ascontiguousarray(true.transpose(1, 2, 0))
    pairs = [
        (audio_prob, audio_true),
        (visual_prob, visual_true),
        (audio_prob * visual_prob, audio_true & visual_true),
    ]
    modality_maps = [_compute_class_mean(*pair) for pair in pairs]
    return dict(zip(SEGMENT_MAP_SCORES, [*modality_maps, sum(modality_maps) / 3]))
