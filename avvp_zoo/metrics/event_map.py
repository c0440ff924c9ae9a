"""mAP at temporal IoU thresholds, as UnAV-100's evaluator defines it."""

import numpy as np

from avvp_zoo.metrics.intervals import pair_events
from avvp_zoo.structures import Events

# Computed as the authors do, so that an IoU exactly on a threshold falls on the same side.
THRESHOLDS = np.linspace(0.1, 0.9, 9)
_DUPLICATE_SECONDS = 1e-3


def _drop_duplicates(truth: Events) -> Events:
    """Drop each event whose video, class and times repeat those of an earlier one that is kept."""
    later, earlier = pair_events(truth, truth)
    error = np.maximum(
        abs(truth.onset[later] - truth.onset[earlier]), abs(truth.offset[later] - truth.offset[earlier])
    )
    is_kept = np.ones(len(truth), bool)
    for pair in np.flatnonzero((earlier < later) & (error <= _DUPLICATE_SECONDS)):
        is_kept[later[pair]] &= ~is_kept[earlier[pair]]
    return truth.select(is_kept)


def _match_predictions(ranked: Events, truth: Events) -> np.ndarray:
    """Return (E, thresholds): whether each prediction in `ranked` matches an unmatched true event."""
    rows, true_rows = pair_events(ranked, truth)
    predicted, true = ranked.select(rows), truth.select(true_rows)
    overlap = (np.minimum(true.offset, predicted.offset) - np.maximum(true.onset, predicted.onset)).clip(0)
    iou = overlap / ((true.offset - true.onset) + (predicted.offset - predicted.onset) - overlap)
    # Matching is greedy within one video and class: by rank, and then by descending IoU.
    pairs = np.lexsort((-true_rows, -iou, rows, true.label, true.video))
    pairs = pairs[iou[pairs] >= THRESHOLDS[0]]
    is_first = (np.diff(true.video[pairs], prepend=-1) != 0) | (np.diff(true.label[pairs], prepend=-1) != 0)
    turns = np.arange(len(pairs)) - np.flatnonzero(is_first)[is_first.cumsum() - 1]

    hits = np.zeros((len(ranked), len(THRESHOLDS)), bool)
    matched = np.zeros((len(truth), len(THRESHOLDS)), bool)
    # Each iteration takes the next pair of every video and class at once.
    for current in np.split(pairs[turns.argsort(kind="stable")], np.bincount(turns).cumsum()[:-1]):
        is_match = (iou[current, None] >= THRESHOLDS) & ~matched[true_rows[current]] & ~hits[rows[current]]
        matched[true_rows[current]] |= is_match
        hits[rows[current]] |= is_match
    return hits


def compute_event_map(predicted: Events, truth: Events) -> dict[str, float]:
    """Return `mAP@0.1` to `mAP@0.9` and their mean `mAP`, in percent, over the classes that occur."""
    assert predicted.score is not None
    truth = _drop_duplicates(truth)
    # Ties are ordered by content, so that the order of a table's rows does not matter.
    ranked = predicted.select(
        np.lexsort((predicted.offset, predicted.onset, predicted.video, -predicted.score))
    )
    hits = _match_predictions(ranked, truth)

    total = np.zeros(len(THRESHOLDS))
    labels, positive_counts = np.unique(truth.label, return_counts=True)
    for label, count in zip(labels, positive_counts):
        class_hits = hits[ranked.label == label]
        precision = class_hits.cumsum(0) / np.arange(1, len(class_hits) + 1)[:, None]
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        total += (envelope * class_hits).sum(0) / count
    means = 100 * total / max(len(labels), 1)
    scores = {f"mAP@{threshold:.1f}": float(mean) for threshold, mean in zip(THRESHOLDS, means)}
    return scores | {"mAP": float(means.mean())}
