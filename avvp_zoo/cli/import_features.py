import argparse
from fractions import Fraction
from pathlib import Path

DESCRIPTION = (
    "Import features from another tool, such as video_features, ActionFormer or OpenTAD, from .npy, .npz, "
    ".pt, .h5 or .pkl files. They are saved in the data root as features/MODALITY/NAME.npy, with time on the "
    "first axis, and their time grid as grid.json. If SOURCE is that directory, the command works in place: "
    "it records the hop, transposes the arrays or renames the files. No file can run code."
)
EXAMPLES = (
    "avvp import-features output/vggish --out data/mine --modality audio --pattern '{name}_vggish.npy'",
    "avvp import-features i3d_features --out data/mine --modality visual --hop 4/30 --first-center 8/30",
    "avvp import-features data/mine/features/audio --out data/mine --modality audio --time-axis 1",
)


def _parse_seconds(text: str) -> float:
    try:
        numerator, is_ratio, denominator = text.partition("/")
        return float(Fraction(numerator) / Fraction(denominator if is_ratio else 1))
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(f"expected seconds, such as 0.96 or 16/30, got {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", type=Path, metavar="SOURCE",
        help="a directory with one file for each video, or a file with one entry for each video",
    )  # fmt: skip
    add(
        "--out", type=Path, required=True, metavar="DIR",
        help="the data root; the features are saved in DIR/features/MODALITY",
    )  # fmt: skip
    add("--modality", choices=["audio", "visual"], required=True, help="the modality of the features")
    add(
        "--hop", type=_parse_seconds, metavar="SECONDS",
        help="the time between two rows, as a number or as frames/fps; features with timestamps are "
        "resampled to it (default: the hop that the source records, otherwise 1)",
    )  # fmt: skip
    add(
        "--first-center", type=_parse_seconds, metavar="SECONDS",
        help="the center of the first row's window, which is half the window's length if it starts at 0 "
        "(default: the center that the source records, otherwise half the hop)",
    )  # fmt: skip
    add(
        "--pattern", metavar="PATTERN",
        help="the names of the files or entries to read, with {name} for the video's name, such as "
        "'{name}_vggish.npy' or 'v_{name}.npy' (default: every feature file)",
    )  # fmt: skip
    add(
        "--key", metavar="KEY",
        help="the array to read where a video has several (default: feats, or the only one)",
    )  # fmt: skip
    add(
        "--time-axis", type=int, metavar="N",
        help="the time axis of the source arrays, such as 1 for (width, time) (default: the first, apart "
        "from a batch axis of size 1)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.data.importing.conversion import ImportOptions
    from avvp_zoo.data.importing.stream import import_features

    options = ImportOptions(args.hop, args.first_center, args.pattern, args.key, args.time_axis)
    summary = import_features(args.source, args.out, args.modality, options)
    print(
        f"{summary.written_count:,} imported, {summary.unchanged_count:,} unchanged, in "
        f"{args.out / 'features' / args.modality}: rows of shape {summary.row_shape}, one every "
        f"{summary.grid.hop:g} s, the first centered at {summary.grid.first_center:g} s."
    )
