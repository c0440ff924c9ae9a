"""The figures and the error report of an audio-only run on half-second segments."""

import json
from pathlib import Path

import numpy as np
from engine.test_grids_and_modalities import keep_one_modality
from tiny_data import QUICK_TRAINING_ARGS

from avvp_zoo.reports.timeline import Timeline
from avvp_zoo.structures import Events


def test_audio_run_reports_have_no_visual_modality(avvp, custom_root):
    root = keep_one_modality(custom_root, "audio")
    avvp("train", "han_custom", "--data-root", root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    avvp("analyze", "run", "--format", "svg")
    assert "audio" in Path("figures/similarity.svg").read_text("utf-8")
    for name, absent_text in {"similarity": "visual", "per_class": "event/V", "timelines": "(seen)"}.items():
        assert absent_text not in Path(f"figures/{name}.svg").read_text("utf-8")
    output = avvp("errors", "run", "--dataset", "custom", "--data-root", root, "--json")
    assert json.loads(output.out)["scores"] == json.loads(Path("run/results.json").read_text())["test"]
    assert "segments of 0.5 s. Only audio events" in output.err


def test_timeline_ranks_rows_by_subsecond_disagreement():
    def make_events(offsets):
        return Events(*map(np.array, ([0, 0], [0, 1], [0, 0], offsets, [[True, False]] * 2)))

    sources = {"truth": make_events([1, 1]), "model": make_events([1, 0.5])}
    assert Timeline("video", 2, sources).rank_rows() == [(1, 0), (0, 0)]
