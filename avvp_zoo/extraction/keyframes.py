"""Selecting one keyframe per second, and detecting keyframes that need no new embedding."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from avvp_zoo.extraction.sampling import FrameSampler, Picture

_THUMBNAIL_SIZE = 32  # cells per side
_NOISE_THRESHOLD = 12  # A cell has changed if one of its channels differs by more than this, out of 255.
_MIN_CHANGED_CELLS = 5  # about the area of one of a vision transformer's 196 patches
_BACKGROUND_SECONDS = 3


@dataclass(frozen=True)
class KeyframePicture(Picture):
    """One keyframe per second, of shape (1, height, width, 3), selected among the frames at `moments`.

    The keyframe is the middle frame, unless another is over twice as far from the background (the median of
    the last three seconds), which retains brief events. If the keyframe barely differs from the previous
    output, that output is repeated and needs no new embedding.
    """

    def create_sampler(self) -> "KeyframeSampler":
        return KeyframeSampler(self)


class _FrameThumbnail(NamedTuple):
    frame: av.VideoFrame | None
    thumbnail: np.ndarray


def _count_changed_cells(first: np.ndarray, second: np.ndarray) -> int:
    return int((np.abs(first - second).max(-1) > _NOISE_THRESHOLD).sum())


class KeyframeSampler(FrameSampler):
    def __init__(self, spec: Picture) -> None:
        super().__init__(spec)
        self._scaler = VideoReformatter()
        self._recent_thumbnails = deque[np.ndarray](maxlen=_BACKGROUND_SECONDS * len(spec.moments[0]))
        self._last_output: tuple[np.ndarray, np.ndarray] | None = None  # a thumbnail and its chunk

    def _capture_frame(self, frame: av.VideoFrame | None) -> _FrameThumbnail:
        if frame is None:
            return _FrameThumbnail(None, np.zeros((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 3), np.int16))
        thumbnail = self._scaler.reformat(
            frame, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, "rgb24", interpolation="AREA"
        )
        return _FrameThumbnail(frame, thumbnail.to_ndarray().astype(np.int16))

    def _select_keyframe(self, clip: list[_FrameThumbnail]) -> _FrameThumbnail:
        self._recent_thumbnails.extend(candidate.thumbnail for candidate in clip)
        background = np.median(self._recent_thumbnails, axis=0)
        distances = [_count_changed_cells(candidate.thumbnail, background) for candidate in clip]
        middle = len(clip) // 2
        has_outlier = max(distances) >= 2 * distances[middle] + _MIN_CHANGED_CELLS
        return clip[np.argmax(distances) if has_outlier else middle]

    def _build_chunk(self, clip: list[_FrameThumbnail]) -> np.ndarray:
        frame, thumbnail = self._select_keyframe(clip)
        if (
            self._last_output is None
            or _count_changed_cells(thumbnail, self._last_output[0]) >= _MIN_CHANGED_CELLS
        ):
            self._last_output = thumbnail, self._resize_frame(frame)[None]
        return self._last_output[1]
