"""Splitting decoded streams into the chunks that extractors read. Timestamps start at 0 with the file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import av
import numpy as np
import torch
from torch.nn import functional as F

# Containers round their timestamps. A jump larger than this is a real gap in the audio.
_JITTER_SECONDS = 0.05
_PHASE_CANCELLATION_RATIO = 0.05  # Below this fraction of the in-phase power, the channels cancel out.


def count_whole_seconds(end_time: float) -> int:
    """Return the number of seconds that cover `end_time`, ignoring its rounding error."""
    return math.ceil(end_time - 1e-6)


@dataclass(frozen=True)
class Sound:
    """Chunks of mono float32 samples, (seconds × rate,)."""

    rate: int
    seconds: int = 1

    def create_sampler(self) -> "AudioSampler":
        return AudioSampler(self)


@dataclass(frozen=True)
class Picture:
    """One chunk of upright RGB bytes per second, (frames, height, width, 3).

    Args:
        moments: The sampling offsets within a second, from 0 to 1. Second t uses row t modulo their number.
            With segments of another length, they are fractions of a segment.
        crop: The side of a center crop, as a fraction of the shorter side. None resizes the full frame.
    """

    size: tuple[int, int]
    moments: Sequence[Sequence[float]]
    interpolation: str = "bilinear"
    antialias: bool = True
    crop: float | None = None
    seconds: ClassVar[int] = 1

    def create_sampler(self) -> "FrameSampler":
        return FrameSampler(self)


def compute_frame_offsets(frame_count: int) -> list[list[float]]:
    """Return the centers of `frame_count` equal intervals of a second, as `Picture.moments`."""
    return [[(index + 0.5) / frame_count for index in range(frame_count)]]


def to_upright_rgb(frame: av.VideoFrame) -> np.ndarray:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def resize_image(image: np.ndarray, size: tuple[int, int], spec: Picture) -> np.ndarray:
    """Resize (height, width, 3) bytes to `size`, with the interpolation that `spec` names."""
    # This matches Pillow, which the models were trained with. FFmpeg's scaler changes CLIP's output by 2%.
    batch = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(batch, size, mode=spec.interpolation, antialias=spec.antialias)
    return resized[0].permute(1, 2, 0).numpy()


def _compute_downmixes(samples: np.ndarray) -> np.ndarray:
    """Return the mean of (samples, channels), and their mean once each is in phase with the first."""
    mean = samples.mean(1)
    if samples.shape[1] == 1:
        return np.stack([mean, mean])
    loudest = samples[:, np.square(samples).sum(0).argmax()]
    signs = np.where(np.einsum("sc,s->c", samples, loudest) < 0, np.float32(-1), np.float32(1))
    return np.stack([mean, mean if (signs > 0).all() else (samples * (signs * signs[0])).mean(1)])


class AudioSampler:
    """Averages the channels and resamples. Where the file has no audio, it inserts silence."""

    def __init__(self, spec: Sound) -> None:
        self.spec = spec
        self._buffer = np.zeros((2, spec.seconds * spec.rate), np.float32)  # both downmixes
        self._sample_count = 0  # since the start of the file
        self._resampler: av.AudioResampler | None = None
        self._format: tuple[str, str, int] | None = None
        self._end_time = 0.0

    def _to_mono(self) -> np.ndarray:
        """Return the chunk in mono. In a second where the channels cancel out, one of them is inverted."""
        by_second = np.nan_to_num(self._buffer, posinf=0, neginf=0).reshape(2, self.spec.seconds, -1)
        power = np.square(by_second).sum(2, keepdims=True)
        return np.where(power[0] < _PHASE_CANCELLATION_RATIO * power[1], by_second[1], by_second[0]).ravel()

    def _append_samples(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        size = self._buffer.shape[1]
        while samples.shape[1]:
            start = self._sample_count % size
            block = samples[:, : size - start]
            samples = samples[:, size - start :]
            self._buffer[:, start : start + block.shape[1]] = block
            self._sample_count += block.shape[1]
            if self._sample_count % size == 0:
                yield self._to_mono()

    def _append_silence(self, end_time: float) -> Iterator[np.ndarray]:
        missing_count = max(0, round(end_time * self.spec.rate) - self._sample_count)
        return self._append_samples(np.broadcast_to(np.float32(0), (2, missing_count)))

    def _resample_frame(self, frame: av.AudioFrame | None) -> Iterator[np.ndarray]:
        """Resample a frame and yield any chunks that it completes. None drains the resampler."""
        if self._resampler is None:
            return
        for resampled in self._resampler.resample(frame):
            yield from self._append_samples(
                _compute_downmixes(resampled.to_ndarray().reshape(resampled.samples, -1))
            )

    def push(self, frame: av.AudioFrame, time: float) -> Iterator[np.ndarray]:
        if time < self._end_time - _JITTER_SECONDS:
            return
        audio_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if audio_format != self._format or time > self._end_time + _JITTER_SECONDS:
            yield from self._resample_frame(None)
            yield from self._append_silence(time)
            self._resampler = av.AudioResampler("flt", frame.layout, self.spec.rate)
            self._format = audio_format
            self._end_time = time
        self._end_time += frame.samples / frame.sample_rate
        yield from self._resample_frame(frame)

    def finish(self, end_time: float) -> Iterator[np.ndarray]:
        yield from self._resample_frame(None)
        seconds = count_whole_seconds(end_time)
        yield from self._append_silence(seconds + -seconds % self.spec.seconds)


class FrameSampler:
    """Samples the frame that a player displays at each offset, whatever the frame rate.

    That is black in the seconds before the video stream starts, and its last frame after it ends.
    """

    def __init__(self, spec: Picture) -> None:
        self.spec = spec
        self._second_index = 0
        self._clip = list[Any]()
        self._current_frame: av.VideoFrame | None = None
        self._captured_frame: Any = None

    def _capture_frame(self, frame: av.VideoFrame | None) -> Any:
        """Return the representation of a frame that is buffered until its second ends."""
        return self._resize_frame(frame)

    def _build_chunk(self, clip: list[Any]) -> np.ndarray:
        return np.stack(clip)

    def _resize_frame(self, frame: av.VideoFrame | None) -> np.ndarray:
        spec = self.spec
        if frame is None:
            return np.zeros((*spec.size, 3), np.uint8)
        image = to_upright_rgb(frame)
        if spec.crop:
            side = max(1, round(spec.crop * min(image.shape[:2])))
            top, left = ((length - side) // 2 for length in image.shape[:2])
            image = image[top : top + side, left : left + side]
        return resize_image(image.copy(), spec.size, spec)

    def _sample_until(self, time: float) -> Iterator[np.ndarray]:
        while True:
            moments = self.spec.moments[self._second_index % len(self.spec.moments)]
            if self._second_index + moments[len(self._clip)] >= time - 1e-6:
                return
            if self._captured_frame is None:  # Most frames are never sampled, so conversion is lazy.
                self._captured_frame = self._capture_frame(self._current_frame)
            self._clip.append(self._captured_frame)
            if len(self._clip) == len(moments):
                yield self._build_chunk(self._clip)
                self._second_index += 1
                self._clip = []

    def push(self, frame: av.VideoFrame, time: float) -> Iterator[np.ndarray]:
        yield from self._sample_until(time // 1 if self._current_frame is None else time)
        self._current_frame = frame
        self._captured_frame = None

    def finish(self, end_time: float) -> Iterator[np.ndarray]:
        return self._sample_until(count_whole_seconds(end_time))
