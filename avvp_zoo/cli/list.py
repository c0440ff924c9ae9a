import argparse
import textwrap

from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.cli.options import add_imports

DESCRIPTION = (
    "List the names that commands and configs accept. These are the built-in configs, the suites of `avvp "
    "benchmark`, the model modules grouped by the slot that they fit, and the datasets, extractors and "
    "stages."
)
EXAMPLES = (
    "avvp list",
    "avvp list parts --import my_modules.py",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what", nargs="?", choices=["configs", "parts"],
        help="list only the configs, or only the modules, datasets, extractors and stages (default: "
        "everything)",
    )  # fmt: skip
    add_imports(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.config import list_configs

    groups = {"configs": [*list_configs()]} if args.what != "parts" else {}
    if not args.what:
        groups["suites"] = [*SUITES]
    if args.what != "configs":
        from avvp_zoo.models.slots import get_slot_name
        from avvp_zoo.registry import DATASETS, EXTRACTORS, MODELS, STAGES

        MODELS.import_from_location()
        for name, cls in MODELS.module_dict.items():
            groups.setdefault(get_slot_name(cls) or "other", []).append(name)
        for title, registry in {"datasets": DATASETS, "extractors": EXTRACTORS, "stages": STAGES}.items():
            registry.import_from_location()
            groups[title] = [*registry.module_dict]
    for title, names in groups.items():
        print(textwrap.fill("  ".join(names), 100, initial_indent=f"{title:<13}", subsequent_indent=" " * 13))
