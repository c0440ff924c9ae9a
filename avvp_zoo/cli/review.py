import argparse
from pathlib import Path

DESCRIPTION = (
    "Correct the predictions of `avvp predict` in your browser. The command serves the prediction "
    "directory on this computer only (127.0.0.1) until you press Ctrl-C. Your edits are saved in that "
    "directory, and its reviewed.tsv lists the events of the videos whose review is complete. To train on "
    "them, pass the directory to `avvp init --labels`."
)
EXAMPLES = (
    "avvp review",
    "avvp review predictions --port 8000 --no-browser",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "directory", nargs="?", type=Path, default="predictions", metavar="DIR",
        help="the output directory of `avvp predict` (default: predictions)",
    )  # fmt: skip
    add(
        "--port", type=int, default=0, metavar="N",
        help="the port to listen on (default: 0, which picks a free one)",
    )  # fmt: skip
    add("--no-browser", action="store_true", help="print the URL without opening a browser")
    add(
        "--load", type=Path, metavar="TABLE",
        help="first import a page's unsaved.tsv, or an earlier reviewed.tsv for the videos that have no "
        "review yet",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.review.server import serve_reviews

    serve_reviews(args.directory, args.port, not args.no_browser, args.load)
