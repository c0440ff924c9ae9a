"""Feature sets that several commands write, or whose extractor has changed."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from extraction.clips import RAW_EXTRACTOR_ARGS, make_tone, write_clip

import avvp_zoo
from avvp_zoo.extraction import feature_set, staging
from avvp_zoo.extraction.choices import resolve_extractor_config
from avvp_zoo.extraction.extract import extract_videos
from avvp_zoo.extraction.extractors import LogMel
from avvp_zoo.extraction.naming import find_videos, read_extracted_videos
from avvp_zoo.extraction.pipeline import Runtime
from avvp_zoo.inference.batch import predict_files
from avvp_zoo.reports.prediction_files import PredictionRenderer
from avvp_zoo.utils import hashing
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.writing import remove_unused_directories


def read_audio_lengths(root):
    directory = Path(root, "features/audio")
    return {path.relative_to(directory).as_posix(): len(np.load(path)) for path in directory.rglob("*.npy")}


def read_visible_files(root):
    paths = (path for path in Path(root).rglob("*") if path.is_file() and "/." not in path.as_posix())
    return {path.relative_to(root): path.read_bytes() for path in paths}


def run_during_extraction(monkeypatch, run_first, run_second):
    """Run all of `run_second` after `run_first` has chosen its names, and before it writes."""
    load_extractor = Runtime.load_extractor

    def run_second_then_load(runtime, config):
        monkeypatch.setattr(Runtime, "load_extractor", load_extractor)
        executor = ThreadPoolExecutor(1)
        executor.submit(run_second).result(timeout=30)
        executor.shutdown()
        return load_extractor(runtime, config)

    monkeypatch.setattr(Runtime, "load_extractor", run_second_then_load)
    run_first()


@pytest.mark.parametrize("commands", [("extract", "extract"), ("extract", "predict"), ("predict", "extract")])
def test_concurrent_commands_run_in_parallel_with_distinct_names(
    tmp_path, tiny_weights, monkeypatch, commands
):
    def run_command(command, directory):
        if command == "extract":
            extract_videos(directory, "root", resolve_extractor_config("clap", "clip:Tiny"))
        else:
            predictor = avvp_zoo.Predictor(classes="dog", features="root", audio="clap", visual="clip:Tiny")
            predict_files(predictor, directory, PredictionRenderer("out"))

    write_clip(tmp_path / "first/v.mp4", 1)
    write_clip(tmp_path / "second/v.mp4", 2)
    run_during_extraction(
        monkeypatch, lambda: run_command(commands[0], "first"), lambda: run_command(commands[1], "second")
    )
    assert read_audio_lengths("root") == {"v.npy": 1, "second/v.npy": 2}
    assert not list(Path("root").rglob(".claim*"))


def test_concurrent_ranks_run_in_parallel_with_equal_names(videos, monkeypatch):
    def run_rank(rank):
        extract_videos(videos, "root", resolve_extractor_config("log-mel", "frames:8"), None, rank, 2)

    run_during_extraction(monkeypatch, lambda: run_rank(0), lambda: run_rank(1))
    assert read_audio_lengths("root") == {"a.npy": 2, "b.npy": 3, "c.npy": 1}


def test_claim_of_killed_command_reserves_nothing(avvp, videos):
    Path("root/features").mkdir(parents=True)
    Path("root/features/.claim-0.lock").touch()
    Path("root/features/.claim-0.json").write_text(json.dumps({"a": "/other/a.mp4"}))
    avvp("extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS)
    assert "a.npy" in read_audio_lengths("root")


def test_predict_never_replaces_features_of_another_recording(avvp, tiny_weights, tmp_path):
    avvp("extract", write_clip(tmp_path / "first/v.mp4", 1), "--out", "root", "--visual", "clip:Tiny")
    command = ("predict", write_clip(tmp_path / "second/v.mp4", 2), "--classes", "dog")
    avvp(*command)
    avvp(*command, "--features", "root", fails="would replace those of another recording")
    assert read_audio_lengths("root") == {"v.npy": 1}


def test_predict_saves_features_of_finished_videos(avvp, tiny_weights, tmp_path):
    command = ("predict", write_clip(tmp_path / "v.mp4", 1), "--classes", "dog")
    avvp(*command)
    assert "1 already done" in avvp(*command, "--features", "root").err
    assert read_audio_lengths("root") == {"v.npy": 1}


@pytest.mark.parametrize("options", [(), ("--features", "new/root"), ("--features", "new/out")])
def test_failed_predict_leaves_no_directory(avvp, tiny_weights, tmp_path, options):
    Path("empty").mkdir()
    command = ("predict", "--out", "new/out", *options)
    avvp(*command, "absent.mp4", fails="Cannot read absent.mp4")
    avvp(*command, "empty", fails="contains no video")
    avvp(
        *command, write_clip(tmp_path / "v.mp4", 1), "--audio", "clap:empty", fails="Cannot load the weights"
    )
    assert not Path("new").exists()


@pytest.fixture
def edit_extractor(avvp, videos, monkeypatch):
    """Extract `videos` into `root`, and return a function that replaces the audio extractor's code."""

    def edit(code_hash, forward):
        monkeypatch.setattr(feature_set, "hash_extractor_code", lambda config: code_hash)
        monkeypatch.setattr(LogMel, "forward", lambda self, batch: forward(batch))

    edit("old", lambda batch: batch.new_zeros(len(batch), 2))
    avvp("extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS)
    return edit


def make_new_features(batch):
    return batch.new_ones(len(batch), 5)


def assert_all_features_replaced():
    assert read_audio_lengths("root") == {"a.npy": 2, "b.npy": 3, "c.npy": 1}
    assert {np.load(path).sum(1).min() for path in Path("root/features/audio").glob("*.npy")} == {5}
    assert json.loads(Path("root/features/recipe.json").read_text())["widths"]["audio"] == [5]
    assert not list(Path("root/features").glob(".staging*"))


def test_edited_extractor_deletes_nothing_until_all_videos_succeed(avvp, videos, edit_extractor):
    command = ("extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS, "--batch-size", 1)
    expected = read_visible_files("root")
    edit_extractor("raises", lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        avvp(*command)
    assert read_visible_files("root") == expected

    factors = iter([1, 1, 1, 1, 1, np.nan, 1])
    edit_extractor("new", lambda batch: make_new_features(batch) * next(factors))
    avvp(*command, fails=["c.mp4: LogMel returned NaN", "keeps all the features"])
    assert read_visible_files("root") == expected
    assert "1 extracted, 2 already done" in avvp(*command).out
    assert_all_features_replaced()


def test_last_rank_commits_features_of_edited_extractor(videos, edit_extractor):
    extractor_config = resolve_extractor_config(*RAW_EXTRACTOR_ARGS[1::2])
    expected = read_visible_files("root")
    edit_extractor("new", make_new_features)
    extract_videos(videos, "root", extractor_config, None, 1, 2)
    assert read_visible_files("root") == expected
    extract_videos(videos, "root", extractor_config, None, 0, 2)
    assert_all_features_replaced()


def test_interrupted_commit_is_finished_by_next_command(avvp, videos, edit_extractor, monkeypatch):
    edit_extractor("new", make_new_features)
    command = ("extract", videos, "--out", "root", *RAW_EXTRACTOR_ARGS)
    moves = iter([shutil.move])
    with monkeypatch.context() as patch:
        patch.setattr(staging.shutil, "move", lambda *paths: next(moves, lambda *paths: 1 / 0)(*paths))
        with pytest.raises(ZeroDivisionError):
            avvp(*command)
    assert "0 extracted, 3 already done" in avvp(*command).out
    assert_all_features_replaced()


def test_naming_hashes_each_file_once(avvp, tmp_path, monkeypatch):
    def write_waveforms(directory, pitch):
        for index in range(4):
            options = {"make_waveform": lambda times, index=index: make_tone(times + pitch) / (index + 1)}
            write_clip(tmp_path / f"{directory}/{pitch}{index}.wav", 1, None, "pcm_s16le", **options)

    write_waveforms("old", 0)
    avvp("extract", "old", "--out", "root", *RAW_EXTRACTOR_ARGS)
    shutil.rmtree("old")
    write_waveforms("new", 1)
    hashed_paths = []
    compute_sha256 = hashing.compute_file_sha256
    monkeypatch.setattr(
        hashing, "compute_file_sha256", lambda path: hashed_paths.append(path) or compute_sha256(path)
    )
    assert "4 extracted" in avvp("extract", "new", "--out", "root", *RAW_EXTRACTOR_ARGS).out
    assert len(hashed_paths) == 4


def test_naming_matches_moved_duplicates_by_path_suffix(avvp, tmp_path):
    path = write_clip(tmp_path / "in/a/v.mp4", 1)
    shutil.copytree(path.parent, "in/b")
    avvp("extract", "in", "--out", "root", *RAW_EXTRACTOR_ARGS)
    Path("in").rename("moved")
    names = find_videos(["moved/b", "moved/a"], read_extracted_videos(Path("root")))
    assert names == {Path("moved/b/v.mp4"): "b/v", Path("moved/a/v.mp4"): "a/v"}


def test_predict_saves_training_features_without_changing_zero_shot_results(avvp, tiny_weights, videos):
    def predict_events(output_dir, *options):
        avvp("predict", videos, "--classes", "dog", "--threshold", "1e-30", "--out", output_dir, *options)
        return Path(output_dir, "events.tsv").read_text()

    def extract_into_root(root, audio):
        avvp("extract", videos, "--out", root, "--audio", audio, "--visual", "siglip-changes")

    expected = predict_events("plain")
    assert predict_events("saved", "--features", "root") == expected
    assert predict_events("explicit", "--features", "root", "--audio", "clap-windows") == expected
    assert predict_events("clap", "--features", "root", "--audio", "clap") != expected

    write_clip(videos / "d.mp4", 4)
    extract_into_root("root", "clap")
    extract_into_root("training", "clap")
    extract_into_root("windows", "clap-windows")  # as release 0.4.0 saved them
    assert predict_events("extended", "--features", "root") == predict_events("old", "--features", "windows")
    for path in Path("training/features/audio").glob("*.npy"):
        np.testing.assert_allclose(np.load(f"root/features/audio/{path.name}"), np.load(path), atol=0.02)
    assert avvp_zoo.search("root", "dog") == avvp_zoo.search("windows", "dog")


def test_waiting_predict_survives_removal_of_output_directory(tiny_weights, tmp_path):
    predictor = avvp_zoo.Predictor(classes="dog", modality="visual")
    video = write_clip(tmp_path / "v.mp4", 1)
    with ThreadPoolExecutor(1) as executor:
        with lock_directory(Path("out"), "predict"):
            future = executor.submit(predict_files, predictor, video, PredictionRenderer("out"))
            with pytest.raises(TimeoutError):
                future.result(timeout=0.3)
            remove_unused_directories([Path("out")])
        assert future.result().done == [video]
