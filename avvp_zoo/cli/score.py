import argparse
import json
from pathlib import Path
from typing import Any

from avvp_zoo.cli.options import add_imports, add_label_options

DESCRIPTION = (
    "Score saved predictions against the ground truth, and print the scores. The predictions may come from "
    "this toolbox or from any other code. The ground truth is either a split of a dataset (--dataset) or "
    "your own label files (--labels). No model is run and no file is written."
)
EXAMPLES = (
    "avvp score work_dirs/tencats_demo --dataset demo",
    "avvp score test.npz --dataset llp --data-root data/llp --per-class",
    "avvp score predictions/events.tsv --labels truth.csv",
)

PREDICTION_FORMS = (
    "a table of events, ActivityNet-style JSON, a .npz file from `avvp test --dump`, a run's work directory, "
    "or the output directory of `avvp predict`"
)


def add_annotation_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-score", type=float, metavar="X",
        help="count only the rows of an event table whose score is at least X; mAP still ranks every row "
        "(default: every row, but a table of low-scoring candidates is an error)",
    )  # fmt: skip
    parser.add_argument(
        "--segment-seconds", type=float, metavar="S",
        help="the length of the segments on which an event table is scored (default: that of the dataset, "
        "the predictions or the reviews, or else 1)",
    )  # fmt: skip
    group = parser.add_argument_group("ground truth from a dataset")
    add = group.add_argument
    add(
        "--dataset", metavar="NAME",
        help="the dataset to compare with: llp, unav100, lfav, ave, custom, demo, or one that you "
        "registered. Give either this or --labels",
    )  # fmt: skip
    add(
        "--data-root", metavar="DIR",
        help="the directory that holds the dataset's annotations (default: data/DATASET, such as data/llp)",
    )  # fmt: skip
    add("--split", choices=["val", "test"], default="test", help="the split to score (default: test)")
    add(
        "--skip-missing", action="store_true",
        help="if a .npz file lacks some of the split's videos, score the others instead of stopping with an "
        "error",
    )  # fmt: skip
    add_imports(group)
    group = parser.add_argument_group("ground truth from label files")
    add_label_options(group)
    group.add_argument(
        "--classes", metavar="A,B,...",
        help="every valid class, separated by commas, or a file with one on each line (default: those in "
        "the labels and the predictions)",
    )  # fmt: skip


def resolve_predictions_path(argument: str, split: str) -> Path:
    """Return `argument` if it is a file, or else the predictions in a run or `avvp predict` directory."""
    from avvp_zoo.engine.run_directory import RunDirectory
    from avvp_zoo.utils.console import logger

    path = Path(argument)
    if not path.is_dir():
        return path
    if (path / "events.tsv").exists():
        return path / "events.tsv"
    seeds = [
        RunDirectory(seed_dir)
        for seed_dir in sorted(path.glob("seed_*"))
        if RunDirectory(seed_dir).is_finished()
    ]
    if seeds:
        logger.info(f"{path} holds the runs of {len(seeds)} seed(s). Only {seeds[0].folder.name} is used.")
    return (seeds[0] if seeds else RunDirectory(path)).get_dump_path(split)


def open_annotations(args: argparse.Namespace, predictions: list[Path]) -> Any:
    """Return the dataset of --dataset, or that which --labels describes."""
    from avvp_zoo.data import open_dataset
    from avvp_zoo.errors import AVVPError
    from avvp_zoo.utils.console import logger

    if bool(args.dataset) == bool(args.labels):
        raise AVVPError(
            "Name the ground truth with exactly one of --dataset and --labels. For a data root of your own, "
            "use --dataset custom with --data-root."
        )
    if args.dataset and args.classes:
        raise AVVPError("--classes applies only to --labels, because a dataset has its own class list.")
    if args.dataset:
        dataset = open_dataset(args.dataset, args.data_root)
        if dataset.synthetic:
            logger.warning("These scores are on synthetic demo data, so they are not a benchmark result.")
        return dataset
    from avvp_zoo.annotations.annotation import LabelOptions
    from avvp_zoo.annotations.label_set import LabelSet
    from avvp_zoo.data.datasets.class_list import parse_class_list
    from avvp_zoo.data.tables.grid_column import check_segment_seconds

    if args.segment_seconds is not None:
        check_segment_seconds(args.segment_seconds, f"--segment-seconds is {args.segment_seconds:g}, but")
    classes = parse_class_list(args.classes).names if args.classes else []
    options = LabelOptions(classes, dict(args.column), args.tier, args.frame_rate, args.segment_seconds)
    return LabelSet(args.labels, options, predictions, args.split)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predictions", help=f"the predictions to score: {PREDICTION_FORMS}")
    add(
        "--shared-classes", action="store_true",
        help="score only the classes that both the .npz file and the ground truth have",
    )  # fmt: skip
    add("--per-class", action="store_true", help="print the scores of each class instead of the overall ones")
    add("--json", action="store_true", help="print the scores as one JSON object instead of a table")
    add_annotation_options(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.evaluation.score_table import describe_scope, format_per_class, format_scores
    from avvp_zoo.evaluation.scoring import evaluate_predictions
    from avvp_zoo.utils.console import logger

    predictions = resolve_predictions_path(args.predictions, args.split)
    dataset = open_annotations(args, [predictions])
    evaluation = evaluate_predictions(
        predictions,
        dataset,
        args.split,
        args.skip_missing,
        args.shared_classes,
        args.min_score,
        args.segment_seconds,
    )
    if scope := describe_scope(evaluation):
        logger.info(scope)
    listed_count = len(dataset.videos(args.split).names)
    if evaluation.timed_count is not None:
        logger.warning(
            f"Of the {listed_count:,} videos, {evaluation.timed_count:,} have event times. Only video/F, the "
            "video-level F-score, covers the others too."
        )
    elif (scored_count := len(evaluation.names)) < listed_count:
        logger.warning(f"These scores cover {scored_count:,} of {listed_count:,} videos.")
    if len(evaluation.classes) < len(dataset.classes):
        logger.warning(f"These scores cover {len(evaluation.classes):,} of {len(dataset.classes):,} classes.")
    if args.per_class:
        per_class = evaluation.details.compute_per_class(evaluation.classes)
        print(json.dumps(per_class, indent=2) if args.json else format_per_class(per_class))
    else:
        print(
            json.dumps(evaluation.scores, indent=2)
            if args.json
            else format_scores({args.split: evaluation.scores})
        )
