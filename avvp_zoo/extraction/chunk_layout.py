"""How a file is cut into an extractor's chunks, for segments of any length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import av
import numpy as np

from avvp_zoo.extraction.sampling import Picture, Sound

_TOLERANCE = 1e-6


@dataclass(frozen=True)
class SoundWindows:
    """Chunks of `window_seconds` of mono samples. Chunk i is centered at `(i + 0.5) * hop` seconds."""

    rate: int
    window_seconds: float
    hop: float

    def create_sampler(self) -> "WindowSampler":
        return WindowSampler(self)


@dataclass(frozen=True)
class ScaledPicture:
    """The chunks of `picture`, with its `moments` as fractions of a segment."""

    picture: Picture
    segment_seconds: float

    def create_sampler(self) -> "ScaledFrameSampler":
        return ScaledFrameSampler(self)


type ChunkSpec = Sound | SoundWindows | Picture | ScaledPicture


class ChunkLayout(NamedTuple):
    """An extractor's input and output: each chunk of `spec` gives `row_count` rows, `hop` seconds apart."""

    spec: ChunkSpec
    row_count: int = 1
    hop: float = 1.0

    @property
    def chunk_seconds(self) -> float:
        return self.row_count * self.hop


def divide_segment(segment_seconds: float, max_seconds: float) -> float:
    """Return the longest hop of at most `max_seconds` that divides a segment evenly."""
    return segment_seconds / math.ceil(segment_seconds / max_seconds - _TOLERANCE)


def choose_row_rate(segment_seconds: float, rates: Sequence[int]) -> int:
    """Return the first of `rates`, in rows per second, whose rows divide a segment evenly, else the last."""
    row_counts = {rate: rate * segment_seconds for rate in rates}
    return next(
        (rate for rate, count in row_counts.items() if abs(count - round(count)) < _TOLERANCE), rates[-1]
    )


class WindowSampler:
    """Cuts windows from the stream of whole seconds. Samples outside the file are silence."""

    def __init__(self, spec: SoundWindows) -> None:
        self.spec = spec
        self._source = Sound(spec.rate).create_sampler()
        self._window_size = round(spec.window_seconds * spec.rate)
        self._window_count = 0
        self._first_sample = self._get_window_start()  # the index of `_samples[0]` in the file
        self._samples = np.zeros(max(0, -self._first_sample), np.float32)

    def _get_window_start(self) -> int:
        # Computed from the index, so that rounding does not accumulate.
        center = (self._window_count + 0.5) * self.spec.hop
        return round((center - self.spec.window_seconds / 2) * self.spec.rate)

    def _cut_windows(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        for block in blocks:
            self._samples = np.concatenate([self._samples, block])
            while True:
                start = self._get_window_start() - self._first_sample
                if start + self._window_size > len(self._samples):
                    break
                self._samples = self._samples[start:]
                self._first_sample += start
                self._window_count += 1
                yield self._samples[: self._window_size]

    def push(self, frame: av.AudioFrame, time: float) -> Iterator[np.ndarray]:
        return self._cut_windows(self._source.push(frame, time))

    def finish(self, end_time: float) -> Iterator[np.ndarray]:
        required_count = math.ceil(end_time / self.spec.hop - _TOLERANCE)
        for window in self._cut_windows(self._source.finish(end_time + self.spec.window_seconds + 1)):
            if self._window_count > required_count:
                return
            yield window


class ScaledFrameSampler:
    def __init__(self, spec: ScaledPicture) -> None:
        self._source = spec.picture.create_sampler()
        self._segment_seconds = spec.segment_seconds

    def push(self, frame: av.VideoFrame, time: float) -> Iterator[np.ndarray]:
        return self._source.push(frame, time / self._segment_seconds)

    def finish(self, end_time: float) -> Iterator[np.ndarray]:
        return self._source.finish(end_time / self._segment_seconds)
