"""Plans, fingerprints, and the changes that resuming accepts or rejects."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo import AVVPError, load_config
from avvp_zoo.config import load_settings
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.engine.runner.loop import TrainLoop
from avvp_zoo.models.attention import HANAttention
from avvp_zoo.text.tables import read_prompt_table, write_prompt_table
from avvp_zoo.utils.console import logger

TWO_EPOCHS = "train_cfg.max_epochs=2"


@pytest.fixture
def train(avvp, custom_root):
    def run_train(*options, config="han_custom", root=custom_root, **expected):
        return avvp(
            "train",
            config,
            "--data-root",
            root,
            "--work-dir",
            "run",
            *QUICK_TRAINING_ARGS,
            *options,
            **expected,
        )

    return run_train


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def perturb_array(path):
    np.save(path, np.load(path) * np.float32(0.99))


def negate_prompt_table(path):
    write_prompt_table(path, {prompt: -embedding for prompt, embedding in read_prompt_table(path).items()})


def append_text(path, text):
    path.write_text(path.read_text() + text)


DATA_EDITS = {
    "train labels": lambda root: append_text(root / "train.csv", "train_000\tCat,Dog,Car\n"),
    "train audio features": lambda root: perturb_array(root / "features/audio/train_003.npy"),
    "train visual pseudo labels": lambda root: perturb_array(root / "pseudo_labels/visual/train_003.npy"),
    "val event times": lambda root: append_text(root / "eval_audio.csv", "val_000\t0\t1\tCat\n"),
    "test videos": lambda root: replace_text(
        root / "test.csv", (root / "test.csv").read_text().split("\n")[2], ""
    ),
    "audio prompt embeddings": lambda root: negate_prompt_table(root / "prompts/audio.npz"),
}


def test_resume_rejects_changed_data(train, custom_root, tmp_path, subtests):
    train(config="tencats_custom")
    before = Path("run/results.json").read_text()
    for content_key, edit_data in DATA_EDITS.items():
        with subtests.test(content_key):
            edit_data(root := shutil.copytree(custom_root, tmp_path / content_key))
            messages = [f"different {content_key}", "new --work-dir"]
            train(TWO_EPOCHS, "--resume", config="tencats_custom", root=root, fails=messages)
            assert Path("run/results.json").read_text() == before


SETTING_CHANGES = {
    "optim_wrapper.optimizer.lr=0.1": "lr was 0.00015 and is now 0.1",
    "model.losses.video.weight=2": "weight was 1 and is now 2",
    "model.attention.dropout=0.5": "dropout was 0.1",
    "train_dataloader.batch_size=3": "batch_size was 16",
    "train_cfg.max_epochs=1": "max_epochs was 2",
    "--seed=5": "seed was 1 and is now 5",
    "--precision=bf16": "precision was fp32",
    "--no-validate": "validate was True",
}


def test_resume_rejects_changed_settings(train, subtests):
    train(TWO_EPOCHS, "--precision=fp32")
    for option, message in SETTING_CHANGES.items():
        with subtests.test(option):
            train(TWO_EPOCHS, option, "--resume", fails=message)


def test_resume_accepts_changes_outside_fingerprint(train, custom_root, tmp_path):
    train("--precision=fp32", "--seed=4")
    moved = shutil.copytree(custom_root, tmp_path / "moved")
    header, *rows = (moved / "eval_audio.csv").read_text().splitlines()
    (moved / "eval_audio.csv").write_text("\r\n".join([header, *reversed(rows)]))
    train(
        TWO_EPOCHS,
        "log_interval=3",
        "replay=False",
        "model.attention.feed_forward=None",
        "--resume",
        root=moved,
    )
    protocol = json.loads(Path("run/results.json").read_text())["protocol"]
    assert (protocol["seed"], protocol["precision"]) == (4, "fp32")


def test_interrupted_extension_archives_stale_results(train, monkeypatch):
    from avvp_zoo.cli import main

    train()
    finished = {name: Path("run", name).read_bytes() for name in ("results.json", "best.pth", "test.npz")}
    run_epoch = TrainLoop.run_epoch

    def interrupt_third_epoch(loop):
        if loop.epoch == 2:
            raise KeyboardInterrupt
        run_epoch(loop)

    monkeypatch.setattr(TrainLoop, "run_epoch", interrupt_third_epoch)
    assert main(["train", "run/han_custom.py", "--resume", "--cfg-options", "train_cfg.max_epochs=3"]) == 130
    assert Path("run/epoch_2.pth").exists()
    assert not Path("run/results.json").exists()
    assert finished == {name: Path("run/after_1_epochs", name).read_bytes() for name in finished}


FINGERPRINT_SCRIPT = """
import sys
from avvp_zoo.config import load_settings
from avvp_zoo.engine.plan import make_plan

options = {"data_root": sys.argv[1], "custom_imports.imports": "mine", "model.losses.mine.type": "Mine"}
for edit in sys.argv[2:]:
    exec(edit)
    print(make_plan(load_settings("han_custom", options)).fingerprint)
"""
PLUGIN_SOURCE = """
from avvp_zoo import MODELS
from avvp_zoo.models import Loss

@MODELS.register_module()
class Mine(Loss):
    def forward(self, step):
        from helper import FACTOR
        return FACTOR * step.prediction.video_prob.mean()
"""


def test_fingerprint_tracks_plugin_code_and_imports(custom_root):
    Path("mine.py").write_text(PLUGIN_SOURCE)
    Path("helper.py").write_text("FACTOR = 1\n")
    edits = [
        "",
        *(
            f"open({name!r}, 'a').write({text!r})"
            for name, text in [
                ("mine.py", "# A note\n"),
                ("mine.py", "X = 1\n"),
                ("helper.py", "FACTOR = 2\n"),
            ]
        ),
    ]
    command = [sys.executable, "-c", FINGERPRINT_SCRIPT, custom_root, *edits]
    first, commented, edited, helper_edited = subprocess.check_output(
        command, text=True, env=os.environ
    ).split()
    assert first == commented
    assert len({first, edited, helper_edited}) == 3


def test_benchmark_retrains_on_changed_data_and_keeps_old_runs(avvp, custom_root):
    command = (
        "benchmark",
        "han_custom",
        "--seeds",
        1,
        "--work-dir",
        "b",
        "--data-root",
        custom_root,
        *QUICK_TRAINING_ARGS,
    )
    avvp(*command)
    table, (old_run,) = Path("b/table.md").read_text(), Path("b").glob("*/seed_1")
    DATA_EDITS["test videos"](custom_root)
    avvp("benchmark", old_run, fails="test split")
    assert "1 run(s) to do" in avvp(*command).err
    assert len(list(Path("b").glob("*/seed_1/results.json"))) == 2
    assert Path("b/table-1.md").read_text() == table != Path("b/table.md").read_text()


def test_load_settings_does_not_mutate_options(custom_root):
    options = {
        "data_root": str(custom_root),
        "model": {"attention": {"_delete_": True, "type": "ClassTokenAttention"}},
    }
    first, second = (make_plan(load_settings("coleaf_custom", options)) for _ in range(2))
    assert first.fingerprint == second.fingerprint
    assert "unimodal_share" not in second.settings.model["attention"]


def write_config(text, base="avvp_zoo::han_demo.py", name="mine.py"):
    Path(name).write_text(f"_base_ = {base!r}\n{text}\n")
    return name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("param_schedular = dict(type='StepLR')", "Did you mean 'param_scheduler'"),
        ("lr = 0.1", "is not a config key"),
        ("val_evaluator = dict(type='Accuracy')", "selection_metric"),
        ("model_wrapper_cfg = dict(type='FSDP')", "does not read"),
        ("validate = 'no'", "True or False"),
        ("train_cfg = dict(by_epoch=False)", "no key 'train_cfg.by_epoch'"),
    ],
)
def test_load_config_rejects_unused_keys(text, message):
    with pytest.raises(AVVPError, match=message):
        load_config(write_config(text))


def test_load_config_accepts_local_variables():
    text = "import math\nwidth, _note = 2 * 8, 1\nheads = 2\nmodel = dict(width=width)"
    write_config(text, name="base.py")
    cfg = load_config(write_config("model = dict(attention=dict(heads={{_base_.heads}}))", "base.py"))
    assert (cfg.model.width, cfg.model.attention.heads) == (16, 2)
    # Setting one again changes nothing that was computed from it.
    with pytest.raises(AVVPError, match="'width', which is not a config key"):
        load_config(write_config("model = dict(attention=dict(heads=_base_.heads))\nwidth = 64", "base.py"))
    with pytest.raises(AVVPError, match="no key 'width'"):
        load_config(
            write_config("model = dict(attention=dict(heads=_base_.heads))", "base.py"), {"width": 64}
        )


def test_allow_failed_imports_warns_and_continues(monkeypatch):
    warnings = []
    monkeypatch.setattr(logger, "warning", warnings.append)
    cfg = load_config(write_config("custom_imports = dict(imports=['nowhere'], allow_failed_imports=True)"))
    assert cfg.custom_imports.allow_failed_imports
    (warning,) = set(warnings)
    assert "nowhere" in warning
    assert "allow_failed_imports" in warning


def test_checkpoint_ignores_changed_constructor_default(train, monkeypatch):
    train()
    stored = torch.load("run/best.pth")["config"]["model"]
    assert stored["attention"]["audio_first"] is False
    assert stored["targets"]["smoothing"] == [0, 0.1]
    init_with_new_default = partial(HANAttention.__init__, audio_first=True)

    def patched_init(self, *args, **kwargs):
        init_with_new_default(self, *args, **kwargs)

    patched_init.__signature__ = signature(init_with_new_default)
    monkeypatch.setattr(HANAttention, "__init__", patched_init)
    assert HANAttention(8).audio_first
    assert not avvp_zoo.load_model("run/best.pth").branch.attention.audio_first


def test_benchmark_shows_published_scores_only_for_built_in_settings(avvp, roots):
    write_config("model = dict(attention=None)", "avvp_zoo::han_llp.py", "han_llp.py")
    avvp("train", "han_llp.py", "--data-root", roots["LLP"], "--work-dir", "own", *QUICK_TRAINING_ARGS)
    assert "published" not in avvp("benchmark", "own").out
    Path("han_llp.py").unlink()
    avvp(
        "train",
        "coleaf_llp",
        "--data-root",
        roots["LLP"],
        "--work-dir",
        "built in",
        "--seed",
        3,
        "--precision=fp32",
    )
    assert "60.5 or 60.2" in avvp("benchmark", "built in").out
