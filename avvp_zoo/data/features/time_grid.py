"""The time grid of a feature stream, its record beside the stream's files, and resampling by time."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import Grid, count_segments
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 1
GRID_FILENAME = "grid.json"
_MIN_OVERLAP = 1e-7  # in rows


@dataclass(frozen=True)
class StreamGrid:
    """Row i of the stream is centered at `first_center + i * hop` seconds."""

    hop: float = 1.0
    first_center: float = 0.5

    def get_end_time(self, row_count: float) -> float:
        """Return the time in seconds at which the last of `row_count` rows ends."""
        return self.first_center + (row_count - 0.5) * self.hop


def read_stream_grid(stream_dir: Path) -> StreamGrid | None:
    """Return the recorded grid, or None if there is no record. Such a stream has one row per second."""
    path = stream_dir / GRID_FILENAME
    if not path.exists():
        return None
    match read_json(path):
        case {"hop": int() | float() as hop, "first_center": int() | float() as center} as record if hop > 0:
            check_format_version(path, record.get("format_version"), FORMAT_VERSION)
            return StreamGrid(hop, center)
    raise AVVPError(f"{path} must hold a `hop` > 0 and a `first_center`, in seconds. Restore or correct it.")


def write_stream_grid(stream_dir: Path, grid: StreamGrid) -> None:
    write_json(stream_dir / GRID_FILENAME, {"format_version": FORMAT_VERSION, **asdict(grid)})


@dataclass(frozen=True)
class TimeResampler:
    """Maps a stream's rows to a dataset's segments. A row covers one hop around its center.

    Attributes:
        reduction: How the rows that overlap a segment are combined. `mean` weights them by their overlap.
    """

    source: StreamGrid
    target: Grid
    reduction: Literal["mean", "max"] = "mean"

    @classmethod
    def create(
        cls, source: StreamGrid, target: Grid, reduction: Literal["mean", "max"] = "mean"
    ) -> Self | None:
        """Return the resampler, or None if each row already is one segment."""
        is_aligned = math.isclose(source.hop, target.seconds) and math.isclose(
            source.first_center, target.start + target.seconds / 2
        )
        return None if is_aligned else cls(source, target, reduction)

    def count_segments(self, row_count: int) -> int:
        end_time = self.source.get_end_time(row_count)
        return count_segments(round(end_time - self.target.start, 6), self.target.seconds)

    def resample(self, rows: np.ndarray) -> np.ndarray:
        """Return one row per segment, in linear time. A segment outside the stream takes the nearest row."""
        times = self.target.to_seconds(np.arange(self.count_segments(len(rows)) + 1))
        # Rounding keeps a segment boundary that lies on a row boundary from overlapping the adjacent row.
        edges = np.round((times - self.source.first_center) / self.source.hop + 0.5, 9)
        starts = edges[:-1].clip(0, len(rows) - _MIN_OVERLAP)
        stops = edges[1:].clip(starts + _MIN_OVERLAP, len(rows))
        if rows.dtype == np.uint8:  # Raw frames are selected, because blending them gives no valid image.
            return rows[((starts + stops) / 2).astype(np.int64)]
        first_indices, last_indices = starts.astype(np.int64), np.ceil(stops).astype(np.int64) - 1
        segments = rows[first_indices] if self.reduction == "max" else np.zeros(rows[first_indices].shape)
        for tap in range((last_indices - first_indices).max() + 1):
            indices = first_indices + tap
            values = rows[np.minimum(indices, last_indices)]
            if self.reduction == "max":
                np.maximum(segments, values, out=segments)
                continue
            overlaps = (np.minimum(stops, indices + 1) - np.maximum(starts, indices)).clip(0)
            segments += (overlaps / (stops - starts)).reshape(-1, *[1] * (rows.ndim - 1)) * values
        return segments.astype(rows.dtype)
