"""Decoding a media file once, as a stream."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np

from avvp_zoo.extraction.chunk_layout import ChunkSpec, SoundWindows
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.extraction.timestamps import TimestampNormalizer
from avvp_zoo.extraction.truncation import describe_truncation, get_declared_duration
from avvp_zoo.structures import count_segments
from avvp_zoo.utils.media_container import (
    MediaError,
    allows_timestamp_jumps,
    get_main_video_stream,
    make_damaged_file_error,
    open_container,
)

_MAX_DAMAGED_FRACTION = 0.01
_SILENCE_AMPLITUDE = 1e-3  # -60 dB
_MIN_READ_FRACTION = 0.8
_TRAILING_BYTES = 1 << 13
STREAM_NAMES = {"audio": "sound", "visual": "picture"}
_STREAM_TYPES = {"audio": "audio", "visual": "video"}


def _demux_packets(container: Any) -> Iterator[Any]:
    # After the last packet, PyAV 18 fails to flush any stream that appeared in the middle of the file.
    with suppress(IndexError):
        yield from container.demux()


def _is_silent(path: Path, track: int) -> bool:
    with open_container(path) as container:
        stream = container.streams.audio[track - 1]
        resampler = av.AudioResampler("flt")
        if not stream.codec_context:
            return True
        for packet in container.demux(stream):
            with suppress(av.FFmpegError, ValueError):
                resampled_frames = (
                    resampled for frame in packet.decode() for resampled in resampler.resample(frame)
                )
                if any(
                    np.abs(resampled.to_ndarray()).max() > _SILENCE_AMPLITUDE
                    for resampled in resampled_frames
                ):
                    return False
    return True


@dataclass
class Media:
    """A file with audio, video or both. `seconds` is the header's duration until `decode` measures it."""

    path: Path
    modalities: tuple[str, ...]
    seconds: float
    max_seconds: int
    audio_track: int | None = None  # 1-based; None selects the file's main track
    notes: list[str] = field(default_factory=list)
    segment_seconds: float = 1.0

    @classmethod
    def probe(
        cls, path: Path, max_seconds: int, audio_track: int | None = None, segment_seconds: float = 1.0
    ) -> "Media":
        if any("\ud800" <= character <= "\udfff" for character in str(path.resolve())):
            raise MediaError(f"The path {str(path.resolve())!a} is not UTF-8 text. Rename it.")
        with open_container(path) as container:
            seconds = (container.duration or 0) / av.time_base
            media = cls(path, (), seconds, max_seconds, audio_track, segment_seconds=segment_seconds)
            streams = media._select_streams(container)
            media.modalities = tuple(streams)
            if cause := describe_truncation(path):
                raise make_damaged_file_error(path, cause)
            # The header's duration is the last timestamp minus the first, including any jumps.
            if allows_timestamp_jumps(container) and count_segments(media.seconds) > max_seconds:
                deque(
                    media._iter_packets(container, TimestampNormalizer(streams.values(), allows_jumps=True)),
                    maxlen=0,
                )
        media._check_length(media.seconds)
        return media

    def _select_streams(self, container: Any) -> dict[str, Any]:
        """Return the main stream of each modality that the file has."""
        tracks = container.streams.audio
        audio_stream = container.streams.best("audio")
        if self.audio_track is not None and tracks:
            if not 1 <= self.audio_track <= len(tracks):
                raise MediaError(
                    f"{self.path} has {len(tracks)} audio track(s), so there is no track {self.audio_track}. "
                    f"Set --audio-track to a number from 1 to {len(tracks)}."
                )
            audio_stream = tracks[self.audio_track - 1]
        video_stream = get_main_video_stream(container)
        if audio_stream is None and video_stream is None:
            raise make_damaged_file_error(self.path, "it has no audio or video stream")
        streams = {"audio": audio_stream, "visual": video_stream}
        return {modality: stream for modality, stream in streams.items() if stream is not None}

    def _select_audible_track(self) -> None:
        with open_container(self.path) as container:
            tracks = [stream.index for stream in container.streams.audio]
            main_stream = container.streams.best("audio")
            if len(tracks) < 2 or main_stream is None:
                return
            default_track = tracks.index(main_stream.index) + 1
        candidates = dict.fromkeys([default_track, *range(1, len(tracks) + 1)])
        self.audio_track = next(
            (track for track in candidates if not _is_silent(self.path, track)), default_track
        )
        reason = "" if self.audio_track == default_track else f", since track {default_track} is silent"
        self.notes.append(
            f"Audio track {self.audio_track} of {len(tracks)} was used{reason}; see --audio-track."
        )

    @property
    def segments(self) -> int:
        return count_segments(self.seconds, self.segment_seconds)

    def _check_length(self, seconds: float) -> None:
        if count_segments(seconds) > self.max_seconds:
            raise MediaError(
                f"{self.path} is longer than the limit of {self.max_seconds:,} s. Split it into shorter "
                "files."
            )

    def _iter_packets(self, container: Any, normalizer: TimestampNormalizer) -> Iterator[tuple[Any, float]]:
        """Yield every packet with its stream's previous end time, and finally set `seconds`."""
        declared_duration = get_declared_duration(container)
        byte_offset = 0
        for packet in _demux_packets(container):
            if packet.stream.index in normalizer.stream_indices:
                byte_offset = max(byte_offset, (packet.pos or 0) + packet.size)
            yield packet, normalizer.normalize_packet(packet)
            if normalizer.end_times[packet.stream.index] - normalizer.origin > self.max_seconds:
                self._check_length(normalizer.seconds)
        if (end_time := max(normalizer.end_times.values(), default=0)) < 0.99 * declared_duration - 1:
            raise make_damaged_file_error(
                self.path, f"it ends after {end_time:.1f} of {declared_duration:.1f} s"
            )
        # A single frame may have no duration.
        self.seconds = max(normalizer.seconds, 0.001)
        self._check_length(self.seconds)
        if container.format.name in ("mpegts", "mpeg", "flv"):
            self._check_read_to_end(container, byte_offset)

    def _check_read_to_end(self, container: Any, byte_offset: int) -> None:
        """Reject concatenated recordings whose later recordings use different stream IDs."""
        if byte_offset < _MIN_READ_FRACTION * container.size - _TRAILING_BYTES:
            raise MediaError(
                f"Only the first {self.seconds:.0f} s of {self.path} can be read, because its tracks change "
                "or are damaged after that. If it is joined from different recordings, split it or convert "
                "it to MP4."
            )

    def iter_frames(self, modalities: set[str], threads: int) -> Iterator[tuple[str, Any, float]]:
        """Yield (modality, frame, seconds from the start)."""
        if "audio" in modalities and self.audio_track is None:
            self._select_audible_track()
        with open_container(self.path) as container:
            streams = self._select_streams(container)
            normalizer = TimestampNormalizer(streams.values(), allows_timestamp_jumps(container))
            modality_by_index = {
                streams[modality].index: modality for modality in modalities & streams.keys()
            }
            for modality in modality_by_index.values():
                if (decoder := streams[modality].codec_context) is None:
                    raise MediaError(
                        f"{self.path}: FFmpeg has no decoder for its {_STREAM_TYPES[modality]} stream. "
                        "Convert the file to MP4."
                    )
                decoder.thread_type = "AUTO"
                decoder.thread_count = threads
            packet_count = 0
            damaged_count = 0
            undecoded_modalities = set(modality_by_index.values())
            for packet, previous_end_time in self._iter_packets(container, normalizer):
                # An empty packet with a timestamp repeats a frame. A decoder would treat it as end of stream.
                if packet.stream.index not in modality_by_index or (
                    not packet.size and packet.pts is not None
                ):
                    continue
                modality = modality_by_index[packet.stream.index]
                packet_count += 1
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames = []
                    damaged_count += 1
                for frame in frames:
                    time = (previous_end_time if frame.time is None else frame.time) - normalizer.origin
                    self._check_length(time)
                    undecoded_modalities.discard(modality)
                    yield modality, frame, time
        if undecoded_modalities:
            stream_type = _STREAM_TYPES[min(undecoded_modalities)]
            raise make_damaged_file_error(self.path, f"no frame of its {stream_type} stream can be decoded")
        if damaged_count > max(1, _MAX_DAMAGED_FRACTION * packet_count):
            raise make_damaged_file_error(
                self.path, f"{damaged_count:,} of its {packet_count:,} packets cannot be decoded"
            )
        if damaged_count:
            self.notes.append(f"{damaged_count} damaged packet(s) were skipped.")

    def decode(self, specs: Sequence[ChunkSpec], threads: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (index in `specs`, chunk). The chunks of each spec cover at least all `segments`.

        Args:
            threads: The thread count of FFmpeg's decoders; 0 means one per core.
        """
        samplers = [spec.create_sampler() for spec in specs]
        modalities = ["audio" if isinstance(spec, Sound | SoundWindows) else "visual" for spec in specs]
        try:
            for modality, frame, time in self.iter_frames(set(modalities), threads):
                for index, sampler in enumerate(samplers):
                    if modalities[index] == modality:
                        yield from ((index, chunk) for chunk in sampler.push(frame, time))
            end_time = self.segments * self.segment_seconds
            for index, sampler in enumerate(samplers):
                yield from ((index, chunk) for chunk in sampler.finish(end_time))
        except (av.FFmpegError, ValueError) as error:  # PyAV rejects some formats with a ValueError.
            raise make_damaged_file_error(self.path, f"its frames cannot be converted ({error})") from error
