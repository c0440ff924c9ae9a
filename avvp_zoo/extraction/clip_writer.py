"""Cutting clips from a media file, with the same timestamps as feature extraction."""

import heapq
import math
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.utils.media_container import (
    MediaError,
    create_container,
    get_main_video_stream,
    make_damaged_file_error,
    open_container,
)

_SAMPLE_RATE = 48_000
_TIME_BASE = Fraction(1, 1000)
_MIN_FRAME_RATE = 10  # Frames keep their timestamps, so the rate only sets the last frame's duration.
# An H.264 encoder buffers dozens of frames. With three, a class's events of all modalities take one pass.
_MAX_OPEN_PIXELS = 3 * 1920 * 1088
_MAX_OPEN_WRITERS = 32


def _add_video_stream(container: Any, path: Path) -> Any:
    """Add an H.264 stream with the size, sample aspect ratio and rotation of the video stream in `path`."""
    with open_container(path) as source:
        source_stream = get_main_video_stream(source)
        frame_rate = max(source_stream.guessed_rate or 0, _MIN_FRAME_RATE)
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast"})
        if source_stream.sample_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = source_stream.sample_aspect_ratio
        if (frame := next(source.decode(source_stream), None)) is None:
            raise make_damaged_file_error(path, "no frame of its video stream can be decoded")
    stream.codec_context.time_base = _TIME_BASE
    stream.codec_context.width = frame.width + frame.width % 2
    stream.codec_context.height = frame.height + frame.height % 2
    if frame.rotation:
        stream.set_display_rotation(frame.rotation)
    return stream


class _ClipWriter(ExitStack):
    """Writes one clip atomically: the file appears on `finalize`, and never after an error."""

    def __init__(self, media: Media, output_path: Path, start: float, stop: float) -> None:
        super().__init__()
        self.start = start
        self.stop = stop
        self._last_pts = -1
        with ExitStack() as stack:
            self._container = stack.enter_context(create_container(output_path))
            if "visual" in media.modalities:
                self._video_stream = _add_video_stream(self._container, media.path)
            if "audio" in media.modalities:
                # PyAV 19's AAC encoder hangs on some waveforms.
                codec = "libmp3lame" if "visual" in media.modalities else "pcm_s16le"
                self._audio_stream: Any = self._container.add_stream(codec, _SAMPLE_RATE, layout="mono")
            self.push(stack.pop_all())

    def _encode_frame(self, frame: av.VideoFrame, time: float) -> None:
        if (pts := round((time - self.start) / _TIME_BASE)) > self._last_pts:
            frame.pts = self._last_pts = pts
            frame.time_base = _TIME_BASE
            frame.pict_type = av.video.frame.PictureType.NONE
            self._container.mux(self._video_stream.encode(frame))

    def write_frame(self, frame: av.VideoFrame, start_time: float, end_time: float) -> None:
        if start_time >= self.stop or end_time <= self.start:
            return
        self._encode_frame(frame, max(start_time, self.start))
        # Repeat a long-lasting frame, so that the video stream reaches the end of the clip.
        if end_time >= self.stop > start_time + 2 / _MIN_FRAME_RATE:
            self._encode_frame(frame, self.stop - 1 / _MIN_FRAME_RATE)

    def write_samples(self, samples: np.ndarray, second: int) -> None:
        start_index = round(max(self.start - second, 0) * _SAMPLE_RATE)
        stop_index = round(min(self.stop - second, 1) * _SAMPLE_RATE)
        if start_index < stop_index:
            frame = av.AudioFrame.from_ndarray(samples[None, start_index:stop_index].copy(), "flt", "mono")
            frame.sample_rate = _SAMPLE_RATE
            frame.pts = round((second - self.start) * _SAMPLE_RATE) + start_index
            frame.time_base = Fraction(1, _SAMPLE_RATE)
            self._container.mux(self._audio_stream.encode(frame))

    def finalize(self) -> None:
        for stream in self._container.streams:
            self._container.mux(stream.encode())  # type: ignore[attr-defined]
        self.close()
        vars(self).pop("_video_stream", None)  # An encoder buffers many frames.
        del self._container


def _iter_frame_intervals(media: Media) -> Generator[tuple[av.VideoFrame, float, float]]:
    """Yield each frame with the start and end time of its display."""
    previous_frame = None
    start_time = 0.0
    for _, frame, time in media.iter_frames({"visual"}, threads=0):
        if previous_frame is not None:
            yield previous_frame, start_time, time
            start_time = time
        previous_frame = frame
    if previous_frame is not None:
        yield previous_frame, start_time, math.inf


def _stream_clips(media: Media, spans: Mapping[Path, tuple[float, float]], cleanup: ExitStack) -> None:
    """Write the clips in one pass. A writer is open only during its span, so there may be any number."""
    pending_paths = deque(sorted(spans, key=lambda output_path: spans[output_path]))
    writers = list[_ClipWriter]()
    # The streams are read separately, since the video decoder can lag far behind at low frame rates.
    frame_intervals = cleanup.enter_context(closing(_iter_frame_intervals(media)))
    frame_interval = next(frame_intervals) if "visual" in media.modalities else None
    for second, (_, samples) in enumerate(media.decode([Sound(_SAMPLE_RATE)])):
        while pending_paths and spans[pending_paths[0]][0] < second + 1:
            output_path = pending_paths.popleft()
            writers.append(cleanup.enter_context(_ClipWriter(media, output_path, *spans[output_path])))
        while frame_interval is not None:
            for writer in writers:
                writer.write_frame(*frame_interval)
            if frame_interval[2] >= second + 1:
                break
            frame_interval = next(frame_intervals)
        for writer in writers:
            if "audio" in media.modalities:
                writer.write_samples(samples, second)
            if writer.stop <= second + 1:
                writer.finalize()
        writers = [writer for writer in writers if writer.stop > second + 1]
        if not (pending_paths or writers):
            return
    for writer in writers:  # These clips extend into the file's last fraction of a second.
        writer.finalize()


def _count_max_writers(media: Media) -> int:
    if "visual" not in media.modalities:
        return _MAX_OPEN_WRITERS
    with open_container(media.path) as source:
        codec = get_main_video_stream(source).codec_context
        pixel_count = codec.width * codec.height if codec else 0
    return min(max(_MAX_OPEN_PIXELS // max(pixel_count, 1), 1), _MAX_OPEN_WRITERS)


def _split_into_passes(
    spans: Mapping[Path, tuple[float, float]], max_writers: int
) -> list[dict[Path, tuple[float, float]]]:
    """Split `spans` into the fewest groups in which at most `max_writers` spans touch any one second."""
    passes = list[dict[Path, tuple[float, float]]]()
    busy_slots = list[tuple[int, int]]()  # a heap of (end second, slot); each pass has `max_writers` slots
    free_slots = list[int]()  # a heap
    for path, (start, stop) in sorted(spans.items(), key=lambda item: item[1]):
        while busy_slots and busy_slots[0][0] <= start:
            heapq.heappush(free_slots, heapq.heappop(busy_slots)[1])
        slot = heapq.heappop(free_slots) if free_slots else len(busy_slots)
        heapq.heappush(busy_slots, (math.ceil(stop), slot))
        if slot // max_writers == len(passes):
            passes.append({})
        passes[slot // max_writers][path] = start, stop
    return passes


def write_clips(media: Media, spans: Mapping[Path, tuple[float, float]]) -> None:
    """Write each (start, stop) of `spans` to its path, as MP4, or as WAV if `media` has no video stream."""
    try:
        for pass_spans in _split_into_passes(spans, _count_max_writers(media)):
            with ExitStack() as cleanup:
                _stream_clips(media, pass_spans, cleanup)
    except (av.FFmpegError, ValueError) as error:  # PyAV rejects some formats with a ValueError.
        raise MediaError(f"Cannot cut clips from {media.path}: {error}. Convert it to MP4.") from error
