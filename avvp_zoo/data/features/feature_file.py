"""Reading and checking one video's features."""

from collections.abc import Iterable

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.structures import MAX_SEGMENTS


class StoredLengths:
    """The segment count of each video's longest stream, for a dataset whose annotations have no durations."""

    def __init__(self, streams: Iterable[FeatureFiles]) -> None:
        # Streams that are column ranges of the same files have the same lengths.
        self._streams = list({(files.folder, files.suffix): files for files in streams}.values())
        self._lengths: dict[str, float] = {}

    def _read_length(self, stem: str) -> float:
        try:
            return max(
                files.count_segments(len(files.read_array(files.get_source(stem)))) for files in self._streams
            )
        except (BadFileError, TypeError):
            return np.inf

    def get_lengths(self, stems: list[str]) -> np.ndarray:
        """Return the lengths, with inf for a video whose files cannot all be read."""
        self._lengths |= {stem: self._read_length(stem) for stem in set(stems) - self._lengths.keys()}
        return np.array([self._lengths[stem] for stem in stems], float)


def read_features(path: str, files: FeatureFiles, length: float) -> np.ndarray:
    """Return the file's features, as float32 unless they are raw frames. `length` is in segments, or inf."""
    array = files.read_array(path)
    expected_shape = files.shape or (None,) * max(array.ndim, 2)
    has_expected_shape = len(expected_shape) == array.ndim and all(
        size in (None, actual_size) for size, actual_size in zip(expected_shape, array.shape)
    )
    if not has_expected_shape or not array.size:
        shape_text = ", ".join(
            str(size or ("D" if axis else "T")) for axis, size in enumerate(expected_shape)
        )
        raise BadFileError(f"has shape {array.shape}, not ({shape_text})")
    if array.dtype.kind not in "fiub":
        raise BadFileError(f"holds {array.dtype} values, not numbers")
    segment_count = length if np.isfinite(length) else files.count_segments(len(array))
    if segment_count > MAX_SEGMENTS:
        raise BadFileError(
            f"has {segment_count:,.0f} segments, over the limit of {MAX_SEGMENTS:,}; split the video, or "
            "increase dataset.segment_seconds"
        )

    values = np.asarray(array)
    if files.columns:
        values = values[..., slice(*files.columns)]
    if files.column_order:
        values = values[..., list(files.column_order)]
    if values.dtype == np.uint8 and values.ndim >= 5:
        return np.ascontiguousarray(values)
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    if not np.isfinite(values).all():
        raise BadFileError("holds NaN or infinite values")
    return values


def resample_to_segments(
    values: np.ndarray, files: FeatureFiles, length: float, average_frames: bool
) -> np.ndarray:
    if files.to_segments:
        values = files.to_segments(values, length)
    if average_frames and values.ndim == 3:
        values = values.mean(1)
    if files.resampler:
        values = files.resampler.resample(values)
    return np.ascontiguousarray(values)
