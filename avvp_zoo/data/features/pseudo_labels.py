"""The metadata of a pseudo-label directory, and the consistency of its labels with the videos' labels."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles
from avvp_zoo.data.features.feature_file import StoredLengths
from avvp_zoo.data.features.lineage import read_lineage
from avvp_zoo.data.features.store import Store
from avvp_zoo.data.features.time_grid import StreamGrid, TimeResampler, read_stream_grid
from avvp_zoo.data.tables import Lookup
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import Lineage
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_arrays
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 1
RECORD_FILE = "labels.json"
# A column matches a class if its mean over that class's videos exceeds that over the others by this much.
_MIN_CONTRAST = 0.4
_MIN_VIDEO_COUNT = 5
_LENGTH_SAMPLE_SIZE = 32
_REGENERATE_HINT = "make the pseudo labels again with `avvp label --overwrite`"


@dataclass(frozen=True)
class LabelRecord:
    classes: list[str]
    masked: bool = False  # a segment holds only labels of its video
    complete: bool = True
    tuned: bool = False  # its thresholds were chosen on the validation split
    quality: dict[str, float] = field(default_factory=dict)  # on the validation split


def write_record(label_dir: Path, record: LabelRecord) -> None:
    write_json(label_dir / RECORD_FILE, {"format_version": FORMAT_VERSION, **vars(record)})


def read_record(label_dir: Path) -> LabelRecord | None:
    if not (path := label_dir / RECORD_FILE).exists():
        return None
    stored = read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("classes"), list):
        raise AVVPError(f'{path} must hold the classes of the columns, as {{"classes": ["Dog", "Rain"]}}.')
    check_format_version(path, stored.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    values = {
        record_field.name: stored[record_field.name]
        for record_field in fields(LabelRecord)
        if record_field.name in stored
    }
    values["classes"] = [str(name) for name in stored["classes"]]
    return LabelRecord(**values)


def read_label_lineage(label_dir: Path) -> Lineage:
    record = read_record(label_dir)
    tuned = ["thresholds"] if record is not None and record.tuned else []
    return read_lineage(label_dir) | Lineage(validation_chose=frozenset(tuned))


def create_label_resampler(files: FeatureFiles, dataset: Dataset, names: list[str]) -> TimeResampler | None:
    """Return the resampler from pseudo labels to the dataset's segments, or None if they need none.

    Labels with no recorded grid have one row per segment or one per second, whichever fits their lengths.
    """
    if label_grid := read_stream_grid(files.folder):
        return TimeResampler.create(label_grid, dataset.grid, "max")
    if dataset.feature_root is None or dataset.grid.seconds == 1:
        return None
    names = names[:: max(1, len(names) // _LENGTH_SAMPLE_SIZE)]
    row_counts = StoredLengths([files]).get_lengths([dataset.stem(name) for name in names])
    seconds = dataset.get_end_times(names)
    is_known = np.isfinite(row_counts + seconds)
    per_second_error, per_segment_error = (
        np.abs(row_counts[is_known] - seconds[is_known] / hop).sum() for hop in (1, dataset.grid.seconds)
    )
    return TimeResampler(StreamGrid(), dataset.grid, "max") if per_second_error < per_segment_error else None


def reorder_class_columns(files: FeatureFiles, classes: list[str]) -> FeatureFiles:
    """Return the files, to be read with their columns in the order of `classes`."""
    record = read_record(files.folder)
    if record is None:
        return files
    if not record.complete:
        raise AVVPError(
            f"The pseudo labels in {files.folder}/ are incomplete, because writing them was interrupted; "
            f"{_REGENERATE_HINT}."
        )
    columns = (
        [Lookup(record.classes).find_index(name) for name in classes] if record.classes != classes else None
    )
    if columns is None:
        return files
    if missing_classes := [name for name, column in zip(classes, columns) if column is None]:
        raise AVVPError(
            f"{files.folder}/ has no pseudo labels for {format_truncated_list(missing_classes)}; "
            f"{_REGENERATE_HINT}."
        )
    order = tuple(column for column in columns if column is not None)
    return replace(
        files, shape=(files.shape[0] if files.shape else None, len(record.classes)), column_order=order
    )


def mask_pseudo_labels(store: Store, files: FeatureFiles, excluded_labels: np.ndarray) -> Store:
    """Return `store` with zeros for the (N, C) `excluded_labels`, whichever tool or stage wrote it."""
    if not excluded_labels.any():
        return store
    is_contradicted = excluded_labels & (np.maximum.reduceat(store.array, store.offsets) > 0)
    if not is_contradicted.any():
        return store
    logger.warning(
        f"{files.folder}/ marks {is_contradicted.sum():,} label(s) as {files.modality} that the annotations "
        "give only in the other modality. Those pseudo labels are set to 0."
    )
    array = np.where(np.repeat(excluded_labels, store.lengths, axis=0), 0, store.array)
    return replace(store, name=f"{store.name}-{hash_arrays(excluded_labels)}", array=array)


def _find_misplaced_columns(max_labels: np.ndarray, labels: np.ndarray) -> dict[int, int]:
    """Return {column: index of the class that it matches}, for each column that matches another class."""
    positives = labels.astype(float)
    negatives = (~labels).astype(float)
    contrast = (positives.T @ max_labels) / positives.sum(0).clip(1)[:, None]
    contrast -= (negatives.T @ max_labels) / negatives.sum(0).clip(1)[:, None]
    contrast[labels.sum(0) < _MIN_VIDEO_COUNT] = 0
    max_contrast = contrast.max(0)
    misplaced = (
        (max_contrast > _MIN_CONTRAST)
        & (contrast.diagonal() < max_contrast / 3)
        & (labels.sum(0) >= _MIN_VIDEO_COUNT)
    )
    return {int(column): int(contrast[:, column].argmax()) for column in np.flatnonzero(misplaced)}


def find_label_problem(
    label_dir: Path, max_labels: np.ndarray, labels: np.ndarray, names: list[str], classes: list[str]
) -> str | None:
    """Describe how pseudo labels contradict the videos' labels, if they do.

    Args:
        max_labels: (N, C), each video's largest pseudo label.
    """
    record = read_record(label_dir)
    if record is None:
        # Any other order of the classes moves at least two.
        if len(misplaced := _find_misplaced_columns(max_labels, labels)) < 2:
            return None
        examples = format_truncated_list(
            [
                f"the column for {classes[column]} looks like {classes[class_index]}"
                for column, class_index in misplaced.items()
            ]
        )
        return (
            f"{label_dir}/ has its classes in another order ({examples}); {_REGENERATE_HINT}, or list the "
            f'columns in {label_dir / RECORD_FILE} as {{"classes": [...]}}'
        )
    if record.masked and len(stale_indices := np.flatnonzero(((max_labels > 0) & ~labels).any(1))):
        return (
            f"the pseudo labels in {label_dir}/ were made before the video-level labels of "
            f"{format_truncated_list([names[index] for index in stale_indices])} changed; {_REGENERATE_HINT}"
        )
    return None
