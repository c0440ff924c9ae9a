"""Held-out videos are recognised by any one stream, and shared silence or soundtracks are not leaks."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny_data import QUICK_TRAINING_ARGS, write_custom

import avvp_zoo
from avvp_zoo import AVVPError, open_dataset, open_split
from avvp_zoo.data.datasets.lfav import LFAV, STREAMS
from avvp_zoo.data.features.compatibility import check_no_leakage
from avvp_zoo.data.features.identity import Identities, compute_sketch
from avvp_zoo.data.features.lineage import read_lineage, to_arrays
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.structures import Lineage
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory

SIZE_OPTIONS = {"model.width": 16, "train_cfg.max_epochs": 1}


def draw_features(seed, video_count=30):
    """Return (videos, streams, T, D) features."""
    return np.random.default_rng(seed).standard_normal((video_count, 2, 10, 16))


def build_identities(features, prefix):
    sketches = [np.array([compute_sketch(video) for video in stream]) for stream in features.swapaxes(0, 1)]
    return Identities.from_stems([f"{prefix}{index}" for index in range(len(features))], sketches)


def find_matched_indices(queries, references):
    matches = [*queries.iter_matches(references), *queries.iter_stream_matches(references)]
    return {match.query_index for match in matches}


@pytest.mark.parametrize("stream", [0, 1])
@pytest.mark.parametrize(("prefix", "noise"), [("renamed", 1e-4), ("video", 0.04)])
def test_one_stream_identifies_video(stream, prefix, noise):
    train, test = draw_features(0), draw_features(1)
    test[3, stream] = train[3, stream] + noise * draw_features(2)[0, 0]
    assert find_matched_indices(build_identities(test, prefix), build_identities(train, "video")) == {3}


def test_stream_matches_at_other_position_after_merging_other_stream_count():
    train, test = draw_features(0), draw_features(1)
    teacher = build_identities(np.concatenate([draw_features(2), test[:, 1:]], 1), "teacher")
    merged = teacher | build_identities(train, "student")
    assert len(find_matched_indices(build_identities(test, "test"), merged)) == len(test)


def test_lineage_with_other_feature_scale_matches_no_unrelated_video():
    merged = build_identities(1000 * draw_features(0, 90), "teacher") | build_identities(
        draw_features(1), "a"
    )
    assert not find_matched_indices(build_identities(draw_features(2), "a"), merged)


@pytest.mark.parametrize(
    ("silence", "silent_count", "prefix"),
    [
        (np.zeros((10, 16)), 30, "video"),
        (np.arange(16.0), 1, "other"),
        (np.arange(16.0), 30, "video"),
        (draw_features(9)[0, 0], 2, "video"),
        (draw_features(9)[0, 0], 20, "other"),
    ],
    ids=["zeros", "one constant", "all constant", "two time-varying", "most time-varying"],
)
def test_silent_stream_identifies_no_video(silence, silent_count, prefix):
    train, test = draw_features(0), draw_features(1)
    train[:silent_count, 0] = test[:silent_count, 0] = silence
    assert not find_matched_indices(build_identities(test, prefix), build_identities(train, "video"))


def test_silent_video_with_blank_visual_stream_matches_no_other_silent_video():
    train, test = draw_features(0), draw_features(1)
    train[0, 0] = test[0, 0] = np.arange(16.0)
    train[0, 1] = 0
    assert not find_matched_indices(build_identities(test, "test"), build_identities(train, "train"))


@pytest.fixture(scope="module")
def leaky_teacher(tmp_path_factory):
    """A run whose videos train_000 to train_002 have test videos' visual features, and its data root."""
    directory = tmp_path_factory.mktemp("leaky")
    root = write_custom(directory / "root")
    for index in range(3):
        visual = np.load(root / f"features/visual/test_00{index}.npy")
        np.save(root / f"features/visual/train_00{index}.npy", visual)
        audio = np.random.default_rng(index).normal(0, 1.4, (len(visual), 32))
        np.save(root / f"features/audio/train_00{index}.npy", audio)
    options = {"data_root": str(root), "work_dir": str(directory / "run")}
    return avvp_zoo.train("han_custom", SIZE_OPTIONS | options).best, root


def test_commands_reject_teacher_with_one_matching_modality(avvp, leaky_teacher, custom_root):
    checkpoint, teacher_root = leaky_teacher
    message = "trained on 3 of the 7 test videos"
    data = ("--data-root", custom_root)
    avvp("test", checkpoint, *data, fails=message)
    avvp("label", "han_custom", *data, "--checkpoint", checkpoint, fails=message)
    avvp("noise", "han_custom", checkpoint, *data, fails=message)
    avvp("label", "han_custom", "--data-root", teacher_root, "--checkpoint", checkpoint, "--out", "labels")
    avvp("noise", "han_custom", checkpoint, "--data-root", teacher_root, "--out", "ratios.tsv")
    for options in (
        [f"load_from={checkpoint}"],
        ["dataset.pseudo_labels=labels"],
        ["dataset.noise_ratios=ratios.tsv"],
        [
            "stages.labels.type=Label",
            f"stages.labels.checkpoint={checkpoint}",
            "dataset.pseudo_labels=@labels",
        ],
    ):
        base_options = (*QUICK_TRAINING_ARGS, "dataset.noise_ratios=None")
        avvp("train", "tencats_custom", *data, *base_options, *options, fails=message)


def test_checkpoint_accepts_track_shared_within_its_dataset(avvp, leaky_teacher):
    assert "Type@AV" in avvp("test", leaky_teacher[0]).out


def test_stage_reads_teacher_only_during_planning(leaky_teacher, monkeypatch):
    checkpoint, root = leaky_teacher
    options = {"data_root": str(root), "dataset.noise_ratios": "@noise"}
    options["stages.noise"] = {"type": "NoiseRatios", "checkpoint": str(shutil.copy(checkpoint, "copy.pth"))}

    def make_plan_and_delete_inputs(settings):
        plan = make_plan(settings)
        Path("copy.pth").unlink()
        monkeypatch.setattr("avvp_zoo.engine.stage_plans.open_checked_splits", None)
        monkeypatch.setattr("avvp_zoo.engine.plan_types.load_settings", None)
        return plan

    monkeypatch.setattr("avvp_zoo.engine.training.make_plan", make_plan_and_delete_inputs)
    assert avvp_zoo.train("han_custom", SIZE_OPTIONS | options).protocol["teacher_chosen_on_validation"]


@pytest.mark.parametrize(
    "arguments",
    [("label", "han_custom", "--out", "out", "--checkpoint"), ("noise", "han_custom", "--out", "out/a.tsv")],
    ids=["label", "noise"],
)
def test_command_locks_output_while_writing(avvp, leaky_teacher, monkeypatch, arguments):
    checkpoint, root = leaky_teacher
    scope = "a" if arguments[0] == "noise" else ""
    written_lineages = []

    def serialize_and_check_lock(written_lineage):
        with pytest.raises(DirectoryLockedError), lock_directory(Path("out"), scope, blocking=False):
            pass
        written_lineages.append(written_lineage)
        return to_arrays(written_lineage)

    monkeypatch.setattr("avvp_zoo.data.features.lineage.to_arrays", serialize_and_check_lock)
    avvp(*arguments, checkpoint, "--data-root", root)
    assert written_lineages


def test_version_1_lineage_file_rejects_one_matching_modality(leaky_teacher, custom_root):
    lineage = open_split(open_dataset("custom", leaky_teacher[1])).get_lineage()
    np.savez("ratios.lineage.npz", format_version=1, **to_arrays(lineage))
    with pytest.raises(AVVPError, match="3 of the 7"):
        test = open_split(open_dataset("custom", custom_root), "test")
        check_no_leakage(read_lineage(Path("ratios.tsv")), test, "teacher")


def test_published_faults_do_not_cover_trained_videos(roots, tmp_path, monkeypatch):
    monkeypatch.setattr(LFAV, "published_faults", 0.5)
    root = shutil.copytree(roots["LFAV"], tmp_path / "lfav")
    for _, directory, _ in STREAMS.values():
        shutil.copy(root / directory / "-tr00000001.npy", root / directory / "-te00000001.npy")
    train, test = (open_split(open_dataset("lfav", root), split) for split in ("train", "test"))
    with pytest.raises(AVVPError, match="1 of the 6 test videos"):
        check_no_leakage(train.get_lineage(), test, "model")

    # The benchmark's own duplicate is tolerated, but a model that trained on a test video is not.
    monkeypatch.setattr(LFAV, "published_duplicates", 0.5)
    check_no_leakage(train.get_lineage(), test, "model")
    videos = test.get_identities()
    leaky_lineage = Lineage({"train": replace(videos, names=videos.names[:1], sketches=videos.sketches[:1])})
    with pytest.raises(AVVPError, match="1 of the 6 test videos"):
        check_no_leakage(leaky_lineage, test, "model")
