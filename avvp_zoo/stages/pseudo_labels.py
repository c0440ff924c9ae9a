"""Helpers of the stages that generate segment pseudo labels: masking, threshold tuning and writing."""

import numpy as np

from avvp_zoo.data import FeatureFiles
from avvp_zoo.data.datasets.segment_labels import to_segment_labels
from avvp_zoo.data.features.lineage import write_lineage
from avvp_zoo.data.features.pseudo_labels import LabelRecord, write_record
from avvp_zoo.data.features.time_grid import StreamGrid, write_stream_grid
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.staging import StageInputs
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import show_progress
from avvp_zoo.utils.writing import atomic_write


def expand_video_labels(data: SplitData, modality: str, masked: bool = True) -> np.ndarray:
    """Return the (S, C) classes that each segment may have in `modality`.

    Those are its video's labels, or all classes if not `masked`, except any of only the other modality.
    """
    allowed_labels = (data.labels | (not masked)) & ~data.get_excluded_labels(modality)
    return np.repeat(allowed_labels, data.lengths, axis=0)


def expand_timed_video_labels(data: SplitData, modality: str, masked: bool = True) -> np.ndarray:
    """Return `expand_video_labels` for the videos with event times, and False for the others."""
    has_event_times = np.isin(data.names, data.dataset.get_timed_names(data.split))
    return expand_video_labels(data, modality, masked) & np.repeat(has_event_times, data.lengths)[:, None]


def get_ground_truth_segments(data: SplitData, modality: str) -> np.ndarray:
    """Return a split's (S, C) ground truth in `modality`."""
    dataset = data.dataset
    if not dataset.get_timed_names(data.split):
        raise AVVPError(
            f"The {data.split} split in {dataset.root} has no event times to tune thresholds on. Add the "
            "event times of some of its videos, or generate the pseudo labels without tuning."
        )
    events = dataset.events(data.split).renumber(dataset.videos(data.split).names, data.names)
    return to_segment_labels(events, dataset, data.lengths)[:, MODALITIES.index(modality)]


def tune_thresholds(
    scores: np.ndarray, label_mask: np.ndarray, truth: np.ndarray, default_thresholds: np.ndarray
) -> np.ndarray:
    """Return each class's threshold with the best F-score over the segments of the videos with that class.

    `scores`, `label_mask` and `truth` are (S, C). A class that no video has keeps its default threshold.
    """
    thresholds = default_thresholds.astype(np.float64)
    for class_index in np.flatnonzero(label_mask.any(0)):
        class_scores = scores[label_mask[:, class_index], class_index]
        is_positive = truth[label_mask[:, class_index], class_index]
        if not is_positive.any():  # For example, an audio-only class in the visual modality.
            thresholds[class_index] = np.inf
            continue
        values = np.unique(class_scores)
        candidates = np.concatenate([[-np.inf], (values[:-1] + values[1:].astype(np.float64)) / 2])
        predicted_counts = len(class_scores) - np.sort(class_scores).searchsorted(candidates, "right")
        true_positive_counts = is_positive.sum() - np.sort(class_scores[is_positive]).searchsorted(
            candidates, "right"
        )
        thresholds[class_index] = candidates[
            np.argmax(true_positive_counts / (predicted_counts + is_positive.sum()))
        ]
    return thresholds


def write_labels(files: FeatureFiles, inputs: StageInputs, labels: np.ndarray, record: LabelRecord) -> None:
    """Write the training split's (S, C) labels, one file for each video, and their time grid.

    A label that is known to be only in the other modality is written as 0.
    """
    train = inputs.data["train"]
    labels = labels * expand_video_labels(train, files.modality, masked=False)
    write_record(files.folder, LabelRecord(record.classes, complete=False))
    grid = train.dataset.grid
    write_stream_grid(files.folder, StreamGrid(grid.seconds, grid.start + grid.seconds / 2))
    with show_progress(f"Writing {files.modality} pseudo labels", len(train)) as advance:
        for name, video_labels in zip(train.names, np.split(labels, train.lengths.cumsum()[:-1])):
            with atomic_write(files.get_path(train.dataset.stem(name))) as file:
                np.save(file, video_labels.astype(np.uint8 if video_labels.dtype == bool else np.float32))
            advance(1)
    write_lineage(files.folder, inputs.lineage)
    write_record(files.folder, record)
