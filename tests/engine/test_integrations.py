"""Other MMEngine projects, experiment trackers and editors."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.registry import VISBACKENDS
from mmengine.visualization import BaseVisBackend
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo

EXTERNAL_REGISTRY_SOURCE = """
from pathlib import Path
from mmengine.registry import MODELS as ROOT, Registry
Path("imported").touch()
MODELS = Registry("model", parent=ROOT, scope="theirs", locations=["theirs.blocks"])
"""
EXTERNAL_BLOCK_SOURCE = """
from torch import nn
from theirs.registry import MODELS

@MODELS.register_module()
class Block(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, streams, classify):
        return streams.replace(super().forward(streams.values))
"""
CROSS_REGISTRY_SCRIPT = """
import sys
from pathlib import Path
from mmengine.registry import MODELS
assert "avvp_zoo" not in sys.modules
assert type(MODELS.build(dict(type="avvp_zoo.HANAttention", width=8))).__name__ == "HANAttention"

from avvp_zoo.cli import main
assert main(["test", "run"]) == 1 and not Path("imported").exists()
assert main(["test", "run", "--import", "theirs.registry"]) == 0
"""


def test_modules_build_across_mmengine_registries(avvp, roots, monkeypatch, tmp_path):
    Path("theirs").mkdir()
    for name, source in {
        "__init__": "",
        "registry": EXTERNAL_REGISTRY_SOURCE,
        "blocks": EXTERNAL_BLOCK_SOURCE,
    }.items():
        Path("theirs", f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    command = ("train", "han_custom", "--data-root", roots["Custom"], *QUICK_TRAINING_ARGS)
    scoped_option = "model.attention.type=avvp_zoo.HANAttention"
    avvp(*command, scoped_option, "model.temporal={'type': 'theirs.Block'}", "--work-dir", "run")
    assert type(avvp_zoo.load_model("run").branch.temporal).__module__ == "theirs.blocks"
    avvp(*command, "model.temporal={'type': 'theirs.Blok'}", fails="Did you mean 'Block'")
    avvp(*command, "model.temporal={'type': 'nobodys.Block'}", fails="No module is registered")

    Path("imported").unlink()
    subprocess.run([sys.executable, "-c", CROSS_REGISTRY_SCRIPT], check=True)


@VISBACKENDS.register_module(force=True)
class RecordingBackend(BaseVisBackend):
    experiment = None
    scalars = []

    def _init_env(self):
        pass

    def add_scalars(self, scalar_dict, step=0, file_path=None, **kwargs):
        self.scalars += [(name, step, value) for name, value in scalar_dict.items()]


def test_vis_backend_receives_scores_prefixed_by_split(avvp, roots):
    options = ("train_cfg.max_epochs=2", "visualizer.vis_backends=[{'type': 'RecordingBackend'}]")
    avvp(
        "train",
        "han_custom",
        "--data-root",
        roots["Custom"],
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
        *options,
    )
    results = json.loads(Path("run/results.json").read_text())
    means = [scalar for scalar in RecordingBackend.scalars if scalar[0].endswith("mean")]
    assert [scalar[:2] for scalar in means] == [
        ("val/mean", 1),
        ("val/mean", 2),
        ("best_val/mean", 2),
        ("test/mean", 2),
    ]
    assert [scalar[2] for scalar in means[2:]] == [results["val"]["mean"], results["test"]["mean"]]


def test_mlflow_logs_scores_and_params(avvp, roots, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("store").resolve().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    invalid_key_option = "stages={'unused': {'type': 'SubsetLabel', 'phrases': {'Frying_(food)': 'frying'}}}"
    backend = "visualizer.vis_backends=[{'type': 'MLflowVisBackend'}]"
    avvp(
        "train",
        "han_custom",
        "--data-root",
        roots["Custom"],
        *QUICK_TRAINING_ARGS,
        backend,
        invalid_key_option,
    )
    results = json.loads(Path("work_dirs/han_custom/results.json").read_text())
    logged = mlflow.last_active_run().data
    assert logged.metrics["test/segment/Type_at_AV"] == results["test"]["segment/Type@AV"]
    assert logged.params["model.width"] == "32"
    assert any(Path("store").iterdir())


def test_lazy_api_matches_type_checking_imports():
    tree = ast.parse(Path(avvp_zoo.__file__).read_text())
    type_checking_block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in type_checking_block.body for alias in node.names}
    assert declared == {
        name: f"avvp_zoo.{module_name}" for name, module_name in avvp_zoo._MODULE_BY_NAME.items()
    }
    assert set(declared) <= set(dir(avvp_zoo))
