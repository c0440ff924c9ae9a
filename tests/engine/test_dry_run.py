"""`avvp check` fails wherever the set-up of training would."""

import shutil
from pathlib import Path

import pytest

from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.engine.runner.loop import TrainLoop
from avvp_zoo.text import encoders


@pytest.fixture
def check(avvp, custom_root, monkeypatch, tmp_path):
    monkeypatch.setenv("AVVP_CACHE", str(tmp_path / "cache"))  # Other tests cache prompt embeddings.
    monkeypatch.delattr(TrainLoop, "run")
    for encoder_class in (encoders.CLAPText, encoders.SigLIPText):
        monkeypatch.setattr(encoder_class, "__call__", lambda *_: pytest.fail("A text encoder was loaded."))

    def run_check(config, *options, **expected):
        # Importing OpenCLIP, for the default encoder's width, takes several seconds.
        defaults = ("model.width=16", "text_encoders.visual={'type': 'SigLIPText'}")
        result = avvp(
            "check", config, "--data-root", custom_root, "--cfg-options", *defaults, *options, **expected
        )
        assert not Path("work_dirs").exists()
        return result

    return run_check


@pytest.mark.parametrize("config", ["leap_custom", "nrep_custom", "evipls_custom", "lsld_custom"])
def test_check_rejects_features_outside_text_space(check, custom_root, config):
    shutil.rmtree(custom_root / "prompts")
    check(config, fails=["The stage labels would fail", "are not in the text space (512 wide)"])
    write_extractor_config(custom_root, {"audio": [{"type": "VGGish"}], "visual": [{"type": "ResNet"}]}, {})
    check(config, fails="no matching text encoder")


@pytest.mark.parametrize(
    "config", ["leap_custom", "nrep_custom", "evipls_custom", "jomold_custom", "ma_custom"]
)
def test_check_accepts_staged_config(check, config):
    assert "No problems" in check(config).out


def test_check_names_text_encoders_that_it_did_not_load(check, custom_root):
    shutil.rmtree(custom_root / "prompts")
    assert "CLAPText and SigLIPText" in check("tencats_custom").err


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("han_custom", ["optim_wrapper.optimizer.lr=-1"], "Cannot build the optimizer"),
        ("han_custom", ["param_scheduler.step_size=0"], "Cannot run the scheduler StepLR"),
        ("han_custom", ["model.frozen=['encoder','attention','head']"], "Every weight is frozen"),
        ("han_custom", ["precision=fp64"], "Unknown precision"),
        ("han_custom", ["device=nonexistent"], "is not available"),
        ("han_custom", ["visualizer.vis_backends=[{'type': 'AimVisBackend'}]"], "pip install aim"),
        (
            "han_custom",
            [
                "validate=False",
                "custom_hooks=[{'type': 'EarlyStoppingHook', 'monitor': 'mean', 'rule': 'greater'}]",
            ],
            "no validation",
        ),
        (
            "evipls_custom",
            ["stages.first_round.options={'precision': 'fp64'}"],
            "stage first_round would fail",
        ),
    ],
)
def test_check_rejects_invalid_setup(check, config, options, message):
    check(config, *options, fails=message)


def test_check_rejects_tuning_without_event_times(check, custom_root):
    for path in custom_root.glob("eval_*.csv"):
        path.unlink()
    check("evipls_custom", fails="no event times to tune thresholds on")


def test_check_rejects_upstream_teacher_with_other_classes(check, custom_root, tmp_path):
    other_root = shutil.copytree(custom_root, tmp_path / "other")
    for path in [other_root / "classes.txt", *other_root.glob("*.csv")]:
        path.write_text(path.read_text().replace("Dog", "Wolf"))
    teacher = {"type": "Train", "config": "han_custom", "options": {"data_root": str(other_root)}}
    stages = {"teacher": teacher, "labels": {"type": "Label", "checkpoint": "@teacher"}}
    check("valor_custom", f"stages={stages}", "dataset.pseudo_labels=@labels", fails="not trained on Dog")


@pytest.mark.parametrize("encoder_class", [encoders.CLAPText, encoders.SigLIPText])
def test_get_width_matches_embeddings(encoder_class, tiny_weights):
    encoder = encoder_class()
    assert encoder.get_width() == encoder(["a dog"]).shape[1]
