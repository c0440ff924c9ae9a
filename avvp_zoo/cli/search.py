import argparse
from pathlib import Path

from avvp_zoo.cli.options import add_device, add_imports

DESCRIPTION = (
    "Find the moments in your videos that best match a phrase, an example clip, or both. The command reads "
    "only the saved features in a data root, so the videos themselves may be elsewhere. It prints each "
    "moment's video, modality, times and score, best first. A phrase needs features that can be compared "
    "with text, such as those of CLAP, CLIP or SigLIP."
)
EXAMPLES = (
    "avvp search data/mine 'a dog barking'",
    "avvp search data/mine --like bark.wav --top 20",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data_root", type=Path, metavar="DATA_ROOT",
        help="a data root with saved features, from `avvp extract` or `avvp predict --features`",
    )  # fmt: skip
    add("query", nargs="*", metavar="QUERY", help="the phrase to search for, such as 'a dog barking'")
    add("--like", type=Path, metavar="CLIP", help="search for moments like this short video or audio file")
    add("--top", type=int, default=10, metavar="N", help="how many moments to list (default: 10)")
    add("--modality", choices=["audio", "visual"], help="search only this modality (default: both)")
    add_device(parser)
    add_imports(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.data.features.extractor_config import get_segment_seconds, read_extractor_config
    from avvp_zoo.inference.result import count_time_decimals
    from avvp_zoo.inference.search import search
    from avvp_zoo.utils.console import escape_unprintable, format_columns

    options = {name: getattr(args, name) for name in ("like", "top", "modality", "device")}
    moments = search(args.data_root, " ".join(args.query), **options)
    decimals = count_time_decimals(get_segment_seconds(read_extractor_config(args.data_root)[0] or {}))
    rows = [
        [
            escape_unprintable(moment.name),
            moment.modality,
            f"{moment.onset:.{decimals}f}",
            f"{moment.offset:.{decimals}f}",
            f"{moment.score:.2f}",
        ]
        for moment in moments
    ]
    print(format_columns([["video", "modality", "from", "to", "score"], *rows], text_columns=2))
