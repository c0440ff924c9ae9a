"""The UnAV detector from training to sharing."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from mmengine.hooks import Hook

import avvp_zoo
from avvp_zoo import AVVPError, load_model, open_dataset, open_split
from avvp_zoo.benchmark.rescoring import rescore_run
from avvp_zoo.benchmark.run_evaluator import RunEvaluator
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.inference.events import list_interval_events
from avvp_zoo.inference.windows import parse_in_windows
from avvp_zoo.metrics.intervals import rasterize_intervals
from avvp_zoo.sharing.onnx_export import _sample_features
from avvp_zoo.structures import MODALITIES, Events, Grid

SMALL_MODEL = {
    "model.width": 8,
    "train_dataloader.min_steps": None,
    "model.encoder.layers": 0,
    "model.temporal": [{"type": "CrossModalPyramid", "scales": 2}],
    "model.decoder.max_intervals": 3,
    "model.decoder.threshold": 0.021,
}


def make_events(*rows):
    """Return scored events of one video, from (label, onset, offset, audio, visual, score) rows."""
    label, onset, offset, audio, visual, score = np.array(rows, float).T
    modalities = np.column_stack([audio, visual]).astype(bool)
    return Events(np.zeros(len(rows), int), label.astype(int), onset, offset, modalities, score)


@pytest.fixture(scope="module")
def run(roots, tmp_path_factory):
    options = {"data_root": str(roots["timed"]), "work_dir": str(tmp_path_factory.mktemp("detector") / "run")}
    return avvp_zoo.train("unav_custom", SMALL_MODEL | options | {"train_cfg.max_epochs": 2})


def test_results_record_map_and_event_times(run):
    protocol = run.results["protocol"]
    assert (protocol["timed_videos"], protocol["selection_metric"]) == (12, "mAP")
    assert run.results["test"]["mAP"] == pytest.approx(
        np.mean([run.results["test"][f"mAP@0.{tenth}"] for tenth in range(1, 10)])
    )


def test_missing_event_times_name_the_fix(avvp, roots):
    avvp(
        "train",
        "unav_custom",
        "--data-root",
        roots["Custom"],
        fails=["onset and offset", "recommended_custom"],
    )


def test_dump_keeps_intervals_and_scores(avvp, run, roots):
    avvp("test", run.folder, "--dump", "dump.npz")
    dump = Predictions.load("dump.npz")
    assert np.load("dump.npz")["format_version"] == 4
    assert (dump.intervals.onset % 1 > 0).any()
    assert avvp_zoo.score("dump.npz", "custom", roots["timed"]) == run.results["test"]
    subset = dump.select_videos([2]).select_classes(dump.classes[::-1]).intervals
    expected = dump.intervals.select(dump.intervals.video == 2)
    assert subset.label.tolist() == (len(dump.classes) - 1 - expected.label).tolist()

    replace(dump, intervals=replace(dump.intervals, video=dump.intervals.video + 9)).save("damaged.npz")
    with pytest.raises(AVVPError, match="interval_video must hold indices from 0 to 3"):
        Predictions.load("damaged.npz")


def test_map_ranks_intervals_and_not_decisions(run, roots):
    dataset = open_dataset("custom", roots["timed"])
    truth = dataset.events("test")
    dump = RunEvaluator(run.folder).load_predictions()
    intervals = replace(
        truth, offset=truth.onset + 0.75 * (truth.offset - truth.onset), score=np.ones(len(truth))
    )
    scores = avvp_zoo.score(replace(dump, intervals=intervals), dataset)
    assert (scores["mAP@0.7"], scores["mAP@0.8"], scores["mean"]) == (100, 0, run.results["test"]["mean"])


def test_rescoring_matches_testing_with_that_threshold(run):
    evaluator = RunEvaluator(run.folder)
    rescored = rescore_run(evaluator, "tuned")
    options = {"model.decoder.threshold": rescored.decoder["threshold"]}
    assert rescored.decoder["threshold"] != SMALL_MODEL["model.decoder.threshold"]
    assert rescored.evaluation.scores == avvp_zoo.test(run.folder, options=options).results["test"]
    assert "mAP" not in rescore_run(evaluator, "han").evaluation.scores


def test_fingerprint_covers_times_within_a_segment(roots, tmp_path):
    root = shutil.copytree(roots["timed"], tmp_path / "root")
    settings = load_settings("unav_custom", SMALL_MODEL | {"data_root": str(root)})
    original = make_plan(settings).fingerprint
    header, first, *rows = (root / "eval_audio.csv").read_text().splitlines()
    name, onset, *cells = first.split("\t")
    (root / "eval_audio.csv").write_text("\n".join([header, "\t".join([name, f"{onset}.25", *cells]), *rows]))
    assert name.startswith("train") and make_plan(settings).fingerprint != original


def test_loader_can_drop_the_last_batch_and_mix_lengths(roots):
    data = open_split(open_dataset("custom", roots["Custom"]))
    loader = Loader(data, batch_size=5, drop_last=True, group_by_length=False)
    batches = [item["batch"].names for item in loader]
    order = np.random.default_rng([0, 0]).permutation(len(data))[:20].reshape(4, 5)
    assert sorted(batches) == sorted([data.names[index] for index in row] for row in order)


class RecordWeights(Hook):
    priority = "LOW"

    def __init__(self):
        self.trained, self.validated = [], []

    def after_train_iter(self, runner, **_):
        self.trained.append(runner.parser.branch.head.gains.detach().clone())

    def before_val_iter(self, runner, **_):
        self.validated.append(runner.parser.branch.head.gains.detach().clone())


def test_paper_recipe_validates_raw_weights_saves_averaged_ones_and_resumes_exactly(roots):
    options = SMALL_MODEL | {
        "data_root": str(roots["UnAV100"]),
        "train_dataloader.batch_size": 2,
        "optim_wrapper.optimizer.lr": 0.1,
    }
    hook = RecordWeights()
    avvp_zoo.train("unav_unav100", options | {"work_dir": "whole", "train_cfg.max_epochs": 2}, [hook])
    assert torch.equal(hook.validated[-1], hook.trained[-1])
    average = torch.ones(6)
    for weights in hook.trained:
        average = 0.999 * average + 0.001 * weights
    expected = Checkpoint.load("whole/epoch_2.pth").state_dict
    torch.testing.assert_close(expected["branch.head.gains"], average, atol=5e-7, rtol=0)
    assert not torch.allclose(average, hook.trained[-1])
    assert expected["objective.terms.loss_classes.normaliser"] < 200

    for epoch_count in (1, 2):
        resuming = {"work_dir": "resumed", "train_cfg.max_epochs": epoch_count, "resume": epoch_count > 1}
        avvp_zoo.train("unav_unav100", options | resuming)
    torch.testing.assert_close(Checkpoint.load("resumed/epoch_2.pth").state_dict, expected, atol=0, rtol=0)


def test_detector_teaches_a_stage_and_passes_on_its_supervision(avvp, run, roots):
    arguments = ("--data-root", roots["timed"])
    avvp("label", "valor_custom", *arguments, "--checkpoint", run.folder, "--out", "labels")
    options = {"data_root": str(roots["timed"]), "dataset.pseudo_labels": "labels", "model.width": 8}
    assert len(make_plan(load_settings("valor_custom", options)).build_data_spec().lineage.timed) == 12


def test_windows_cover_a_long_video_with_times_on_its_own_axis(run):
    model = load_model(run.folder)
    model.decoder.threshold = 0.001
    window = model.spec.window
    features = {
        m: [streams[0][0].numpy()]
        for m, streams in zip(MODALITIES, _sample_features(model.spec, 1, 5 * window))
    }
    parsed = parse_in_windows(model, features, 5 * window, MODALITIES)
    assert parsed.events.onset.min() >= 0 and 3 * window < parsed.events.offset.max() <= 5 * window
    decisions = rasterize_intervals(
        parsed.events, 0.5, len(model.spec.classes), Grid(), np.array([5 * window])
    )
    assert decisions.any() and np.array_equal(decisions, parsed.decisions)


def test_reported_events_join_overlaps_and_list_audio_visual_ones():
    intervals = make_events(
        (0, 1.25, 2.5, 1, 0, 0.5), (0, 2.25, 3.125, 1, 0, 0.9), (0, 3.5, 4, 1, 0, 0.4),
        (0, 2.75, 9, 0, 1, 0.7), (1, 0.1, 0.2, 1, 1, 0.6),
    )  # fmt: skip
    assert list_interval_events(intervals, ["dog", "cat"], 5, min_duration=0.15, max_gap=0) == [
        ("dog", "audio", 1.25, 3.125, 0.9),
        ("dog", "visual", 2.75, 5, 0.7),
        ("dog", "audio-visual", 2.75, 3.125, 0.7),
        ("dog", "audio", 3.5, 4, 0.4),
        ("dog", "audio-visual", 3.5, 4, 0.4),
    ]
    merged = list_interval_events(intervals, ["dog", "cat"], 5, min_duration=0.15, max_gap=0.375)
    assert merged[0] == ("dog", "audio", 1.25, 4, 0.9)


def test_onnx_graph_returns_the_decoders_intervals(avvp, run):
    avvp("export", run.folder, "--out", "model.onnx")
    model = load_model(run.folder)
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == 0.021
    for size in ((1, 1), (2, 41)):
        (audio,), (visual,) = _sample_features(model.spec, *size)
        feed = {"audio": audio.numpy(), "visual": visual.numpy()}
        outputs = session.run(["interval_spans", "interval_labels", "interval_scores"], feed)
        for actual, expected in zip(outputs, model.decoder(model(audio, visual)), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


def test_published_detector_scores_as_before(avvp, run, roots):
    avvp("publish", run.folder, "--out", "published")
    card = Path("published/README.md").read_text()
    assert "as scored intervals" in card and "geng2023unav" in card and "not weakly supervised" in card
    assert (
        avvp_zoo.test("published", options={"data_root": str(roots["timed"])}).results["test"]
        == run.results["test"]
    )
