import argparse
from pathlib import Path

from avvp_zoo.cli.options import add_label_options

DESCRIPTION = (
    "Create a data root from your own videos and their labels. The command divides the labelled videos "
    "into training, validation and test splits, and writes the class list and the label tables to the "
    "--out directory. Add features with `avvp extract`, and then train a *_custom config on that directory. "
    "You can run it again with more videos; those that already have a split stay in it."
)
EXAMPLES = (
    "avvp init videos --labels sheet.csv --out data/mine",
    "avvp init videos --labels predictions --out data/mine --val 0.2 --test 0.1",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("videos", nargs="+", metavar="VIDEOS", help="video or audio files, or directories that hold them")
    add("--out", type=Path, required=True, metavar="DIR", help="the data root to create or update")
    add(
        "--classes", metavar="A,B,...",
        help="the class names, separated by commas, or a .txt, .csv or .xlsx file with one on each line "
        "(default: the classes that occur in the labels)",
    )  # fmt: skip
    add_label_options(parser.add_argument_group("labels"))
    add = parser.add_argument_group("splits").add_argument
    add(
        "--val", type=float, metavar="FRACTION",
        help="the fraction of videos for the validation split. It applies only to videos that have no split "
        "yet (default: the last value given, or else 0.15; 0 with fewer than 10 videos)",
    )  # fmt: skip
    add(
        "--test", type=float, metavar="FRACTION",
        help="the fraction of videos for the test split. It applies only to videos that have no split yet "
        "(default: the last value given, or else 0.15; 0 with fewer than 10 videos)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.annotations.data_root import init_data_root

    label_options = (dict(args.column), args.tier, args.frame_rate)
    print(
        init_data_root(args.videos, args.out, args.labels, args.classes, args.val, args.test, *label_options)
    )
