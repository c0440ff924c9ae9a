"""The CATS figure with its table, and the qualitative figure."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from engine.test_grids_and_modalities import keep_one_modality
from extraction.clips import get_brightness, make_tone, write_clip
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.benchmark.summary import SummaryRow, write_summary
from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.naming import NamedVideo
from avvp_zoo.reports import analysis, figure, media_overview, qualitative
from avvp_zoo.reports.cats_statistics import compute_rank_correlation
from avvp_zoo.reports.media_overview import MediaIndex, read_media_overview
from avvp_zoo.reports.timeline import Timeline
from avvp_zoo.structures import Events
from avvp_zoo.utils.hashing import compute_media_sha256


def make_audio_events(*rows):
    """Each row is (label, onset, offset)."""
    labels, onsets, offsets = map(np.array, zip(*rows))
    return Events(np.zeros_like(labels), labels, onsets, offsets, np.array([[True, False]] * len(rows)))


def test_analyze_renamed_cats_row_on_half_second_audio(avvp, custom_root, monkeypatch):
    root = keep_one_modality(custom_root, "audio")
    Path("cats.py").write_text('_base_ = "avvp_zoo::han_custom.py"\nmodel = dict(temporal=dict(type="CATS"))')
    run_dirs = ["seed_1", "seed_2"]
    for seed, run_dir in enumerate(run_dirs, 1):
        avvp(
            "train",
            "cats.py",
            "--data-root",
            root,
            "--work-dir",
            run_dir,
            "--seed",
            seed,
            *QUICK_TRAINING_ARGS,
        )
    summary_row = SummaryRow("cats", "cats", "own", [], runs=[f"../../{name}" for name in run_dirs])
    write_summary(Path("work_dirs/benchmark/summary.json"), [replace(summary_row, name="CATS k=3 $x$")])
    dataset = avvp_zoo.open_dataset({"type": "Custom"}, root)
    names = dataset.videos("test").names
    write_clip(Path("media", f"{names[1]}.wav"), 10, video=None, audio="pcm_s16le")
    avvp("analyze", "--media", "nowhere", fails="nowhere does not exist")
    avvp("analyze", "--models", "cat", fails="Did you mean 'cats'")
    assert not Path("figures").exists()

    for name in ("draw_training_curves", "draw_per_class_bars", "draw_similarity_maps"):  # tested elsewhere
        monkeypatch.setattr(analysis.plots, name, lambda path, *_: path)
    result = avvp(
        "analyze", "--media", "media", "--models", "cats", "--videos", *names[:2], "--format", "svg"
    )
    assert f"{names[0]!r} has no frames or waveform" in result.err
    svg = Path(f"figures/qualitative_{names[1]}.svg").read_text("utf-8")
    assert all(f"<!-- {text} -->" in svg for text in ["CATS k=3 $x$", "Waveform", "Audio events"])
    assert "Frames" not in svg and "Visual events" not in svg
    assert "CATS k=3 $x$ (2 seeds)" in Path("figures/cats.svg").read_text("utf-8")

    row = next(csv.DictReader(Path("figures/cats.csv").read_text().splitlines()))
    events = Events.join([dataset.events("val"), dataset.events("test")])
    durations = (events.offset - events.onset)[events.label == 0]
    blocks = [avvp_zoo.load_model(run_dir).branch.temporal for run_dir in run_dirs]
    hops = [0.5 * (block.hop_preference[0].topk(3).indices.numpy() + 1).mean() for block in blocks]
    expected = {
        "events": len(durations),
        "duration_median_s": np.median(durations),
        "selected_hop_s": np.mean(hops),
        "selected_hop_sd": np.std(hops, ddof=1),
        "decay_per_s": np.mean([block.decay[0].item() / 0.5 for block in blocks]),
        "prob_hop_4.5s": np.mean([block.hop_preference[0].softmax(0)[8].item() for block in blocks]),
    }
    assert (row["model"], row["class"]) == ("CATS k=3 $x$", dataset.classes[0])
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=1e-5)


def test_rank_correlation_averages_ties_and_skips_nan():
    correlation = compute_rank_correlation(np.array([1, 2, 2, 30, 5]), np.array([1, 3, 2, 4, np.nan]))
    assert correlation == pytest.approx(np.corrcoef([1, 2.5, 2.5, 4], [1, 3, 2, 4])[0, 1])
    assert np.isnan(compute_rank_correlation(np.ones(4), np.arange(4)))


@pytest.mark.parametrize(("seconds", "frame_count", "warns"), [(4, 4, False), (2, 2, True), (8, 4, True)])
def test_media_overview_is_aligned_by_time(seconds, frame_count, warns, caplog):
    path = write_clip(
        Path("clip.mov"),
        4,
        audio="pcm_s16le",
        rotation=90,
        make_waveform=lambda t: make_tone(t) * (t // 1 == 1),
    )
    overview = read_media_overview(path, seconds, frame_count=seconds)
    assert [frame.shape for frame in overview.frames] == [(48, 32, 3)] * frame_count
    expected_brightness = list(map(get_brightness, range(frame_count)))
    assert [frame.mean() for frame in overview.frames] == pytest.approx(expected_brightness, abs=4)
    loud_times = np.flatnonzero(overview.envelope[1] > 0.1) * seconds / overview.envelope.shape[1]
    assert loud_times[[0, -1]] == pytest.approx([1, 2], abs=0.05)
    assert ("its features cover" in caplog.text) == warns


def test_media_index_matches_content_then_name(monkeypatch):
    paths = [Path("media", name) for name in ("a/x.mp4", "b/x.mp4", "stem.mp4", "renamed.mp4")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path))
    original = Path(shutil.copy(paths[3], "original.mp4"))
    record = NamedVideo(original, original.stat().st_size, compute_media_sha256(original))
    monkeypatch.setattr(media_overview, "read_extracted_videos", lambda _: {"original": record})
    dataset = SimpleNamespace(features_dir=None, root=Path(), stem=lambda name: name.partition("_")[0])
    index = MediaIndex([Path("media")], dataset)
    assert list(map(index.find_file, ["a/x", "b/x", "stem_20_30", "original", "absent"])) == [*paths, None]
    with pytest.raises(AVVPError, match="Pass only one"):
        index.find_file("x")


def test_qualitative_pdf_has_paper_width_truetype_fonts_and_every_event(monkeypatch):
    classes = ["$5 and $6", "Собака", *(f"class {index}" for index in range(8))]
    truth = make_audio_events((0, 0, 1), (0, 0.5, 2), (1, 2, 9))
    model = make_audio_events(*((label, 1, 2) for label in range(2, 10)))
    timeline = Timeline("video", 3, {"truth": truth, "model": model})
    media = read_media_overview(write_clip(Path("silent.mp4"), audio=None), 3, 3)
    drawn_rows = []
    draw_events = qualitative._draw_events
    monkeypatch.setattr(
        qualitative, "_draw_events", lambda *args: (drawn_rows.extend(args[1]), draw_events(*args))
    )
    pdf = qualitative.draw_qualitative_figure(Path("a.pdf"), timeline, classes, ["audio"], media).read_bytes()
    assert drawn_rows[0].lanes == [[(0, 0, 2), (1, 2, 3)]]
    assert list(map(len, drawn_rows[1].lanes)) == [1] * 6 + [2]  # The last lane has the uncoloured classes.
    assert re.search(rb"/MediaBox \[ 0 0 504 ", pdf)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert pdf.count(b"/Subtype /Image") == 3


def test_pdf_draws_text_in_cff_font_as_paths(monkeypatch):
    monkeypatch.setattr(figure, "uses_only_truetype", lambda text: False)
    with figure.open_figure(Path("a.pdf"), 1, 1) as fig:
        fig.text(0, 0, "Собака")
    assert b"/FontFile" not in Path("a.pdf").read_bytes()
