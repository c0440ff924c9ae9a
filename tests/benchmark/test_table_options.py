import csv
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import avvp_zoo
from avvp_zoo import AVVPError
from avvp_zoo.benchmark import rescoring
from avvp_zoo.benchmark.ablation import find_differing_modules
from avvp_zoo.benchmark.latex_tables import escape_latex
from avvp_zoo.benchmark.paper_tables import TableOptions, build_score_table
from avvp_zoo.benchmark.row_names import convert_latex_to_text
from avvp_zoo.benchmark.run_evaluator import RunEvaluator
from avvp_zoo.benchmark.summary import SummaryRow, read_summary
from avvp_zoo.benchmark.table_formats import format_tables, to_latex
from avvp_zoo.engine import profiling
from avvp_zoo.evaluation.predictions import Predictions

WORK_DIR = Path("work_dirs/benchmark")


@pytest.fixture(scope="module")
def runs(roots, tmp_path_factory):
    """Two seeds of HAN in `han`, and one of CoLeaF in `k=3`."""
    directory = tmp_path_factory.mktemp("runs")
    options = {"data_root": str(roots["Custom"]), "model.width": 16, "train_cfg.max_epochs": 1}
    for config, name, seed in (
        ("han_custom", "han", 1),
        ("han_custom", "han", 2),
        ("coleaf_custom", "k=3", 1),
    ):
        work_dir = str(directory / name / str(seed))
        avvp_zoo.train(config, options | {"work_dir": work_dir, "randomness.seed": seed})
    return directory


def read_csv(name):
    return list(csv.DictReader((WORK_DIR / name).read_text(encoding="utf-8").splitlines()))


def score_copied_classes(run, predictions, split="test"):
    videos = np.split(predictions.decisions, predictions.lengths.cumsum()[:-1])
    decisions = np.concatenate([np.broadcast_to(video.any(0), video.shape) for video in videos])
    return run.evaluate(replace(predictions, decisions=decisions), split).scores["mean"]


@pytest.mark.parametrize("decoder", ["own", "coleaf"])
def test_copied_mean_scores_own_classes_in_every_segment(avvp, runs, decoder):
    columns = ("--columns", "mean", "copied_mean", "timing_gain")
    avvp("benchmark", runs / "han", "--decoder", decoder, *columns)
    expected = [
        score_copied_classes(run, run.load_predictions("test", rescoring.COMMON_DECODERS.get(decoder)))
        for run in map(RunEvaluator, sorted((runs / "han").iterdir()))
    ]
    row = read_summary(WORK_DIR / "summary.json")[0]
    assert [scores["mean"] for scores in row.copied_scores] == pytest.approx(expected)
    gains = [scores["mean"] - copied for scores, copied in zip(row.scores, expected)]
    assert any(gains)
    line = read_csv("table.csv")[0]
    assert (line["timing_gain"], line["timing_gain std"]) == (
        f"{np.mean(gains):.2f}",
        f"{np.std(gains, ddof=1):.2f}",
    )


def test_copied_classes_get_their_own_tuned_thresholds(runs, monkeypatch):
    monkeypatch.setattr(rescoring, "THRESHOLDS", (0.3, 0.7))
    run = RunEvaluator(shutil.copytree(runs / "han/1", Path("run")))
    peak_masks = {}
    for split in ("val", "test"):
        stored = run.load_predictions(split)
        truth = np.zeros_like(stored.decisions)
        for video, label, onset, offset, modalities in zip(
            *list(vars(run.dataset.events(split)).values())[:5]
        ):
            first = stored.lengths[:video].sum()
            truth[first + int(onset) : first + int(offset), modalities, label] = True
        # Class 0 has a false positive in one segment. It costs little, until it is copied to all.
        prob = np.where(truth, 0.5, 0.0).astype(np.float32)
        prob[stored.lengths.cumsum() - 1, :, 0] = 0.5
        for video in np.split(prob * truth, stored.lengths.cumsum()[:-1]):
            peak_masks.setdefault(split, []).append(np.arange(len(video))[:, None, None] == video.argmax(0))
        prob[np.concatenate(peak_masks[split]) & truth] = 0.9
        dump = replace(stored, segment_prob=prob, video_prob=np.ones_like(stored.video_prob))
        dump.save(run.directory.get_dump_path(split))
    rescored = rescoring.rescore_run(run, "tuned")
    assert rescored.decoder["segment_threshold"] == 0.3
    low, high = (
        score_copied_classes(
            run, run.load_predictions("test", rescored.decoder | {"segment_threshold": value})
        )
        for value in (0.3, 0.7)
    )
    assert rescored.copied_evaluation.scores["mean"] == pytest.approx(high)
    assert high > low


def test_copied_classes_keep_no_timing_on_audio_visual_dataset(roots):
    decisions = np.zeros((3, 2, 2), bool)
    decisions[0, :, 0] = decisions[0, 0, 1] = decisions[1, 1, 1] = True  # Class 1 is never audio-visual.
    prob = np.random.default_rng(0).random(decisions.shape)
    predictions = Predictions(["a", "b"], ["x", "y"], np.array([2, 1]), decisions, prob)
    copied = rescoring.copy_classes_to_all_segments(predictions, avvp_zoo.open_dataset("ave", roots["AVE"]))
    assert copied.decisions.all(1).tolist() == [[True, False], [True, False], [False, False]]
    np.testing.assert_array_equal(copied.segment_prob, [prob[:2].max(0), prob[:2].max(0), prob[2]])


def test_paper_table_has_names_ticks_costs_and_classes(avvp, runs, monkeypatch):
    monkeypatch.setattr(profiling, "_MIN_TIMED_SECONDS", 0)
    command = ["benchmark", f"a=1={runs / 'han'}", f"k=3={runs / 'k=3'}", "--hide-no-model"]
    avvp(
        *command,
        *("--names", r"a=1=\x~(k=2)", "--latex-names", r"k=3=MUG~\cite{mug}, $\tau=1$", "--baseline", "a=1"),
        *("--ablation", "--per-class", "A", "--columns", "mean", "parameters", "flops", "latency"),
    )
    han, coleaf = read_summary(WORK_DIR / "summary.json")[:2]
    assert [row.display_name for row in (han, coleaf)] == [r"\x~(k=2)", "MUG, τ=1"]
    lines = read_csv("table.csv")
    assert [(line["method"], line["EvidentialHead"]) for line in lines] == [
        (han.display_name, "0"),
        (coleaf.display_name, "1"),
    ]
    protocol = RunEvaluator(runs / "k=3/1").protocol
    assert int(lines[1]["parameters"]) == protocol["inference_parameters"] < protocol["parameters"]
    assert float(lines[1]["latency_ms"]) > 0
    assert "one video of 10 segments" in lines[1]["notes"]

    seeds = [rescoring.rescore_run(RunEvaluator(run_dir)).evaluation for run_dir in (runs / "han").iterdir()]
    first_line = read_csv("per_class.csv")[0]
    scores = [
        seed.details.compute_per_class(seed.classes)[first_line["class"]]["segment/A"] for seed in seeds
    ]
    assert (first_line["segment/A"], first_line["segment/A std"]) == (
        f"{np.mean(scores):.2f}",
        f"{np.std(scores, ddof=1):.2f}",
    )

    latex = [(WORK_DIR / name).read_text(encoding="utf-8") for name in ("table.tex", "per_class.tex")]
    for text in latex:
        assert r"MUG~\cite{mug}, $\tau=1$" in text
        assert r"\textbackslash{}x\textasciitilde{}(k=2)" in text
    assert "cite" not in (WORK_DIR / "table.md").read_text(encoding="utf-8")
    avvp(*command)
    assert [path.name for path in WORK_DIR.glob("per_class*.md")] == ["per_class-1.md"]
    if not shutil.which("pdflatex"):
        pytest.skip("compiling needs `pdflatex` on PATH")
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{''.join(latex)}"
    Path("paper.tex").write_text(document + r"\end{document}", encoding="utf-8")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, capture_output=True
    )


def test_latex_sets_symbols_but_not_greek_words_in_math_mode():
    assert escape_latex("τ=1, Δ≥λ_1 σκύλος") == (
        r"\ensuremath{\tau}=1, \ensuremath{\Delta}\ensuremath{\geq}\ensuremath{\lambda}\_1 σκύλος"
    )


def test_lowest_cost_ranks_first():
    costs = {"segments": 10, "latency_ms": None}
    rows = [
        SummaryRow(str(count), "config", "own", [{"mean": 1.0}], costs=costs | {"flops": count})
        for count in (3_000_000, 1_001_000, 1_002_000, 9_000_000)
    ]
    table = build_score_table(rows, TableOptions(["flops"]))
    assert [table.compute_rank(row, "flops") for row in table.rows] == [1, 0, 0, 2]
    assert r"\textbf{1.00\,M}" in to_latex(table)


@pytest.mark.parametrize("suffix", ["md", "csv", "tex"])
def test_per_class_table_hides_unselected_sweep_rows(suffix):
    def make_row(label, scores, chosen):
        per_class = [{"dog": {"event/A": score}, "cat": {"event/A": None}} for score in scores]
        return SummaryRow(label, "config", "own", [{"mean": 1.0}] * 3, chosen=chosen, per_class=per_class)

    rows = [make_row("best", [10.2, None, 20.2], True), make_row("other", [77.7] * 3, False)]
    text = format_tables(build_score_table(rows), suffix)
    assert "15.2" in text
    assert "77.7" not in text


def test_ablation_ticks_only_modules_that_differ_and_take_effect():
    def make_protocol(**slots):
        losses = {"video": {"type": "BCE"}, "extra": {"type": "NCE", "weight": slots.pop("weight", 1)}}
        model = {
            "type": "Parser",
            "gate": {"type": "Gate"},
            "text_source": {"type": "Text"},
            "losses": losses,
        }
        return {"model": model | {"decoder": {"type": str(len(slots))}} | slots, "text_source": None}

    ticks = find_differing_modules(
        [
            make_protocol(weight=0),
            make_protocol(temporal={"type": "CATS", "top_k": 2}),
            make_protocol(temporal=[{"type": "CATS", "top_k": 3}]),
        ]
    )
    assert [{title for title, is_ticked in row.items() if is_ticked} for row in ticks] == [
        set(),
        {"Gate", "NCE", "CATS (top_k=2)"},
        {"Gate", "NCE", "CATS (top_k=3)"},
    ]


def test_names_are_split_at_the_longest_label():
    options = TableOptions(names={"han k=1=HAN (k": "1)", "han": "a=b"}).resolve_labels(["han", "han k=1"])
    assert options.names == {"han k=1": "HAN (k=1)", "han": "a=b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"hann": "HAN"}}, "Did you mean 'han'"),
        ({"names": {"han": ""}}, "is empty"),
        ({"latex_names": {"han": r"HAN~\cite{han"}}, "unmatched brace"),
        ({"latex_names": {"han": "50% HAN"}}, "unescaped %"),
        ({"per_class": ["mean"]}, "no score 'mean'"),
        ({"baseline": "Predict nothing", "no_model_rows": False}, "removes the --baseline row"),
    ],
)
def test_invalid_table_options_are_rejected(options, message):
    with pytest.raises(AVVPError, match=message):
        TableOptions(**options).resolve_labels(["han"])


@pytest.mark.parametrize(
    ("latex", "text"),
    [
        (r"\textbf{Ours}~\citep[p.~3]{a,b}", "Ours"),
        (r"A \& B$^\dagger$ (50\%)", "A & B† (50%)"),
        (r"Caf\'{e}~Net, $\lambda=\Delta$", "Café Net, λ=Δ"),
    ],
)
def test_convert_latex_to_text(latex, text):
    assert convert_latex_to_text(latex) == text
