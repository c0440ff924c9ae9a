"""The options that choose a benchmark table's rows, columns and format."""

import argparse
from itertools import chain
from typing import TYPE_CHECKING, Any

from avvp_zoo.utils.costs import DEFAULT_SEGMENTS

if TYPE_CHECKING:
    from avvp_zoo.benchmark.paper_tables import TableOptions


def split_commas(text: str) -> list[str]:
    return text.split(",")


def _parse_label_and_name(text: str) -> tuple[str, str]:
    """Split at the last `=`. `TableOptions.resolve_labels` moves the split once the rows are known."""
    label, equals, name = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ROW=NAME, as in han_llp=HAN")
    return label, name


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    list_options = dict[str, Any](nargs="+", action="extend", default=[])
    add = parser.add_argument_group("table").add_argument
    add(
        "--format", choices=["md", "csv", "tex"], default="md",
        help="the format of the printed table; all three are saved (default: md)",
    )  # fmt: skip
    add(
        "--columns", **list_options, type=split_commas, metavar="SCORE",
        help="the scores to show, as in A V Ao Vo event/AV mean. A name such as A stands for both segment/A "
        "and event/A. copied_mean is the mean with each model's own classes copied to every segment, and "
        "timing_gain is the mean minus that. parameters, flops and latency are the costs that `avvp profile` "
        "measures (default: the scores usually reported for the dataset)",
    )  # fmt: skip
    add(
        "--names", **list_options, type=_parse_label_and_name, metavar="ROW=NAME",
        help="rename rows in the tables and in the figures of `avvp analyze`, as in han_llp=HAN. A name is "
        "plain text, and may contain = (default: the config's name)",
    )  # fmt: skip
    add(
        "--latex-names", **list_options, type=_parse_label_and_name, metavar="ROW=LATEX",
        help="write these row names to the LaTeX tables unescaped, as in 'han_llp=HAN~\\cite{han}'. The "
        "other formats and the figures show them without citations and markup, unless --names gives a name",
    )  # fmt: skip
    add("--baseline", metavar="ROW", help="also show each row's difference from this row")
    add("--published", action="store_true", help="add rows with the scores that papers report")
    add("--hide-no-model", action="store_true", help="omit the rows of the baselines that use no model")
    add(
        "--ablation", action="store_true",
        help="add a tick column for each module that differs between the rows",
    )  # fmt: skip
    add(
        "--per-class", nargs="*", action="extend", type=split_commas, metavar="SCORE",
        help="also make a table of each class's F-scores over all seeds, saved as per_class.md, .csv and "
        ".tex. SCORE is A, V or AV, with or without a level (default: the event-level scores)",
    )  # fmt: skip
    add(
        "--profile-segments", type=int, default=DEFAULT_SEGMENTS, metavar="N",
        help=f"the number of segments in the video on which costs are measured (default: {DEFAULT_SEGMENTS})",
    )  # fmt: skip


def collect_table_options(args: argparse.Namespace) -> "TableOptions":
    from avvp_zoo.benchmark.paper_tables import TableOptions, expand_columns

    return TableOptions(
        columns=expand_columns(list(chain(*args.columns))),
        names=dict(args.names),
        baseline=args.baseline,
        published_rows=args.published,
        all_test_scores=args.all_test_scores,
        latex_names=dict(args.latex_names),
        ablation=args.ablation,
        per_class=None if args.per_class is None else list(chain(*args.per_class)),
        no_model_rows=not args.hide_no_model,
        profile_segments=args.profile_segments,
    )
