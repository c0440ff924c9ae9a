import csv
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from zoo import pages as zoo

from avvp_zoo import AVVPError
from avvp_zoo.benchmark.paper_tables import TableOptions, build_score_table
from avvp_zoo.benchmark.summary import SummaryRow, _rank_sweep
from avvp_zoo.benchmark.table_formats import to_csv, to_latex, to_markdown
from avvp_zoo.metrics.fscore import EXCLUSIVE_SCORES, MAIN_SCORES

LABEL_WITH_MARKUP = r"=\input{x}% a|<b> [c]"


def make_row(label, config, *means, **overrides):
    seeds = [dict.fromkeys([*MAIN_SCORES, *EXCLUSIVE_SCORES, "mean"], mean) for mean in means]
    published = {"dataset": "LLP", "videos": {"train": 10_000, "test": 1_200}, "built_in": True}
    return SummaryRow(label, config, "own: gate", seeds, **published | overrides)


ROWS = [
    make_row("oracle", "tencats_llp_oracle", 99, uses_test_labels=True),
    make_row("han", "han_llp", 49, 51),
    make_row("coleaf", "coleaf_llp", 70, 72),
    make_row(LABEL_WITH_MARKUP, "han_llp", 60, built_in=False),
    make_row("Copy", "", 80),
]


def test_csv_has_published_mean_only_for_built_in_rows():
    options = TableOptions(["mean", "Ao"], {"coleaf": "CoLeaF"}, "han")
    han, coleaf, changed, _, oracle = csv.DictReader(to_csv(build_score_table(ROWS, options)).splitlines())
    assert [key for key in han if " " not in key][1:4] == ["segment/Ao", "event/Ao", "mean"]
    assert [coleaf[key] for key in ("method", "mean", "mean std", "mean diff")] == [
        "CoLeaF",
        "71.00",
        "1.41",
        "21.00",
    ]
    assert (han["published mean"], han["gap"], changed["gap"]) == ("51.00", "-1.00", "")
    assert changed["method"] == f"'{LABEL_WITH_MARKUP}"
    assert "test labels reach" in oracle["notes"]


def test_sweep_is_ranked_by_validation_scores():
    rows = _rank_sweep(
        [
            make_row(f"k={k}", "han_llp", test, val=[{"mean": val}], swept={"k": k})
            for k, val, test in ((1, 40, 90.1), (2, 60, 50.2), (3, 50, 70.3))
        ]
    )
    assert [(row.label, row.chosen) for row in rows] == [("k=2", True), ("k=3", False), ("k=1", False)]
    for format_table in (to_markdown, to_csv, to_latex):
        text = format_table(build_score_table(rows))
        assert "50.2" in text
        assert "90.1" not in text
        assert "70.3" not in text


def test_markdown_separates_oracles_and_escapes_names():
    lines = to_markdown(build_score_table(ROWS)).splitlines()
    assert lines[-2].startswith("| Test labels reach")
    assert "text source is not stated" in lines[-1]
    assert r"a\|\<b\>" in lines[4]


def test_latex_excludes_oracles_from_ranking_and_compiles():
    text = to_latex(build_score_table(ROWS, TableOptions(baseline="han", published_rows=True)))
    means = {
        cells[0].partition("$")[0]: cells[11]
        for line in text.splitlines()
        if len(cells := line.split(" & ")) == 14
    }
    # Each setting is ranked separately. UWAV is alone in its setting, and the oracle is in none.
    assert [name for name, cell in means.items() if "textbf" in cell] == [
        "coleaf", "LEAP", "CATS on visual", "NREP", "EviPLS", "TEn-CATS",
    ]  # fmt: skip
    assert r"\multicolumn{5}{c}{Segment}" in text
    assert "(+21.0)" in text
    assert r"\input" not in text
    if not shutil.which("pdflatex"):
        pytest.skip("compiling needs `pdflatex` on PATH")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{text}\end{{document}}"
    )
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, capture_output=True
    )


@pytest.mark.parametrize("format_table", [to_markdown, to_csv, to_latex])
def test_table_notes_deviation_from_published_splits(format_table):
    partial_split_row = make_row("mine", "my_config", 99, built_in=False, videos={"train": 64, "test": 20})
    table = build_score_table([partial_split_row], TableOptions(baseline="HAN", published_rows=True))
    assert "64 training and 20 test videos, not the published splits" in format_table(table)
    assert table.compute_rank(table.rows[0], "mean") is None


def test_table_groups_rows_by_features_and_supervision():
    rows = [
        make_row("mine", "my_config", 70, features="clip_clap", supervision="pseudo labels"),
        make_row("ma", "ma_llp", 55, supervision="pseudo labels"),
    ]
    table_rows = build_score_table(rows, TableOptions(published_rows=True)).rows
    next_names = {row.name: next_row.name for row, next_row in pairwise(table_rows)}
    assert (next_names["ma"], next_names["mine"]) == ("CoLeaF", "NREP")


def test_zoo_is_current_and_accepts_only_published_experiments(tmp_path, monkeypatch):
    for name, text in zoo.render(zoo.RESULTS).items():
        assert (zoo.REPOSITORY / name).read_text(encoding="utf-8") == text, "Run `python tools/model_zoo.py`."
    monkeypatch.setattr(zoo, "RESULTS", shutil.copytree(zoo.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(zoo, "REPOSITORY", tmp_path)
    for invalid_row in (
        ROWS[3],
        replace(ROWS[1], videos={"train": 8, "test": 3}),
        replace(ROWS[1], dataset="Custom"),
    ):
        with pytest.raises(AVVPError, match="was not updated"):
            zoo.add_to_zoo([invalid_row])
    zoo.add_to_zoo([replace(ROWS[1], weights="hf://lab/han"), ROWS[2]])
    page = Path("model_zoo.md").read_text(encoding="utf-8")
    assert "| 51.0 | 50.0 |" in page
    assert "71.0 ± 1.4" in page
    assert "Nothing here has been trained" not in page
    assert "(https://huggingface.co/lab/han)" in page
    assert "Weights: https://huggingface.co/lab/han" in Path("model-index.yml").read_text(encoding="utf-8")


def test_row_with_other_features_or_grid_is_ranked_apart():
    replaced = make_row("new", "han_llp", 99, built_in=False, replaced_features="VGGish and ResNet-152 50%")
    rows = [replaced, make_row("coarse", "han_llp", 98, built_in=False, segment_seconds=2.0), ROWS[2]]
    table = build_score_table(rows, TableOptions(published_rows=True, reproduces=True))
    by_name = {row.name: row for row in table.rows}
    ranks = [table.compute_rank(by_name[name], "mean") for name in ("new", "coarse", "coleaf")]
    assert ranks == [None, None, 0]
    assert by_name["new"].gap is None
    assert r"50\% (not the published features)" in to_latex(table)
