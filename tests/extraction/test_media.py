import av
import numpy as np
import pytest
from extraction.clips import get_brightness, get_pitch, write_clip

from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets


def decode_file(path):
    """Return the `Media`, and each second's waveform and middle frame."""
    media, chunks = Media.probe(path, 100), ([], [])
    for index, chunk in media.decode([Sound(8000), Picture((8, 8), compute_frame_offsets(1))]):
        chunks[index].append(chunk)
    assert min(map(len, chunks)) >= media.segments
    return media, *(np.stack(spec_chunks[: media.segments]) for spec_chunks in chunks)


def detect_pitches(waveforms):
    spectra = np.abs(np.fft.rfft(waveforms))
    return [int(spectrum.argmax()) if spectrum.max() > 200 else None for spectrum in spectra]


def approx_brightness(frames):
    return pytest.approx(frames.mean((1, 2, 3, 4)).tolist(), abs=5)


@pytest.mark.parametrize(
    "name, clip_options",
    [
        ("plain.mp4", {}),
        ("surround.mp4", {"layout": "5.1", "sample_rate": 48_000}),
        ("eight channels.mov", {"layout": "7.1", "sample_rate": 44_100}),
        ("mp3.mkv", {"audio": "libmp3lame", "sample_rate": 22_050, "layout": "stereo"}),
        ("opus.webm", {"video": "libvpx-vp9", "audio": "libopus", "sample_rate": 48_000}),
        ("-é à: 100%d.mov", {"audio": "pcm_s16le", "sample_rate": 11_025}),
        ("timestamps start late.ts", {"options": {"output_ts_offset": "50"}}),
    ],
)
def test_decode_aligns_audio_and_video_per_second(tmp_path, name, clip_options):
    media, waveforms, frames = decode_file(write_clip(tmp_path / name, **clip_options))
    assert media.modalities == ("audio", "visual")
    assert not media.notes
    assert detect_pitches(waveforms) == [get_pitch(t) for t in range(3)]
    assert waveforms[1].std() == pytest.approx(0.3 / 2**0.5, rel=0.2)
    assert approx_brightness(frames) == [get_brightness(t) for t in range(3)]


def test_decode_follows_variable_frame_rate_timestamps(tmp_path):
    times = [*np.arange(30) / 30, 1.0, 3.2, 3.9]
    _, _, frames = decode_file(write_clip(tmp_path / "v.mkv", 4, frame_times=times))
    assert approx_brightness(frames) == [get_brightness(t) for t in (0, 1, 1, 3)]


@pytest.mark.parametrize("rotation, bright_region", [(0, np.s_[:3]), (90, np.s_[:, :3]), (-90, np.s_[:, 5:])])
def test_decode_applies_display_rotation(tmp_path, rotation, bright_region):
    bright_top_frame = np.zeros((32, 48, 3), np.uint8)
    bright_top_frame[:16] = 255
    _, _, frames = decode_file(
        write_clip(tmp_path / "v.mp4", 1, rotation=rotation, make_frame=lambda time: bright_top_frame)
    )
    assert frames[0, 0][bright_region].min() > 200
    assert frames.mean() < 140


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_decode_aligns_streams_that_start_late_or_end_early(tmp_path, suffix):
    _, waveforms, frames = decode_file(write_clip(tmp_path / f"a.{suffix}", 5, audio_spans=[(2, 4)]))
    assert detect_pitches(waveforms) == [None, None, get_pitch(2), get_pitch(3), None]
    assert approx_brightness(frames) == [get_brightness(t) for t in range(5)]
    _, waveforms, frames = decode_file(
        write_clip(tmp_path / f"b.{suffix}", 5, frame_times=np.arange(20, 40) / 10)
    )
    assert detect_pitches(waveforms) == [get_pitch(t) for t in range(5)]
    assert approx_brightness(frames) == [0, 0, get_brightness(2), get_brightness(3), get_brightness(3)]


def test_decode_fills_audio_gap_with_silence(tmp_path):
    path = write_clip(tmp_path / "v.mkv", 4, audio="pcm_s16le", audio_spans=[(0, 1), (3, 4)])
    assert detect_pitches(decode_file(path)[1]) == [get_pitch(0), None, None, get_pitch(3)]


@pytest.mark.parametrize("seconds, segments", [(0.1, 1), (0.6, 1), (2.1, 2), (2.4, 3)])
def test_decode_counts_partial_segment_unless_padding(tmp_path, seconds, segments):
    media, _, frames = decode_file(write_clip(tmp_path / "v.mp4", seconds))
    assert media.segments == segments
    assert approx_brightness(frames) == [get_brightness(t) for t in range(segments)]


def test_decode_measures_duration_missing_from_header(tmp_path):
    media, waveforms, _ = decode_file(write_clip(tmp_path / "live.mkv", options={"live": "1"}))
    assert media.segments == 3
    assert detect_pitches(waveforms)[2] == get_pitch(2)


def test_probe_ignores_cover_art(tmp_path):
    with av.open(tmp_path / "song.mp3", "w") as file:
        audio_stream, cover = file.add_stream("libmp3lame", 16_000, layout="mono"), file.add_stream("png")
        encoder = cover.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 8, 8, "rgb24"
        file.mux([*cover.encode(av.VideoFrame(8, 8, "rgb24")), *cover.encode()])
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 32_000), np.float32), "fltp", "mono")
        samples.sample_rate = 16_000
        file.mux([*audio_stream.encode(samples), *audio_stream.encode()])
    media, _, _ = decode_file(tmp_path / "song.mp3")
    assert media.modalities == ("audio",)
    assert media.segments == 2


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_decode_rejects_truncated_file(tmp_path, name, fraction):
    path = write_clip(tmp_path / name, 8, options={"movflags": "faststart"} if "mp4" in name else {})
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(MediaError, match=f"{name} is damaged"):
        decode_file(path)


def test_decode_rejects_corrupted_packets(tmp_path):
    path = write_clip(tmp_path / "v.mp4", 8)
    data = bytearray(path.read_bytes())
    data[5000:15_000] = np.random.default_rng(0).bytes(10_000)
    path.write_bytes(data)
    with pytest.raises(MediaError, match=r"v\.mp4 is damaged"):
        decode_file(path)


def test_probe_rejects_file_over_max_seconds(tmp_path):
    with pytest.raises(MediaError, match="limit of 2 s"):
        Media.probe(write_clip(tmp_path / "v.mp4"), 2)


def test_decode_counts_segments_of_real_videos(shared):
    segment_counts = {path.stem: decode_file(path)[0].segments for path in (shared / "videos").glob("*.mp4")}
    assert segment_counts == {"--HuBNHXu9I": 60, "BjCEufrlXm4": 10, "bigbuckbunny": 6}
