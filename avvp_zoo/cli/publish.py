import argparse

from avvp_zoo.cli.options import CHECKPOINT_FORMS, add_allow_code_changes, add_imports

DESCRIPTION = (
    "Package a trained model for others to use. The command reads a checkpoint, and writes "
    "model.safetensors, config.json, a model card (README.md) and the source of your own modules (source/) "
    "to the --out directory, which every command accepts as a checkpoint. Nothing is uploaded unless you "
    "give --repo."
)
EXAMPLES = (
    "avvp publish work_dirs/tencats_demo --out tencats_demo",
    "avvp publish work_dirs/han_llp --out han_llp --repo OWNER/NAME",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="RUN", help=f"the model to publish: {CHECKPOINT_FORMS}")
    add(
        "--out", required=True, metavar="DIR",
        help="the directory to write the weights, the config and the model card to",
    )  # fmt: skip
    add(
        "--repo", metavar="OWNER/NAME",
        help="also upload the files to this repository on the Hugging Face Hub; log in first with `hf auth "
        "login`",
    )  # fmt: skip
    add("--private", action="store_true", help="if the repository does not exist yet, create it as private")
    add_imports(parser)
    add_allow_code_changes(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.sharing.publishing import publish

    model_dir = publish(args.checkpoint, args.out, args.repo, args.private, args.allow_code_changes)
    print(f"{model_dir} holds the model. Any command takes that directory as a checkpoint.")
    if args.repo:
        print(f"It is uploaded, so others can use hf://{args.repo.removeprefix('hf://')}.")
