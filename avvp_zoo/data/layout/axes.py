"""Evidence that a stream's arrays are (width, time)."""

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.data.layout.sample import MIN_AGREEMENT, MIN_VIDEOS, StreamSample, select_evenly

_MAX_VIDEOS_READ = 48
_MIN_VIDEOS_FOR_STATISTICS = 12
_MIN_CHANNELS = 12
_MIN_ROUGHNESS_RATIO = 1.15
_MIN_PROFILE_VARIANCE_RATIO = 4
_MAX_PROFILE_CORRELATION = 0.6


def _have_similar_lengths(first: float, second: float) -> bool:
    return Dataset.get_min_length(max(first, second)) <= min(first, second)


def _read_arrays(sample: StreamSample) -> list[np.ndarray]:
    return [sample.read_values(stem) for stem in select_evenly(list(sample.shapes), _MAX_VIDEOS_READ)]


def _compute_roughness_ratio(arrays: list[np.ndarray]) -> float:
    """Return the mean squared difference of adjacent rows over that of adjacent columns.

    Adjacent time steps are more similar than adjacent channels, so it is below 1 for (time, width).
    """
    row_roughness, column_roughness = (
        sum(np.square(np.diff(array, axis=axis)).mean() for array in arrays if min(array.shape) > 1)
        for axis in (0, 1)
    )
    return row_roughness / column_roughness if column_roughness else 0.0


def _has_channels_in_rows(sample: StreamSample) -> bool:
    """Return whether each row, but no column, has its own mean over the videos, as a channel does."""
    (row_count, _), *other_shapes = set(sample.shapes.values())
    if other_shapes or row_count < _MIN_CHANNELS or len(sample.shapes) < _MIN_VIDEOS_FOR_STATISTICS:
        return False
    arrays = _read_arrays(sample)
    mean = np.mean(arrays, 0)
    row_profile, column_profile = mean.mean(1) - mean.mean(), mean.mean(0)
    # A fade or padding that all videos share also gives each row a mean, but adjacent ones correlate.
    return bool(
        row_profile.var() > _MIN_PROFILE_VARIANCE_RATIO * column_profile.var()
        and row_profile[1:] @ row_profile[:-1] < _MAX_PROFILE_CORRELATION * (row_profile @ row_profile)
        and _compute_roughness_ratio(arrays) > _MIN_ROUGHNESS_RATIO
    )


def _has_time_in_columns(sample: StreamSample, durations: dict[str, float]) -> bool:
    """Return whether the videos' `durations` fit their column counts, and not their row counts."""
    matches = [
        _have_similar_lengths(shape[1] * sample.grid.hop, durations[stem])
        and not _have_similar_lengths(sample.get_duration(stem), durations[stem])
        for stem, shape in sample.shapes.items()
        if stem in durations
    ]
    return len(matches) >= MIN_VIDEOS and bool(np.mean(matches) >= MIN_AGREEMENT)


def describe_transposition(
    sample: StreamSample, other: StreamSample | None, durations: dict[str, float]
) -> str | None:
    """Return the evidence that the arrays are (width, time), or None.

    Args:
        other: The other modality's stream, if there is one.
        durations: The known durations in seconds, by stem.
    """
    shapes = set(sample.shapes.values())
    if len({shape[0] for shape in shapes}) != 1 or any(len(shape) != 2 for shape in shapes):
        return None
    row_count, min_width = min(shapes)
    widths = [shape[1] for shape in sample.shapes.values()]
    # Two widths that both exceed the row count more likely come from two extractors.
    has_varying_width = len(shapes) > 2 or (len(shapes) == 2 and row_count > max(widths))
    if has_varying_width and (len(shapes) > 2 or min(map(widths.count, set(widths))) > 1):
        return f"every array has {row_count} rows, but from {min_width} to {max(widths)} columns"
    offsets = sample.get_last_offsets()
    if len(shapes) > 1 or any(offset > (min_width + 1) * sample.grid.hop for offset in offsets.values()):
        return None
    prefix = f"every array has shape ({row_count}, {min_width}), and"
    references = {"the videos' durations": durations}
    if other and not durations:
        modality = other.files.modality
        references[f"the length of the {modality} features"] = {
            stem: other.get_duration(stem) for stem in other.shapes
        }
        references[f"the last axis of the {modality} features"] = {
            stem: shape[-1] * other.grid.hop
            for stem, shape in other.shapes.items()
            if shape[-1] < min(shape[0], row_count) and not _have_similar_lengths(shape[0], row_count)
        }
    for source, seconds in references.items():
        if _has_time_in_columns(sample, seconds) and _compute_roughness_ratio(_read_arrays(sample)) > 0.9:
            return f"{prefix} its last axis matches {source}"
    # The values alone do not override a recorded grid, which is the way to confirm the axis order.
    if (sample.recorded_grid is None or (offsets and row_count > min_width)) and _has_channels_in_rows(
        sample
    ):
        return f"{prefix} its values change less from column to column than from row to row"
    return None
