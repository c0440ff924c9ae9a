import argparse

from avvp_zoo.cli.options import add_config, collect_config_options

DESCRIPTION = (
    "Check a config and its data without training or downloading. The command reads the annotations and "
    "features of every split, and lists all the problems that it finds. It then sets up the stages, the "
    "model, the optimizer and the hooks as training does. If all succeed, it prints each split's number of "
    "videos and the shapes of its features."
)
EXAMPLES = (
    "avvp check tencats_llp --data-root data/llp",
    "avvp check recommended_custom --data-root data/mine",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.config import load_settings
    from avvp_zoo.engine.dry_run import check_config

    for split, data in check_config(load_settings(args.config, collect_config_options(args))).items():
        shapes = ", ".join(f"{name} {spec.shape}" for name, spec in data.get_input_specs().items())
        max_length = data.lengths.max()
        seconds = data.dataset.grid.seconds
        unit = "segments" if seconds == 1 else f"segments of {seconds:g} s"
        print(f"{split}: {data.coverage} videos of up to {max_length} {unit}; {shapes}")
    print("No problems found.")
