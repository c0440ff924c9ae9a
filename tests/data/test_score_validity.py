"""Every command that reports a score rejects data on which that score would be invalid."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny_data import QUICK_TRAINING_ARGS, write_custom

import avvp_zoo
from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.pseudo_labels import LabelRecord, write_record
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.structures import MODALITIES, DataNeeds


@pytest.fixture(scope="module")
def run(tmp_path_factory, roots):
    options = {"data_root": str(roots["Custom"]), "model.width": 16, "train_cfg.max_epochs": 1}
    return avvp_zoo.train("han_custom", options | {"work_dir": str(tmp_path_factory.mktemp("run"))})


@pytest.fixture
def run_commands(avvp, run, custom_root):
    data = ("--data-root", custom_root)
    options = (*data, *QUICK_TRAINING_ARGS, "model.width=16")
    command_lines = {
        "check": ("check", "han_custom", *data),
        "train": ("train", "han_custom", *options),
        "test": ("test", "han_custom", run.folder / "best.pth", *options),
        "score": ("score", run.folder / "test.npz", "--dataset", "custom", *data, "--json"),
    }
    return lambda names, **expected: [avvp(*command_lines[name], **expected) for name in names.split()]


def edit_file(path, pattern, replacement):
    text = path.read_text()
    assert re.search(pattern, text, re.MULTILINE)
    path.write_text(re.sub(pattern, replacement, text, flags=re.MULTILINE))


def edit_events(root, pattern, replacement):
    for modality in MODALITIES:
        edit_file(root / f"eval_{modality}.csv", pattern, replacement)


def transform_features(root, pattern, function):
    for path in root.glob(f"features/{pattern}.npy"):
        np.save(path, function(np.load(path)))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"^test_00[1-3].*\n", "", "3 test video(s) have a video-level label with no event times"),
        (r"^(test\S+)\t(\d+)\t(\d+)", r"\1\t\g<2>0\t\g<3>0", "give times in seconds"),
        (r"^(test\S+)\t(\d+)\t(\d+)", r"\1\t\g<2>e-2\t\g<3>e-2", "first tenth"),
        (r"^(test_001)\t(\d+)\t(\d+)", r"\1\t\3\t\2", "empty or reversed"),
        (r"^test_001", "test_0O1", "Did you mean 'test_001'"),
    ],
)
def test_commands_reject_invalid_event_tables(run_commands, custom_root, pattern, replacement, message):
    edit_events(custom_root, pattern, replacement)
    run_commands("check train test score", fails=message)


def test_score_ignores_file_extensions_in_names(run_commands, custom_root, run):
    edit_file(custom_root / "eval_audio.csv", r"^(test_\d+)", r"\1.mp4")
    edit_file(custom_root / "test.csv", r"^(test_00[0-3])", r"\1.MOV")
    assert json.loads(run_commands("score")[0].out) == run.results["test"]


def test_commands_reject_video_in_two_splits(run_commands, custom_root):
    edit_file(custom_root / "train.csv", r"\Z", "test_002\tDog\n")
    run_commands("check train test score", fails="test_002 is in both the train and the test")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_commands_reject_renamed_training_video(run_commands, custom_root, dtype):
    for modality in MODALITIES:
        directory = custom_root / "features" / modality
        np.save(directory / "copy.npy", np.load(directory / "train_005.npy").astype(dtype))
    edit_file(custom_root / "test.csv", r"\Z", "copy\t\n")
    run_commands("check train", fails="train_005 (train) and copy (test)")
    (custom_root / "train.csv").unlink()
    run_commands("test", fails=["was trained on 1 of the 8 test videos", "copy"])


def test_checkpoint_rejects_its_training_videos(avvp, custom_root, tmp_path):
    merged = shutil.copytree(custom_root, tmp_path / "merged")
    edit_file(merged / "train.csv", r"\Z", (merged / "test.csv").read_text())
    for name in ("val.csv", "test.csv", "eval_audio.csv", "eval_visual.csv"):
        (merged / name).unlink()
    # As if they had been extracted on another device.
    transform_features(
        merged,
        "*/test_*",
        lambda features: features + np.random.default_rng(0).normal(0, 0.04, features.shape),
    )
    avvp(
        "train",
        "han_custom",
        "--data-root",
        merged,
        "--no-validate",
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
    )
    data = ("--data-root", custom_root, *QUICK_TRAINING_ARGS)
    avvp("test", "han_custom", "run/best.pth", *data, fails="trained on 7 of the 7 test videos")
    avvp("train", "han_custom", *data, "load_from=run/best.pth", fails="trained on 7 of the 7 test videos")
    with pytest.raises(AVVPError, match="trained on 7 of"):
        avvp_zoo.predict_split(avvp_zoo.load_model("run/best.pth"), open_dataset("custom", custom_root))
    avvp("test", "han_custom", "run/best.pth", "--split", "val", *data)


def test_checkpoint_accepts_different_videos_with_same_names(run_commands, custom_root):
    edit_events(custom_root, "^test_", "train_")
    edit_file(custom_root / "test.csv", "^test_", "train_")
    for path in custom_root.glob("features/*/test_*"):
        path.replace(path.with_name(path.name.replace("test", "train")))
    (custom_root / "train.csv").unlink()
    run_commands("test")


@pytest.mark.parametrize(
    "change",
    [
        lambda features: (20 * features + 128).clip(0, 255).round(),
        lambda features: features / 6,
        lambda features: features + 4,
    ],
)
def test_commands_reject_rescaled_features(run_commands, custom_root, change):
    transform_features(custom_root, "audio/test_*", change)
    run_commands("check train", fails="audio features of the test split differ from those of the train split")
    run_commands("test", fails="audio features in")


def test_train_warns_about_unused_event_times(run_commands, custom_root):
    edit_file(custom_root / "eval_audio.csv", r"\Z", "train_000\t0\t2\tDog\n")
    assert "video labels alone" in run_commands("train")[0].err


def test_train_requires_no_validate_with_empty_tables(avvp, run_commands, custom_root):
    for name in ("eval_audio.csv", "eval_visual.csv"):
        (custom_root / name).unlink()
    (custom_root / "val.csv").write_text("")
    (custom_root / "test.csv").write_text("filename,event_labels\n")
    assert "--no-validate" in run_commands("check")[0].err
    run_commands("train", fails=["val.csv lists no video", "--no-validate"])
    avvp("train", "han_custom", "--data-root", custom_root, "--no-validate", *QUICK_TRAINING_ARGS)


def load_pseudo_labels(root):
    return open_checked_splits(open_dataset("custom", root), ["train"], DataNeeds(False, "training"))[
        "train"
    ].pseudo_labels


def test_pseudo_labels_are_reordered_by_class_name(tmp_path):
    root = write_custom(tmp_path / "set", train=80)
    classes, before = open_dataset("custom", root).classes, load_pseudo_labels(root)["audio"].array
    (root / "classes.txt").write_text("\n".join(reversed(classes)))
    with pytest.raises(AVVPError, match=r"another order.*labels\.json"):
        load_pseudo_labels(root)
    for modality in MODALITIES:
        write_record(root / "pseudo_labels" / modality, LabelRecord(classes, masked=True))
    np.testing.assert_array_equal(load_pseudo_labels(root)["audio"].array, before[:, ::-1])
    edit_file(root / "train.csv", r"^(train_007\t).*", r"\1")
    with pytest.raises(AVVPError, match="before the video-level labels of train_007 changed"):
        load_pseudo_labels(root)
    edit_file(root / "classes.txt", r"\Z", "\nRain")
    with pytest.raises(AVVPError, match="no pseudo labels for Rain"):
        load_pseudo_labels(root)


@pytest.mark.parametrize("with_features", [True, False])
def test_score_rejects_incomplete_dump(run, custom_root, with_features):
    if not with_features:
        shutil.rmtree(custom_root / "features")
    dump = replace(Predictions.load(run.folder / "test.npz"), segment_prob=None)
    truncated_dump = replace(
        dump, lengths=dump.lengths // 2, decisions=dump.decisions[: (dump.lengths // 2).sum()]
    )
    with pytest.raises(AVVPError, match="do not match the length"):
        avvp_zoo.score(truncated_dump, "custom", custom_root)
    with pytest.raises(AVVPError, match="lacks or repeats Bell"):
        avvp_zoo.score(
            replace(dump, classes=dump.classes[1:], decisions=dump.decisions[..., 1:]), "custom", custom_root
        )


def test_dump_is_not_padded_to_longest_video():
    lengths = np.array([3600, *[10] * 1000])
    prob = np.random.default_rng(0).random((lengths.sum(), 2, 5), np.float32)
    Predictions(list(map(str, range(1001))), list("abcde"), lengths, prob > 0.5, prob).save("dump.npz")
    assert Path("dump.npz").stat().st_size < 2 * prob.nbytes
    assert np.load("dump.npz")["decisions"].shape == prob.shape
    np.testing.assert_array_equal(Predictions.load("dump.npz").segment_prob, prob)


def test_commands_reject_duplicate_with_all_zero_stream(run_commands, custom_root):
    directory = custom_root / "features"
    np.save(directory / "audio/train_005.npy", np.zeros_like(np.load(directory / "audio/train_005.npy")))
    for modality in MODALITIES:
        shutil.copy(directory / modality / "train_005.npy", directory / modality / "copy.npy")
    edit_file(custom_root / "test.csv", r"\Z", "copy\t\n")
    run_commands("check train", fails="train_005 (train) and copy (test)")
