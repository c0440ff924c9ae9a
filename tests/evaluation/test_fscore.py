import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from avvp_zoo import AVVPError, f_scores
from avvp_zoo.metrics import spans
from avvp_zoo.metrics.fscore import FScores


def find_runs(column):
    segment_sets = []
    for segment in np.flatnonzero(column):
        if segment_sets and segment - 1 in segment_sets[-1]:
            segment_sets[-1].add(segment)
        else:
            segment_sets.append({segment})
    return segment_sets


def count_matches(predicted, true, level):
    if level == "segment":
        return np.array([(predicted & true).sum(), (predicted & ~true).sum(), (~predicted & true).sum()])

    def is_matched(run, others):
        return any(len(run & other) >= 0.5 * len(run | other) for other in others)

    hits = [is_matched(run, find_runs(true)) for run in find_runs(predicted)]
    return np.array(
        [
            sum(hits),
            len(hits) - sum(hits),
            sum(not is_matched(run, find_runs(predicted)) for run in find_runs(true)),
        ]
    )


def compute_naive_scores(predicted, true):
    views = {
        "A": lambda audio, visual: [audio],
        "V": lambda audio, visual: [visual],
        "AV": lambda audio, visual: [audio & visual],
        "Event@AV": lambda audio, visual: [audio, visual],
        "Ao": lambda audio, visual: [audio & ~visual],
        "Vo": lambda audio, visual: [visual & ~audio],
    }
    scores = {}
    for level in ("segment", "event"):
        for score_type, view in views.items():
            videos = []
            for video_predicted, video_true in zip(predicted, true):
                totals = [
                    sum(count_matches(x, y, level) for x, y in zip(view(*class_predicted), view(*class_true)))
                    for class_predicted, class_true in zip(video_predicted.T, video_true.T)
                ]
                per_class = [2 * tp / (2 * tp + fp + fn) for tp, fp, fn in totals if tp + fp + fn]
                videos.append(np.mean(per_class) if per_class else 1)
            scores[f"{level}/{score_type}"] = 100 * np.mean(videos)
        scores[f"{level}/Type@AV"] = np.mean(
            [scores[f"{level}/{score_type}"] for score_type in ("A", "V", "AV")]
        )
    return scores | {"mean": np.mean([value for key, value in scores.items() if not key.endswith("o")])}


@given(st.data(), st.integers(1, 4), st.integers(1, 12), st.integers(1, 4), st.integers(1, 4))
def test_f_scores_match_naive_implementation(data, videos, length, classes, stretch):
    timelines = arrays(bool, (videos, length, 2, classes), elements=st.booleans(), fill=st.nothing())
    predicted, true = (data.draw(timelines).repeat(stretch, axis=1) for _ in range(2))
    predicted = np.roll(predicted, 1, axis=1)
    assert f_scores(predicted, true) == pytest.approx(compute_naive_scores(predicted, true))


def test_exclusive_mean_and_per_class_scores_match_manual_values():
    predicted, true = np.zeros((2, 4, 2, 2), bool)
    true[:, 0, 0], predicted[:2, 0, 0] = True, True
    details = FScores(*(spans.from_decisions(x, np.array([4])) for x in (predicted, true)), (1, 2))
    per_class = details.compute_per_class(["dog", "cat"])
    assert per_class["dog"]["segment/A"] == pytest.approx(200 / 3)
    assert per_class["dog"]["event/A"] == 100
    assert per_class["cat"]["segment/A"] is None
    assert details.compute_exclusive_mean() == pytest.approx((200 / 3 * 2 + 200 + 800 / 9 + 500) / 10)


def test_f_scores_rejects_probabilities():
    with pytest.raises(AVVPError, match="threshold"):
        f_scores(np.full((1, 2, 2, 1), 0.3), np.zeros((1, 2, 2, 1)))


def test_score_command_matches_official_llp_scores(shared, avvp):
    for table, expected in json.loads((shared / "golden/llp_test_scores.json").read_text()).items():
        result = avvp(
            "score", shared / "golden" / table, "--dataset", "llp", "--data-root", shared / "llp", "--json"
        )
        assert json.loads(result.out) == pytest.approx(expected, abs=1e-4)
        assert result.err.count("do not end after they start") == 1


def test_score_command_imports_no_torch(roots, tmp_path):
    (tmp_path / "none.tsv").write_text("filename\tonset\toffset\tevent_labels\tmodality\n")
    arguments = ["score", "none.tsv", "--dataset", "llp", "--data-root", str(roots["LLP"])]
    code = f"import sys, avvp_zoo.cli as c; assert c.main({arguments}) == 0 and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
