"""`avvp prepare`: download and verify a dataset."""

import argparse
from pathlib import Path

from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.errors import AVVPError

DESCRIPTION = (
    "Download a dataset's annotations and features from where its authors publish them, verify the files, "
    "and unpack them into the data root. The command first shows the terms of use and the sizes, and asks "
    "before it starts. If it is interrupted, run it again: it skips finished files and resumes partial "
    "downloads. audioset20 is a small audio-only subset of AudioSet (59 MB to download), which is written as "
    "a `custom` data root."
)
EXAMPLES = (
    "avvp prepare audioset20",
    "avvp prepare llp --config tencats_llp --data-root /data/llp",
    "avvp prepare llp --from ~/Downloads",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "dataset", choices=["llp", "unav100", "lfav", "ave", "audioset20"], help="the dataset to download"
    )
    add_argument(
        "--data-root", metavar="DIR",
        help="the directory to put the dataset in (default: data/DATASET, such as data/llp, or the data_root "
        "of a --config for that dataset)",
    )  # fmt: skip
    add_argument(
        "--features", nargs="+", choices=["standard", "clip_clap", "uwav"],
        help="the feature sets to download: standard (the dataset's original features), clip_clap (VALOR's "
        "CLIP and CLAP features and pseudo labels) or uwav (UWAV's features). LFAV and AVE have only "
        "standard (default: all but uwav)",
    )  # fmt: skip
    add_argument(
        "--config",
        help="download only the features that this config, or this suite of `avvp benchmark`, reads, and "
        "also its text encoders",
    )  # fmt: skip
    add_argument(
        "--from", dest="source_dir", metavar="DIR",
        help="take the files from this directory of manual downloads, and do not use the network",
    )  # fmt: skip
    add_argument(
        "--cookies", dest="cookies_file", metavar="FILE",
        help="send the Google cookies in this Netscape cookies.txt file to Google Drive, for when its quota "
        "for anonymous downloads is exceeded",
    )  # fmt: skip
    add_argument(
        "--annotations-only", action="store_true",
        help="download no features; the annotations are enough for `avvp score`",
    )  # fmt: skip
    add_argument(
        "--training-times", action="store_true",
        help="for audioset20: also write the event times of the training split, for supervised training "
        "(default: it has video-level labels only)",
    )  # fmt: skip
    add_argument("-y", "--yes", action="store_true", help="start without asking for confirmation")


def _prefetch_text_encoders(configs: list[str], root: Path) -> None:
    from avvp_zoo.config import load_settings
    from avvp_zoo.stages.text_prefetch import prefetch_text_encoders

    for config in configs:
        try:
            prefetch_text_encoders(load_settings(config, {"data_root": str(root)}))
        except AVVPError as error:
            raise AVVPError(
                f"The features in {root} are complete, but the text encoders of {config} are not. {error}"
            ) from error


def _prepare_audioset20(args: argparse.Namespace, configs: list[str]) -> Path:
    from avvp_zoo.config import load_config
    from avvp_zoo.data.downloads import prepare_audioset20

    flags = {
        "--features": args.features,
        "--cookies": args.cookies_file,
        "--annotations-only": args.annotations_only,
    }
    if invalid_flags := [flag for flag, value in flags.items() if value]:
        raise AVVPError(f"{invalid_flags[0]} does not apply to audioset20. Omit it.")
    for config in configs:
        if (dataset_type := load_config(config).dataset.get("type")) != "Custom":
            raise AVVPError(
                f"{config} reads the dataset {dataset_type}, but audioset20 is a `custom` data root. Give a "
                "config such as recommended_custom, or omit --config."
            )
    return prepare_audioset20(
        args.data_root or "data/audioset20",
        training_times=args.training_times,
        source_dir=args.source_dir,
        confirm=not args.yes,
    )


def _prepare_release(args: argparse.Namespace, configs: list[str]) -> Path:
    from avvp_zoo.data.downloads import prepare_dataset

    if args.training_times:
        raise AVVPError(f"--training-times applies only to audioset20, not to {args.dataset}. Omit it.")
    return prepare_dataset(
        args.dataset,
        args.data_root,
        features=args.features,
        configs=configs,
        source_dir=args.source_dir,
        cookies_file=args.cookies_file,
        annotations_only=args.annotations_only,
        confirm=not args.yes,
    )


def run(args: argparse.Namespace) -> None:
    configs = [args.config] if args.config else []
    if args.config in SUITES:
        configs = list(SUITES[args.config].rows.values())
    prepare = _prepare_audioset20 if args.dataset == "audioset20" else _prepare_release
    root = prepare(args, configs)
    if not args.annotations_only and args.source_dir is None:
        _prefetch_text_encoders(configs, root)
    print(f"{root} is ready.")
