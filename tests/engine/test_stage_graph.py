"""Parsing stage references, and binding stage outputs to a plan."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.config import load_settings
from avvp_zoo.engine.plan import bind_stage_outputs, make_plan
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.stages import Train

STAGE_CONFIGS = {
    "unused": {"type": "Train"},
    "teacher": {"type": "Train"},
    "disabled": None,
    "labels": {"type": "Label", "checkpoint": "@teacher"},
    "ensemble": {"type": "Ensemble", "members": [{"path": "@labels"}, ("@teacher", "user@host")]},
}


def build_graph(**changes):
    return StageGraph.from_settings(
        replace(load_settings("han_custom"), **{"stages": STAGE_CONFIGS} | changes)
    )


def test_graph_sorts_only_required_stages():
    assert build_graph().sort_required_stages() == []
    assert build_graph(load_from="@ensemble").sort_required_stages() == ["teacher", "labels", "ensemble"]


@pytest.mark.parametrize(
    "stages",
    [{}, {"a": None}, {"a": {"x": "@a"}}, {"a": {"x": "@b"}, "b": {"x": "@a"}}],
    ids=["missing", "disabled", "self reference", "cycle"],
)
def test_graph_rejects_invalid_reference(stages):
    graph = build_graph(stages=stages, load_from="@a")
    with pytest.raises(AVVPError, match="names no earlier stage"):
        graph.sort_required_stages()


def test_graph_binds_nested_references():
    graph = build_graph(dataset={"type": "Custom", "pseudo_labels": "@labels"}, load_from="@teacher")
    assert graph.pending_dataset_keys == {"pseudo_labels"}
    assert graph.unbound_settings.dataset == {"type": "Custom", "pseudo_labels": None}
    assert graph.unbound_settings.load_from is None
    outputs = {"teacher": "@runs/best.pth", "labels": "runs/labels"}
    settings = graph.bind_outputs(outputs)
    assert (settings.load_from, settings.dataset["pseudo_labels"]) == ("@runs/best.pth", "runs/labels")
    members = graph.nodes["ensemble"].bind_references(outputs.get)["members"]
    assert members == [{"path": "runs/labels"}, ("@runs/best.pth", "user@host")]


def test_bind_stage_outputs_adds_labels_and_keeps_planned_inputs(custom_root):
    options = {"data_root": str(custom_root), "model.width": 16, "dataset.pseudo_labels": "@labels"}
    options |= {"stages.labels.type": "Label", "dataset.noise_ratios": None}
    plan = make_plan(load_settings("tencats_custom", options))
    assert not plan.data["train"].pseudo_labels
    shutil.copytree(custom_root / "pseudo_labels", "labels")
    shutil.copy(custom_root / "prompts/visual.npz", custom_root / "prompts/audio.npz")
    np.save(path := custom_root / "features/audio/val_000.npy", np.load(path) / 2)

    bound_plan = bind_stage_outputs(plan, {"labels": "labels"})
    assert set(bound_plan.data["train"].pseudo_labels) == {"audio", "visual"}
    assert "train audio pseudo labels" in bound_plan.contents
    assert plan.contents.items() < bound_plan.contents.items()
    assert (bound_plan.settings, bound_plan.fingerprint) == (plan.settings, plan.fingerprint)


def test_training_stage_reads_its_config_only_during_planning(roots, monkeypatch):
    Path("teacher.py").write_text("_base_ = 'avvp_zoo::han_custom.py'\n")
    get_needs = Train.needs

    def get_needs_and_delete_config(stage, settings):
        needs = get_needs(stage, settings)
        Path("teacher.py").unlink()
        return needs

    monkeypatch.setattr(Train, "needs", get_needs_and_delete_config)
    size_options = {"model.width": 16, "train_cfg.max_epochs": 1}
    teacher = {"type": "Train", "config": "teacher.py", "options": size_options}
    options = {"data_root": str(roots["Custom"]), "stages.teacher": teacher, "load_from": "@teacher"}
    run = avvp_zoo.train("han_custom", size_options | options)
    assert run.protocol["teacher_chosen_on_validation"]
    assert run.results == run.read_results()


def test_plan_skips_noise_stages_on_one_modality(custom_root):
    options = {"data_root": str(custom_root)}
    assert list(make_plan(load_settings("jomold_custom", options)).stages) == ["estimator", "noise"]
    assert make_plan(load_settings("jomold_custom", options | {"dataset.modality": "audio"})).stages == {}
