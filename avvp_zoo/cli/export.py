import argparse

from avvp_zoo.cli.options import CHECKPOINT_FORMS, add_allow_code_changes, add_imports

DESCRIPTION = (
    "Export a trained model to an ONNX file, which runs without PyTorch. The exported model takes "
    "features, not videos, and returns probabilities and decisions for each segment. The file is written "
    "only if ONNX Runtime and PyTorch agree on random inputs. This needs the onnx extra: pip install "
    "'.[onnx]'."
)
EXAMPLES = ("avvp export work_dirs/tencats_demo --out tencats_demo.onnx",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help=f"the model to export: {CHECKPOINT_FORMS}")
    parser.add_argument("--out", required=True, metavar="FILE.onnx", help="the ONNX file to write")
    add_imports(parser)
    add_allow_code_changes(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.sharing.onnx_export import export_onnx

    difference = export_onnx(args.checkpoint, args.out, args.allow_code_changes)
    print(f"Wrote {args.out}. On random features, ONNX Runtime differs from torch by {difference:.0e}.")
