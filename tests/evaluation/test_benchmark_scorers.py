"""LFAV's and AVE's scorers. official_scores.json holds the official code's scores for perturbed.py."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from evaluation.perturbed import make_lengths_near_last_event, make_perturbed_predictions
from tiny_data import LFAV_LENGTHS

from avvp_zoo import AVVPError, diagnose, open_dataset, score
from avvp_zoo.data import Custom
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.evaluation.baselines import compute_baseline_scores
from avvp_zoo.evaluation.comparison import compute_difference
from avvp_zoo.evaluation.error_types import ERROR_TYPES, ErrorAnalysis
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.scoring import evaluate_predictions
from avvp_zoo.metrics.scorers import Scorer

REPOSITORY = Path(__file__).resolve().parents[2]
OFFICIAL = json.loads(Path(__file__).with_name("official_scores.json").read_text())


def open_published_dataset(name):
    for root in (REPOSITORY / "data" / name, REPOSITORY.parent / "shared" / name):
        if root.is_dir():
            return open_dataset(name, root)
    pytest.skip(f"needs the real annotations, from `avvp prepare {name} --annotations-only`")


def assert_official(scores, case):
    assert {key: scores[key] for key in OFFICIAL[case]} == pytest.approx(OFFICIAL[case], abs=1e-6, rel=0)


def write_events(dump):
    events = dump.events(["audio", "visual"])
    columns = zip(events.video, events.onset, events.offset, events.label, events.modalities[:, 0])
    rows = [
        (dump.names[video], onset, offset, dump.classes[label], "audio" if is_audio else "visual")
        for video, onset, offset, label, is_audio in columns
    ]
    write_table(Path("events.tsv"), [*EVENT_COLUMNS, "modality"], rows)
    return "events.tsv"


@pytest.fixture
def lfav(roots):
    return open_dataset("lfav", roots["LFAV"])


@pytest.fixture
def lfav_dump(lfav):
    return make_perturbed_predictions(lfav, "test", np.array(LFAV_LENGTHS), 0.02)


@pytest.fixture
def lfav_without_features(lfav, tmp_path):
    root = shutil.copytree(lfav.root, tmp_path / "annotations", ignore=shutil.ignore_patterns("*-feat-*"))
    return open_dataset("lfav", root)


@pytest.fixture
def ave(roots):
    return open_dataset("ave", roots["AVE"])


@pytest.mark.parametrize("split", ["val", "test"])
def test_lfav_scores_match_official_on_real_annotations(split):
    annotations = open_published_dataset("lfav")
    annotations.get_end_times = lambda names: np.full(len(names), np.inf)  # even if the features exist
    dump = make_perturbed_predictions(
        annotations, split, make_lengths_near_last_event(annotations, split), 0.02
    )
    assert_official(score(dump, annotations, split=split), f"lfav {split}")


@pytest.mark.parametrize("split", ["val", "test"])
def test_ave_accuracy_matches_official_on_real_annotations(split):
    dataset = open_published_dataset("ave")
    assert_official(
        score(make_perturbed_predictions(dataset, split, np.full(402, 10), 0.8), dataset, split=split),
        f"ave {split}",
    )


def test_ave_baselines_match_recorded_results():
    rows = json.loads((REPOSITORY / "benchmarks/results/ave_baselines.json").read_text())["rows"]
    assert compute_baseline_scores(open_published_dataset("ave")) == {
        row["label"]: pytest.approx(row["scores"][0]) for row in rows
    }


def test_lfav_scores_match_official_in_any_order(lfav, lfav_dump):
    scores = score(lfav_dump, lfav)
    assert_official(scores, "made-up lfav")
    assert scores["mean"] == scores["event/Type@AV"]
    assert (
        score(lfav_dump.select_videos([3, 1, 5, 0, 2, 4]).select_classes(lfav.classes[::-1]), lfav) == scores
    )


def test_lfav_event_table_has_f_scores_and_no_map(lfav, lfav_dump):
    dump_scores = score(lfav_dump, lfav)
    expected = {key: value for key, value in dump_scores.items() if not key.startswith(("mAP", "overall"))}
    assert score(write_events(lfav_dump), lfav) == expected


def test_lfav_uses_dump_lengths_without_features(avvp, lfav_without_features, lfav_dump):
    dataset = lfav_without_features
    with pytest.raises(AVVPError, match="do not match the length"):
        score(lfav_dump, dataset)  # Too many of these few videos have an event that overruns.
    dataset.published_faults = 1
    assert_official(score(lfav_dump, dataset), "made-up lfav")
    assert compute_baseline_scores(dataset) == {}
    command = ("score", write_events(lfav_dump), "--dataset", "lfav", "--data-root", dataset.root)
    assert "are not cut at the video's end" in avvp(*command).err


def test_score_rejects_dump_resampled_to_fixed_length(lfav):
    with pytest.raises(AVVPError, match="do not match the length"):
        score(make_perturbed_predictions(lfav, "test", np.full(6, 30), 0.02), lfav)


def test_lfav_map_difference_has_interval(lfav, lfav_dump):
    good = evaluate_predictions(lfav_dump, lfav)
    bad = evaluate_predictions(replace(lfav_dump, segment_prob=1 - lfav_dump.segment_prob), lfav)
    result = compute_difference([good] * 3, [bad] * 3, "mAP/V")
    assert result.gap == pytest.approx(good.scores["mAP/V"] - bad.scores["mAP/V"])
    assert 0 < result.interval[0] < result.gap < result.interval[1]


def test_lfav_baselines_copy_modality_labels(lfav):
    lfav.videos("test").modality_labels[:, 1] = False
    nothing, union, by_modality = compute_baseline_scores(lfav).values()
    assert nothing["mean"] == 0
    assert 0 < nothing["mAP"] < union["mAP"] < 100
    assert by_modality["segment/A"] > 0
    assert by_modality["segment/V"] < 5 < union["segment/V"]


def test_ave_accuracy_matches_official(ave):
    dump = make_perturbed_predictions(ave, "test", np.full(3, 10), 1.0)
    scores = score(dump, ave)
    assert_official(scores, "made-up ave")
    assert scores.keys() == {"segment/AV", "event/AV", "accuracy", "mean"}
    assert scores["mean"] == scores["accuracy"]


@pytest.mark.parametrize(("scores", "correct_seconds"), [([0.9, 0.2], 21), ([0.2, 0.9], 19), (None, 19)])
def test_ave_segment_keeps_most_confident_class(ave, scores, correct_seconds):
    """Of 30 seconds, 10 are background. The first video has a bark from 3 to 9, the last from 0 to 7."""
    name, _, last = ave.videos("test").names
    rows = [(name, 3, 9, "Bark"), (name, 7, 9, "Church bell"), (last, 2, 7, "Bark")]
    header = [*EVENT_COLUMNS, "modality", "score"][: 6 if scores else 5]
    rows = [
        (*row, "audio-visual", confidence)[: len(header)]
        for row, confidence in zip(rows, [*(scores or [0, 0]), 0])
    ]
    write_table(Path("events.tsv"), header, rows)
    assert score("events.tsv", ave)["accuracy"] == pytest.approx(100 * correct_seconds / 30)


def test_ave_baselines_count_background_segments(ave):
    nothing, copied = (scores["accuracy"] for scores in compute_baseline_scores(ave).values())
    assert (nothing, copied) == pytest.approx((100 * 10 / 30, 100 * 20 / 30))


@pytest.mark.parametrize("name", ["LFAV", "AVE"])
def test_error_analysis_uses_benchmark_mean(name, roots):
    dataset = open_dataset(name, roots[name])
    dump = make_perturbed_predictions(
        dataset, "test", dataset.get_end_times(dataset.videos("test").names).astype(int), 0.5
    )
    evaluation = evaluate_predictions(dump, dataset)
    errors = ErrorAnalysis(evaluation.details)
    assert errors.score_events(errors.predicted) == pytest.approx(evaluation.scores["mean"])
    assert errors.score_events(errors.correct_errors(*ERROR_TYPES)) == 100 > evaluation.scores["mean"]
    copied = compute_baseline_scores(dataset)["Copy the true video labels"]["mean"]
    assert diagnose(dump, dataset)["recognition"]["true_classes_throughout"] == pytest.approx(copied)


@pytest.mark.parametrize(("name", "metric"), [("LFAV", "overall"), ("AVE", "accuracy")])
def test_scorer_name_selects_benchmark_metrics(name, metric, roots):
    dataset = open_dataset(name, roots[name])
    lengths = dataset.get_end_times(dataset.videos("test").names).astype(int)
    dump = make_perturbed_predictions(dataset, "test", lengths, 0.5)
    expected = score(dump, dataset)
    assert metric in expected

    named = type("NamedScorerDataset", (type(dataset),), {"scorer": name})(roots[name])
    assert score(dump, named) == expected
    assert metric in named.get_scorer().list_metrics(named.audio_visual_only)
    named.scorer = "LLP"
    assert metric not in score(dump, named)


def test_scorer_subclass_changes_scored_decisions(lfav, lfav_dump):
    class EmptyScorer(Scorer):
        def filter_decisions(self, decisions, segment_prob):
            return np.zeros_like(decisions)

    assert score(lfav_dump, lfav)["segment/A"] > 0
    lfav.scorer = EmptyScorer()
    assert score(lfav_dump, lfav)["segment/A"] == 0


def test_get_scorer_rejects_unknown_name(custom_root):
    dataset = Custom(custom_root)
    dataset.scorer = "lfav"
    with pytest.raises(AVVPError, match=r"Custom\.scorer must be one of 'LLP', 'LFAV', 'AVE', got 'lfav'"):
        dataset.get_scorer()


def save_audio_dump(dump):
    is_audio = np.array([True, False])[:, None]
    audio_dump = replace(dump, decisions=dump.decisions & is_audio, segment_prob=dump.segment_prob * is_audio)
    replace(audio_dump, modalities=("audio",)).save("audio.npz")
    assert Predictions.load("audio.npz").modalities == ("audio",)
    return "audio.npz"


def test_lfav_scores_audio_dump_without_visual_metrics(lfav, lfav_dump):
    both = score(lfav_dump, lfav)
    assert score(save_audio_dump(lfav_dump), lfav) == {
        **{key: both[key] for key in ("segment/A", "event/A", "mAP/A")},
        "mean": both["event/A"],
        "mAP": both["mAP/A"],
        "overall": pytest.approx((both["mAP/A"] + both["event/A"]) / 2),
    }


def test_ave_scores_audio_events_as_audio_visual(ave):
    dump = make_perturbed_predictions(ave, "test", np.full(3, 10), 1.0)
    copied = replace(dump, decisions=dump.decisions[:, [0, 0]], segment_prob=dump.segment_prob[:, [0, 0]])
    scores = score(save_audio_dump(dump), ave)
    assert scores == score(copied, ave)
    assert scores["segment/AV"] > 0
