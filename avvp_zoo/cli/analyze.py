import argparse
from dataclasses import fields
from pathlib import Path

from avvp_zoo.cli.options import add_allow_code_changes, add_imports

DESCRIPTION = (
    "Draw figures from finished runs: training curves, scores by class, timelines against the ground "
    "truth, with frames and waveforms if you pass --media, class similarities, CATS's hops and the results "
    "of sweeps. The command reads the work directories of `avvp train` or `avvp benchmark`, and their data. "
    "It writes each figure that the runs allow to the --out directory, and prints its path."
)
EXAMPLES = (
    "avvp analyze",
    "avvp analyze work_dirs/han_demo work_dirs/tencats_demo --format pdf",
    "avvp analyze --media videos --videos BjCEufrlXm4_20_30 --models han_llp tencats_llp",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs", nargs="*", type=Path, default=[Path("work_dirs/benchmark")], metavar="RUN",
        help="the work directories of runs or of benchmarks (default: work_dirs/benchmark)",
    )  # fmt: skip
    add(
        "--out", type=Path, default=Path("figures"), metavar="DIR",
        help="the directory to write the figures to (default: figures)",
    )  # fmt: skip
    add(
        "--compare", nargs=2, default=[], metavar=("A", "B"),
        help="the two models to show in the per-class figures, each named by its row in the benchmark or by "
        "the name of its work directory (default: the first two)",
    )  # fmt: skip
    add(
        "--models", nargs="+", default=[], metavar="NAME",
        help="the models to show in the timelines and the qualitative figures, in order (default: those of "
        "--compare, then the next, up to four)",
    )  # fmt: skip
    add(
        "--videos", nargs="+", action="extend", default=[], metavar="NAME",
        help="the test videos to draw (default: the first four, or with --media the first four that it has)",
    )  # fmt: skip
    add(
        "--media", nargs="+", type=Path, default=[], metavar="PATH",
        help="the videos' media files, or directories that hold them. Each video then gets a qualitative "
        "figure, with its frames and waveform above the true and the predicted events",
    )  # fmt: skip
    add(
        "--frames", type=int, metavar="N",
        help="the number of frames in a qualitative figure (default: one for each segment, up to 10)",
    )  # fmt: skip
    add(
        "--data-root", type=Path, metavar="DIR",
        help="the data root, if it has moved since training (default: the one that each run used)",
    )  # fmt: skip
    add(
        "--format", choices=["png", "pdf", "svg"],
        help="the file format of the figures (default: pdf for the qualitative figures, and png for "
        "the others)",
    )  # fmt: skip
    add_imports(parser)
    add_allow_code_changes(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.reports.analysis import FigureOptions, draw_figures, find_models

    options = FigureOptions(**{field.name: getattr(args, field.name) for field in fields(FigureOptions)})
    for path in draw_figures(find_models(args.runs, args.data_root), args.out, options):
        print(path)
