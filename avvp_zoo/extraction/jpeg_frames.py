"""The frames behind LLP's and VALOR's features, which went through `ffmpeg -r 8` into JPEG files.

That command keeps other frames than those shown at each eighth of a second, gives 82 for a clip of 10 s, and
compresses them hard. Each of these changes the features, so all are reproduced, as FFmpeg 4 and 5 do them.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from avvp_zoo.extraction.sampling import Picture, count_whole_seconds, resize_image, to_upright_rgb

_FRAME_RATE = 8
_CLIP_SECONDS = 10
_CLIP_FRAMES = 82
_BIT_RATE = 200_000  # the command's default


def _to_full_range(frame: av.VideoFrame, width: int, height: int) -> av.VideoFrame:
    """Return a copy in JPEG's full range. FFmpeg >= 7.1 rounds differently, which changes the features."""
    is_full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    converted = frame.reformat(
        width, height, "yuvj420p" if is_full_range else "yuv420p", interpolation="BICUBIC"
    )
    jpeg_frame = av.VideoFrame(width, height, "yuvj420p")
    levels = np.arange(256)
    luma = (levels - 16) * 255 / 219
    chroma = (levels - 128) * 255 / 224 + 128
    for source, plane, full_range_levels in zip(converted.planes, jpeg_frame.planes, (luma, chroma, chroma)):
        table = (levels if is_full_range else full_range_levels).round().clip(0, 255).astype(np.uint8)
        values = np.frombuffer(memoryview(source), np.uint8).reshape(source.height, -1)[:, : source.width]
        plane.update(np.pad(table[values], [(0, 0), (0, plane.line_size - plane.width)]).tobytes())
    return jpeg_frame


@dataclass(frozen=True)
class JPEGFrameSpec(Picture):
    """Takes `len(moments[0])` frames per second, evenly from the first to the last JPEG of each 10 s."""

    def create_sampler(self) -> Any:
        return JPEGSampler(self)


class JPEGSampler:
    def __init__(self, spec: Picture) -> None:
        self.spec = spec
        self._encoder: Any = None
        self._previous_frame: av.VideoFrame | None = None
        self._jpeg_count = 0  # since the start of the file
        self._jpegs: list[bytes] = []  # from the start of this clip on
        self._emitted_seconds = 0

    def _encode_frame(self, frame: av.VideoFrame) -> None:
        if frame.rotation:
            frame = av.VideoFrame.from_ndarray(to_upright_rgb(frame).copy(), "rgb24")
        if self._encoder is None:
            self._encoder = encoder = av.CodecContext.create("mjpeg", "w")
            encoder.width = frame.width
            encoder.height = frame.height
            encoder.pix_fmt = "yuvj420p"
            encoder.time_base = Fraction(1, _FRAME_RATE)
            encoder.framerate = Fraction(_FRAME_RATE)
            encoder.bit_rate = _BIT_RATE
            encoder.thread_count = 1
        size = self._encoder.width, self._encoder.height
        jpeg_frame = _to_full_range(frame, *size)
        jpeg_frame.pts = self._jpeg_count
        jpeg_frame.time_base = Fraction(1, _FRAME_RATE)
        self._jpegs += [bytes(packet) for packet in self._encoder.encode(jpeg_frame)]
        self._jpeg_count += 1

    def _decode_jpeg(self, jpeg: bytes) -> np.ndarray:
        image = np.array(Image.open(io.BytesIO(jpeg)).convert("RGB"))
        if not self.spec.crop:
            return resize_image(image, self.spec.size, self.spec)
        # As in torchvision's Resize and CenterCrop, which round differently from cropping first.
        short_side = round(min(self.spec.size) / self.spec.crop)
        height, width = (short_side * length // min(image.shape[:2]) for length in image.shape[:2])
        crop_height, crop_width = self.spec.size
        top, left = round((height - crop_height) / 2), round((width - crop_width) / 2)
        resized = resize_image(image, (height, width), self.spec)
        return resized[top : top + crop_height, left : left + crop_width]

    def _sample_clip(self, jpegs: list[bytes], seconds: int) -> Iterator[np.ndarray]:
        frames_per_second = len(self.spec.moments[0])
        jpeg_indices = np.linspace(0, len(jpegs) - 1, seconds * frames_per_second).round().astype(int)
        for indices in jpeg_indices.reshape(seconds, frames_per_second):
            black = np.zeros((frames_per_second, *self.spec.size, 3), np.uint8)
            yield np.stack([self._decode_jpeg(jpegs[index]) for index in indices]) if jpegs else black
        self._emitted_seconds += seconds

    def _flush_full_clip(self) -> Iterator[np.ndarray]:
        yield from self._sample_clip(self._jpegs[:_CLIP_FRAMES], _CLIP_SECONDS)
        self._jpegs = self._jpegs[_FRAME_RATE * _CLIP_SECONDS :] or self._jpegs[-1:]

    def push(self, frame: av.VideoFrame, time: float) -> Iterator[np.ndarray]:
        duration = float((frame.duration or 0) * (frame.time_base or 0))
        # The offsets of the frame's start and end from the next JPEG, in JPEG intervals.
        start = time * _FRAME_RATE - self._jpeg_count
        end = (time + duration) * _FRAME_RATE - self._jpeg_count
        repeat_count = 0 if end < -1.1 else round(end) if end > 1.1 else 1
        previous_frame_count = round(start - 0.6) if start > 1.1 else 0
        for index in range(repeat_count):
            self._encode_frame(
                self._previous_frame if index < previous_frame_count and self._previous_frame else frame
            )
            if len(self._jpegs) > _CLIP_FRAMES + _FRAME_RATE:  # So this clip is not the file's last.
                yield from self._flush_full_clip()
        self._previous_frame = frame

    def finish(self, end_time: float) -> Iterator[np.ndarray]:
        seconds = count_whole_seconds(end_time)
        while seconds - self._emitted_seconds > _CLIP_SECONDS:
            yield from self._flush_full_clip()
        if seconds > self._emitted_seconds:
            yield from self._sample_clip(self._jpegs, seconds - self._emitted_seconds)
