"""Linear maps from stored feature rows to segments. The public function names are part of cache keys."""

from functools import cache
from typing import NamedTuple

import numpy as np


@cache
def _build_pooling_matrix(row_count: int, segment_count: int) -> np.ndarray:
    """Return the (segment_count, row_count) weights of adaptive average pooling."""
    segment = np.arange(segment_count)[:, None]
    row = np.arange(row_count)
    is_in_window = (row >= segment * row_count // segment_count) & (
        row < -(-(segment + 1) * row_count // segment_count)
    )
    return (is_in_window / is_in_window.sum(1, keepdims=True)).astype(np.float32)


def pool_to_length(array: np.ndarray, length: float) -> np.ndarray:
    return _build_pooling_matrix(len(array), int(length)) @ array


def group_eight_frames(array: np.ndarray, length: float) -> np.ndarray:
    return array.reshape(-1, 8, array.shape[-1])


def pool_feature_map(array: np.ndarray, length: float) -> np.ndarray:
    """Average (T, H, W, D) maps over space."""
    return array.mean((1, 2))


@cache
def _build_bicubic_matrix(row_count: int, size: int) -> np.ndarray:
    """Return the (size, row_count) weights of torch's bicubic resize (Keys' kernel, a = -0.75)."""
    position = (np.arange(size) + 0.5) * row_count / size - 0.5
    taps = np.floor(position)[:, None] + np.arange(-1, 3)
    distance = np.abs(position[:, None] - taps)
    a = -0.75
    weights = np.where(
        distance <= 1,
        ((a + 2) * distance - (a + 3)) * distance**2 + 1,
        a * (((distance - 5) * distance + 8) * distance - 4),
    )
    matrix = np.zeros((size, row_count))
    np.add.at(matrix, (np.arange(size)[:, None], taps.clip(0, row_count - 1).astype(int)), weights)
    return matrix


@cache
def _build_token_map_matrix(segment_count: int) -> np.ndarray:
    return np.tile(
        _build_pooling_matrix(1024, segment_count) @ _build_bicubic_matrix(32, 1024) / 2, 2
    ).astype(np.float32)


def pool_clap_token_map(array: np.ndarray, length: float) -> np.ndarray:
    """Turn CLAP's (2 bands × 32 steps, D) map into (length, D), as VALOR does.

    VALOR resizes time to 1024, projects, averages the bands and pools. Each step is linear, so this one
    matrix followed by the projection gives the same result.
    """
    return _build_token_map_matrix(int(length)) @ array


class TokenMapWindows(NamedTuple):
    """VALOR's resizing and pooling, split into the window that each of ten seconds reads."""

    steps: np.ndarray  # (10, W), the map's steps that the second reads
    resize: np.ndarray  # (10, P, W), from those to its points among the 1,024
    pool: np.ndarray  # (10, P), the pooling weights of those points


@cache
def compute_token_map_windows() -> TokenMapWindows:
    def find_windows(is_used: np.ndarray) -> np.ndarray:
        size = is_used.sum(1).max()
        return is_used.argmax(1).clip(max=is_used.shape[1] - size)[:, None] + np.arange(size)

    pool = _build_pooling_matrix(1024, 10)
    resize = _build_bicubic_matrix(32, 1024).astype(np.float32)
    points = find_windows(pool > 0)
    steps = find_windows(pool @ np.abs(resize) > 0)
    return TokenMapWindows(
        steps, resize[points[:, :, None], steps[:, None]], np.take_along_axis(pool, points, 1)
    )


def window_clap_token_map(array: np.ndarray, length: float) -> np.ndarray:
    """Turn CLAP's map into (10, 2 bands × W steps, D), for an encoder that is not linear before it pools."""
    steps = compute_token_map_windows().steps
    return array[np.concatenate([steps, 32 + steps], 1)]
