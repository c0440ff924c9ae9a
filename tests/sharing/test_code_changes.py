"""A checkpoint's user-defined code: rejecting edits to it, and publishing its source."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.extraction.choices import hash_extractor_code
from avvp_zoo.inference.records import read_record
from avvp_zoo.registry import EXTRACTORS, MODELS

VIDEO = Path(__file__).parents[1] / "stored/plugins_v3/videos/a.mp4"
PLUGIN = """
import torch
from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.extractors.raw import Frames
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.models import Temporal, Transform
from avvp_zoo.registry import EXTRACTORS, MODELS

GAIN = 0.5

@MODELS.register_module()
class EditedGain(Temporal):
    def forward(self, streams, classify):
        return streams.replace(streams.values * GAIN)

@MODELS.register_module()
class EditedBank(Transform):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(5))

    def forward(self, batch):
        return batch

@EXTRACTORS.register_module()
class EditedConstant(Extractor):
    modality = "audio"
    reads = Sound(8000)

    def __init__(self, weights=None):
        super().__init__()

    def forward(self, batch):
        return batch.new_full((len(batch), 2), 1.5)

@EXTRACTORS.register_module()
class EditedColour(Frames):
    def __init__(self):
        super().__init__(size=8)

    def forward(self, batch):
        return torch.zeros(len(batch), 3)
"""
MODULE_EDIT = ("GAIN = 0.5", "GAIN = -2")
EXTRACTOR_EDIT = ("1.5", "-1.5")
FLAG = "--allow-code-changes"


def import_plugin(old="", new=""):
    assert old in PLUGIN
    Path("edited_plugin.py").write_text(PLUGIN.replace(old, new))
    sys.modules.pop("edited_plugin", None)
    import_modules(["edited_plugin.py"])


def unregister_plugin():
    for registry in (MODELS, EXTRACTORS):
        for name in [name for name in registry.module_dict if name.startswith("Edited")]:
            del registry.module_dict[name]
    sys.modules.pop("edited_plugin", None)


def write_features(root, seed):
    """Write random features, with the recipe that `avvp extract` writes for the imported extractor."""
    rng = torch.Generator().manual_seed(seed)
    for modality, width in {"audio": 2, "visual": 3}.items():
        for path in sorted((root / "features" / modality).iterdir()):
            np.save(path, torch.randn(len(np.load(path)), width, generator=rng).numpy())
    extractors = {
        "audio": [{"type": "EditedConstant", "weights": "/private/weights.pt"}],
        "visual": [{"type": "EditedColour"}],
    }
    write_extractor_config(root, extractors, {"audio": [2], "visual": [3]}, hash_extractor_code(extractors))


@pytest.fixture(autouse=True)
def trained_run(custom_root, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import_plugin()
    write_features(custom_root, 0)
    options = {"data_root": str(custom_root), "work_dir": "run", "model.width": 4, "train_cfg.max_epochs": 1}
    options |= {"model.temporal": {"type": "EditedGain"}, "model.transforms": [{"type": "EditedBank"}]}
    avvp_zoo.train("han_custom", options)
    yield
    unregister_plugin()


def predict_record(avvp, *args):
    avvp("predict", VIDEO, "--checkpoint", "run", *args)
    return read_record(Path("predictions"), "a")


def test_edited_module_is_rejected_unless_allowed(avvp, custom_root):
    original_name = predict_record(avvp).model_name
    import_plugin(*MODULE_EDIT)
    data = ("--data-root", custom_root)
    stage = ("stages={'labels': {'type': 'Label', 'checkpoint': 'run'}}", "dataset.pseudo_labels=@labels")
    student = ("train", "valor_custom", *data, "--work-dir", "student", *QUICK_TRAINING_ARGS, *stage)
    assert "a teacher's code was changed" in avvp(*student, FLAG).out
    shutil.rmtree("student")  # The stage's output stays cached.
    for command in [
        student,
        ("test", "run"),
        ("predict", VIDEO, "--checkpoint", "run"),
        ("publish", "run", "--out", "shared"),
        ("analyze", "run"),
        ("label", "valor_custom", *data, "--checkpoint", "run"),
        ("noise", "han_custom", "run", *data),
        *([("export", "run", "--out", "run.onnx")] if find_spec("onnxscript") else []),
    ]:
        avvp(*command, fails=["code of EditedGain has changed", FLAG])
    with pytest.raises(avvp_zoo.AVVPError, match="EditedGain has changed"):
        avvp_zoo.load_model("run")

    avvp_zoo.load_model("run", allow_code_changes=True)
    assert avvp_zoo.test("run", allow_code_changes=True).protocol["code_changes"] == ["EditedGain"]
    assert "EditedGain was changed after training" in avvp("test", "run", FLAG).out
    record = predict_record(avvp, FLAG)
    assert record.model["code_changes"] == ["EditedGain"]
    assert record.model_name != original_name
    avvp("publish", "run", "--out", "shared", FLAG)
    assert MODULE_EDIT[1] in Path("shared/source/edited_plugin.py").read_text()
    assert "| mean |" not in Path("shared/README.md").read_text()
    assert "EditedGain was changed after training" in avvp("test", "shared", *data).out
    options = ("model.width=4", "model.temporal={'type': 'EditedGain'}", "load_from=run")
    assert "EditedGain has changed" in avvp("train", "han_custom", *data, *QUICK_TRAINING_ARGS, *options).err


def test_edited_training_only_module_is_accepted(avvp):
    original_name = predict_record(avvp).model_name
    import_plugin("zeros(5)", "zeros(60)")
    assert avvp_zoo.test("run").protocol["code_changes"] == []
    assert predict_record(avvp).model_name == original_name


@pytest.mark.parametrize("record", ["definitions", "file hash", "version 3"])
def test_edited_extractor_is_rejected_unless_allowed(avvp, custom_root, record):
    stored = torch.load("run/best.pth")
    if record != "definitions":  # as if training had not imported the extractor
        stored["user_code"]["extractors"] = {}
    if record == "version 3":
        stored["format_version"] = 3
    torch.save(stored, "run/best.pth")
    assert "code_changes" not in predict_record(avvp).model

    import_plugin(*EXTRACTOR_EDIT)
    avvp("predict", VIDEO, "--checkpoint", "run", fails=["EditedConstant", FLAG])
    assert "EditedConstant" in predict_record(avvp, FLAG).model["code_changes"]
    avvp("test", "run")  # The stored features are still those of training.
    write_features(custom_root, 1)
    avvp("test", "run", fails="code of the feature extractor has changed")
    avvp("label", "valor_custom", "--data-root", custom_root, "--checkpoint", "run", fails=FLAG)
    assert avvp_zoo.test("run", allow_code_changes=True).protocol["code_changes"] == ["the feature extractor"]


def test_published_model_has_source_but_no_training_state(avvp, custom_root):
    expected = avvp_zoo.test("run").results["test"]
    unregister_plugin()
    Path("edited_plugin.py").unlink()
    avvp("publish", "run", "--out", "shared")
    assert Path("shared/source/edited_plugin.py").read_text() == PLUGIN
    assert any("bank" in key for key in torch.load("run/best.pth")["state_dict"])
    assert not any("bank" in key for key in load_file("shared/model.safetensors"))
    assert "/private" not in Path("shared/config.json").read_text() + Path("shared/README.md").read_text()

    command = ("test", "shared", "--data-root", custom_root)
    avvp(*command, fails="registered as EditedGain")
    avvp(*command, "--import", "shared/source/edited_plugin.py")
    assert avvp_zoo.test("shared", options={"data_root": str(custom_root)}).results["test"] == expected
    avvp("predict", VIDEO, "--checkpoint", "shared", "--audio", "EditedConstant:weights=/other/weights.pt")

    config = json.loads(Path("shared/config.json").read_text())
    config["user_code"]["files"] = ["../../notes.py"]
    Path("shared/config.json").write_text(json.dumps(config))
    avvp("publish", "shared", "--out", "copy", fails="not the relative path of a source file")
