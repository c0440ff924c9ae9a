"""Resuming and validating MMEngine's hooks and parameter schedulers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.registry import HOOKS, PARAM_SCHEDULERS

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.engine.runner.loop import TrainLoop

MONITOR = {"monitor": "mean", "rule": "greater"}
# No later epoch improves on the first by this much, so both act on their counts alone.
EARLY_STOPPING = {"type": "EarlyStoppingHook", **MONITOR, "min_delta": 200, "patience": 2}
PLATEAU = {**MONITOR, "threshold": 200, "threshold_rule": "abs", "patience": 0, "factor": 0.5, "begin": 1}
SCHEDULE_ARGUMENTS = {
    "Constant": {"factor": 0.9, "end": 3},
    "CosineAnnealing": {"eta_min_ratio": 0.5},
    "CosineRestart": {"periods": [1, 3], "restart_weights": [1, 0.9], "eta_min_ratio": 0.5},
    "Exponential": {"gamma": 0.99, "by_epoch": False},
    "Linear": {"start_factor": 0.9, "by_epoch": False},
    "MultiStep": {"milestones": [1, 3], "gamma": 0.9, "convert_to_iter_based": True},
    "OneCycle": {"eta_max": 0.01, "by_epoch": False, "end": 5},
    "Poly": {"power": 0.1, "eta_min": 1e-5},
    "ReduceOnPlateau": PLATEAU,
    "Step": {"step_size": 1, "gamma": 0.9},
}
SCHEDULER_SUFFIXES = {"LR": {}, "Momentum": {}, "ParamScheduler": {"param_name": "lr"}}
STATELESS_HOOKS = [
    "DistSamplerSeedHook",
    "EmptyCacheHook",
    "IterTimerHook",
    "LoggerHook",
    "RuntimeInfoHook",
    "SyncBuffersHook",
]
UNSUPPORTED_HOOKS = [
    "CheckpointHook", "NPUProfilerHook", "NaiveVisualizationHook", "ParamSchedulerHook", "PrepareTTAHook",
]  # fmt: skip


def list_schedulers(suffix):
    return [
        {"type": name + suffix, **arguments, **SCHEDULER_SUFFIXES[suffix]}
        for name, arguments in SCHEDULE_ARGUMENTS.items()
        if name + suffix != "OneCycleMomentum"
    ]


@HOOKS.register_module(force=True)
class CountingHook(Hook):
    """Scales the head's weights by a function of its count, and stops training at `stop_count`."""

    def __init__(self, stop_count=None, stores_numpy=False):
        self.count, self.stop_count, self.stores_numpy = 0, stop_count, stores_numpy

    @torch.no_grad()
    def after_train_epoch(self, runner):
        self.count += 1
        runner.parser.branch.head.classifier.weight /= 1 + self.count
        runner.train_loop.stop_training |= self.count == self.stop_count

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["count"] = np.int64(self.count) if self.stores_numpy else self.count

    def after_load_checkpoint(self, runner, checkpoint):
        self.count = checkpoint["count"]


# By name: the options, and the epoch after which a run of 4 epochs ends.
RESUME_CASES = {
    **{suffix: ({"param_scheduler": list_schedulers(suffix)}, 4) for suffix in SCHEDULER_SUFFIXES},
    "stateless": ({"custom_hooks": [{"type": name} for name in STATELESS_HOOKS]}, 4),
    "profiler": ({"custom_hooks": [{"type": "ProfilerHook", "by_epoch": False}]}, 4),
    "early stopping": ({"custom_hooks": [EARLY_STOPPING]}, 3),
    "EMA": ({"custom_hooks": [{"type": "EMAHook", "momentum": 0.3, "begin_epoch": 2}, EARLY_STOPPING]}, 3),
    "SWA": ({"custom_hooks": [{"type": "EMAHook", "ema_type": "StochasticWeightAverage", "interval": 2}]}, 4),
    "user-defined": ({"custom_hooks": [{"type": "CountingHook", "stop_count": 3}]}, 3),
}


@pytest.fixture
def train(roots):
    def run_training(work_dir, options, hooks=()):
        defaults = {"data_root": str(roots["Custom"]), "model.width": 8, "precision": "fp32"}
        defaults |= {"work_dir": work_dir, "train_cfg.max_epochs": 4, "train_dataloader.batch_size": 12}
        config = avvp_zoo.load_config("han_custom")
        config.param_scheduler = None
        return avvp_zoo.train(config, defaults | options, hooks)

    return run_training


def list_epochs(work_dir):
    return [entry["epoch"] for entry in json.loads(Path(work_dir, "history.json").read_text())["epochs"]]


def test_cases_cover_every_mmengine_hook_and_scheduler():
    configs = [
        config for options, _ in RESUME_CASES.values() for group in options.values() for config in group
    ]
    registered = HOOKS.module_dict | PARAM_SCHEDULERS.module_dict
    expected = {name for name, cls in registered.items() if cls.__module__.startswith("mmengine.")}
    assert {config["type"] for config in configs} | {*UNSUPPORTED_HOOKS} == expected | {"CountingHook"}


@pytest.mark.parametrize("case", RESUME_CASES)
def test_resume_restores_hooks_and_schedulers(train, case, monkeypatch):
    options, last_epoch = RESUME_CASES[case]
    train("uninterrupted", options)
    run_epoch = TrainLoop.run_epoch

    def interrupt_third_epoch(loop):
        if loop.epoch == 2:
            raise KeyboardInterrupt
        run_epoch(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainLoop, "run_epoch", interrupt_third_epoch)
        train("resumed", options)
    for _ in range(2):  # The second time, the run has finished or stopped early.
        train("resumed", options | {"resume": True})
        assert list_epochs("resumed") == list(range(1, last_epoch + 1))
        for name in ("best.pth", f"epoch_{last_epoch}.pth"):
            expected, actual = (
                torch.load(Path(work_dir, name), weights_only=True)
                for work_dir in ("uninterrupted", "resumed")
            )
            torch.testing.assert_close(actual["state_dict"], expected["state_dict"], atol=0, rtol=0)
        for name in ("results.json", "history.json"):
            assert Path("resumed", name).read_text() == Path("uninterrupted", name).read_text()
    assert not list(Path("resumed").glob("after_*"))


def test_early_stopping_resumes_from_checkpoint_without_stop_flag(train):
    hook = EarlyStoppingHook(**MONITOR, min_delta=200, patience=2)  # Its state must not carry over.
    for max_epochs, last_epoch in [(2, 2), (8, 3), (9, 3)]:
        train("run", {"train_cfg.max_epochs": max_epochs, "resume": True}, [hook])
        assert list_epochs("run")[-1] == last_epoch
        stored = torch.load(path := f"run/epoch_{last_epoch}.pth")
        stored["training"].pop("stopped", None)
        torch.save(stored, path)


def test_unscheduled_last_validation_does_not_stop_extended_run(train):
    options = {
        "custom_hooks": [EARLY_STOPPING | {"patience": 1}],
        "train_cfg.val_interval": 2,
        "resume": True,
    }
    train("run", options | {"train_cfg.max_epochs": 3})
    train("run", options | {"train_cfg.max_epochs": 9})
    assert list_epochs("run")[-1] == 4


def test_evaluation_skips_hooks_that_need_training_loop(train, roots):
    run = train("run", {"train_cfg.max_epochs": 1})
    options = {"data_root": str(roots["Custom"]), "custom_hooks": [EARLY_STOPPING, {"type": "ProfilerHook"}]}
    assert avvp_zoo.test(run.best, options=options).results["test"] == run.results["test"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"custom_hooks": [{"type": f"mmengine.{name}"}]}, "cannot be used") for name in UNSUPPORTED_HOOKS),
        ({"param_scheduler": [{"type": "ReduceOnPlateauLR"}]}, 'Set monitor="mean", rule="greater"'),
        ({"param_scheduler": [{"type": "ReduceOnPlateauLR", "monitor": "mean"}]}, 'Set rule="greater"'),
        ({"param_scheduler": [{"type": "ReduceOnPlateauLR", **MONITOR}], "validate": False}, "no validation"),
        ({"param_scheduler": [{"type": "ReduceOnPlateauLR", **MONITOR, "by_epoch": False}]}, "by_epoch=True"),
        ({"param_scheduler": [{"type": "OneCycleLR", "eta_max": 1, "total_steps": 2}]}, "total steps is 2"),
        ({"param_scheduler": [{"type": "StepLR"}]}, "step_size"),
        ({"custom_hooks": [EARLY_STOPPING | {"monitor": "loss"}]}, 'Set monitor="mean", rule="greater"'),
        ({"custom_hooks": [EARLY_STOPPING | {"monitor": "mAP"}]}, "not a validation score of this dataset"),
        ({"custom_hooks": [EARLY_STOPPING | {"rule": None}]}, 'Set rule="greater"'),
        ({"custom_hooks": [EARLY_STOPPING | {"rule": "higher"}]}, "Cannot build the hook"),
        ({"custom_hooks": [{"type": "EMAHook", "begin_epoch": 5}]}, "Cannot start EMAHook"),
        (
            {"custom_hooks": [{"type": "ProfilerHook", "by_epoch": False, "profile_times": 99}]},
            "must be <= 8",
        ),
        ({"custom_hooks": [{"type": "EMAHook"}] * 2}, "only one EMAHook"),
        ({"optim_wrapper.clip_grad": {"norm": 1}}, "Cannot build the optimizer"),
    ],
)
def test_invalid_hook_or_scheduler_is_rejected_before_training(train, options, message, monkeypatch):
    monkeypatch.delattr(TrainLoop, "run")
    with pytest.raises(AVVPError, match=message):
        train("run", options)


def test_hook_object_with_unknown_monitor_is_rejected(train):
    with pytest.raises(AVVPError, match="monitor='loss'"):
        train("run", {}, [EarlyStoppingHook("loss")])


def test_unloadable_hook_state_is_rejected(train):
    with pytest.raises(AVVPError, match=r"numpy.int64 in checkpoint\['count'\]"):
        train("run", {}, [CountingHook(stores_numpy=True)])
    assert not list(Path("run").glob("*.pth"))
