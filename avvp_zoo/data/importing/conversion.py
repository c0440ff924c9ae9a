"""Converting one video's array to the axis order and time grid of a stream."""

from dataclasses import dataclass

import numpy as np

from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.data.features.time_grid import StreamGrid
from avvp_zoo.errors import AVVPError

_MAX_DRIFT = 0.25  # in hops, between a row's timestamp and its position on the grid
_MIN_HOP = 1e-3
_VGGISH_HOP = 0.96
_VGGISH_WIDTH = 128


@dataclass(frozen=True)
class ImportOptions:
    """The flags of `avvp import-features`."""

    hop: float | None = None
    first_center: float | None = None
    pattern: str | None = None
    key: str | None = None
    time_axis: int | None = None

    def __post_init__(self) -> None:
        if self.hop is not None and not _MIN_HOP <= self.hop < np.inf:
            raise AVVPError(f"--hop must be at least {_MIN_HOP} seconds, got {self.hop:g}.")
        if self.pattern is not None and self.pattern.count("{name}") != 1:
            raise AVVPError(
                f"--pattern must contain {{name}} once, as in '{{name}}_vggish.npy', got {self.pattern!r}."
            )


def order_axes(array: np.ndarray, time_axis: int | None) -> np.ndarray:
    """Return the array with time first and without spare axes of size 1. Raise unless it holds features."""
    if array.dtype.kind not in "fiub":
        raise BadFileError(f"holds {array.dtype} values, not numbers")
    if array.ndim < 2:
        raise BadFileError(f"has shape {array.shape}, not (time, width)")
    if not np.isfinite(array).all():
        raise BadFileError("holds NaN or infinite values; extract it again or remove it")
    if time_axis is not None:
        if not -array.ndim <= time_axis < array.ndim:
            raise BadFileError(f"has shape {array.shape}, so --time-axis {time_axis} is out of range")
        array = np.moveaxis(array, time_axis, 0)
    if array.dtype == np.uint8 and array.ndim >= 5:  # raw frames
        return array
    for axis in reversed(range(time_axis is not None, array.ndim)):
        if array.shape[axis] == 1 and array.ndim > 2:
            array = array.squeeze(axis)
    return array


def compute_row_centers(timestamps_ms: np.ndarray, row_count: int) -> np.ndarray:
    """Return the center of each row's window in seconds, from video_features' timestamps.

    Each timestamp is the end of a window, and the first window starts at 0. A single frame's has no length.
    """
    is_increasing = np.isfinite(timestamps_ms).all() and (np.diff(timestamps_ms.ravel()) > 0).all()
    if timestamps_ms.shape != (row_count,) or not is_increasing:
        raise BadFileError(
            f"has {row_count:,} rows, but its timestamps_ms are not {row_count:,} increasing times; check "
            "--time-axis, or remove the timestamps and pass --hop"
        )
    return (timestamps_ms - timestamps_ms[0] / 2) / 1000


def infer_grid(array: np.ndarray, key: str | None, centers: np.ndarray | None) -> StreamGrid | None:
    """Return the grid that a video's timestamps or its extractor imply, if any."""
    if centers is not None and len(centers) > 1:
        hop = (centers[-1] - centers[0]) / (len(centers) - 1)
        return StreamGrid(round(float(hop), 9), round(float(centers[0]), 9))
    if key == "vggish" and array.shape[1:] == (_VGGISH_WIDTH,):
        return StreamGrid(_VGGISH_HOP, _VGGISH_HOP / 2)
    return None


def override_grid(grid: StreamGrid, options: ImportOptions) -> StreamGrid:
    """Apply `--hop` and `--first-center`. Another hop invalidates the center of `grid`."""
    if options.hop is not None and not np.isclose(options.hop, grid.hop, rtol=1e-6):
        grid = StreamGrid(options.hop, options.hop / 2)
    return grid if options.first_center is None else StreamGrid(grid.hop, options.first_center)


def is_on_grid(centers: np.ndarray, grid: StreamGrid) -> bool:
    drift = centers - grid.first_center - grid.hop * np.arange(len(centers))
    return bool(np.abs(drift).max() <= _MAX_DRIFT * grid.hop)


def resample_rows(array: np.ndarray, centers: np.ndarray, grid: StreamGrid) -> np.ndarray:
    """Average the rows that are centered in each cell of `grid`. An empty cell takes the nearest row."""
    positions = (centers - grid.first_center) / grid.hop
    cells = np.floor(positions + 0.5 + 1e-6).clip(0).astype(int)
    nearest_indices = np.interp(np.arange(cells[-1] + 1), positions, np.arange(len(array))).round()
    resampled = array[nearest_indices.astype(int)].astype(np.float32)
    occupied_cells, starts, counts = np.unique(cells, return_index=True, return_counts=True)
    resampled[occupied_cells] = (np.add.reduceat(array, starts, dtype=np.float64).T / counts).T
    return resampled
