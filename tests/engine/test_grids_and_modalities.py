"""Runs, stages and shared models on other segment grids, on one modality, and on replaced features."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, save_array

from avvp_zoo import DATASETS, AVVPError, load_model, open_dataset
from avvp_zoo.benchmark.summary import read_summary
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.data.features.time_grid import StreamGrid, read_stream_grid, write_stream_grid
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.engine.stage_datasets import override_dataset, resolve_teacher_dataset
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.migrations.checkpoints import infer_legacy_grid
from avvp_zoo.structures import MODALITIES, Grid
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.text.tables import write_prompt_table
from avvp_zoo.text.templates import Sentences

HALF_SECOND = StreamGrid(0.5, 0.25)


def keep_one_modality(root, modality):
    """Remove the other modality from a `custom` root, and store the features at two rows per second."""
    (other,) = set(MODALITIES) - {modality}
    shutil.rmtree(root / "features" / other)
    shutil.rmtree(root / "pseudo_labels")
    (root / "prompts" / f"{other}.npz").unlink()
    other_table = root / f"eval_{other}.csv"
    with (root / f"eval_{modality}.csv").open("a") as table:  # Every label needs an event.
        table.writelines(other_table.read_text().splitlines(keepends=True)[1:])
    other_table.unlink()
    for path in (root / "features" / modality).glob("*.npy"):
        np.save(path, np.load(path).repeat(2, axis=0))
    write_stream_grid(root / "features" / modality, HALF_SECOND)
    return root


def write_llp_features(directory, llp_root):
    rng = np.random.default_rng(0)
    for modality, width in {"audio": 12, "visual": 20}.items():
        for path in sorted((llp_root / "feats/vggish").iterdir()):
            save_array(directory / "features" / modality / path.name, rng.standard_normal((20, width), "f"))
        write_stream_grid(directory / "features" / modality, HALF_SECOND)
    return directory


def read_results(run_dir):
    return json.loads(Path(run_dir, "results.json").read_text())


@pytest.mark.parametrize("modality", MODALITIES)
def test_one_modality_at_half_second_trains_labels_publishes_and_exports(avvp, custom_root, modality):
    data = ("--data-root", keep_one_modality(custom_root, modality))
    avvp("train", "tencats_custom", *data, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    results = read_results("run")
    assert results["protocol"]["modalities"] == [modality]
    assert results["protocol"]["grid"] == {"seconds": 0.5, "start": 0}
    assert {key.partition("/")[2] for key in results["test"]} <= {"", "F", modality[0].upper()}
    dump = Predictions.load("run/test.npz")
    assert (dump.grid, dump.modalities) == (Grid(0.5), (modality,))

    avvp("publish", "run", "--out", "published")
    card = Path("published/README.md").read_text()
    assert f"detects {modality} events" in card
    assert "| Segment length | 0.5 s |" in card
    avvp("test", "published", *data, "--dump", "again.npz")
    np.testing.assert_allclose(Predictions.load("again.npz").segment_prob, dump.segment_prob, atol=1e-6)

    for name, teacher in {"text": (), "model": ("--checkpoint", "run", "--tune")}.items():
        avvp("label", "valor_custom", *data, "--out", name, *teacher)
        assert [path.name for path in Path(name).iterdir() if path.is_dir()] == [modality]
        assert read_stream_grid(Path(name, modality)) == HALF_SECOND
        features = np.load(custom_root / "features" / modality / "train_000.npy")
        assert len(np.load(f"{name}/{modality}/train_000.npy")) == len(features)

    if modality == "audio":  # An export takes seconds.
        avvp("export", "published", "--out", "model.onnx")
        session = onnxruntime.InferenceSession("model.onnx")
        metadata = session.get_modelmeta().custom_metadata_map
        assert (metadata["segment_seconds"], metadata["modalities"]) == ("0.5", '["audio"]')
        features = np.load(custom_root / "features/audio/test_000.npy")
        prob, decisions = session.run(["segment_prob", "decisions"], {"audio": features[None]})
        np.testing.assert_allclose(prob[:, 0].swapaxes(0, 1), dump.segment_prob[: len(features)], atol=1e-4)
        assert not prob[1].any()
        assert not decisions[1].any()

        table = avvp("benchmark", "run", "--decoder", "tuned").out
        assert "segment/A" in table
        assert "segment/V" not in table
        assert "audio features only; scored on segments of 0.5 s" in table


def test_stage_that_needs_an_absent_modality_fails_before_training(avvp, custom_root):
    data = ("--data-root", keep_one_modality(custom_root, "audio"))
    stages = {
        "base": {"type": "Train", "config": "han_custom"},
        "labels": {"type": "SwapLabel", "checkpoint": "@base"},
    }
    options = {"data_root": str(custom_root), "stages": stages, "dataset.pseudo_labels": "@labels"}
    with pytest.raises(AVVPError, match="SwapLabel needs audio and visual features, because"):
        make_plan(load_settings("valor_custom", options))
    avvp("label", "valor_custom", *data, "--modality", "visual", fails="has no visual features")


def test_checkpoint_and_pseudo_labels_keep_their_grid(avvp, custom_root):
    train = ("train", "han_custom", "--data-root", custom_root, *QUICK_TRAINING_ARGS)
    avvp(*train, "dataset.segment_seconds=2", "--work-dir", "run")
    assert load_model("run").spec.grid == Grid(2.0)
    avvp("test", "han_custom", "run", *train[2:], fails="segment_seconds=2")
    label = ("label", "valor_custom", "--data-root", custom_root, "--checkpoint", "run", "--out", "labels")
    avvp(*label, fails="predicts segments of 2 s")

    result = avvp(*train, "load_from=run", "--work-dir", "tuned")
    assert "fine-tuned on segments of 1 s" in result.out + result.err
    assert "random weights" not in result.out + result.err
    assert load_model("tuned").spec.grid == Grid()

    assert "different segment grids" in avvp("benchmark", "run", "tuned", "--compare", "run", "tuned").out

    stored = torch.load("run/best.pth", weights_only=True)
    torch.save(stored | {"grid": {"seconds": 0, "start": 0}}, "damaged.pth")
    with pytest.raises(AVVPError, match="is damaged"):
        Checkpoint.load("damaged.pth")


def test_changed_stream_grid_is_a_change_of_data(avvp, custom_root):
    train = ("train", "han_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    avvp(*train)
    write_stream_grid(custom_root / "features/audio", StreamGrid())
    avvp(*train, "train_cfg.max_epochs=2", "--resume")
    write_stream_grid(custom_root / "features/audio", StreamGrid(1.0, 0.48))
    avvp(*train, "train_cfg.max_epochs=3", "--resume", fails="different train audio features")


def test_legacy_grid_is_that_of_the_dataset(roots, monkeypatch):
    native = {"type": "UnAV100", "grid": "native"}
    assert Grid(**infer_legacy_grid(native, None)) == open_dataset(native, roots["UnAV100"]).grid
    assert Grid(**infer_legacy_grid({"type": "Unregistered"}, None)) == Grid()

    class QuarterSeconds(DATASETS.get("LLP")):
        def __init__(self, root):
            super().__init__(root)
            self.grid = Grid(0.25)

    monkeypatch.setitem(DATASETS.module_dict, "QuarterSeconds", QuarterSeconds)
    assert Grid(**infer_legacy_grid({"type": "QuarterSeconds"}, None)) == Grid(0.25)


def test_features_dir_is_named_fingerprinted_by_content_and_not_published(avvp, roots, tmp_path):
    features_dir = write_llp_features(tmp_path / "backbone_a", roots["LLP"])
    data = ("--data-root", roots["LLP"])
    train = ("train", "han_llp", *data, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    avvp(*train, f"dataset.features_dir={features_dir}")
    description = read_results("run")["protocol"]["replaced_features"]
    assert "backbone_a" in description
    avvp("benchmark", "run", "--published")
    assert read_summary(Path("work_dirs/benchmark/summary.json"))[0].replaced_features == description
    assert "not the published features" in Path("work_dirs/benchmark/table.tex").read_text()

    avvp("publish", "run", "--out", "published")
    for name in ("README.md", "config.json"):
        text = Path("published", name).read_text()
        assert "backbone_a" in text
        assert str(tmp_path) not in text

    def compute_fingerprint(directory):
        options = {"data_root": str(roots["LLP"]), "dataset.features_dir": str(directory)}
        return make_plan(load_settings("han_llp", options)).fingerprint

    fingerprint = compute_fingerprint(features_dir)
    moved_dir = features_dir.rename(tmp_path / "moved")
    assert compute_fingerprint(moved_dir) == fingerprint
    avvp("benchmark", "run")
    avvp("test", "published", *data, "--cfg-options", f"dataset.features_dir={moved_dir}")
    avvp(*train, f"dataset.features_dir={moved_dir}", "train_cfg.max_epochs=2", "--resume")
    path = min((moved_dir / "features/audio").glob("*.npy"))
    np.save(path, np.load(path) + 1)
    assert compute_fingerprint(moved_dir) != fingerprint


def test_teacher_inherits_features_dir_only_in_place_of_the_same_features():
    run_dataset = {"type": "LLP", "features_dir": "new"}

    def resolve_features_dir(teacher_dataset, **arguments):
        teacher = replace(load_settings("han_llp"), dataset={"type": "LLP", **teacher_dataset})
        return resolve_teacher_dataset(teacher, run_dataset, **arguments)["features_dir"]

    assert resolve_features_dir({}) == "new"
    assert resolve_features_dir({"features": "clip_clap"}) is None
    assert resolve_features_dir({"features_dir": "own"}) == "own"
    assert resolve_features_dir({}, is_trained=True) is None
    assert resolve_features_dir({"features_dir": "moved"}, is_trained=True) == "new"
    assert override_dataset(run_dataset, {"features": "uwav"})["features_dir"] is None
    assert override_dataset(run_dataset, {}) == run_dataset


def test_prompt_table_of_data_root_does_not_replace_text_tower_of_features_dir(tmp_path):
    write_prompt_table(tmp_path / "prompts/audio.npz", {"dog": np.ones(3, np.float32)})
    encoders = load_settings("han_llp").text_encoders
    space = TextSpace(encoders, {"audio": [{"type": "CLAP"}]}, tmp_path, ("audio",), tmp_path / "features")
    prompts = Sentences("audio", ["dog"])
    assert space.build_request(prompts).stored_embeddings is None
    assert replace(space, features_dir=tmp_path).build_request(prompts).stored_embeddings is not None
