import argparse

from avvp_zoo.cli.options import CHECKPOINT_FORMS, add_config, add_device, collect_config_options

DESCRIPTION = (
    "Make pseudo labels for the training split: a teacher estimates in which segments each video-level "
    "label is audible and visible. The teacher is a trained model (--checkpoint), or else the similarity "
    "between the CLAP or CLIP features and the text of each class. The command writes one .npy file for "
    "each video and modality. If the validation split has event times, it also prints how well the teacher "
    "labels that split."
)
EXAMPLES = (
    "avvp label valor_custom --data-root data/mine",
    "avvp label valor_custom --data-root data/mine --checkpoint work_dirs/mine --out labels/mine",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    add(
        "--checkpoint", metavar="MODEL",
        help=f"the teacher: {CHECKPOINT_FORMS} (default: no model; the features are compared with the text "
        "of each class)",
    )  # fmt: skip
    add(
        "--out", metavar="DIR",
        help="the directory for the pseudo labels; train on them with --cfg-options "
        "dataset.pseudo_labels=DIR (default: the config's dataset.pseudo_labels, or else the dataset's "
        "default directory in the data root)",
    )  # fmt: skip
    add(
        "--modality", choices=["audio", "visual"],
        help="label only this modality (default: every modality that the teacher can label)",
    )  # fmt: skip
    add(
        "--threshold", type=float,
        help="label the segments whose score is above this value, for every class. The score is a "
        "value from 0 to 1 with --checkpoint, and a scaled cosine similarity without (default: the threshold "
        "of the checkpoint's decoder, or without a checkpoint one for each class)",
    )  # fmt: skip
    add(
        "--tune", action="store_true",
        help="choose each class's threshold on the validation split, which must have event times",
    )  # fmt: skip
    add("--overwrite", action="store_true", help="replace the training split's existing pseudo labels")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.config import load_settings
    from avvp_zoo.engine.stage_graph import StageGraph
    from avvp_zoo.engine.stage_inputs import prepare_standalone_stage

    graph = StageGraph.from_settings(load_settings(args.config, collect_config_options(args)))
    stage_config = {
        "type": "Label",
        "checkpoint": args.checkpoint,
        "modalities": args.modality and [args.modality],
        "threshold": args.threshold,
        "tune": args.tune,
    }
    stage, inputs = prepare_standalone_stage(stage_config, graph)
    output_dir = args.out or graph.unbound_settings.dataset.get("pseudo_labels")
    print(stage.write_pseudo_labels(inputs, output_dir, args.overwrite))
