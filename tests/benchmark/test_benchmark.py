import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.benchmark import running
from avvp_zoo.benchmark.jobs import build_worker_environments
from avvp_zoo.benchmark.published import get_published_results
from avvp_zoo.benchmark.rescoring import rescore_run
from avvp_zoo.benchmark.run_evaluator import RunEvaluator, decode_predictions
from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.benchmark.summary import read_summary
from avvp_zoo.cli.options import parse_sweep_option
from avvp_zoo.reports.sweep_plot import Trial, draw_sweeps
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory

WORK_DIR = Path("work_dirs/benchmark")


def test_benchmark_sweep_writes_tables_and_figures(avvp, roots):
    command = (
        "benchmark",
        "tencats_local_custom",
        "--data-root",
        roots["Custom"],
        "--jobs",
        2,
        *QUICK_TRAINING_ARGS,
        "--seeds",
        2,
    )
    # CATS has only nine hops to keep, so the last value fails.
    result = avvp(
        *command, "--sweep", "model.temporal.top_k=2,4,99", fails=["2 run(s) failed", "top_k must lie"]
    )
    assert result.out.count("| tencats_local_custom top_k=") == 2
    rows = read_summary(WORK_DIR / "summary.json")
    results = [
        [json.loads((WORK_DIR / run / "results.json").read_text()) for run in row.runs] for row in rows[:2]
    ]
    val, test = (
        [np.mean([run_results[split]["mean"] for run_results in row]) for row in results]
        for split in ("val", "test")
    )
    with (WORK_DIR / "table.csv").open() as file:
        table = list(csv.DictReader(file))[:2]
    assert [row["validation mean"] for row in table] == [f"{mean:.2f}" for mean in sorted(val, reverse=True)]
    assert [row["mean"] for row in table] == [f"{test[0]:.2f}", ""]
    assert rows[1].val == [run_results["val"] for run_results in results[1]]
    assert r"tencats\_local\_custom" in (WORK_DIR / "table.tex").read_text()
    assert [row.label for row in rows[2:]] == ["Predict nothing", "Copy the true video labels"]

    mtimes = {path: path.stat().st_mtime_ns for path in WORK_DIR.rglob("best.pth")}
    compare_args = ("--compare", rows[0].label, rows[1].label)
    rerun_result = avvp(
        *command,
        "--sweep",
        "model.temporal.top_k=2,4",
        "--decoder",
        "tuned",
        "--all-test-scores",
        *compare_args,
    )
    assert all(row["mean"] for row in csv.DictReader((WORK_DIR / "table.csv").read_text().splitlines()))
    assert mtimes == {path: path.stat().st_mtime_ns for path in WORK_DIR.rglob("best.pth")}
    assert "tuned on validation" in rerun_result.out
    assert "With 2 and 2 seeds nothing can be concluded" in rerun_result.out

    figures = {
        Path(line).stem for line in avvp("analyze").out.splitlines() if Path(line).stat().st_size > 5000
    }
    assert figures == {"curves", "per_class", "timelines", "sweep_k", "similarity", "cats"}


def test_benchmark_rescores_finished_run(avvp, roots):
    avvp("train", "han_custom", "--data-root", roots["Custom"], "--work-dir", "run", *QUICK_TRAINING_ARGS)
    run = RunEvaluator(Path("run"))
    stored = run.load_predictions()
    np.testing.assert_array_equal(
        decode_predictions(stored, run.protocol["decoder"]).decisions, stored.decisions
    )
    result = avvp("benchmark", "run", "--decoder", "coleaf", "--compare", "run", "run")
    assert "common (coleaf): modality gate 0.25/0.52" in result.out
    assert read_summary(WORK_DIR / "summary.json")[0].scores[0] != run.results["test"]
    shutil.copytree("run", "other/run")
    assert avvp("benchmark", "run", "other/run").out.count("run | ") == 2
    avvp("analyze", "nowhere", fails="no results.json")


def test_benchmark_locks_work_dir_while_writing_tables(avvp, custom_root, monkeypatch):
    def assert_locked(work_dir, rows):
        with pytest.raises(DirectoryLockedError), lock_directory(work_dir, "tables", blocking=False):
            pass
        locked_dirs.append(work_dir)

    locked_dirs = []
    monkeypatch.setattr(running, "archive_previous_tables", assert_locked)
    avvp("train", "han_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    avvp("benchmark", "run")
    assert locked_dirs == [WORK_DIR]


def test_benchmark_compares_runs_on_different_feature_sets(avvp, roots):
    for config in ("han_llp", "tencats_llp"):
        avvp("train", config, "--data-root", roots["LLP"], "--work-dir", config, *QUICK_TRAINING_ARGS)
    assert "Predict nothing" in avvp("benchmark", "han_llp", "tencats_llp").out
    assert "similarity.pdf" in avvp("analyze", "--format", "pdf").out


def test_worker_environments_cover_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in build_worker_environments(None)] == [
        "3",
        "5",
    ]


def test_benchmark_merges_seed_directories_with_moved_data_root(avvp, custom_root):
    for seed in (1, 2, 3):
        avvp(
            "train",
            "han_custom",
            "--data-root",
            custom_root,
            "--work-dir",
            f"runs/{seed}",
            "--seed",
            seed,
            *QUICK_TRAINING_ARGS,
        )
    custom_root.rename("moved")
    for arguments, label in (
        (["runs"], "runs"),
        (["runs/1", "runs/2", "runs/3"], "han_custom"),
        (["A=runs"], "A"),
    ):
        avvp("benchmark", *arguments, "--data-root", "moved")
        assert [(row.label, len(row.val)) for row in read_summary(WORK_DIR / "summary.json")[:-2]] == [
            (label, 3)
        ]
    command = ("benchmark", "--data-root", "moved")
    assert (
        "nothing can be concluded" in avvp(*command, "runs/1", "runs/2", "--compare", "runs/1", "runs/2").out
    )
    compared = avvp(*command, "A=runs", "B=runs", "--compare", "A", "B", "--score", "Ao").out
    assert "+0.0 in event/Ao (95% interval -" in compared
    assert "is better" not in compared
    avvp(*command, "runs", "--baseline", "run", fails="Did you mean 'runs'")
    avvp(*command, "A=runs/1,runs/1", fails="not different seeds")


def test_benchmark_suite_lists_downloads_and_reports_gap(avvp, roots):
    expected = ["feats.zip", "avvp prepare llp --config tencats_table1", "LSLD/CLIP/*.npy: download by hand"]
    avvp("benchmark", "tencats_table1", "--data-root", "empty", fails=expected)
    avvp("benchmark", "tencats_table3", "--data-root", roots["UnAV100"], "--seeds", 1, *QUICK_TRAINING_ARGS)
    with (WORK_DIR / "table.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["gap"]]
    assert [row["method"] for row in rows] == list(SUITES["tencats_table3"].rows)
    assert float(rows[0]["gap"]) == pytest.approx(float(rows[0]["mean"]) - 38.2, abs=0.01)
    assert "not the built-in settings" in rows[0]["notes"]
    assert "not the published splits" in rows[0]["notes"]
    assert all(get_published_results(config) for suite in SUITES.values() for config in suite.rows.values())


def test_sweep_plot_draws_every_swept_key(tmp_path):
    trials = [
        Trial("han", {"config": "han", "optim.lr": lr, "model.head.type": head}, [50 + lr, 52])
        for lr in (0.1, 0.001)
        for head in ("A", None)
    ]
    assert [path.name for path in draw_sweeps(trials, tmp_path, "png")] == ["sweep_lr.png", "sweep_type.png"]
    assert not list(draw_sweeps([trials[0], trials[3]], tmp_path, "png"))


def test_tuned_decoder_keeps_decoder_type(avvp, custom_root):
    avvp("train", "mmcse_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    assert "tuned on validation: mixed gate" in avvp("benchmark", "run", "--decoder", "tuned").out


def test_sweep_option_splits_paths_at_commas():
    assert parse_sweep_option("load_from=a/1.pth,b/2.pth,None") == ("load_from", ["a/1.pth", "b/2.pth", None])
    Path("a,b.pth").touch()
    assert parse_sweep_option("load_from=a,b.pth") == ("load_from", "a,b.pth")


def test_benchmark_threshold_sweep_trains_once(avvp, custom_root):
    command = (
        "benchmark",
        "han_custom",
        "--data-root",
        custom_root,
        "--seeds",
        1,
        *QUICK_TRAINING_ARGS,
        "--all-test-scores",
    )
    sweep = ("--sweep", "model.decoder.segment_threshold=0.3,0.5,0.6")
    assert (
        "1 run(s) to do"
        in avvp(*command, *sweep, "--weights", "han_custom segment_threshold=0.3=hf://a/b").err
    )
    rows = {
        row.swept.get("model.decoder.segment_threshold"): row
        for row in read_summary(WORK_DIR / "summary.json")
    }
    run = WORK_DIR / rows[0.3].runs[0]
    for split, scores in {"val": rows[0.3].val, "test": rows[0.3].scores}.items():
        test_run = avvp_zoo.test(run, options={"model.decoder.segment_threshold": 0.3}, split=split)
        assert scores == [test_run.results[split]]
    assert rows[0.3].scores != rows[0.5].scores
    assert rows[0.3].weights == "hf://a/b"
    avvp(*command, *sweep, "--decoder", "tuned", fails="would replace the swept thresholds")
    avvp(*command, "--sweep", "model.decoder.segmnt_threshold=0.3,0.5", fails="Did you mean")


def test_tune_thresholds_finds_extreme_values(avvp, custom_root):
    avvp("train", "han_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    run = RunEvaluator(Path("run"))
    stored = run.load_predictions("val")
    events = run.dataset.events("val")
    prob = np.full_like(stored.segment_prob, 0.96)
    for video, label, onset, offset, modalities in zip(*list(vars(events).values())[:5]):
        first = stored.lengths[:video].sum()
        prob[first + int(onset) : first + int(offset), modalities, label] = 0.985
    dump_path = run.directory.get_dump_path("val")
    replace(stored, segment_prob=prob, video_prob=np.ones_like(stored.video_prob)).save(dump_path)
    tuned = rescore_run(run, "tuned").decoder
    assert (tuned["segment_threshold"], tuned["video_threshold"]) == (0.98, 0.5)
