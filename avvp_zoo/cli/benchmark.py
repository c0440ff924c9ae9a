import argparse
import re
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.checkpoints.locations import parse_hub_address
from avvp_zoo.cli.executor_options import add_executor_arguments
from avvp_zoo.cli.options import add_data_options, collect_config_options, parse_sweep_option
from avvp_zoo.cli.table_options import add_table_arguments, collect_table_options, split_commas

DESCRIPTION = (
    "Train each config with several seeds, and print a table of the test scores as mean and standard "
    "deviation. Each config, or each setting of a sweep, is one row of the table. The runs, the table "
    "(table.md, table.csv and table.tex) and summary.json are saved in the work directory. If you run the "
    "command again, it reuses finished runs and resumes interrupted ones."
)
EXAMPLES = (
    "avvp benchmark han_demo coleaf_demo --compare coleaf_demo han_demo",
    "avvp benchmark tencats_demo --seeds 2 --sweep model.temporal.top_k=2,3,4",
    "avvp benchmark tencats_table1 --data-root data/llp --executor slurm --slurm gpus_per_node=1",
)


def _parse_label_and_address(text: str) -> tuple[str, str]:
    label, _, address = text.rpartition("=")
    if not label or not parse_hub_address(address):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ROW=hf://OWNER/NAME")
    return label, address


def _parse_seeds(text: str) -> int | list[int]:
    if text.isdecimal():
        return int(text)
    seeds = []
    for item in text.removesuffix(",").split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", item.strip())
        if not match or not (seed_range := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(f"{text!r} is neither a count nor a list such as 0,7,42 or 4-6")
        seeds += list(seed_range)
    return seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    list_options = dict[str, Any](nargs="+", action="extend", default=[])
    suites = ", ".join(SUITES)
    parser.add_argument(
        "configs", nargs="+", metavar="CONFIG",
        help="the rows of the table. Each is a config file or built-in name; a suite of configs that "
        f"reproduces a paper's table ({suites}); or finished runs, given as a work directory, a directory of "
        "them, or NAME=DIR,DIR",
    )  # fmt: skip
    add_data_options(parser.add_argument_group("data and config"))

    group = parser.add_argument_group("runs")
    add = group.add_argument
    add(
        "--seeds", type=_parse_seeds, default=3, metavar="N|LIST",
        help="train each row with seeds 1 to N, or with a list such as 0,7,42 or 4-6. A list of one seed "
        "needs a trailing comma (default: 3)",
    )  # fmt: skip
    add(
        "--sweep", **list_options, type=parse_sweep_option, metavar="KEY=A,B",
        help="try each value of a config field, and choose the best on the validation split. With several "
        "fields, every combination is tried",
    )  # fmt: skip
    add(
        "--work-dir", dest="benchmark_dir", type=Path, default=Path("work_dirs/benchmark"), metavar="DIR",
        help="the work directory, for the runs and the tables (default: work_dirs/benchmark)",
    )  # fmt: skip
    add_executor_arguments(group, default_slurm_job_count=256)

    add = parser.add_argument_group("scores").add_argument
    add(
        "--decoder", choices=["own", "han", "coleaf", "tuned"], default="own",
        help="how every row's probabilities become decisions, without training again: own uses each config's "
        "decoder, han and coleaf use that method's, and tuned uses each config's decoder with the "
        "thresholds that are best on the validation split (default: own)",
    )  # fmt: skip
    add(
        "--compare", nargs=2, metavar=("A", "B"),
        help="print the difference between two rows, with a 95%% confidence interval over seeds and test "
        "videos; the interval needs at least three seeds",
    )  # fmt: skip
    add(
        "--score", **list_options, type=split_commas, metavar="SCORE",
        help="the scores that --compare compares, named as for --columns (default: mean)",
    )  # fmt: skip
    add(
        "--all-test-scores", action="store_true",
        help="show the test scores of every setting of a sweep, and not only of the one chosen on the "
        "validation split",
    )  # fmt: skip

    add_table_arguments(parser)

    add = parser.add_argument_group("model zoo").add_argument
    add(
        "--update-zoo", action="store_true",
        help="add these scores to benchmarks/results/ and model_zoo.md; this works only in a clone of the "
        "repository",
    )  # fmt: skip
    add(
        "--weights", **list_options, type=_parse_label_and_address, metavar="ROW=hf://OWNER/NAME",
        help="link a row of the model zoo to its weights, which you uploaded with `avvp publish`",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.benchmark.running import BenchmarkResult, FailedRunsError, run_benchmark

    def print_result(result: BenchmarkResult | None) -> None:
        if result is not None:
            print(result.format_table(args.format), *result.comparisons, sep="\n")

    try:
        result = run_benchmark(
            args.configs,
            collect_config_options(args, precision=args.precision),
            seeds=args.seeds,
            sweep=dict(args.sweep),
            work_dir=args.benchmark_dir,
            executor=args.executor,
            slurm=dict(args.slurm),
            jobs=args.jobs,
            imports=args.imports,
            decoder=args.decoder,
            compare=args.compare,
            compared_scores=[name for names in args.score for name in names] or ["mean"],
            update_zoo=args.update_zoo,
            weights=dict(args.weights),
            **vars(collect_table_options(args)),
        )
    except FailedRunsError as error:
        print_result(error.result)
        raise
    print_result(result)
