"""A buffer for one extractor's features of one video."""

import os
import weakref
from tempfile import SpooledTemporaryFile

import numpy as np

_MAX_IN_MEMORY_BYTES = 8 << 20


class FeatureBuffer:
    """An append-only array that spills to disk when it is large. Half an hour of raw frames is 4 GB."""

    shape: tuple[int, ...]  # of one row
    dtype: np.dtype

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, features: np.ndarray) -> None:
        self.shape = features.shape[1:]
        self.dtype = features.dtype
        self._file.seek(0, os.SEEK_END)
        self._file.write(features.tobytes())

    def repeat_last_rows(self, count: int) -> None:
        """Append a copy of the last `count` rows."""
        self.append(self.read(self.row_count - count, self.row_count))

    @property
    def row_count(self) -> int:
        return self._file.seek(0, os.SEEK_END) // self.row_bytes

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def __getitem__(self, segments: slice) -> np.ndarray:
        return self.read(segments.start, segments.stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        features = np.empty((stop - start, *self.shape), self.dtype)
        self._file.seek(start * self.row_bytes)
        bytes_read = self._file.readinto(features.data)
        assert bytes_read == features.nbytes, "The extractor gave fewer rows than segments."
        return features
