"""Edge cases of media files: concatenated, truncated, with inverted channels or several audio tracks."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pytest
from extraction.clips import (
    RAW_EXTRACTOR_ARGS,
    get_brightness,
    get_pitch,
    make_grey_frame,
    make_tone,
    write_clip,
)
from extraction.test_media import approx_brightness, decode_file, detect_pitches

from avvp_zoo.data.features.extractor_config import VALOR_EXTRACTOR_CONFIG, write_extractor_config
from avvp_zoo.extraction.feature_set import FeatureSet
from avvp_zoo.extraction.jpeg_frames import JPEGFrameSpec
from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.extraction.sampling import Sound, compute_frame_offsets
from avvp_zoo.migrations import LEGACY_VALOR_VISUAL

CODECS = {
    "ts": {},
    "m2ts": {"audio": "ac3", "sample_rate": 48_000},
    "vob": {"video": "mpeg2video", "frame_rate": 25, "audio": "ac3", "sample_rate": 48_000},
    "mkv": {},
}


def write_concatenated(suffix, options):
    """Write 3 s and 2 s recordings into one file. `options` are the second one's muxer options."""
    first = write_clip(Path(f"a.{suffix}"), 3, **CODECS[suffix])
    second = write_clip(
        Path(f"b.{suffix}"),
        2,
        make_frame=lambda time: make_grey_frame(time + 3),
        make_waveform=lambda times: make_tone(times + 3),
        options=options,
        **CODECS[suffix],
    )
    Path(f"joined.{suffix}").write_bytes(first.read_bytes() + second.read_bytes())
    return Path(f"joined.{suffix}")


@pytest.mark.parametrize(
    ("suffix", "jump"), [*((suffix, 0) for suffix in CODECS), ("ts", 600), ("vob", 9000)]
)
def test_decode_makes_concatenated_recordings_consecutive(suffix, jump):
    media, waveforms, frames = decode_file(
        write_concatenated(suffix, options={"output_ts_offset": str(jump)})
    )
    assert media.segments == 5
    assert detect_pitches(waveforms) == [get_pitch(t) for t in range(5)]
    assert approx_brightness(frames) == [get_brightness(t) for t in range(5)]


def test_decode_rejects_concatenation_with_different_stream_ids():
    with pytest.raises(MediaError, match="Only the first 3 s"):
        decode_file(
            write_concatenated("ts", options={"mpegts_start_pid": "400", "mpegts_pmt_start_pid": "4200"})
        )


@pytest.mark.parametrize(
    ("name", "codecs"),
    [
        ("v.avi", {"video": "mpeg4", "audio": "pcm_s16le"}),
        ("v.wav", {"video": None, "audio": "pcm_s16le"}),
        ("v.aiff", {"video": None, "audio": "pcm_s16be"}),
        ("v.wmv", {"video": "wmv2", "audio": "pcm_s16le"}),
        ("v.flv", {}),
        ("v.flac", {"video": None, "audio": "flac"}),
    ],
)
def test_decode_detects_truncation_from_header(name, codecs):
    path = write_clip(Path(name), 8, **codecs)
    assert decode_file(path)[0].segments == 8
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(MediaError, match=f"{name} is damaged"):
        decode_file(path)


def write_tracks(path, *tracks):
    """Each track is a list of its channels' gains."""
    with av.open(str(path), "w") as file:
        layouts = ["mono" if len(gains) == 1 else "stereo" for gains in tracks]
        streams = [file.add_stream("pcm_s16le", 8000, layout=layout) for layout in layouts]
        for stream, gains, layout in zip(streams, tracks, layouts):
            waveform = np.outer(gains, make_tone(np.arange(16_000) / 8000)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(waveform, "fltp", layout)
            frame.sample_rate, frame.pts = 8000, 0
            file.mux([*stream.encode(frame), *stream.encode()])
    return Path(path)


def measure_loudness(path, track=None):
    media = Media.probe(path, 100, track)
    return np.concatenate([chunk for _, chunk in media.decode([Sound(8000)])])[:16_000].std() / (0.3 / 2**0.5)


@pytest.mark.parametrize(
    ("gains", "expected"), [([1, -1], 1), ([1, -0.8], 0.9), ([1, 0], 0.5), ([1, -0.2], 0.4)]
)
def test_downmix_does_not_cancel_inverted_channel(gains, expected):
    assert measure_loudness(write_tracks("v.mka", gains)) == pytest.approx(expected, abs=0.01)


def test_extract_skips_silent_track_unless_selected(avvp):
    path = write_tracks("v.mka", [0], [1], [0.5])
    assert [round(float(measure_loudness(path, track)), 1) for track in (None, 1, 3)] == [1, 0, 0.5]
    command = ("extract", path, "--out", "set", *RAW_EXTRACTOR_ARGS)
    assert "track 2 of 3 was used, since track 1 is silent" in avvp(*command).err
    assert "1 extracted" in avvp(*command, "--audio-track", 3).out
    assert "1 already done" in avvp(*command, "--audio-track", 3).out
    avvp(*command, "--audio-track", 4, fails="has 3 audio track(s)")


def test_extract_reports_skipped_files(avvp, videos):
    write_clip(videos / "disc.vob", **CODECS["vob"]).rename(videos / "DISC.VOB")
    for name in ("notes.txt", "x.braw", "y.braw", ".hidden.mp4"):
        (videos / name).write_text("")
    result = avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS)
    assert "4 extracted" in result.out
    assert all(text in result.err for text in ("2 .braw (such as x.braw)", "1 .txt", "1 hidden"))


@pytest.mark.parametrize("name", ["joined.mts", "jump.ts", "antiphase.mkv", "second_track.ts", "disc.VOB"])
def test_decode_real_edge_cases_match_base_file(shared, name):
    (_, waveforms, frames), (_, base_waveforms, base_frames) = (
        decode_file(shared / "cases/media" / file_name) for file_name in (name, "base.mp4")
    )
    np.testing.assert_allclose(waveforms.std(1), base_waveforms.std(1), atol=0.2 * base_waveforms.std())
    assert np.abs(frames - base_frames.astype(float)).mean((1, 2, 3, 4)).max() < 2


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (10, [0, 9, 21, 32, 43, 4, 16, 27, 38, 49]),
        (4, [0, 12, 26, 39]),
        (23, [0, 9, 21, 32, 43, 4, 16, 27, 38, 49]),
    ],
)
def test_jpeg_frames_match_ffmpeg_at_8_fps(seconds, expected):
    def make_numbered_frame(time):
        return np.full((32, 48, 3), 5 * (round(time * 10) % 50), np.uint8)

    path = write_clip(Path("v.mp4"), seconds, audio=None, make_frame=make_numbered_frame)
    frame_indices = [
        round(chunk.mean() / 5)
        for _, chunk in Media.probe(path, 100).decode([JPEGFrameSpec((4, 4), compute_frame_offsets(1))])
    ]
    # From `ffmpeg -i v.mp4 -r 8` (5.1), whose JPEGs VALOR samples evenly.
    assert len(frame_indices) == seconds
    assert frame_indices[:10] == expected


def test_feature_set_keeps_legacy_valor_preset():
    legacy_config = {**VALOR_EXTRACTOR_CONFIG, "visual": LEGACY_VALOR_VISUAL}
    write_extractor_config(Path("set"), legacy_config, {})
    assert FeatureSet(Path("set"), VALOR_EXTRACTOR_CONFIG).extractor_config == json.loads(
        json.dumps(legacy_config)
    )
