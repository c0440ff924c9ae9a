import argparse
import json
from dataclasses import asdict

from avvp_zoo.cli.options import CHECKPOINT_FORMS, add_data_options, add_device, collect_config_options
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import format_columns
from avvp_zoo.utils.costs import COSTS, DEFAULT_SEGMENTS, describe_conditions, format_cost

DESCRIPTION = (
    "Measure the cost of inference on one video, from its features to its decisions: the parameters that the "
    "predictions depend on, the FLOPs as PyTorch's FlopCounterMode counts them (twice the MACs), and the "
    "latency. Nothing is trained, and a config for a published benchmark needs no features."
)
EXAMPLES = (
    "avvp profile han_llp coleaf_llp tencats_llp",
    "avvp profile coleaf_custom --data-root data/mine --json",
    "avvp profile work_dirs/tencats_demo --segments 60",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "configs", nargs="+", metavar="CONFIG",
        help=f"a config file, the name of a built-in config, or a checkpoint: {CHECKPOINT_FORMS}",
    )  # fmt: skip
    add(
        "--segments", type=int, default=DEFAULT_SEGMENTS, metavar="N",
        help=f"the number of segments in the video (default: {DEFAULT_SEGMENTS})",
    )  # fmt: skip
    add_device(parser)
    add("--json", action="store_true", help="print JSON, with one object under each CONFIG")
    add_data_options(parser.add_argument_group("data and config"))


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.engine.profiling import profile_model

    options = collect_config_options(args)
    profiles = {}
    failures = []
    for config in dict.fromkeys(args.configs):
        try:
            profiles[config] = asdict(profile_model(config, options=options, segments=args.segments))
        except AVVPError as error:
            failures.append(f"Cannot profile {config}. {error}")
    if profiles and args.json:
        print(json.dumps(profiles, indent=2))
    elif profiles:
        rows = [[name, *(format_cost(key, costs[key]) for key in COSTS)] for name, costs in profiles.items()]
        print(format_columns([["config", *COSTS], *rows]))
        print("", *describe_conditions(next(iter(profiles.values())), COSTS), sep="\n")
    if failures:
        raise AVVPError("\n".join(failures))
