"""CUDA graph training. Each comparison runs on emulated graphs, and on real ones where there is a GPU."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from engine import fake_cuda
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from tiny_data import QUICK_TRAINING_ARGS, get_root_key, write_custom

from avvp_zoo import MODELS, list_configs, load_config, open_dataset
from avvp_zoo.benchmark import running
from avvp_zoo.config import plugins
from avvp_zoo.data import loader
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.loader import DeviceCache, Loader
from avvp_zoo.engine.runner import cuda_graphs, loop
from avvp_zoo.models.losses import VideoBCE
from avvp_zoo.structures import DataNeeds

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Its loss starts in the third epoch, and it follows from the first, with a decay that changes at every step.
TEACHER_OPTIONS = (
    "model.teacher={'type': 'MovingAverageTeacher', 'decay': 0.9}",
    "model.losses.teacher={'type': 'TeacherConsistencyLoss', 'weight': 10, 'epochs': (3, None)}",
)
WITHOUT_STAGES = ("dataset.pseudo_labels=None", "load_from=None")  # The fixture's labels stand in.


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    if request.param == "cuda" and not request.config.getoption("--emulate-gpu"):
        return "cuda"
    fake_cuda.install(monkeypatch)
    return "cpu"


@pytest.fixture
def captures(monkeypatch):
    calls, capture = [], cuda_graphs.CUDAGraphRunner._capture
    monkeypatch.setattr(
        cuda_graphs.CUDAGraphRunner, "_capture", lambda *args: calls.append(1) or capture(*args)
    )
    return calls


@pytest.fixture
def train(avvp, roots, device):
    def run(config, work_dir, *options, epochs=2):
        root = roots["LLP" if "llp" in config else "raw" if "fc2" in config else "Custom"]
        sizes = (
            f"train_cfg.max_epochs={epochs}",
            f"train_dataloader.batch_size={2 if 'llp' in config else 6}",
        )
        flags = ("--data-root", root, "--work-dir", work_dir, "--device", device, "--precision", "fp32")
        return avvp("train", config, *flags, *QUICK_TRAINING_ARGS, *sizes, *options).err

    return run


def assert_same_runs(first, second, epochs):
    a, b = (torch.load(f"{work_dir}/epoch_{epochs}.pth") for work_dir in (first, second))
    torch.testing.assert_close(a["state_dict"], b["state_dict"], atol=0, rtol=0)
    assert a["training"]["history"] == b["training"]["history"]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("tencats_llp", ()),  # Its losses change in epochs 2 and 4, and with the batch's parity.
        ("valor_custom", ("optim_wrapper.clip_grad={'max_norm': 0.1}", "custom_hooks=[{'type': 'EMAHook'}]")),
        ("recommended_custom", ("param_scheduler.by_epoch=False",)),
        ("han_custom", TEACHER_OPTIONS),
        ("evipls_custom", WITHOUT_STAGES),
    ],
)
def test_cuda_graph_matches_eager_bitwise(train, captures, config, options):
    assert "replay=False" in train(config, "eager", *options, "replay=False", epochs=4)
    assert not captures
    assert "Training with CUDA graphs" in train(config, "graph", *options, epochs=4)
    assert 0 < len(captures) < 8
    assert_same_runs("eager", "graph", 4)


def _supports_cuda_graphs(name):
    return name not in ("zero_shot_custom", "fc2_custom")


@pytest.mark.parametrize("device", [CUDA], indirect=True)
@pytest.mark.parametrize("config", list(filter(_supports_cuda_graphs, list_configs())))
def test_cuda_graph_matches_eager_for_every_config(avvp, roots, device, captures, config):
    options = [
        "--data-root",
        roots[get_root_key(config)],
        "--device",
        device,
        *QUICK_TRAINING_ARGS,
    ]
    # Small batches, so that each kind of step occurs twice and is captured.
    batch_size = {"LLP": 2, "UnAV100": 1}.get(load_config(config).dataset.type, 4)
    options += ["train_cfg.max_epochs=4", f"train_dataloader.batch_size={batch_size}"]
    if load_config(config).dataset.get("pseudo_labels") and not config.startswith("ma_"):
        options += WITHOUT_STAGES  # Its teacher needs a download.
    avvp("train", config, "--work-dir", "eager", *options, "replay=False")
    log = avvp("train", config, "--work-dir", "graph", *options).err
    assert captures
    assert "Cannot capture" not in log
    assert_same_runs("eager", "graph", 4)


@pytest.mark.parametrize("device", [CUDA], indirect=True)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda_graph_matches_eager_for_evipls_with_teacher(train, roots, captures, precision):
    labels = [f"stages.{name}.labels={roots['Custom']}/pseudo_labels" for name in ("first_round", "refined")]
    options = (*labels, *TEACHER_OPTIONS)
    # Each run has a separate directory for its stages.
    train("evipls_custom", "eager/run", *options, "replay=False", "--precision", precision, epochs=4)
    log = train("evipls_custom", "graph/run", *options, "--precision", precision, epochs=4)
    assert captures
    assert log.count("Training with CUDA graphs") == 2
    assert "Cannot capture" not in log
    assert_same_runs("eager/run", "graph/run", 4)


@MODELS.register_module(force=True)
class SyncsInBackward(VideoBCE):
    """Synchronizes with the host from the second epoch on, after some gradients have been accumulated."""

    replayable = True

    def replay_key(self, clock):
        return clock.epoch > 1

    def forward(self, step):
        if step.clock.epoch > 1:
            step.prediction.encoded.register_hook(self.synchronize_device)
        return super().forward(step)

    def synchronize_device(self, gradient):
        gradient.nonzero()


SYNC_OPTION = "model.losses.video.type=SyncsInBackward"


def test_failed_capture_falls_back_to_eager(train):
    train("han_custom", "eager", SYNC_OPTION, "replay=False", epochs=3)
    log = train("han_custom", "run", SYNC_OPTION, epochs=3)
    assert log.count("Continuing in eager mode") == 1
    assert "when stream is capturing" in log
    assert_same_runs("eager", "run", 3)
    assert "Continuing in eager mode" not in train("han_custom", "next")  # The process can still capture.


@HOOKS.register_module(force=True)
class CountTensors(Hook):
    replayable = True
    counts, allocated = [], []

    def after_train_epoch(self, runner):
        runner.writer.wait()
        self.counts.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))
        self.allocated.append(torch.cuda.memory_allocated() if runner.device.type == "cuda" else 0)


def test_live_tensor_count_is_constant(avvp, device, tmp_path, monkeypatch):
    """Twenty epochs of 128 steps, through the command, which seldom lets the garbage collector run."""
    if device == "cpu":
        fake_cuda.install(monkeypatch, fake_cuda.IdleGraph)
    monkeypatch.setattr(CountTensors, "counts", [])
    monkeypatch.setattr(CountTensors, "allocated", [])
    options = ["train_cfg.max_epochs=20", "train_dataloader.batch_size=1", "validate=False"]
    options += ["custom_hooks=[{'type': 'CountTensors'}]"]
    root = write_custom(tmp_path / "data", train=128)
    gc.collect()
    avvp("train", "han_custom", "--data-root", root, "--device", device, *QUICK_TRAINING_ARGS, *options)
    assert len(CountTensors.counts) == 20
    assert gc.get_threshold()[0] >= 100_000
    assert max(CountTensors.counts[2:]) <= CountTensors.counts[1]
    assert max(CountTensors.allocated[2:]) <= CountTensors.allocated[1]


@pytest.mark.parametrize("options", [(), TEACHER_OPTIONS], ids=["alone", "with a teacher"])
def test_resumed_cuda_graph_run_matches_uninterrupted_run(train, options):
    train("han_custom", "uninterrupted", *options, epochs=3)
    train("han_custom", "resumed", *options, epochs=1)
    train("han_custom", "resumed", *options, "--resume", epochs=3)
    assert_same_runs("uninterrupted", "resumed", 3)


@pytest.mark.parametrize(
    ("module", "limit"), [(loop, "MAX_CUDA_GRAPH_SEGMENTS"), (cuda_graphs, "_MAX_GRAPHS")]
)
def test_steps_beyond_graph_limit_run_eagerly(train, captures, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    train("han_custom", "run")
    assert not captures


@MODELS.register_module(force=True)
class InheritsReplayable(VideoBCE):
    pass


@HOOKS.register_module(force=True)
class SilentHook(Hook):
    pass


@pytest.mark.parametrize(
    ("config", "option", "reason"),
    [
        ("han_custom", "model.losses.video.type=InheritsReplayable", "InheritsReplayable does not declare"),
        ("han_custom", "custom_hooks=[{'type': 'SilentHook'}]", "SilentHook does not declare"),
        ("han_custom", "optim_wrapper.accumulative_counts=2", "accumulated"),
        ("han_custom", "optim_wrapper.optimizer.fused=False", "fused=True"),
        ("han_custom", "param_scheduler.type=StepMomentum", "more than the learning rate"),
        ("fc2_custom", "replay=True", "ConvEncoder does not declare"),
    ],
)
def test_unsafe_config_runs_eagerly_and_logs_reason(train, captures, config, option, reason):
    assert reason in train(config, "run", option, epochs=1)
    assert reason in next(Path("run").glob("*/*.log")).read_text()
    assert not captures


def test_loader_pads_to_multiple(roots):
    data = open_checked_splits(open_dataset("unav100", roots["UnAV100"]), ["train"], DataNeeds())["train"]
    masks = [item["batch"].mask for item in Loader(data, batch_size=1, pad_to_multiple=8)]
    assert sorted((int(mask.sum()), mask.shape[1]) for mask in masks) == [
        (10, 16),
        (13, 16),
        (18, 24),
        (37, 37),
    ]


def test_device_cache_keeps_only_required_stores(roots, monkeypatch):
    monkeypatch.setattr(loader, "_get_free_memory", lambda device: np.inf)
    device_cache, meta = DeviceCache(), torch.device("meta")

    def get_first_store():
        data = open_checked_splits(open_dataset("custom", roots["Custom"]), ["val"], DataNeeds())["val"]
        device_cache.evict_unused([data])
        return next(iter(device_cache.get_tensors(data, meta).values()))

    cached_store = get_first_store()
    assert cached_store.is_meta
    assert get_first_store() is cached_store
    device_cache.evict_unused([])
    assert get_first_store() is not cached_store


def test_benchmark_reports_eager_fallback(avvp, roots, monkeypatch):
    Path("emulation.py").write_text(
        "import pytest\nfrom engine import fake_cuda, "
        "test_cuda_graphs\nfake_cuda.install(pytest.MonkeyPatch())\n"
    )
    for module in (plugins, running):  # Only the workers import it, because it never undoes its patches.
        monkeypatch.setattr(module, "import_modules", lambda names: None)
    options = ["--data-root", roots["Custom"], "--device", "cpu", "--seeds", 1, "--import", "emulation.py"]
    result = avvp(
        "benchmark", "han_custom", *options, *QUICK_TRAINING_ARGS, SYNC_OPTION, "train_cfg.max_epochs=3"
    )
    assert "Continuing in eager mode" in result.err
    assert "seed 1: done" in result.err
    assert torch.zeros(1).is_cpu
