"""Labels by modality constrain pseudo labels, reach teachers only if enabled, and are always reported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import write_custom

import avvp_zoo
from avvp_zoo import open_dataset
from avvp_zoo.benchmark.paper_tables import TableOptions, build_score_table
from avvp_zoo.benchmark.summary import SummaryRow, read_summary
from avvp_zoo.config import load_settings
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.pseudo_labels import read_label_lineage
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.engine.stage_inputs import prepare_standalone_stage
from avvp_zoo.evaluation.score_table import MODALITY_LABELS_NOTE
from avvp_zoo.migrations.supervision import upgrade_checkpoint_lineage
from avvp_zoo.structures import DataNeeds
from avvp_zoo.text.embedding import TextRequest

SIZE_OPTIONS = {"model.width": 16, "train_cfg.max_epochs": 1}
STORED_DIR = Path(__file__).parents[1] / "stored"
AUDIO_ONLY_NAMES = [f"train_{index:03}" for index in range(0, 24, 2)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A data root in which every label of `AUDIO_ONLY_NAMES` is audio-only."""
    root = write_custom(tmp_path_factory.mktemp("modality") / "root")
    header, *rows = (root / "train.csv").read_text().splitlines()
    rows = [f"{row}\t{'audio' if row.split()[0] in AUDIO_ONLY_NAMES else ''}" for row in rows]
    (root / "train.csv").write_text("\n".join([f"{header}\tmodality", *rows]))
    return root


@pytest.fixture(scope="module")
def teacher(root):
    options = {"data_root": str(root), "work_dir": str(root.parent / "run"), "model.width": 32}
    options |= {"stages": {}, "load_from": None, "dataset.pseudo_labels": None}
    return avvp_zoo.train("evipls_custom", SIZE_OPTIONS | options)


def load_audio_only_labels(label_dir, dataset):
    """Return the pseudo labels of the audio-only (video, class) pairs, in all segments."""
    labels = dataset.videos("train").get_labels(AUDIO_ONLY_NAMES)
    return np.concatenate(
        [np.load(label_dir / f"{name}.npy")[:, mask].ravel() for name, mask in zip(AUDIO_ONLY_NAMES, labels)]
    )


@pytest.mark.parametrize(
    "stage_config",
    [
        {"type": "Label"},
        {"type": "Label", "checkpoint": True, "threshold": 0.0},
        {"type": "Label", "threshold": -1e9, "masked": False},
        {"type": "Label", "tune": True},
        {"type": "SoftLabel"},
        {"type": "SubsetLabel"},
        {"type": "SwapLabel", "checkpoint": True},
        {"type": "RefineLabel", "checkpoint": True, "labels": True},
    ],
    ids=str,
)
def test_stage_never_marks_audio_only_label_as_visual(root, teacher, stage_config, monkeypatch):
    def embed(request):
        width = {"audio": 32, "visual": 48}[request.table_path.stem]
        return np.random.default_rng(0).standard_normal((len(request.prompts), width), np.float32)

    if stage_config["type"] == "SubsetLabel":
        monkeypatch.setattr(TextRequest, "embed", embed)
    paths = {"checkpoint": str(teacher.best), "labels": str(root / "pseudo_labels")}
    stage_config = {key: paths.get(key, value) for key, value in stage_config.items()}
    graph = StageGraph.from_settings(load_settings("han_custom", {"data_root": str(root)}))
    stage, inputs = prepare_standalone_stage(stage_config, graph)
    output = stage.run(inputs, Path("labels"), torch.device("cpu"))
    dataset = inputs.data["train"].dataset
    assert load_audio_only_labels(output / "audio", dataset).any()
    assert not load_audio_only_labels(output / "visual", dataset).any()
    assert np.any([np.load(path).any() for path in output.glob("visual/*.npy")])
    assert read_label_lineage(output / "visual").modality_labels


def test_stored_pseudo_labels_are_masked_on_loading(root):
    dataset = open_dataset("custom", root)
    assert load_audio_only_labels(root / "pseudo_labels/visual", dataset).any()
    train = open_checked_splits(dataset, ["train"], DataNeeds(pseudo_labels="training"))["train"]
    store = train.pseudo_labels["visual"]
    for name, labels in zip(train.names, np.split(store.array, store.offsets[1:])):
        stored_labels = np.load(root / f"pseudo_labels/visual/{name}.npy")
        np.testing.assert_array_equal(labels, stored_labels * (name not in AUDIO_ONLY_NAMES))


def test_results_tables_and_card_report_modality_labels(avvp, teacher):
    assert teacher.protocol["modality_labels"] is True
    assert MODALITY_LABELS_NOTE in avvp("test", teacher.best).out
    avvp("benchmark", teacher.folder, "--work-dir", "tables")
    for suffix in ("md", "csv", "tex"):
        assert "labels by modality" in Path(f"tables/table.{suffix}").read_text()
    for index, checkpoint in enumerate([teacher.folder, shutil.copy(teacher.best, "without_results.pth")]):
        avvp("publish", checkpoint, "--out", f"published_{index}")
        assert "labels by modality" in Path(f"published_{index}/README.md").read_text().lower()


def test_student_inherits_modality_supervision(roots, teacher):
    options = SIZE_OPTIONS | {"data_root": str(roots["Custom"])}
    assert avvp_zoo.train("han_custom", options | {"work_dir": "a"}).protocol["modality_labels"] is False
    options |= {"stages.noise": {"type": "NoiseRatios", "checkpoint": str(teacher.best)}}
    student = avvp_zoo.train("han_custom", options | {"work_dir": "b", "dataset.noise_ratios": "@noise"})
    assert student.protocol["modality_labels"] is True


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("teacher_config", ["han_lfav", "han_custom", "own data"])
def test_modality_labels_setting_reaches_every_stage(roots, teacher_config, is_enabled):
    data_root = {"data_root": str(roots["LFAV"])}
    train_stage = {"type": "Train", "config": teacher_config}
    if teacher_config == "own data":
        train_stage |= {"config": "han_lfav", "own_data": True, "options": data_root}
    stages = {"teacher": train_stage, "labels": {"type": "Label", "checkpoint": "@teacher"}}
    options = {"stages": stages, "dataset.pseudo_labels": "@labels", "dataset.modality_labels": is_enabled}
    plan = make_plan(load_settings("tencats_lfav", data_root | options | {"model.width": 16}))
    assert plan.stages["teacher"].plan.data["train"].has_modality_labels == is_enabled
    assert plan.stages["labels"].data["train"].has_modality_labels == is_enabled


@pytest.mark.parametrize(
    ("config", "teacher_config", "options", "expected"),
    [
        ("han_ave", "han_ave", {"background_videos": False}, {"background_videos": False}),
        ("han_unav100", "han_unav100", {"grid": "native"}, {"grid": "native"}),
        ("han_llp", "han_llp", {"noise_ratios": "a.tsv"}, {"noise_ratios": "a.tsv"}),
        ("han_custom", "jomold_custom", {"noise_ratios": "a.tsv"}, {"noise_ratios": "@noise"}),
        ("han_llp", "han_llp", {"features": "uwav", "pseudo_labels": "a"}, {"features": "standard"}),
    ],
)
def test_teacher_inherits_dataset_settings_except_features(config, teacher_config, options, expected):
    settings = load_settings(config, {f"dataset.{key}": value for key, value in options.items()})
    dataset = (
        avvp_zoo.STAGES.build({"type": "Train", "config": teacher_config}).needs(settings).trains.dataset
    )
    assert dataset.items() >= expected.items()
    assert not dataset.get("pseudo_labels")


@pytest.mark.parametrize(("dataset", "expected"), [({"modality_labels": True}, True), ({}, None)])
def test_version_3_results_are_upgraded(dataset, expected):
    run_dir = RunDirectory(shutil.copytree(STORED_DIR / "v3", Path("run")))
    results = json.loads(run_dir.results_file.read_text())
    results["protocol"]["dataset"] |= dataset
    run_dir.results_file.write_text(json.dumps(results))
    assert run_dir.read_results()["protocol"]["modality_labels"] is expected


def test_version_3_checkpoint_lineage_is_upgraded():
    stored = torch.load(STORED_DIR / "v3/best.pth")
    upgrade_checkpoint_lineage(stored)
    assert "modality_labels" not in stored["lineage"]
    stored["fingerprint"]["train labels by modality"] = "0"
    upgrade_checkpoint_lineage(stored)
    assert stored["lineage"]["modality_labels"]


def test_version_4_summary_is_upgraded_and_ranked_by_supervision():
    rows = [
        vars(SummaryRow(label, "han_lfav", "own", [{"mean": 1.0}], dataset="LFAV", built_in=label == "same"))
        for label in ("same", "changed")
    ]
    Path("summary.json").write_text(json.dumps({"format_version": 4, "rows": rows}))
    table = build_score_table(read_summary(Path("summary.json")), TableOptions(published_rows=True))
    rows_by_name = {row.name: row for row in table.rows}
    assert MODALITY_LABELS_NOTE in rows_by_name["same"].notes
    assert rows_by_name["same"].setting == rows_by_name["HAN"].setting != rows_by_name["changed"].setting
