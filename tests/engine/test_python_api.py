"""The Python API, and compatibility with MMEngine's conventions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo


@pytest.fixture
def train(avvp, roots):
    return lambda *options, **expected: avvp(
        "train", "han_custom", "--data-root", roots["Custom"], *QUICK_TRAINING_ARGS, *options, **expected
    )


@pytest.mark.parametrize(
    ("option", "expected_epochs"),
    [
        ("default_hooks.checkpoint.interval=2", [2, 4, 6, 7]),
        ("custom_hooks=[{'type': 'CheckpointHook', 'interval': 2, 'max_keep_ckpts': 2}]", [4, 6, 7]),
    ],
)
def test_checkpoint_interval_retains_epochs(avvp, train, option, expected_epochs):
    options = (option, "train_cfg.max_epochs=7")
    train(*options, "--work-dir", "run")
    assert sorted(int(path.stem[6:]) for path in Path("run").glob("epoch_*.pth")) == expected_epochs
    assert "Type@AV" in avvp("test", "run/epoch_4.pth").out
    train(*options, "--resume", "run/epoch_4.pth", fails="holds a later epoch, epoch_7.pth")
    train(*options, "--resume", "run/epoch_4.pth", "--work-dir", "again")
    assert Path("again/history.json").read_text() == Path("run/history.json").read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("optim_wrapper={'type': 'AmpOptimWrapper', 'dtype': 'float16'}", 'precision="bf16"'),
        ("default_hooks.checkpoint.by_epoch=False", "in epochs"),
        ("default_hooks={'timer': {'type': 'IterTimerHook'}}", "Only default_hooks.checkpoint is supported"),
    ],
)
def test_unsupported_mmengine_option_names_alternative(train, option, message):
    train(option, fails=message)


def test_train_accepts_dict_and_passes_step_losses_to_hook(roots):
    class LossCollector(Hook):
        losses = []

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.losses.append(outputs["loss_video"].item())

    config = avvp_zoo.load_config("han_custom").to_dict()
    config |= {
        "data_root": roots["Custom"],
        "train_cfg": {"max_epochs": 1},
        "train_dataloader": {"batch_size": 4},
    }
    run = avvp_zoo.train(config, hooks=[LossCollector()])
    (epoch,) = json.loads((run.folder / "history.json").read_text())["epochs"]
    assert len(set(LossCollector.losses)) == 6
    assert sum(LossCollector.losses) / 6 == pytest.approx(epoch["losses"]["loss_video"])


def test_load_config_resolves_indirect_built_in_base():
    Path("inner").mkdir()
    Path("inner/base.py").write_text(
        '_base_ = ["avvp_zoo::han_demo.py"]\ndata_root = "{{fileDirname}}/data"\n'
    )
    Path("mine.py").write_text('_base_ = "inner/base.py"\nmodel = dict(width=2 * _base_.model.width)\n')
    cfg = avvp_zoo.load_config("mine.py")
    assert (cfg.model.width, Path(cfg.data_root), cfg.filename) == (
        256,
        Path("inner/data").resolve(),
        "mine.py",
    )


GLOBAL_STATE_SCRIPT = """
import gc, logging, multiprocessing, pickle, random, resource, sys
import cv2, numpy, torch, transformers
from mmengine import Config, DefaultScope, MMLogger
from transformers import dynamic_module_utils

logging.disable(logging.INFO)
MMLogger.get_instance("mine")

def get_state():
    return {
        "generators": pickle.dumps([random.getstate(), numpy.random.get_state()]),
        "torch's generator": torch.get_rng_state().tolist(),
        "logging": (logging.root.manager.disable, list(logging.root.handlers), logging.root.level),
        "MMEngine": (MMLogger.get_current_instance(), DefaultScope.get_current_instance()),
        "Config": dict(vars(Config)),
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "process": (multiprocessing.get_start_method(True), resource.getrlimit(resource.RLIMIT_NOFILE)),
        "threads": (cv2.getNumThreads(), torch.get_num_threads(), gc.get_threshold()),
        "bars": transformers.logging.is_progress_bar_enabled(),
        "remote code": dynamic_module_utils.TIME_OUT_REMOTE_CODE,
    }

before = get_state()
import avvp_zoo.utils.allocator
avvp_zoo.utils.allocator.ctypes = None  # Tuning the allocator would now fail.
options = {"data_root": sys.argv[1], "model.width": 8, "train_cfg.max_epochs": 1, "device": "cpu"}
options |= {"randomness.deterministic": True, "env_cfg.cudnn_benchmark": True}
run = avvp_zoo.train("tencats_custom", options)
avvp_zoo.test(run.folder / "best.pth")
avvp_zoo.load_model(run.folder / "best.pth")
avvp_zoo.check_part("CATS")
avvp_zoo.MODELS.build({"type": "CLAPText"})(["a dog"])
changed = [name for name, value in get_state().items() if value != before[name]]
assert not changed, changed
"""


def test_python_api_preserves_global_state(roots, tiny_weights):
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT, roots["Custom"]], check=True)
