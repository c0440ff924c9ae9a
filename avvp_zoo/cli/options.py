"""Flags that several commands share, and their meaning as config options."""

import argparse
import ast
import os
from pathlib import Path
from typing import Any

type Arguments = argparse._ActionsContainer  # a parser, or one of its groups

CHECKPOINT_FORMS = "a .pth file, a run's work directory, a directory from `avvp publish`, or hf://OWNER/NAME"

# Their values are paths or prompts, in which a comma or digits mean nothing.
_PATH_KEYS = ("data_root", "work_dir", "load_from", "noise_ratios", "pseudo_labels", "stage_dir")
_TEXT_KEYS = (*_PATH_KEYS, "templates.audio", "templates.visual")


def parse_value(text: str) -> Any:
    """Read a value as MMEngine does, and also dict literals. Nothing is evaluated."""
    from mmengine.config import DictAction

    try:
        if text.startswith(("{", "[{")):
            return ast.literal_eval(text)
        namespace = argparse.Namespace()
        DictAction([], "options")(None, namespace, [f"value={text}"])
        return namespace.options["value"]
    except (SyntaxError, ValueError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read the value {text!r}; check its brackets") from error


def parse_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form KEY=VALUE, as in train_cfg.max_epochs=5"
        )
    is_text = key.endswith(_TEXT_KEYS) and value != "None"
    return key, value if is_text else parse_value(value)


def parse_sweep_option(text: str) -> tuple[str, Any]:
    """Read a sweep. Commas separate its paths too, unless the entire value is an existing path."""
    key, value = parse_option(text)
    if key.endswith(_PATH_KEYS) and isinstance(value, str) and not Path(value).exists():
        return key, [None if path == "None" else path for path in value.strip("[]").split(",")]
    return key, value


def add_imports(parser: Arguments) -> None:
    parser.add_argument(
        "--import", action="append", default=[], dest="imports", metavar="MODULE",
        help="import a module or .py file that registers your own modules, datasets or extractors; may be "
        "repeated",
    )  # fmt: skip


def add_allow_code_changes(parser: Arguments) -> None:
    parser.add_argument(
        "--allow-code-changes", action="store_true",
        help="load a checkpoint although one of your modules or extractors was edited after its training "
        "(default: that is an error)",
    )  # fmt: skip


def _parse_column_role(text: str) -> tuple[str, str]:
    role, equals, header = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ROLE=HEADER, as in label=Species")
    return role, header


def add_label_options(parser: Arguments) -> None:
    add = parser.add_argument
    add(
        "--labels", nargs="+", action="extend", default=[], type=Path, metavar="FILE",
        help="where to read labels from: spreadsheets, directories of predictions that you corrected with "
        "`avvp review`, ActivityNet-style JSON, or files from ELAN, Audacity, Raven, BORIS or Label Studio",
    )  # fmt: skip
    add(
        "--column", action="append", default=[], type=_parse_column_role, metavar="ROLE=HEADER",
        help="say which column of a spreadsheet has which role, as in label=Species. The roles are file, "
        "label, start, end, duration, modality, present and split; ignore=A,B skips columns. May be repeated "
        "(default: guessed from the headers)",
    )  # fmt: skip
    add(
        "--tier", action="append", default=[], metavar="NAME",
        help="the ELAN tier whose annotations are class names, needed if several tiers could be meant; may "
        "be repeated",
    )  # fmt: skip
    add(
        "--frame-rate", type=float, default=24, metavar="N",
        help="the frames per second of the Video tag in your Label Studio project, which turns its frame "
        "numbers into times (default: 24)",
    )  # fmt: skip


def add_data_options(parser: Arguments) -> None:
    add = parser.add_argument
    add(
        "--data-root", metavar="DIR",
        help="the directory that holds the dataset's annotations and features (default: the config's "
        "data_root, or else data/DATASET, such as data/llp)",
    )  # fmt: skip
    add(
        "--skip-missing", action="store_true",
        help="skip the videos whose files are missing, instead of stopping with an error",
    )  # fmt: skip
    add(
        "--cfg-options", nargs="+", action="extend", type=parse_option, default=[], metavar="KEY=VALUE",
        help="override fields of the config, as in train_cfg.max_epochs=5 model.fusion=None",
    )  # fmt: skip
    add_imports(parser)
    add_allow_code_changes(parser)


def add_config(parser: Arguments) -> None:
    parser.add_argument(
        "config",
        help="a config file, or the name of a built-in config (see `avvp list configs`)",
    )  # fmt: skip
    add_data_options(parser.add_argument_group("data and config"))


def add_device(parser: Arguments) -> None:
    parser.add_argument(
        "--device",
        help="the device to run on: cpu, cuda, cuda:N or mps (default: a GPU if there is one, or else the "
        "CPU)",
    )  # fmt: skip


def add_launcher(parser: Arguments) -> None:
    add_device(parser)
    parser.add_argument(
        "--launcher", choices=["none", "pytorch", "slurm", "mpi"],
        help="the tool that started the processes of a distributed run; pytorch means torchrun (default: "
        "none, a single process)",
    )  # fmt: skip
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def collect_config_options(args: argparse.Namespace, **flags: Any) -> dict[str, Any]:
    """Return the dotted options that the command line sets. A flag that was not given sets nothing."""
    values = vars(args)
    if values.get("local_rank") is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    flags |= {key: values.get(key) for key in ("data_root", "work_dir", "launcher", "device")}
    flags["skip_missing"] = args.skip_missing or None
    flags["allow_code_changes"] = values.get("allow_code_changes") or None
    return {key: value for key, value in flags.items() if value is not None} | dict(args.cfg_options)


def is_main_process(args: argparse.Namespace) -> bool:
    # Under srun with no launcher, each task is a run of its own.
    slurm = ["SLURM_PROCID"] if vars(args).get("launcher") == "slurm" else []
    ranks = (os.environ.get(name) for name in (*slurm, "RANK", "OMPI_COMM_WORLD_RANK"))
    return next(filter(None, ranks), "0") == "0"
