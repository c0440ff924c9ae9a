import json
import re
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.evaluation.comparison import compute_difference, compute_mean_difference
from avvp_zoo.evaluation.error_types import ERROR_TYPES, ErrorAnalysis
from avvp_zoo.evaluation.protocols import evaluate_events
from avvp_zoo.metrics import spans
from avvp_zoo.metrics.fscore import FScores

TRUTH = [
    ("a", 0, 4, "Dog", "audio"),
    ("a", 2, 8, "<Rain>", "audio"),
    ("a", 2, 8, "<Rain>", "visual"),
    ("b", 5, 6, "Sea", "visual"),
]


def write_events(rows, name="found.tsv"):
    write_table(Path(name), [*EVENT_COLUMNS, "modality"], rows)
    return name


@pytest.fixture
def dataset():
    write_events(TRUTH, "root/test.csv")
    Path("root/classes.txt").write_text("Dog\n<Rain>\nSea\n")
    return avvp_zoo.open_dataset("custom", "root")


@pytest.mark.parametrize(
    ("error_type", "dog_rows"),
    [
        ("wrong_class", [("a", 0, 3, "Sea", "audio")]),
        ("wrong_modality", [("a", 0, 4, "Dog", "visual")]),
        ("wrong_modality", [("a", 0, 4, "Dog", "audio-visual")]),
        ("boundary", [("a", 0, 1, "Dog", "audio"), ("a", 2, 6, "Dog", "audio")]),
        ("false_event", [TRUTH[0], ("a", 0, 4, "Sea", "audio")]),
        ("missed_event", []),
    ],
)
def test_diagnose_assigns_one_type_to_single_error(dataset, error_type, dog_rows):
    report = avvp_zoo.diagnose(write_events([*dog_rows, *TRUTH[1:]]), dataset)
    lost = 100 - report["scores"]["mean"]
    assert lost > 1
    assert report["gains"] == pytest.approx({key: lost * (key == error_type) for key in ERROR_TYPES})
    assert [key for key, count in report["counts"].items() if count] == [error_type]
    assert list(report["worst_videos"]) == ["a"]


@given(st.integers(0, 999), st.sampled_from([None, "AV", "A"]))
def test_correcting_all_error_types_gives_perfect_score(seed, scored_modality):
    decisions = np.random.default_rng(seed).random((2, 36, 2, 3)) < 0.4
    scores = FScores(
        *(spans.from_decisions(array, np.full(3, 12)) for array in decisions), (3, 3), scored_modality
    )
    errors = ErrorAnalysis(scores)
    assert errors.score_events(errors.correct_errors()) == pytest.approx(scores.compute_means()["mean"])
    assert errors.score_events(errors.correct_errors(*ERROR_TYPES)) == pytest.approx(100)
    assert errors.compute_confusion_matrix()[:-1].sum() == len(errors.true)


def test_diagnose_breakdowns_match_manual_counts(dataset):
    report = avvp_zoo.diagnose(write_events([("a", 0, 3, "Sea", "audio"), *TRUTH[1:3]]), dataset)
    assert report["pooled"]["segment/A"] == pytest.approx(
        {"precision": 600 / 9, "recall": 60, "F": 1200 / 19, "predicted": 9, "true": 10}
    )
    assert report["confusion"]["events"] == [[0, 0, 1, 0], [0, 2, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]

    def get_recalls(key):
        return {name: metrics["recall"] for name, metrics in report[key].items() if metrics["true"]}

    assert get_recalls("by_length") == pytest.approx({"up to 1 s": 0, "4 to 6 s": 200 / 3})
    assert get_recalls("by_overlap") == {"alone": 50, "with 1 other": 50}
    assert get_recalls("by_modality") == {"only heard": 0, "only seen": 0, "heard and seen": 100}
    assert report["recognition"]["video_F"] == pytest.approx(100 / 6)


def test_diagnose_attributes_nothing_to_timing_for_copied_llp_labels(shared):
    report = avvp_zoo.diagnose(shared / "golden/llp_test_video_labels.tsv", "llp", shared / "llp")
    assert report["recognition"]["true_classes_throughout"] == pytest.approx(60.3, abs=0.05)
    assert report["recognition"]["from_timing"] == pytest.approx(0)


def test_errors_command_escapes_names_and_imports_no_torch(avvp, dataset):
    arguments = [
        "errors",
        write_events(TRUTH[1:]),
        write_events([], "<i>.tsv"),
        "--dataset",
        "custom",
        "--data-root",
        "root",
    ]
    code = f"import sys; from avvp_zoo.cli import main; sys.exit(main({arguments}) or 'torch' in sys.modules)"
    assert (
        "missed event"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
    page = Path("errors.html").read_text(encoding="utf-8")
    assert page.count("<img") == 6
    assert "&lt;Rain&gt;" in page
    assert "<Rain>" not in page
    assert "<i>" not in page
    summaries = json.loads(avvp(*arguments, "--json").out)
    assert summaries["<i>.tsv"]["gains"]["missed_event"] > summaries["found.tsv"]["gains"]["missed_event"] > 0


@pytest.mark.parametrize("seed_spread", [(0.2, 0.2), (2, 2), (3, 0.5)])
def test_mean_difference_has_low_false_positive_rate(seed_spread):
    rng = np.random.default_rng(0)

    def is_significant(true_gap):
        difficulty = rng.normal(60, 20, 30)
        first, second = (
            difficulty + rng.normal(0, 5, 30) + rng.normal(0, spread, (3, 1)) + rng.normal(0, 3, (3, 30))
            for spread in seed_spread
        )
        return compute_mean_difference(first + true_gap, second).is_clear

    assert np.mean([is_significant(0) for _ in range(300)]) < 0.08
    assert np.mean([is_significant(12) for _ in range(30)]) > 0.8


def test_difference_interval_needs_three_seeds_and_supports_map(roots):
    dataset = avvp_zoo.open_dataset("unav100", roots["UnAV100"])
    truth, names = dataset.events("test"), dataset.videos("test").names
    correct = replace(truth, score=np.ones(len(truth)))
    incorrect = replace(correct, label=(correct.label + 1) % 3)
    good, bad = (
        evaluate_events(events, dataset, "test", names, dataset.grid) for events in (correct, incorrect)
    )
    assert compute_difference([good] * 2, [bad] * 3).interval is None
    for key in ("mAP", "event/AV"):
        assert compute_difference([good] * 3, [bad] * 3, key).is_clear
        assert not compute_difference([good, bad, good], [good, bad, bad], key).is_clear


def test_error_report_truncates_many_classes_and_says_so(avvp):
    truth = [("a", 15 * label, 15 * label + 5, f"c{label}", "audio") for label in range(119)]
    truth += [("a", 20 * index + 8, 20 * index + 9, "c119", "visual") for index in range(3)]
    predicted = [(*row[:3], f"c{(int(row[3][1:]) + 1) % 120}", row[4]) for row in truth]
    avvp("errors", write_events(predicted), "--labels", write_events(truth, "truth.tsv"))
    page = Path("errors.html").read_text(encoding="utf-8")
    assert "shows 30 of the 120 classes" in page
    assert "<b>Wrong class</b>" in page
    assert re.search(r"Largest confusions.*?<td>(.*?)<", page, re.S)[1] == "c119 taken for c0"
    images = [Image.open(BytesIO(b64decode(png))) for png in re.findall(r'base64,([^"]+)', page)]
    assert max(image.height for image in images) < 1500


def test_diagnose_f_is_none_without_predictions(dataset):
    metrics = avvp_zoo.diagnose(write_events(TRUTH[:3]), dataset)["by_length"]["up to 1 s"]
    assert (metrics["precision"], metrics["recall"], metrics["F"]) == (None, 0, None)


def test_errors_command_uses_first_seed_of_benchmark_row(avvp, custom_root):
    avvp("train", "han_custom", "--data-root", custom_root, "--work-dir", "row/seed_1", *QUICK_TRAINING_ARGS)
    assert (
        "seed_1 is used"
        in avvp("errors", "row", "--dataset", "custom", "--data-root", custom_root, "--json").err
    )
