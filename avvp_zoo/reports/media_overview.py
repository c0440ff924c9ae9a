"""Finding a dataset video's media file, and reducing it to a few frames and a waveform envelope."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image

from avvp_zoo.data import Dataset
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.naming import find_videos, read_extracted_videos
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.media_container import get_main_video_stream, make_damaged_file_error, open_container
from avvp_zoo.utils.paths import normalize_file_name

_SAMPLE_RATE = 16_000
_ENVELOPE_BINS = 1000
_MAX_FRAME_PIXELS = 480  # on the longer side
_LENGTH_TOLERANCE_SECONDS = 1.0


class MediaIndex:
    """Finds a video among `paths` by the content that `avvp extract` recorded, or else by its name."""

    def __init__(self, paths: Sequence[Path], dataset: Dataset) -> None:
        if missing_paths := [str(path) for path in paths if not path.exists()]:
            raise AVVPError(f"--media {format_truncated_list(missing_paths)} does not exist. Check the path.")
        self._dataset = dataset
        self._records = read_extracted_videos(dataset.features_dir or dataset.root)
        self._files_by_size = defaultdict[int | None, list[Path]](list)
        self._files_by_name = defaultdict[str, list[Path]](list)
        for path in filter(Path.is_file, find_videos(paths)):
            self._files_by_size[path.stat().st_size].append(path)
            components = [*path.absolute().parts[1:-1], path.stem]
            for start in range(len(components)):  # A video's name may include directories.
                self._files_by_name[normalize_file_name("/".join(components[start:]))].append(path)

    def find_file(self, name: str) -> Path | None:
        stem = self._dataset.stem(name)
        if record := self._records.get(stem):
            same_size_files = self._files_by_size.get(record.size, [])
            if path := next(filter(record.matches_file, same_size_files), None):
                return path
        candidates = (self._files_by_name.get(normalize_file_name(key)) for key in (name, stem))
        if (files := next(filter(None, candidates), None)) is None:
            return None
        if len(files) > 1:
            raise AVVPError(
                f"Both {files[0]} and {files[1]} could be the video {name!r}. Pass only one to --media."
            )
        if record:
            logger.warning(
                f"{files[0]} is not the file that the features of {name!r} were extracted from. Check that "
                "it holds the same recording."
            )
        return files[0]


@dataclass(frozen=True)
class MediaOverview:
    """The part of a media file that a figure shows.

    Attributes:
        frames: The RGB frames at the centres of equal intervals. Those after the file's end are left out.
        frame_count: The number of those intervals.
        envelope: (2, N) The lowest and the highest sample in N equal intervals, or None without audio.
        seconds: The time at which the file ends, or infinity if that is after the figure's end.
    """

    frames: list[np.ndarray]
    frame_count: int
    envelope: np.ndarray | None
    seconds: float


class _EnvelopeSampler:
    def __init__(self, seconds: float) -> None:
        self.envelope = np.zeros((2, _ENVELOPE_BINS), np.float32)
        self._seconds = seconds
        self._sampler = Sound(_SAMPLE_RATE).create_sampler()
        self._sample_count = 0

    def _add_chunks(self, chunks: Iterable[np.ndarray]) -> None:
        for samples in chunks:
            times = (self._sample_count + np.arange(len(samples))) / _SAMPLE_RATE
            self._sample_count += len(samples)
            bins = (times[times < self._seconds] / self._seconds * _ENVELOPE_BINS).astype(int)
            np.minimum.at(self.envelope[0], bins, samples[: len(bins)])
            np.maximum.at(self.envelope[1], bins, samples[: len(bins)])

    def push(self, frame: av.AudioFrame, time: float) -> None:
        self._add_chunks(self._sampler.push(frame, time))

    def finish(self, end_time: float) -> None:
        self._add_chunks(self._sampler.finish(min(end_time, self._seconds)))


def _make_thumbnail(frame: av.VideoFrame, pixel_aspect: float) -> np.ndarray:
    """Return a small, upright RGB image with square pixels."""
    size = np.array([frame.width * pixel_aspect, frame.height])
    width, height = np.ceil(size * min(1, _MAX_FRAME_PIXELS / size.max())).astype(int).tolist()
    image = frame.to_image().resize((width, height), Image.Resampling.LANCZOS)
    return np.rot90(np.asarray(image), round(frame.rotation / 90))


def read_media_overview(path: Path, seconds: float, frame_count: int) -> MediaOverview:
    """Decode the first `seconds` of a file as a stream, so that memory does not grow with its length."""
    media = Media.probe(path, max_seconds=sys.maxsize)
    with open_container(path) as container:
        stream = get_main_video_stream(container)
        pixel_aspect = float((stream and stream.sample_aspect_ratio) or 1)
    frame_times = (np.arange(frame_count) + 0.5) * seconds / frame_count
    frames = list[np.ndarray]()
    displayed_frame = None
    audio_sampler = _EnvelopeSampler(seconds)

    def capture_frames_until(time: float) -> None:
        if displayed_frame is not None and (count := frame_times.searchsorted(time) - len(frames)) > 0:
            frames.extend([_make_thumbnail(displayed_frame, pixel_aspect)] * int(count))

    unfinished_modalities = set(media.modalities)
    try:
        for modality, frame, time in media.iter_frames(set(media.modalities), threads=0):
            if modality == "visual":
                capture_frames_until(time)
                displayed_frame = frame
            elif time < seconds:
                audio_sampler.push(frame, time)
            if time > seconds + _LENGTH_TOLERANCE_SECONDS:
                unfinished_modalities.discard(modality)
            if not unfinished_modalities:
                break
        end_time = media.seconds if unfinished_modalities else np.inf
        capture_frames_until(end_time)
        audio_sampler.finish(end_time)
    except (av.FFmpegError, ValueError) as error:  # PyAV rejects some formats with a ValueError.
        raise make_damaged_file_error(path, f"its frames cannot be converted ({error})") from error
    if abs(end_time - seconds) > _LENGTH_TOLERANCE_SECONDS:
        logger.warning(
            f"{path} lasts {media.seconds:.1f} s, but its features cover {seconds:.1f} s. The figure aligns "
            "their starts. Check that this is the clip that the features were extracted from."
        )
    envelope = audio_sampler.envelope if "audio" in media.modalities else None
    return MediaOverview(frames, frame_count, envelope, end_time)
