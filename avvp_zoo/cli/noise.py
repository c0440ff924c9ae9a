import argparse
from pathlib import Path

from avvp_zoo.cli.options import add_config, add_device, collect_config_options

DESCRIPTION = (
    "Estimate the noise ratios that JoMoLD needs: for each class and modality, the fraction of video-level "
    "labels that do not apply to that modality. The command runs a trained model over the training split "
    "of the config's data, and writes the ratios as a table. jomold_custom does this by itself in a stage, "
    "so you need the command only to inspect or reuse the ratios."
)
EXAMPLES = ("avvp noise jomold_estimator_custom work_dirs/jomold_estimator_custom --data-root data/mine",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    add(
        "checkpoint",
        help="a model that was trained without cross-modal attention, such as a run of "
        "jomold_estimator_custom",
    )  # fmt: skip
    add(
        "--out", type=Path, default=Path("noise_ratios.tsv"), metavar="FILE",
        help="the table to write; train with it by --cfg-options dataset.noise_ratios=FILE (default: "
        "noise_ratios.tsv)",
    )  # fmt: skip
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.config import load_settings
    from avvp_zoo.engine.stage_graph import StageGraph
    from avvp_zoo.engine.stage_inputs import prepare_standalone_stage

    graph = StageGraph.from_settings(load_settings(args.config, collect_config_options(args)))
    stage, inputs = prepare_standalone_stage({"type": "NoiseRatios", "checkpoint": args.checkpoint}, graph)
    stage.write_table(inputs, args.out)
    print(f"Wrote {args.out}. Train with --cfg-options dataset.noise_ratios={args.out}")
