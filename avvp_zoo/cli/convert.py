import argparse

from avvp_zoo.checkpoints.converters import CONVERTERS

DESCRIPTION = (
    "Convert a checkpoint from a method's original code into this toolbox's format. The command reads the "
    "authors' file, checks that its weights fit one of the method's built-in configs, and writes a new "
    "checkpoint. It then prints the `avvp test` command that scores it."
)
EXAMPLES = (
    "avvp convert han MMIL_Net.pt han.pth",
    "avvp convert leap LEAP.pt leap.pth --data-root data/llp",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "method", choices=list(CONVERTERS), metavar="method",
        help=f"the method whose code wrote the checkpoint: {', '.join(CONVERTERS)}",
    )  # fmt: skip
    add("source", help="the authors' checkpoint file")
    add("out", help="the .pth file to write; it must not exist yet")
    add(
        "--data-root", metavar="DIR",
        help="the data root that holds the text embeddings of the classes, which leap and uwav_teacher need "
        "(default: data/DATASET, such as data/llp)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.checkpoints.conversion import convert_checkpoint

    config = convert_checkpoint(args.method, args.source, args.out, args.data_root)
    print(f"Wrote {args.out}. Score it with `avvp test {config} {args.out}`.")
