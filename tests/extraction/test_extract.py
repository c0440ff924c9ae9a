import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from extraction.clips import RAW_EXTRACTOR_ARGS, get_brightness, write_clip

from avvp_zoo.data import open_dataset
from avvp_zoo.data.features.extractor_config import VALOR_EXTRACTOR_CONFIG
from avvp_zoo.extraction import feature_set
from avvp_zoo.extraction.choices import resolve_extractor_config
from avvp_zoo.extraction.decoding import count_processes
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.pipeline import Runtime
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory


def load_features(root):
    paths = sorted(Path(root).glob("features/*/*.npy"))
    return {f"{path.parent.name}/{path.stem}": np.load(path) for path in paths}


def assert_features_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name])


def test_extract_writes_per_second_features_and_extractor_config(avvp, videos):
    assert "3 extracted" in avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS).out
    audio, visual = load_features("set")["audio/b"], load_features("set")["visual/b"]
    assert (audio.shape, audio.dtype) == ((3, 96, 64), np.float32)
    assert (visual.shape, visual.dtype) == ((3, 2, 8, 8, 3), np.uint8)
    assert visual.mean((1, 2, 3, 4)) == pytest.approx([get_brightness(t) for t in range(3)], abs=4)
    assert json.loads(Path("set/features/recipe.json").read_text()) == {
        "format_version": 1,
        "extractors": {"audio": [{"type": "LogMel"}], "visual": [{"type": "Frames", "size": 8, "frames": 2}]},
        "widths": {"audio": [64], "visual": [3]},
    }


def test_extract_spilled_features_match_in_memory(avvp, videos, monkeypatch):
    avvp("extract", videos, "--out", "in_memory", *RAW_EXTRACTOR_ARGS)
    monkeypatch.setattr("avvp_zoo.extraction.feature_buffer._MAX_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(feature_set, "_BLOCK_BYTES", 1)
    avvp("extract", videos, "--out", "spilled", *RAW_EXTRACTOR_ARGS, "--batch-size", 1)
    assert_features_equal(load_features("spilled"), load_features("in_memory"))


def test_extract_worker_processes_match_in_process(avvp, videos):
    truncated_path = write_clip(videos / "b cut.mkv", 9)
    os.truncate(truncated_path, truncated_path.stat().st_size // 2)
    for index in range(4):
        write_clip(videos / f"d{index}.mkv", 20 - 6 * index, audio="flac")
    for workers in (0, 2):
        avvp(
            "extract",
            videos,
            "--out",
            workers,
            *RAW_EXTRACTOR_ARGS,
            "--workers",
            workers,
            fails="b cut.mkv is damaged",
        )
    assert len(load_features("0")) == 14
    assert_features_equal(load_features("2"), load_features("0"))
    assert not [child for child in psutil.Process().children() if "workers" in str(child.cmdline())]


@pytest.mark.parametrize(
    ("cores", "files", "expected"), [(2, 999, 0), (16, 999, 14), (16, 3, 0), (16, 48, 4)]
)
def test_count_processes_scales_with_duration_and_cores(cores, files, expected):
    assert count_processes([Media(Path(), (), 10, 10)] * files, cores) == expected


def test_extract_accepts_non_utf8_tags(avvp, tmp_path):
    path = write_clip(tmp_path / "v.mp4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9vf"))
    assert "1 extracted" in avvp("extract", path, "--out", "set", *RAW_EXTRACTOR_ARGS).out


def test_extract_concatenates_multiple_extractors(avvp, videos, tiny_weights):
    common = ("--visual", "clip:Tiny", "--precision", "fp32")
    avvp("extract", videos, "--out", "both", "--audio", "hf:tiny/wav2vec2", "--audio", "clap-tokens", *common)
    avvp("extract", videos, "--out", "one", "--audio", "clap-tokens", *common)
    streams = open_dataset("custom", "both").features()
    assert [streams[name].columns for name in ("audio1", "audio2")] == [(0, 16), (16, 48)]
    np.testing.assert_allclose(
        load_features("both")["audio/b"][:, 16:], load_features("one")["audio/b"], atol=1e-5
    )


def test_extract_rerun_processes_only_changed_videos(avvp, videos):
    command = ("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS)
    avvp(*command)
    os.utime(videos / "a.mp4", (1, 1))
    assert "0 extracted, 3 already done" in avvp(*command).out
    write_clip(videos / "a.mp4", 4)
    os.truncate("set/features/audio/b.npy", 200)
    assert "2 extracted, 1 already done" in avvp(*command).out
    assert [len(load_features("set")[f"audio/{name}"]) for name in ("a", "a-2", "b")] == [2, 4, 3]
    assert (
        "3 already done"
        in avvp("extract", shutil.move(videos, "moved"), "--out", "set", *RAW_EXTRACTOR_ARGS).out
    )


def test_extract_continues_after_damaged_video(avvp, videos):
    (videos / "a text.mp4").write_text("not a video")
    truncated_path = write_clip(videos / "b cut.mkv", 9)
    os.truncate(truncated_path, truncated_path.stat().st_size // 2)
    (videos / "._a.mp4").write_text("a resource fork")
    reasons = ["a text.mp4 is damaged", "b cut.mkv is damaged", "2 file(s) failed"]
    assert "3 extracted" in avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS, fails=reasons).out
    assert {name[-1] for name in load_features("set")} == set("abc")


def test_extract_fills_and_reports_missing_stream(avvp, tmp_path):
    write_clip(tmp_path / "in/mute.mp4", audio=None)
    write_clip(tmp_path / "in/song.mp3", video=None, audio="libmp3lame")
    stderr = avvp("extract", "in", "--out", "set", *RAW_EXTRACTOR_ARGS).err
    assert "mute.mp4: It has no audio stream" in stderr
    assert "song.mp3: It has no video stream" in stderr
    features = load_features("set")
    assert {len(array) for array in features.values()} == {3}
    assert np.ptp(features["audio/mute"]) == 0
    assert not features["visual/song"].any()


def test_extract_never_reuses_output_name(avvp, videos, tmp_path):
    avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS)
    before = load_features("set")
    same_stem_path = write_clip(videos / "a.mkv", 5)
    for input_path in (videos, same_stem_path):
        avvp(
            "extract",
            input_path,
            "--out",
            "set",
            *RAW_EXTRACTOR_ARGS,
            fails=["a.mp4", "a.mkv", "would get the same name"],
        )
    assert_features_equal(load_features("set"), before)
    avvp("extract", write_clip(tmp_path / "other/a.mkv", 5), "--out", "set", *RAW_EXTRACTOR_ARGS)
    assert [len(np.load(f"set/features/audio/{name}.npy")) for name in ("a", "other/a")] == [2, 5]


def test_extract_rejects_different_extractor_config(avvp, videos, custom_root):
    avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS)
    avvp(
        "extract",
        videos,
        "--out",
        "set",
        *RAW_EXTRACTOR_ARGS[:3],
        "frames:16",
        fails=["Frames(8, 2)", "Frames(16, 16)"],
    )
    avvp(
        "extract", videos, "--out", custom_root, *RAW_EXTRACTOR_ARGS, fails="features from unknown extractors"
    )


@pytest.mark.parametrize("interrupted_write", range(1, 11))
def test_extract_resumes_after_interrupt_at_any_write(avvp, videos, monkeypatch, interrupted_write):
    from avvp_zoo.cli import main

    avvp("extract", videos, "--out", "clean", *RAW_EXTRACTOR_ARGS)
    writes, thread_count = iter(range(1, 100)), threading.active_count()

    def interrupt(descriptor):
        if next(writes) == interrupted_write:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        assert main(["extract", str(videos), "--out", "set", *RAW_EXTRACTOR_ARGS]) == 130
    assert not list(Path("set").rglob("*.partial"))
    assert threading.active_count() == thread_count
    # What SIGKILL would have left.
    Path("set/features").mkdir(parents=True, exist_ok=True)
    Path("set/features/.recipe.json.123.partial").write_text("{")
    assert (
        f"{max(0, interrupted_write - 5) // 3} already done"
        in avvp("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS).out
    )
    assert_features_equal(load_features("set"), load_features("clean"))
    assert not list(Path("set").rglob("*.partial"))


@pytest.mark.parametrize(
    "launcher, rank_variable, world_size_variable",
    [("pytorch", "RANK", "WORLD_SIZE"), ("slurm", "SLURM_PROCID", "SLURM_NTASKS")],
)
def test_extract_shards_videos_across_ranks(
    avvp, videos, monkeypatch, launcher, rank_variable, world_size_variable
):
    command = ("extract", videos, "--out", "set", *RAW_EXTRACTOR_ARGS, "--launcher", launcher)
    avvp(*command, fails="did not start this process")
    monkeypatch.setenv(world_size_variable, "2")
    for index, video_count in enumerate([2, 1]):
        monkeypatch.setenv(rank_variable, str(index))
        assert f"Rank {index}: {video_count} extracted, 0 already done" in avvp(*command).out
    assert len(load_features("set")) == 6


def test_extract_holds_lock_only_while_writing(avvp, videos, monkeypatch):
    """Other ranks can write while this one runs its extractors, but not while it writes."""
    lock_states = {"inference": set(), "write": set()}

    def record_lock_state(phase, function):
        def call_function(*args):
            try:
                with lock_directory(Path("set/features"), blocking=False):
                    lock_states[phase].add("free")
            except DirectoryLockedError:
                lock_states[phase].add("held")
            return function(*args)

        return call_function

    monkeypatch.setattr(Runtime, "run", record_lock_state("inference", Runtime.run))
    monkeypatch.setattr(feature_set, "write_json", record_lock_state("write", feature_set.write_json))
    avvp("extract", videos / "c.mp4", "--out", "set", *RAW_EXTRACTOR_ARGS)
    assert lock_states == {"inference": {"free"}, "write": {"held"}}


@pytest.mark.parametrize(
    "options, message",
    [
        (("--audio", "logmel"), "Did you mean 'log-mel'?"),
        (("--audio", "clip"), "no audio extractor 'clip'"),
        (("--visual", "frames:sise=8"), "Did you mean 'size'?"),
        (("--audio", "log-mel", "--visual", "frames:size=0"), "size must be an integer"),
        (("--audio", "log-mel", "--audio", "clap"), "cannot be combined with another"),
        (("--audio", "log-mel", "--visual", "clip:ViT-B-33"), "OpenCLIP has no model"),
        (("--audio", "log-mel", "--visual", "r2plus1d:absent.pth"), "absent.pth is not a file"),
        (("--batch-size", "0"), "--batch-size must be an integer >= 1"),
        (("--device", "gpu"), "not available"),
        (("--import", "no_such_module"), "PYTHONPATH"),
    ],
)
def test_extract_rejects_invalid_options(avvp, videos, options, message):
    avvp("extract", videos, "--out", "set", *options, fails=message)
    assert not Path("set").exists()


def test_valor_preset_matches_published_extractor_config():
    assert resolve_extractor_config(preset="valor") == VALOR_EXTRACTOR_CONFIG


def test_extract_overlaps_decoding_with_bounded_prefetch(avvp, tmp_path, monkeypatch):
    from avvp_zoo.extraction import pipeline
    from avvp_zoo.extraction.extractors import LogMel

    prepared, prepared_counts, run_extractor, is_prefetched = [], [], Runtime.run, threading.Event()

    def prepare(self, chunk):
        prepared.append(chunk)
        if len(prepared) == 3:
            is_prefetched.set()
        return chunk[:4]

    def wait_for_decoding(self, extractor, chunks):
        assert is_prefetched.wait(10)
        prepared_counts.append(len(prepared))
        return run_extractor(self, extractor, chunks)

    monkeypatch.setattr(pipeline, "_PREFETCH_CHUNKS", 5)
    monkeypatch.setattr(LogMel, "prepare", prepare)
    monkeypatch.setattr(Runtime, "run", wait_for_decoding)
    avvp(
        "extract",
        write_clip(tmp_path / "long.mp4", 20),
        "--out",
        "set",
        *RAW_EXTRACTOR_ARGS,
        "--batch-size",
        1,
    )
    assert 3 <= prepared_counts[0] <= 6
    assert len(prepared) == 20


KILL_LOOP_SCRIPT = """
import os, random, shutil, signal, sys, time
from pathlib import Path
import avvp_zoo.extraction.extract, avvp_zoo.extraction.shards, avvp_zoo.extraction.extractors
from avvp_zoo.cli import main

random.seed(0)
finished, kill_count = {}, 0
while kill_count < 20:
    # Each child probes every unfinished video, so there are only enough to keep it busy until it is killed.
    for index in range(len(list(Path("videos").iterdir())), len(finished) + 50):
        shutil.copy("videos/b.mp4", f"videos/b{index}.mp4")
    # Forking saves each child the import time.
    if not (child_pid := os.fork()):
        os._exit(main(sys.argv[1:]))
    while os.waitid(os.P_PID, child_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if len(list(Path("set").glob("features/sources/[!.]*.json"))) > len(finished):
            break
        time.sleep(0.001)
    time.sleep(random.uniform(0, 0.02))
    os.kill(child_pid, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(child_pid, 0)[1]), "The child exited before it was killed."
    kill_count += 1
    records = Path("set").glob("features/sources/[!.]*.json")
    mtimes = {path: path.stat().st_mtime_ns for path in records}
    assert finished.items() <= mtimes.items(), "A finished video was lost or extracted again."
    finished = mtimes
"""


def test_extract_resumes_after_repeated_sigkill(avvp, videos):
    command = [
        "extract",
        str(videos),
        "--out",
        "set",
        *RAW_EXTRACTOR_ARGS,
        "--batch-size",
        "1",
        "--device",
        "cpu",
        "--workers",
        "0",
    ]
    subprocess.run([sys.executable, "-c", KILL_LOOP_SCRIPT, *command], check=True, timeout=120)
    assert " 0 already done" not in avvp(*command).out
    features = load_features("set")
    assert len(features) == 2 * len(list(videos.iterdir()))
    assert not list(Path("set").rglob("*.partial"))
    assert all(np.array_equal(array, features[name.rstrip("0123456789")]) for name, array in features.items())


USER_EXTRACTOR_SOURCE = """
from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.registry import EXTRACTORS

@EXTRACTORS.register_module()
class Constant(Extractor):
    modality = "audio"
    reads = Sound(8000)

    def forward(self, batch):
        return batch.new_full((len(batch), 2), VALUE)
"""


def test_extract_reruns_after_extractor_code_change(videos):
    """The extractor's file has the name of a standard library module, which must not be imported instead."""
    Path("plugins").mkdir()
    command = [sys.executable, "-m", "avvp_zoo", "extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS[2:]]
    for value in (1.0, 2.0):
        Path("plugins/select.py").write_text(USER_EXTRACTOR_SOURCE.replace("VALUE", str(value)))
        subprocess.run([*command, "--import", "plugins/select.py", "--audio", "Constant"], check=True)
        assert {np.load(path).max() for path in Path("root/features/audio").glob("*.npy")} == {value}
