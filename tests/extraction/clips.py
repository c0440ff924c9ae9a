"""Small media files in which each second has a distinct brightness and pitch."""

from fractions import Fraction

import av
import numpy as np

RAW_EXTRACTOR_ARGS = ("--audio", "log-mel", "--visual", "frames:size=8,frames=2")


def get_brightness(second):
    return 40 + 30 * (int(second) % 7)


def get_pitch(second):
    return 400 + 200 * (int(second) % 7)


def make_grey_frame(time):
    return np.full((32, 48, 3), get_brightness(time), np.uint8)


def make_tone(times):
    return 0.3 * np.sin(2 * np.pi * (400 + 200 * (times.astype(int) % 7)) * times)


def write_clip(
    path,
    seconds=3.0,
    video="libx264",
    audio="aac",
    sample_rate=16_000,
    layout="mono",
    frame_rate=10,
    frame_times=None,
    audio_spans=None,
    rotation=0,
    make_frame=make_grey_frame,
    make_waveform=make_tone,
    options=None,
):
    """Write a clip with `get_brightness(t)` and `get_pitch(t)` in second t. A None codec omits a stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", options=options) as container:
        if video:
            video_stream = container.add_stream(video, frame_rate)
            video_stream.codec_context.height, video_stream.codec_context.width = make_frame(0).shape[:2]
            video_stream.codec_context.time_base = Fraction(1, frame_rate if video == "mpeg2video" else 1000)
            if rotation:
                video_stream.set_display_rotation(rotation)
        if audio:
            audio_stream = container.add_stream(audio, sample_rate, layout=layout)
        if video:
            for time in (
                np.arange(round(seconds * frame_rate)) / frame_rate if frame_times is None else frame_times
            ):
                frame = av.VideoFrame.from_ndarray(make_frame(time), "rgb24")
                frame.pts, frame.time_base = round(time * 1000), Fraction(1, 1000)
                container.mux(video_stream.encode(frame))
            container.mux(video_stream.encode())
        if audio:
            for start, stop in audio_spans or [(0, seconds)]:
                waveform = make_waveform(
                    np.arange(round(start * sample_rate), round(stop * sample_rate)) / sample_rate
                ).astype(np.float32)
                channels = np.tile(waveform, (audio_stream.codec_context.layout.nb_channels, 1))
                frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
                frame.sample_rate, frame.pts, frame.time_base = (
                    sample_rate,
                    round(start * sample_rate),
                    Fraction(1, sample_rate),
                )
                container.mux(audio_stream.encode(frame))
            container.mux(audio_stream.encode())
    return path
