"""Clips of events, and their counts."""

import errno
import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from extraction.clips import get_brightness, get_pitch, write_clip

from avvp_zoo import AVVPError
from avvp_zoo.annotations.exports import export_predictions
from avvp_zoo.extraction import clip_writer
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.naming import find_videos
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets
from avvp_zoo.inference.clips import save_clips
from avvp_zoo.inference.result import Event, ParsedVideo


def make_parsed_video(path, seconds, *events, modalities=("audio", "visual")):
    return ParsedVideo(
        path, seconds, ["Dog", "=Cat"], modalities, [Event(*event, 0.9) for event in events], [], {}
    )


def detect_source_seconds(path):
    """Return the source seconds, modulo 7, in the video stream and in the audio stream of a clip."""
    media = Media.probe(path, 100)
    chunks = list(media.decode([Picture((4, 4), compute_frame_offsets(1)), Sound(8000)]))
    brightnesses = [chunk.mean() for spec_index, chunk in chunks if spec_index == 0]
    pitches = [np.abs(np.fft.rfft(chunk)).argmax() for spec_index, chunk in chunks if spec_index == 1]
    visual_seconds = [round((brightness - get_brightness(0)) / 30) for brightness in brightnesses]
    return visual_seconds[: media.segments], [round((pitch - get_pitch(0)) / 200) for pitch in pitches][
        : media.segments
    ]


def test_save_clips_pads_events_within_file_bounds(tmp_path):
    path = write_clip(tmp_path / "v.mkv", 20, audio="flac")
    events = [
        ("Dog", "audio", 0, 1),
        ("Dog", "audio", 3, 5),
        ("../x", "visual", 3, 5),
        ("Dog", "audio", 19, 20),
    ]
    clips = save_clips(make_parsed_video(path, 20, *events), "out")
    assert clips[2] == Path("out/clips/v/00003-00005_x_visual.mp4")
    for clip, seconds in zip(clips, [[0, 1], [2, 3, 4, 5], [2, 3, 4, 5], [18 % 7, 19 % 7]], strict=True):
        assert detect_source_seconds(clip) == (seconds, seconds)


def test_save_clips_writes_wav_for_audio_only_file(tmp_path):
    song = write_clip(tmp_path / "song.flac", 5, video=None, audio="flac")
    (clip,) = save_clips(make_parsed_video(song, 5, ("Dog", "audio", 2, 4)), "out", padding=0)
    assert clip.suffix == ".wav"
    assert detect_source_seconds(clip)[1] == [2, 3]


def test_save_clips_preserves_static_rotated_odd_sized_frame(tmp_path):
    def make_odd_sized_frame(time):
        return np.full((31, 47, 3), get_brightness(time), np.uint8)

    slides = write_clip(
        tmp_path / "s.mov",
        25,
        "mpeg4",
        "pcm_s16le",
        frame_times=[0, 24],
        rotation=90,
        make_frame=make_odd_sized_frame,
    )
    (clip,) = save_clips(make_parsed_video(slides, 25, ("Dog", "visual", 2, 4)), "out", padding=0)
    assert detect_source_seconds(clip) == ([0, 0], [2, 3])
    with av.open(clip) as file:
        assert next(file.decode(video=0)).rotation == 90


def test_save_clips_rerun_reuses_clips_and_preserves_user_files(tmp_path):
    path = write_clip(tmp_path / "v.mp4", 4)
    first, second = save_clips(
        make_parsed_video(path, 4, ("Dog", "audio", 0, 1), ("Dog", "audio", 2, 3)), "out"
    )
    user_file = Path(shutil.copy(first, first.with_name("00001-00002_Dog_audio.mp4")))
    mtime_ns = first.stat().st_mtime_ns
    save_clips(make_parsed_video(path, 4, ("Dog", "audio", 0, 1)), "out")
    assert first.stat().st_mtime_ns == mtime_ns
    assert not second.exists()
    assert user_file.exists()
    save_clips(make_parsed_video(path, 4, ("Dog", "audio", 0, 1)), "out", padding=2)
    assert detect_source_seconds(first)[0] == [0, 1, 2]
    with pytest.raises(AVVPError, match="was not written by"):
        save_clips(make_parsed_video(path, 4, ("Dog", "audio", 1, 2)), "out")
    assert list(find_videos(tmp_path).values()) == ["v"]
    assert len(find_videos("out/clips")) == 2


def list_clip_names(directory):
    return sorted(path.name for path in Path(directory).glob("[!.]*"))


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("media_options", [{}, {"video": None}])
def test_save_clips_never_changes_edited_clips(tmp_path, format_version, media_options):
    path = write_clip(tmp_path / "v.mkv", 5, audio="flac", **media_options)
    events = [("Dog", "audio", second, second + 1) for second in range(4)]
    edited, unedited, edited_stale, stale = save_clips(make_parsed_video(path, 5, *events), "out")
    if format_version == 1:  # It has no checksums.
        manifest = edited.with_name(".clips")
        files = {
            name: versions[0][:4] for name, versions in json.loads(manifest.read_text())["files"].items()
        }
        manifest.write_text(json.dumps({"format_version": 1, "files": files}))
    for clip in (edited, edited_stale):
        clip.write_bytes(b"edited")
    for _ in range(2):
        save_clips(make_parsed_video(path, 5, *events[:2]), "out", padding=2)
        assert edited.read_bytes() == edited_stale.read_bytes() == b"edited"
        assert detect_source_seconds(unedited)[1] == [0, 1, 2, 3]
        assert not stale.exists()


def test_save_clips_resumes_after_interrupt(tmp_path, monkeypatch):
    video = make_parsed_video(
        write_clip(tmp_path / "v.mp4", 6), 6, ("Dog", "audio", 1, 2), ("Dog", "audio", 4, 5)
    )
    first, second = save_clips(video, "out", padding=0)
    finalize = clip_writer._ClipWriter.finalize

    def interrupt_second_clip(writer):
        if writer.start > 2:
            raise KeyboardInterrupt
        finalize(writer)

    with monkeypatch.context() as patch:
        patch.setattr(clip_writer._ClipWriter, "finalize", interrupt_second_clip)
        with pytest.raises(KeyboardInterrupt):
            save_clips(video, "out")
    assert [detect_source_seconds(clip)[0] for clip in (first, second)] == [[0, 1, 2], [4]]
    save_clips(video, "out", padding=0)
    assert [detect_source_seconds(clip)[0] for clip in (first, second)] == [[1], [4]]


def test_save_clips_bounds_open_encoders(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "v.mp4", 7)
    partial_counts = []
    finalize = clip_writer._ClipWriter.finalize

    def count_partial_files(writer):
        partial_counts.append(len(list(Path("out").rglob("*.partial"))))
        finalize(writer)

    monkeypatch.setattr(clip_writer._ClipWriter, "finalize", count_partial_files)
    monkeypatch.setattr(clip_writer, "_MAX_OPEN_PIXELS", 2 * 32 * 48)
    spans = [(0, 4), (0, 5), (1, 5), (2, 4), (3, 6), (5, 7)]
    events = [("Dog", "audio", *span) for span in spans]
    clips = save_clips(make_parsed_video(path, 7, *events), "out", padding=0)
    assert max(partial_counts) == 2
    assert [detect_source_seconds(clip)[0] for clip in clips] == [list(range(*span)) for span in spans]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("media_options", [{}, {"video": None}])
def test_save_clips_reports_full_disk_and_keeps_previous_clips(tmp_path, monkeypatch, capfd, media_options):
    path = write_clip(tmp_path / "v.mkv", 4, audio="flac", **media_options)
    video = make_parsed_video(path, 4, ("Dog", "audio", 0, 2), ("Dog", "audio", 1, 3))
    contents = {clip: clip.read_bytes() for clip in save_clips(video, "out", padding=0)}
    open_path = Path.open

    def open_on_full_disk(path, *args, **kwargs):
        if path.match(".0*.partial"):
            return open_path(Path("/dev/full"), "wb", buffering=0)
        return open_path(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(AVVPError, match=f"{os.strerror(errno.ENOSPC)}. Free some space"):
        save_clips(video, "out")
    assert {clip: clip.read_bytes() for clip in contents} == contents
    assert "Traceback" not in capfd.readouterr().err


def test_predict_leaves_no_stale_clips_or_partial_files(avvp, tiny_weights, tmp_path):
    for seconds, name in enumerate("ab", 1):
        write_clip(tmp_path / f"in/{name}.mp4", seconds, audio=None)
    command = ("predict", "in", "--threshold", "1e-30", "--classes")
    avvp(*command, "dog,cat", "--clips")
    avvp(*command, "dog")
    assert list_clip_names("predictions/clips/a") == ["00000-00001_dog_visual.mp4"]

    Path("predictions/clips/b/.00000-00002_dog_visual.mp4.123.partial").touch()
    Path("in/a.mp4").unlink()
    avvp(*command, "dog", "--clips")
    assert not list(Path("predictions").rglob("*.partial"))
    assert list_clip_names("predictions/clips") == ["b"]
    assert list_clip_names("predictions/deleted_videos/clips/a") == ["00000-00001_dog_visual.mp4"]
    assert list(find_videos(tmp_path).values()) == ["b"]


def test_counts_export_leaves_unparsed_modalities_blank(tmp_path):
    barks = [
        ("Dog", "audio", 0, 2),
        ("Dog", "audio", 3, 4.5),
        ("Dog", "visual", 1, 2),
        ("Dog", "audio-visual", 1, 2),
    ]
    videos = [
        make_parsed_video(Path("a.mp4"), 4.5, *barks),
        make_parsed_video(Path("b.wav"), 3, modalities=("audio",)),
    ]
    export_predictions(videos, tmp_path, ["counts"])
    assert (tmp_path / "counts.csv").read_text().splitlines()[1:] == [
        "a,Dog,2,3.5,1,1,1,1",
        "a,'=Cat,0,0,0,0,0,0",
        "b,Dog,0,0,,,,",
        "b,'=Cat,0,0,,,,",
    ]


def test_predict_adds_clips_and_counts_to_finished_videos(avvp, tiny_weights, tmp_path):
    command = (
        "predict",
        write_clip(tmp_path / "v.mp4", 2, audio=None),
        "--classes",
        "dog",
        "--threshold",
        "1e-30",
    )
    avvp(*command)
    assert "1 already done" in avvp(*command, "--clips", "--format", "counts").err
    assert detect_source_seconds(Path("predictions/clips/v/00000-00002_dog_visual.mp4"))[0] == [0, 1]
    assert Path("predictions/counts.csv").read_text().endswith("visual_events,visual_seconds\nv,dog,1,2\n")
    avvp(*command, "--clips", "--padding", "-1", fails="--padding")
