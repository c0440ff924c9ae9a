import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.metrics.fscore import EXCLUSIVE_SCORES, MAIN_SCORES

EXAMPLES_DIR = Path(__file__).resolve().parents[2] / "examples"


def read_results(work_dir):
    return json.loads(Path(work_dir, "results.json").read_text())


def test_train_test_and_score_report_equal_scores(avvp, roots):
    data = ("--data-root", roots["Custom"])
    outcome = avvp(
        "train",
        "tencats_local_custom",
        *data,
        *QUICK_TRAINING_ARGS,
        "train_cfg.max_epochs=3",
        "--work-dir",
        "run",
    )
    assert "left" in outcome.err
    assert len((outcome.out + outcome.err).splitlines()) < 16
    assert "Environment" in next(Path("run").glob("*/*.log")).read_text()
    assert sorted(path.name for path in Path("run").glob("*.pth")) == ["best.pth", "epoch_3.pth"]

    results, history = read_results("run"), json.loads(Path("run/history.json").read_text())["epochs"]
    assert list(results) == ["val", "test", "protocol"]
    assert list(results["test"]) == [*MAIN_SCORES, "mean", *EXCLUSIVE_SCORES]
    assert results["val"] == max(history, key=lambda epoch: epoch["val"]["mean"])["val"]
    assert results["protocol"]["uses_test_labels"] is False
    assert results["protocol"]["videos"] == {"train": 24, "val": 7, "test": 7}

    avvp("test", "run/tencats_local_custom.py", "run/best.pth", "--dump", "dump.npz")
    assert read_results("run") == results
    assert read_results(next(Path("run").glob("*/results.json")).parent)["test"] == results["test"]
    assert (
        json.loads(avvp("score", "dump.npz", "--dataset", "custom", *data, "--json").out) == results["test"]
    )

    model = avvp_zoo.create_model("tencats_local_custom", "run/best.pth", options={"model.width": 32})
    dataset = avvp_zoo.open_dataset("custom", roots["Custom"])
    assert avvp_zoo.score(avvp_zoo.predict_split(model, dataset), dataset) == results["test"]


def test_demo_learns_and_is_reported_as_synthetic(avvp):
    outcome = avvp("train", "tencats_demo", "--cfg-options", "train_cfg.max_epochs=2")
    assert "synthetic" in outcome.out
    assert read_results("work_dirs/tencats_demo")["test"]["mean"] > 55
    assert Path("work_dirs/tencats_demo/timeline.png").read_bytes().startswith(b"\x89PNG")


def test_held_out_labels_never_reach_predictions(avvp, roots, tmp_path):
    changed = shutil.copytree(roots["LLP"], tmp_path / "changed")
    for name in ("val_pd", "test_pd", "eval_audio", "eval_visual"):
        path = changed / f"AVVP_{name}.csv"
        path.write_text(
            path.read_text().replace("Speech", "Banjo").replace("Dog", "Cello").replace("Car", "Blender")
        )
    for path in [
        *changed.glob("*/segment_pseudo_labels/-va*"),
        *changed.glob("*/segment_pseudo_labels/-te*"),
    ]:
        path.unlink()
    for work_dir, root in {"a": roots["LLP"], "b": changed}.items():
        avvp("train", "tencats_llp", "--data-root", root, "--work-dir", work_dir, *QUICK_TRAINING_ARGS)
    for split in ("val", "test"):
        np.testing.assert_equal(dict(np.load(f"a/{split}.npz")), dict(np.load(f"b/{split}.npz")))

    avvp(
        "train",
        "tencats_llp_oracle",
        "--data-root",
        changed,
        *QUICK_TRAINING_ARGS,
        fails="-te00000000.npy is missing",
    )
    assert (
        "test labels"
        in avvp("train", "tencats_llp_oracle", "--data-root", roots["LLP"], *QUICK_TRAINING_ARGS).out
    )
    assert read_results("work_dirs/tencats_llp_oracle")["protocol"]["uses_test_labels"] is True


def test_unav100_reports_map(avvp, roots):
    avvp(
        "train",
        "coleaf_unav100",
        "--data-root",
        roots["UnAV100"],
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
        "dataset.grid=native",
    )
    scores = json.loads(
        avvp("score", "run/test.npz", "--dataset", "unav100", "--data-root", roots["UnAV100"], "--json").out
    )
    assert scores == read_results("run")["test"]
    assert {"segment/AV", "event/AV", "mean", "mAP", "mAP@0.5"} <= scores.keys()


def test_train_without_held_out_splits_requires_no_validate(avvp, custom_root):
    for name in ("val.csv", "test.csv", "eval_audio.csv", "eval_visual.csv"):
        (custom_root / name).unlink()
    shutil.rmtree(custom_root / "pseudo_labels")
    command = (
        "train",
        "tencats_local_custom",
        "--data-root",
        custom_root,
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
        "train_cfg.max_epochs=2",
    )
    avvp(*command, fails="--no-validate")
    avvp(*command, "--no-validate")
    assert torch.load("run/best.pth", weights_only=True)["meta"]["epoch"] == 2


def test_estimated_noise_ratios_are_used(avvp, roots):
    data = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS)
    avvp("train", "jomold_estimator_custom", *data, "--work-dir", "first")
    avvp("noise", "jomold_estimator_custom", "first/best.pth", *data)
    avvp("train", "jomold_custom", *data, "dataset.noise_ratios=noise_ratios.tsv", "--work-dir", "second")
    assert avvp_zoo.load_model("second/best.pth").targets.has_noise
    assert not avvp_zoo.load_model("first/best.pth").spec.noise_ratios


def test_tensorboard_logs_auto_scaled_lr(avvp, roots):
    backend = "visualizer.vis_backends=[{'type': 'TensorboardVisBackend'}, {'type': 'LocalVisBackend'}]"
    options = (*QUICK_TRAINING_ARGS, backend, "train_dataloader.batch_size=8", "--auto-scale-lr")
    avvp("train", "han_demo", "--data-root", roots["Demo"], "--work-dir", "run", *options)
    assert b"loss_video" in next(Path("run").glob("*/vis_data/events.out.*")).read_bytes()
    logged = json.loads(next(Path("run").glob("*/vis_data/scalars.json")).read_text().splitlines()[0])
    assert logged["lr"] == pytest.approx(5e-4)


def test_example_module_trains(avvp, roots):
    assert len((EXAMPLES_DIR / "smoothing.py").read_text().splitlines()) < 40
    avvp(
        "train",
        EXAMPLES_DIR / "smoothing_demo.py",
        "--data-root",
        roots["Demo"],
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
    )
    assert type(avvp_zoo.load_model("run/best.pth").branch.temporal).__name__ == "LocalSmoothing"
    avvp_zoo.check_part("LocalSmoothing")


USER_MODULE_SOURCE = """
import numpy as np
from avvp_zoo import DATASETS, MODELS
from avvp_zoo.data import Dataset, FeatureFiles, Videos
from avvp_zoo.models import Loss
from avvp_zoo.structures import Events

@MODELS.register_module()
class Sparsity(Loss):
    def forward(self, step):
        return step.prediction.segment_prob[:, step.batch.mask].mean()

@DATASETS.register_module()
class Barks(Dataset):
    classes = ["bark", "other"]

    def videos(self, split):
        return Videos([f"{split}_000", f"{split}_001"], np.eye(2, dtype=bool))

    def events(self, split):
        return Events(np.arange(2), np.arange(2), np.zeros(2), np.full(2, 3.0), np.ones((2, 2), bool))

    def features(self):
        return {m: FeatureFiles(m, self.root / "features" / m) for m in ("audio", "visual")}
"""


def test_train_accepts_user_defined_loss_and_dataset(avvp, roots):
    Path("outside.py").write_text(USER_MODULE_SOURCE)
    options = ("custom_imports.imports=outside", "dataset.type=Barks", "model.losses.sparse.type=Sparsity")
    avvp(
        "train", "han_demo", "--data-root", roots["Demo"], "--work-dir", "run", *QUICK_TRAINING_ARGS, *options
    )
    assert json.loads(Path("run/history.json").read_text())["epochs"][0]["losses"]["loss_sparse"] > 0
    assert read_results("run")["protocol"]["videos"]["test"] == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("train_cfg.max_epoch=1", "Did you mean 'max_epochs'"),
        ("data_rot=x", "Did you mean 'data_root'"),
        ("model.atention.heads=2", "Did you mean 'attention'"),
        ("model.temporal.topk=2", "Did you mean 'top_k'"),
        ("model.temporal.type=CAST", "Did you mean 'CATS'"),
        ("model.losses.vidoe.weight=2", "Did you mean 'video'"),
        ("model.reference.haed.type=MMILHead", "Did you mean 'head'"),
        ("optim_wrapper.optimizer.lrr=1", "Did you mean 'lr'"),
        ("param_scheduler.gama=1", "Did you mean 'gamma'"),
        ("dataset.noise_ratio=x", "Did you mean 'noise_ratios'"),
        ("selection_metric=segment/Type", "Did you mean 'segment/Type@AV'"),
        ("model.losses.video.wieght=2", "Did you mean 'weight'"),
        ("custom_hooks=[{'type': 'EMAHok'}]", "Did you mean 'EMAHook'"),
        ("model.targets.smoothing=0.1", "must be a pair"),
        ("model.width=wide", "must be an integer >= 1"),
        ("train_dataloader.batch_size=0", "must be an integer >= 1"),
        ("optim_wrapper.optimizer.lr=fast", "optim_wrapper"),
        ("model.attention.heads=2", "First choose a part for it, with model.attention.type=NAME"),
        ("model.temporal.heads=7", "multiple of 7"),
        ("custom_imports.imports=nowhere", "Cannot import 'nowhere'"),
    ],
)
def test_invalid_option_reports_cause(avvp, roots, option, message):
    avvp(
        "train",
        "tencats_local_custom",
        "--data-root",
        roots["Custom"],
        *QUICK_TRAINING_ARGS,
        option,
        fails=message,
    )


def test_unknown_config_suggests_name(avvp):
    avvp("train", "tencat_llp", fails="Did you mean 'tencats_llp'")


def test_list_prints_configs_modules_and_datasets(avvp):
    assert {"tencats_llp", "cats_audio_llp", "CATS", "BiT", "LLP"} <= set(avvp("list").out.split())
