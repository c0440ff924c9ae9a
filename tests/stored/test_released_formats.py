"""Files that earlier releases wrote must still open. Add a directory for each new version; never edit one."""

import shutil
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest

import avvp_zoo
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.models.temporal import CATS
from avvp_zoo.models.text import PredictedText

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
CONFIGS = {"v1": "tencats_custom"} | dict.fromkeys(["v2", "v3", "v4"], "tencats_local_custom")


@pytest.mark.parametrize("run_dir", VERSIONS, ids=lambda run_dir: run_dir.name)
def test_stored_run_predicts_scores_and_resumes(run_dir, roots):
    dataset, stored = avvp_zoo.open_dataset("custom", roots["Custom"]), Predictions.load(run_dir / "test.npz")
    predictions = avvp_zoo.predict_split(avvp_zoo.load_model(run_dir / "best.pth"), dataset)
    np.testing.assert_allclose(predictions.segment_prob, stored.segment_prob, atol=1e-4)
    assert avvp_zoo.score(stored, dataset) == pytest.approx(RunDirectory(run_dir).read_results()["test"])

    shutil.copytree(run_dir, "run")
    options = {"data_root": str(roots["Custom"]), "work_dir": "run", "resume": True, "model.width": 8}
    options |= {"train_cfg.max_epochs": 3, "optim_wrapper.optimizer.lr": 0.02, "dataset.noise_ratios": None}
    avvp_zoo.train(CONFIGS[run_dir.name], options)
    assert Path("run/epoch_3.pth").exists()


def test_version_1_keeps_its_defaults_and_input_statistics(roots, monkeypatch):
    for cls, new_defaults in {
        PredictedText: {"threshold": 0.01, "gain": 1.0},
        CATS: {"heads": 2, "receiver": "earlier"},
    }.items():
        monkeypatch.setattr(cls, "__init__", partialmethod(cls.__init__, **new_defaults).__get__(None, cls))
    model, dataset = (
        avvp_zoo.load_model(VERSIONS[0] / "best.pth"),
        avvp_zoo.open_dataset("custom", roots["Custom"]),
    )
    expected = Predictions.load(VERSIONS[0] / "test.npz").segment_prob
    np.testing.assert_allclose(avvp_zoo.predict_split(model, dataset).segment_prob, expected, atol=1e-4)
    audio = np.concatenate([np.load(path) for path in roots["Custom"].glob("features/audio/train_*")])
    np.testing.assert_allclose(model.spec.inputs["audio"].std, audio.std(0), rtol=1e-4)


def test_staged_version_2_run_resumes_with_stored_stages(avvp, roots):
    shutil.copytree(Path(__file__).parent / "staged_v2", "runs")
    options = ["model.width=8", "train_cfg.max_epochs=3", "optim_wrapper.optimizer.lr=0.02"]
    options.append("stages.estimator.options={'model.width':8,'train_cfg.max_epochs':1}")
    paths = ("--data-root", roots["Custom"], "--work-dir", "runs/run")
    resumed = avvp("train", "jomold_custom", *paths, "--resume", "--cfg-options", *options)
    assert "Stage noise is finished" in resumed.err
    assert "after epoch 2" in resumed.err


@pytest.mark.parametrize(("published_name", "run_name"), [("published_v1", "v3"), ("published_v2", "v4")])
def test_published_model_matches_its_run(roots, published_name, run_name):
    model = avvp_zoo.load_model(Path(__file__).parent / published_name)
    predictions = avvp_zoo.predict_split(model, avvp_zoo.open_dataset("custom", roots["Custom"]))
    expected = Predictions.load(Path(__file__).parent / run_name / "test.npz")
    np.testing.assert_allclose(predictions.segment_prob, expected.segment_prob, atol=1e-4)
