"""Stages, models as teachers, and event times as supervision."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.cli import main
from avvp_zoo.config import load_settings
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.runner.loop import TrainLoop
from avvp_zoo.engine.setup import open_data
from avvp_zoo.models.building import get_data_needs
from avvp_zoo.stages.pseudo_labels import tune_thresholds

STUDENT_CONFIG = Path(__file__).resolve().parents[2] / "examples/student_demo.py"
TEACHER_OPTIONS = "stages.teacher.options={'train_cfg.max_epochs': 2, 'model.width': 32}"


def build_student_command(root, work_dir, *options):
    path_arguments = ["--data-root", str(root), "--work-dir", work_dir]
    return ["train", str(STUDENT_CONFIG), *path_arguments, *QUICK_TRAINING_ARGS, TEACHER_OPTIONS, *options]


def assert_same_weights(first, second):
    first_weights, second_weights = (
        torch.load(f"{work_dir}/best.pth")["state_dict"] for work_dir in (first, second)
    )
    torch.testing.assert_close(first_weights, second_weights, atol=0, rtol=0)


def test_stages_match_commands_and_are_cached(avvp, roots):
    root = roots["Demo"]
    assert "Training recommended_custom" in avvp(*build_student_command(root, "runs/first")).err
    (teacher,) = Path("runs/stages").glob("teacher-*/seed_1")
    assert not (teacher / "test.npz").exists()

    data = ("--data-root", root)
    avvp(
        "train",
        "recommended_custom",
        *data,
        "--work-dir",
        "teacher",
        *QUICK_TRAINING_ARGS,
        "train_cfg.max_epochs=2",
    )
    assert_same_weights("teacher", teacher)
    avvp("label", "han_demo", *data, "--checkpoint", "teacher/best.pth", "--out", "labels")
    assert "Stage" not in avvp(*build_student_command(root, "by hand", "dataset.pseudo_labels=labels")).err
    assert_same_weights("by hand", "runs/first")

    reuse_log = avvp(*build_student_command(root, "runs/second", "model.width=16")).err
    assert "Stage labels is finished" in reuse_log
    assert "Training recommended" not in reuse_log
    relabelled = avvp(*build_student_command(root, "runs/third", "stages.labels.tune=True"))
    assert "Stage teacher is finished" in relabelled.err
    assert "tuned on validation" in relabelled.out
    avvp(
        *build_student_command(root, "runs/first", "stages.labels.threshold=0.9", "--resume"),
        fails="different stage labels",
    )
    assert "Type@AV" in avvp("test", "runs/first/best.pth").out
    assert "No problems" in avvp("check", STUDENT_CONFIG, *data).out


def test_interrupted_stage_resumes(avvp, roots, monkeypatch):
    avvp(*build_student_command(roots["Demo"], "whole/run"))
    run_epoch = TrainLoop.run_epoch

    def interrupt_second_epoch(loop):
        if loop.epoch == 1:
            raise KeyboardInterrupt
        run_epoch(loop)

    with monkeypatch.context() as patch:
        patch.setattr(TrainLoop, "run_epoch", interrupt_second_epoch)
        assert main(build_student_command(roots["Demo"], "halves/run")) == 130
    assert "after epoch 1" in avvp(*build_student_command(roots["Demo"], "halves/run", "--resume")).err
    assert_same_weights("whole/run", "halves/run")


def test_changed_labels_invalidate_stages(avvp, custom_root):
    avvp(*build_student_command(custom_root, "runs/first"))
    with (custom_root / "train.csv").open("a") as table:
        table.write("train_000\tCat,Dog,Car\n")
    assert "is finished" not in avvp(*build_student_command(custom_root, "runs/second")).err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("dataset.pseudo_labels=@lables", "Did you mean 'labels'"),
        ("stages.labels.checkpoint=@labels", "no earlier stage"),
        ("stages.labels.tuned=True", "Did you mean 'tune'"),
        ("stages.teacher.options={'train_cfg.max_epoch': 1}", "Did you mean 'max_epochs'"),
        ("model.attention.heads=7", "multiple of 7"),
    ],
)
def test_invalid_option_fails_before_any_stage_trains(avvp, roots, option, message):
    avvp(*build_student_command(roots["Demo"], "runs/run", option), fails=message)
    assert not Path("runs/stages").exists()


def test_benchmark_runs_jomold_stages_per_seed(avvp, roots):
    estimator_options = "stages.estimator.options={'train_cfg.max_epochs': 1, 'model.width': 32}"
    data = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS, estimator_options)
    avvp("benchmark", "jomold_custom", "--seeds", 2, "--work-dir", "b", *data)
    assert len(list(Path("b/stages").glob("noise-*/seed_*/noise_ratios.tsv"))) == 2
    assert avvp_zoo.load_model(next(Path("b").glob("jomold*/seed_2/best.pth"))).targets.has_noise


def test_label_with_checkpoint_masks_classes_and_reports_quality(avvp, custom_root):
    data = ("--data-root", custom_root)
    avvp(
        "train",
        "recommended_custom",
        *data,
        "--work-dir",
        "run",
        "--cfg-options",
        "optim_wrapper.optimizer.lr=0.01",
    )
    command = ("label", "han_custom", *data, "--checkpoint", "run/best.pth", "--out")
    assert "Quality on the validation split: segment/A" in avvp(*command, "plain").out
    avvp(*command, "tuned", "--tune")
    avvp(*command, "plain", fails="already holds")
    plain, tuned = (json.loads(Path(name, "audio/labels.json").read_text()) for name in ("plain", "tuned"))
    assert tuned["quality"]["segment/A"] >= plain["quality"]["segment/A"] > 60
    assert not plain["tuned"]

    video = avvp_zoo.open_split(dataset := avvp_zoo.open_dataset("custom", custom_root))["train_003"]
    (result,) = avvp_zoo.load_model("run/best.pth")(video.audio, video.visual, mode="predict")
    is_detected = result.segment_prob[:, 1] > 0.55 * result.segment_prob.max((0, 1))  # its relative threshold
    expected = is_detected & np.isin(dataset.classes, video.labels)
    np.testing.assert_array_equal(np.load("plain/visual/train_003.npy"), expected)

    avvp(
        "train",
        "han_custom",
        *data,
        *QUICK_TRAINING_ARGS,
        "dataset.pseudo_labels=plain",
        fails="no module of the model reads pseudo labels",
    )
    avvp(
        "train",
        "tencats_custom",
        *data,
        *QUICK_TRAINING_ARGS,
        "dataset.pseudo_labels=plian",
        fails="plian, which has no",
    )
    # The teacher has learned from what are now the test videos.
    (custom_root / "val.csv").replace(custom_root / "test.csv")
    avvp(*command, "leaky", fails="had its epoch chosen on")


def test_tune_thresholds_maximizes_f_score_per_class():
    scores = np.array([[0.1, 0.9, 0.5], [0.3, 0.8, 0.5], [0.35, 0.1, 0.5], [0.99, 0.5, 0.5]])
    label_mask = np.array([[1, 1, 0]] * 3 + [[0, 0, 0]], bool)
    truth = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
    assert tune_thresholds(scores, label_mask, truth, np.full(3, 0.7)).tolist() == pytest.approx(
        [0.2, np.inf, 0.7]
    )


def add_event_times(root, name="train_001"):
    dataset = avvp_zoo.open_dataset("custom", root)
    labels = np.flatnonzero(dataset.videos("train").labels[dataset.videos("train").names.index(name)])
    with (root / "eval_visual.csv").open("a") as table:
        table.writelines(f"{name}\t2\t4.5\t{dataset.classes[label]}\n" for label in labels)
    return labels


def test_segment_labels_reach_only_training_batches_that_need_them(custom_root):
    labels = add_event_times(custom_root)

    def load_first_batch(config, split, **loader_kwargs):
        data = open_data(load_settings(config, {"data_root": str(custom_root)}), [split])[split]
        return Loader(data, **loader_kwargs).gather(np.arange(3))

    batch = load_first_batch("recommended_custom", "train", batch_size=3)
    expected = torch.zeros_like(batch.segment_labels)
    expected[1, 1, 2:5, labels] = 1
    assert torch.equal(batch.segment_labels, expected)
    assert batch.timed.tolist() == [False, True, False]
    assert load_first_batch("han_custom", "train", batch_size=3).segment_labels is None
    assert load_first_batch("recommended_custom", "val", batch_size=3).segment_labels is None
    assert load_first_batch("recommended_custom", "train").segment_labels is None


def test_event_time_supervision_is_recorded_and_must_be_complete(avvp, custom_root):
    command = ("train", "recommended_custom", "--data-root", custom_root, *QUICK_TRAINING_ARGS, "--work-dir")
    avvp(*command, "without")
    labels = add_event_times(custom_root)
    assert "event times of 1 videos" in avvp(*command, "with").out
    losses = [
        json.loads(Path(run, "history.json").read_text())["epochs"][0]["losses"]
        for run in ("without", "with")
    ]
    assert "loss_times" not in losses[0]
    assert losses[1]["loss_times"] > 0
    absent = next(
        name
        for index, name in enumerate(avvp_zoo.open_dataset("custom", custom_root).classes)
        if index not in labels
    )
    with (custom_root / "train.csv").open("a") as table:
        table.write(f"train_001\t{absent}\n")
    avvp(*command, "partly", fails=f"train_001 ({absent})")


def test_unav100_configs_ignore_training_event_times(avvp, roots, tmp_path):
    names = [name for name in avvp_zoo.list_configs() if "unav100" in name]
    timed = [name for name in names if get_data_needs(load_settings(name).model).segment_labels]
    assert len(names) >= 6
    assert timed == ["unav_unav100", "uwav_teacher_unav100"]
    moved = shutil.copytree(roots["UnAV100"], tmp_path / "moved")
    annotations = json.loads((path := moved / "annotations/unav100_annotations.json").read_text())
    for video in annotations["database"].values():
        if video["subset"] == "Train":
            video["annotations"][0]["segment"] = [0, 3]
    path.write_text(json.dumps(annotations))
    for work_dir, root in {"a": roots["UnAV100"], "b": moved}.items():
        avvp(
            "train", "recommended_unav100", "--data-root", root, "--work-dir", work_dir, *QUICK_TRAINING_ARGS
        )
    assert_same_weights("a", "b")
