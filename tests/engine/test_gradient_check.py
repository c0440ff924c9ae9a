"""Modules that get no gradient are rejected, both before training and in stored runs."""

import json
from pathlib import Path

import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, write_custom

import avvp_zoo


@pytest.fixture
def train(avvp, tmp_path):
    root = write_custom(tmp_path / "data", train=8, val=3, test=3)  # bf16 is slow on most CPUs.

    def run_train(config, *options, **expected):
        path_arguments = ("--data-root", root, "--work-dir", "run")
        return avvp("train", config, *path_arguments, *QUICK_TRAINING_ARGS, *options, **expected)

    return run_train


NO_STAGES = "dataset.pseudo_labels=None"
NO_REFERENCE_LOSSES = [
    f"model.reference_losses.{name}=None"
    for name in avvp_zoo.load_config("coleaf_custom").model.reference_losses
]


@pytest.mark.parametrize(
    ("config", "options", "module_description"),
    [
        ("mmcse_custom", [NO_STAGES, "model.temporal.type=CATS"], "CATS in model.temporal"),
        ("mmcse_custom", [NO_STAGES, "model.temporal=[{'type': 'CATS'}]"], "CATS in model.temporal.0"),
        ("coleaf_custom", NO_REFERENCE_LOSSES, "UnimodalHead in model.reference.head"),
    ],
)
def test_gradient_check_names_unreached_module(train, config, options, module_description):
    train(config, *options, fails=["No loss reaches", module_description])
    assert not list(Path("run").glob("*.pth"))


def test_gradient_check_accepts_delayed_loss(train):
    train("mgn_custom", "model.losses.tokens.epochs=(4,None)")


def downgrade_checkpoint(path, dropped_state_indices=()):
    stored = torch.load(path)
    stored["meta"]["avvp_zoo"] = "0.1.0"
    for index in dropped_state_indices:
        del stored["training"]["optimizer"][index]
    torch.save(stored, path)


def test_resume_rejects_legacy_run_with_untrained_head(train):
    train("tencats_custom", "precision=bf16")
    downgrade_checkpoint("run/epoch_1.pth")
    train("tencats_custom", "precision=bf16", "train_cfg.max_epochs=2", "--resume")

    names = [name for name, _ in avvp_zoo.load_model("run/best.pth").named_parameters()]
    downgrade_checkpoint("run/epoch_2.pth", [names.index("branch.head.presence.weight")])
    train("tencats_custom", "precision=bf16", "train_cfg.max_epochs=3", "--resume", fails="never learned")
    assert Path("run/results.json").exists()


def test_benchmark_warns_of_legacy_run_with_untrained_head(train, avvp):
    train("tencats_custom", "precision=bf16")
    results = json.loads(Path("run/results.json").read_text())
    for version, expects_warning in [("2.6.0", True), ("2.10.0+cu128", True), ("2.11.0", False)]:
        results["protocol"]["versions"] |= {"avvp_zoo": "0.1.0", "torch": version}
        Path("run/results.json").write_text(json.dumps(results))
        assert ("Train it again" in avvp("benchmark", "run").err) == expects_warning, version
