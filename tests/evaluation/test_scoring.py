import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from avvp_zoo import AVVPError, open_dataset, score
from avvp_zoo.evaluation.baselines import compute_baseline_scores
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.metrics.event_map import compute_event_map
from avvp_zoo.structures import Events

HEADER = "filename\tonset\toffset\tevent_labels\tmodality\n"


@pytest.fixture
def dataset(custom_root):
    return open_dataset("custom", custom_root)


@pytest.fixture
def perfect_dump(dataset):
    names, events = dataset.videos("test").names, dataset.events("test")
    lengths = dataset.get_end_times(names).astype(int)
    decisions = np.zeros((lengths.sum(), 2, len(dataset.classes)), bool)
    for video, label, onset, offset, modalities in zip(*list(vars(events).values())[:5]):
        start = lengths[:video].sum()
        decisions[start + int(onset) : start + int(offset), modalities, label] = True
    return Predictions(names, dataset.classes, lengths, decisions, decisions * np.float32(0.8))


def test_score_matches_dump_by_name(dataset, perfect_dump):
    perfect_dump.save("dump.npz")
    stored = dict(np.load("dump.npz"))
    assert stored["decisions"].shape == stored["segment_prob"].shape == (7, perfect_dump.lengths.max(), 2, 6)
    flipped = {key: stored[key][::-1] for key in ("names", "classes", "lengths")}
    np.savez("flipped.npz", **flipped, decisions=stored["decisions"][::-1, ..., ::-1].astype(np.uint8))
    assert set(score("flipped.npz", dataset).values()) == {100}


def test_score_requires_skip_missing_for_partial_dump(avvp, custom_root, perfect_dump):
    first_length = perfect_dump.lengths[0]
    replace(
        perfect_dump,
        names=perfect_dump.names[1:],
        lengths=perfect_dump.lengths[1:],
        decisions=perfect_dump.decisions[first_length:],
        segment_prob=None,
    ).save("part.npz")
    command = ("score", "part.npz", "--dataset", "custom", "--data-root", custom_root)
    avvp(*command, fails=["test_000", "--skip-missing"])
    assert "6 of 7" in avvp(*command, "--skip-missing").err
    assert json.loads(avvp(*command, "--skip-missing", "--per-class", "--json").out)["Dog"]["event/A"] in (
        100,
        None,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade"),
        ({"lengths": np.full(7, 99)}, "lengths"),
        ({"names": np.array([object()] * 7)}, "Cannot read"),
        ({"names": np.array(["test_000"] * 7)}, "more than once"),
        ({"classes": np.array(["Bel", "Car", "Cat", "Dog", "Guitar", "Speech"])}, "Did you mean 'Bell'"),
    ],
)
def test_score_rejects_invalid_dumps(dataset, perfect_dump, change, message):
    perfect_dump.save("dump.npz")
    np.savez("bad.npz", **dict(np.load("dump.npz")) | change)
    with pytest.raises(AVVPError, match=message):
        score("bad.npz", dataset)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("test_00O\t0\t2\tDog\taudio", "unknown video.*test_00O"),
        ("val_000\t0\t2\tDog\taudio", "--split"),
        ("test_000\t0\t2000\tDog\taudio", "out of range"),
        ("test_000\t-1\t2\tDog\taudio", "line 2.*out of range"),
        ("test_000\t4\t2\tDog\taudio", "end before they start"),
        ("test_000\t0\t2\tDgo\taudio", "line 2.*Did you mean 'Dog'"),
        ("test_000\t0\t2\tDog\tsound", "unknown modality"),
        ("test_000\t0\tnan\tDog\taudio", "not a number"),
        ("test_000\t0\t1,500\tDog\taudio", "ambiguous"),
    ],
)
def test_score_rejects_invalid_event_tables(dataset, row, message):
    Path("events.tsv").write_text(HEADER + row)
    with pytest.raises(AVVPError, match=message):
        score("events.tsv", dataset)


def test_event_score_is_mean_probability():
    prob = np.array([[0.9, 0.1], [0.7, 0.6], [0.2, 0.8], [0.6, 0.2]], np.float32)[..., None]
    events = Predictions(["a", "b"], ["dog"], np.array([3, 1]), prob > 0.5, prob).events()
    rows = np.column_stack([events.video, events.onset, events.offset, events.modalities, events.score])
    np.testing.assert_allclose(
        rows,
        [[0, 0, 2, 1, 0, 0.8], [1, 0, 1, 1, 0, 0.6], [0, 1, 3, 0, 1, 0.7], [0, 1, 2, 1, 1, 0.6]],
        atol=1e-6,
    )


def make_events(rows):
    video, label, onset, offset, confidence = np.array(rows, float).T
    return Events(
        video.astype(int), label.astype(int), onset, offset, np.ones((len(rows), 2), bool), confidence
    )


def test_event_map_matches_manual_values():
    truth = make_events([(0, 0, 0, 10, 1), (0, 0, 0, 10.0005, 1), (1, 0, 0, 10, 1), (1, 1, 0, 5, 1)])
    # A hit, a second claim on the same event, then a hit at IoU 0.55. Class 1 is never predicted.
    scores = compute_event_map(
        make_events([(0, 0, 0, 10, 0.9), (0, 0, 0, 9, 0.8), (1, 0, 0, 5.5, 0.7)]), truth
    )
    assert scores["mAP@0.5"] == pytest.approx(100 * (1 + 2 / 3) / 2 / 2)
    assert scores["mAP@0.6"] == pytest.approx(25)


def test_unav100_scores_only_audio_visual_events(roots):
    dataset = open_dataset("unav100", roots["UnAV100"])
    names, events = dataset.videos("test").names, dataset.events("test")
    rows = [
        f"{names[video]}\t{onset}\t{offset}\t{dataset.classes[label]}\taudio-visual\t0.5\n"
        for video, label, onset, offset in zip(*list(vars(events).values())[:4])
    ]
    Path("truth.tsv").write_text(HEADER.replace("\n", "\tscore\n") + "".join(rows))
    scores = score("truth.tsv", dataset)
    assert list(scores)[:3] == ["segment/AV", "event/AV", "mean"]
    assert scores["mAP"] == scores["mean"] == 100
    assert compute_baseline_scores(dataset)["Predict nothing"]["mean"] == 0


def test_llp_baselines_match_official_scores(shared):
    official = json.loads((shared / "golden/llp_test_scores.json").read_text())
    nothing, copied = compute_baseline_scores(open_dataset("llp", shared / "llp")).values()
    assert nothing == pytest.approx(official["llp_test_nothing.tsv"], abs=1e-4)
    assert copied == pytest.approx(official["llp_test_video_labels.tsv"], abs=1e-4)
