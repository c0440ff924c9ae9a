import argparse

from avvp_zoo.cli.options import (
    CHECKPOINT_FORMS,
    add_data_options,
    add_launcher,
    collect_config_options,
    is_main_process,
)

DESCRIPTION = (
    "Score a checkpoint on the test or the validation split. Give the checkpoint alone to use the config "
    "that is stored in it, or give a config first. The command reads features and annotations from the "
    "data root and prints the scores. It saves them as results.json in a new timestamped subdirectory of "
    "the work directory."
)
EXAMPLES = (
    "avvp test work_dirs/tencats_demo",
    "avvp test han_llp han.pth --data-root data/llp --dump test.npz",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        help="a config file or the name of a built-in config; or a checkpoint, if it is given alone",
    )  # fmt: skip
    add("checkpoint", nargs="?", help=f"the weights to score: {CHECKPOINT_FORMS}")
    add("--split", choices=["val", "test"], default="test", help="the split to score (default: test)")
    add(
        "--dump", metavar="FILE.npz",
        help="also save the predictions to this file, which `avvp score` and `avvp errors` can read",
    )  # fmt: skip
    add(
        "--work-dir", metavar="DIR",
        help="the work directory, for the log and the results (default: work_dirs/CONFIG, or "
        "work_dirs/CONFIG_test if that holds another run)",
    )  # fmt: skip
    add_data_options(parser.add_argument_group("data and config"))
    add_launcher(parser.add_argument_group("device and distributed testing"))


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.engine.testing import test
    from avvp_zoo.evaluation.score_table import format_results

    test_run = test(args.config, args.checkpoint, collect_config_options(args), args.split, args.dump)
    if is_main_process(args):
        print(f"{format_results(test_run.results)}\n\nSaved {test_run.results_file}")
