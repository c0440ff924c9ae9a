import argparse
import inspect
import shlex
import sys
from pathlib import Path

from avvp_zoo.cli.extract import add_extractor_options
from avvp_zoo.cli.options import CHECKPOINT_FORMS, add_allow_code_changes

DESCRIPTION = (
    "Find the audio and visual events in video or audio files, with their times. The command uses a "
    "trained model (--checkpoint), or else parses zero-shot with CLAP and SigLIP, which needs only class "
    "names. It prints the events, and writes to the --out directory a table of them (events.tsv), an "
    "overview (index.html) and a page for each video. Files that were already predicted with the same model "
    "and options are skipped."
)
EXAMPLES = (
    "avvp predict clip.mp4 --classes dog,rain",
    "avvp predict videos --checkpoint work_dirs/mine --format csv",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("videos", nargs="+", metavar="VIDEO", help="video or audio files, or directories that hold them")
    add = parser.add_argument_group("model").add_argument
    add(
        "--checkpoint", metavar="MODEL",
        help=f"a trained model: {CHECKPOINT_FORMS} (default: none, which means zero-shot parsing)",
    )  # fmt: skip
    add(
        "--classes", metavar="A,B,...",
        help="the classes for zero-shot parsing, separated by commas, or a .txt or .xlsx file with one on "
        "each line. A class may have a description, as in 'Dog (heard) = a dog barking | a puppy' "
        "(default: the checkpoint's classes, or else LLP's 25)",
    )  # fmt: skip
    add(
        "--modality", choices=["audio", "visual"],
        help="report only this modality; zero-shot parsing then loads only that modality's weights (default: "
        "both)",
    )  # fmt: skip
    add_allow_code_changes(parser)
    add = parser.add_argument_group("events").add_argument
    add(
        "--segment-seconds", type=float, metavar="SECONDS",
        help="the length of a segment, which is the resolution of the events' times. A checkpoint accepts "
        "only its own (default: that of the checkpoint or of --features, or else 1)",
    )  # fmt: skip
    add(
        "--threshold", type=float,
        help="the probability that a class must reach to be reported; raise it for fewer events (default: "
        "the model's own thresholds, or 0.5 for zero-shot parsing)",
    )  # fmt: skip
    add(
        "--merge-gap", type=float, default=0, metavar="SECONDS",
        help="join events of the same class that are at most this far apart (default: 0)",
    )  # fmt: skip
    add(
        "--min-duration", type=float, default=0, metavar="SECONDS",
        help="drop events that are shorter than this, after joining (default: 0)",
    )  # fmt: skip
    add = parser.add_argument_group("output").add_argument
    add(
        "--out", type=Path, default="predictions", metavar="DIR",
        help="the directory to write the predictions to (default: predictions)",
    )  # fmt: skip
    add(
        "--format", dest="formats", action="extend", type=lambda text: text.split(","), default=[],
        metavar="{csv,counts,vtt,audacity,elan,label-studio}",
        help="also export the events in this format; counts is a table of each class's number of events and "
        "seconds in each file. May be repeated",
    )  # fmt: skip
    add("--clips", action="store_true", help="cut each event into a file of its own, in DIR/clips")
    add(
        "--padding", type=float, default=1, metavar="SECONDS",
        help="how much to include before and after each event with --clips (default: 1)",
    )  # fmt: skip
    add(
        "--features", type=Path, metavar="DIR",
        help="save the features in this data root for training and searching, and reuse those that are "
        "already there. With the default audio extractor, a new data root also gets clap features, on which "
        "models train better (default: features are not saved)",
    )  # fmt: skip
    default_help = "the one recorded in the checkpoint or in --features, or else {}"
    add_extractor_options(parser, default_help.format("clap-windows"), default_help.format("siglip-changes"))


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.inference.batch import predict_files
    from avvp_zoo.inference.predictor import Predictor
    from avvp_zoo.reports.prediction_files import PredictionRenderer

    renderer = PredictionRenderer(args.out, args.formats)
    predictor = Predictor(**{name: getattr(args, name) for name in inspect.signature(Predictor).parameters})
    status = predict_files(
        predictor,
        args.videos,
        renderer,
        lambda video: print(f"{video}\n", flush=True),
        clips=args.clips,
        padding=args.padding,
    )
    if status.done or status.skipped:
        counts = f"{len(status.done):,} predicted, {len(status.skipped):,} already done"
        table_path = args.out / "events.tsv"
        review_command = shlex.join(["avvp", "review", str(args.out)])
        print(
            f"{counts}. Open {renderer.index_path} to see them. {table_path} lists all the events, and "
            f"`{review_command}` lets you correct them.",
            file=sys.stderr,
        )
    status.raise_if_any_failed()
