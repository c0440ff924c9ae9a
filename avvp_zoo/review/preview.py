"""Transcoding a file that browsers cannot play into a small WebM preview."""

from fractions import Fraction
from pathlib import Path

import av

from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets
from avvp_zoo.utils.media_container import MediaError, create_container, open_container

_MP4_CODECS = {"h264", "vp9", "av1", "aac", "mp3", "opus", "flac"}
# The codecs that Chromium, Firefox and Safari all play, by file suffix.
_PLAYABLE_CODECS = {
    **dict.fromkeys([".mp4", ".m4v", ".m4a", ".mov"], _MP4_CODECS),
    ".webm": {"vp8", "vp9", "av1", "opus", "vorbis"},
    ".wav": {"pcm_s16le", "pcm_s24le", "pcm_f32le", "pcm_u8"},
    ".mp3": {"mp3"},
    ".flac": {"flac"},
}
_PLAYABLE_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
_SAMPLE_RATE = 48_000
_FRAME_RATE = 5
_MAX_SIDE = 480


def is_browser_playable(path: Path) -> bool:
    """Return whether browsers can play the file. They cannot select one of several audio tracks."""
    with open_container(path) as container:
        cover_art = av.stream.Disposition.attached_pic
        video_streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        decoders = [stream.codec_context for stream in (*video_streams, *container.streams.audio)]
        codecs = _PLAYABLE_CODECS.get(path.suffix.lower(), set())
        if not all(decoder and decoder.codec.canonical_name in codecs for decoder in decoders):
            return False
        return len(container.streams.audio) < 2 and all(
            stream.codec_context.pix_fmt in _PLAYABLE_PIXEL_FORMATS for stream in video_streams
        )


def _compute_preview_size(path: Path) -> tuple[int, int]:
    """Return the preview's (height, width), after applying the rotation and the sample aspect ratio."""
    with open_container(path) as container:
        if (frame := next(container.decode(video=0), None)) is None:
            raise MediaError(
                f"{path} has no frame that can be decoded. Check that it plays, or convert it to MP4."
            )
        sides = (frame.height, frame.width * float(container.streams.video[0].sample_aspect_ratio or 1))
        height, width = sides[::-1] if round(frame.rotation / 90) % 2 else sides
    scale = min(1, _MAX_SIDE / max(sides))
    return 2 * max(1, round(height * scale / 2)), 2 * max(1, round(width * scale / 2))


def write_preview(path: Path, output_path: Path, audio_track: int | None) -> None:
    """Write a WebM file with the timestamps that the parser used, so that the events are aligned."""
    media = Media.probe(path, MAX_SECONDS, audio_track)
    samplers: list[Sound | Picture] = []
    with create_container(output_path) as container:
        if "audio" in media.modalities:
            samplers.append(Sound(_SAMPLE_RATE))
            audio_stream = container.add_stream(
                "libopus", _SAMPLE_RATE, {"compression_level": "0"}, layout="mono"
            )
            audio_stream.codec_context.bit_rate = 48_000
        if "visual" in media.modalities:
            samplers.append(Picture(size := _compute_preview_size(path), compute_frame_offsets(_FRAME_RATE)))
            encoder_options = {
                "deadline": "realtime",
                "cpu-used": "16",
                "threads": "1",
                "g": str(2 * _FRAME_RATE),
            }
            video_stream = container.add_stream(
                "libvpx", _FRAME_RATE, encoder_options, height=size[0], width=size[1]
            )
            video_stream.codec_context.bit_rate = 250_000
        sample_count = frame_count = 0
        for sampler_index, chunk in media.decode(samplers, threads=1):
            if isinstance(samplers[sampler_index], Sound):
                audio_frame = av.AudioFrame.from_ndarray(chunk[None].copy(), "flt", "mono")
                audio_frame.sample_rate = _SAMPLE_RATE
                audio_frame.pts = sample_count
                audio_frame.time_base = Fraction(1, _SAMPLE_RATE)
                container.mux(audio_stream.encode(audio_frame))
                sample_count += len(chunk)
                continue
            for pixels in chunk:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts = frame_count
                frame.time_base = Fraction(1, _FRAME_RATE)
                container.mux(video_stream.encode(frame))
                frame_count += 1
        for stream in container.streams:
            container.mux(stream.encode())  # type: ignore[attr-defined]
