"""Release 0.4.1 wrote `plugins_v3`, with user-defined modules whose code it hashed with version 1."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.inference.trained import TrainedModel
from avvp_zoo.migrations.zero_shot import LEGACY_MODULES
from avvp_zoo.registry import EXTRACTORS, MODELS, get_registered_class
from avvp_zoo.utils.hashing import hash_values

STORED = Path(__file__).parent / "plugins_v3"
# The hashes that the release computes for the two source files, by Python version. 3.13.0 equals 3.12.1.
PLUGIN_HASHES = {"3.11.7": "621b49ae14c01f88", "3.12.1": "18b49692d8ea6432", "3.14.8": "cdd41b23008e385b"}
SCRIPT_HASHES = {"3.11.7": "023e709b7ce52136", "3.12.1": "023e709b7ce52136", "3.14.8": "2407ca30c796df78"}
EXTRACT = ("extract", "videos", "--out", "extracted", "--import", "stored_plugin.py", "--workers", 0)
EXTRACT += ("--audio", "StoredConstant", "--visual", "frames:size=8")


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for registry in (MODELS, EXTRACTORS):
        registry.import_from_location()
        monkeypatch.setattr(registry, "_module_dict", dict(registry.module_dict))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("stored_plugin", None)


def edit_file(name, old, new):
    source = Path(name).read_text()
    assert old in source
    Path(name).write_text(source.replace(old, new))


def resume_run(data_root, max_epochs):
    script = Path("stored_script.py").resolve()
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})
    options = {"data_root": str(data_root), "work_dir": "run", "resume": True, "model.width": 4}
    options |= {"custom_imports.imports": "stored_plugin", "model.temporal": {"type": "StoredGain"}}
    options |= {"model.losses.penalty.type": "StoredPenalty", "train_cfg.max_epochs": max_epochs}
    avvp_zoo.train("han_custom", options)


@pytest.mark.parametrize("python", PLUGIN_HASHES)
def test_stored_run_resumes_with_unchanged_plugins(python, roots):
    stored = torch.load("run/epoch_1.pth")
    stored["fingerprint"]["code in stored_plugin"] = PLUGIN_HASHES[python]
    stored["fingerprint"]["code in StoredPenalty"] = SCRIPT_HASHES[python]
    torch.save(stored, "run/epoch_1.pth")
    resume_run(roots["Custom"], 2)
    assert Checkpoint.load("run/epoch_2.pth").fingerprint["code in stored_plugin"].startswith("v2:")


def test_resumed_run_ignores_later_docstring_edits(roots):
    resume_run(roots["Custom"], 2)
    edit_file("stored_plugin.py", "User-defined modules", "Plugins")
    edit_file("stored_script.py", "the mean probability", "a penalty")
    resume_run(roots["Custom"], 3)
    assert Path("run/epoch_3.pth").exists()


@pytest.mark.parametrize(
    ("file", "old", "name"),
    [("stored_plugin.py", "GAIN = 0.5", "stored_plugin"), ("stored_script.py", ".mean()", "StoredPenalty")],
)
def test_stored_run_rejects_changed_plugin(file, old, name, roots):
    edit_file(file, old, f"{old} * 2")
    with pytest.raises(AVVPError, match=rf"different code in {name}\."):
        resume_run(roots["Custom"], 2)


@pytest.mark.parametrize("python", PLUGIN_HASHES)
def test_stored_features_are_reused_with_unchanged_extractor(python, avvp):
    recipe_file = Path("extracted/features/recipe.json")
    recorded_hash = json.loads(recipe_file.read_text())["code"]
    assert recorded_hash == hash_values([PLUGIN_HASHES["3.14.8"]])
    edit_file(recipe_file, recorded_hash, hash_values([PLUGIN_HASHES[python]]))
    assert "0 extracted, 1 already done" in avvp(*EXTRACT).out
    edit_file("stored_plugin.py", "User-defined modules", "Plugins")
    assert "0 extracted, 1 already done" in avvp(*EXTRACT).out


def test_stored_features_are_extracted_again_with_changed_extractor(avvp):
    edit_file("stored_plugin.py", "GAIN = 0.5", "GAIN = 0.25")
    assert "1 extracted, 0 already done" in avvp(*EXTRACT).out


@pytest.mark.parametrize("python", PLUGIN_HASHES)
def test_stored_checkpoint_loads_only_with_unchanged_plugin(python):
    stored = torch.load("run/epoch_1.pth")
    stored["fingerprint"]["code in stored_plugin"] = PLUGIN_HASHES[python]
    torch.save(stored, "run/epoch_1.pth")
    edit_file("stored_plugin.py", "GAIN = 0.5", "GAIN = 0.5  # A comment")
    import_modules(["stored_plugin.py"])
    extractors = {modality: [{"type": "StoredConstant"}] for modality in ("audio", "visual")}
    model = TrainedModel("run/epoch_1.pth", extractors, torch.device("cpu"), None, None)
    # Release 0.4.1 derived the `model_name` of a prediction from this value.
    assert model.get_identity() == (model.checksum, None, {"stored_plugin": PLUGIN_HASHES[python]})
    edit_file("stored_plugin.py", "GAIN = 0.5", "GAIN = 0.25")
    with pytest.raises(AVVPError, match="code of StoredGain has changed"):
        avvp_zoo.load_model("run/epoch_1.pth")


@pytest.mark.parametrize("name", ["SparseCoding", "NearbyPeakHead"])
def test_legacy_module_resolves_but_is_not_listed(name, avvp):
    assert get_registered_class(MODELS, {"type": name}) is LEGACY_MODULES[name]
    assert name not in avvp("list", "parts").out
