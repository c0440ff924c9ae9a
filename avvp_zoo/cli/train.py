import argparse

from avvp_zoo.cli.options import add_config, add_launcher, collect_config_options, is_main_process

DESCRIPTION = (
    "Train the model of a config, choose the best epoch on the validation split, and score that epoch on "
    "the test split. Any stages that the config lists, such as training a teacher, run first. The command "
    "reads features and labels from the data root. It writes the weights (best.pth), the scores "
    "(results.json), the predictions and the log to the work directory."
)
EXAMPLES = (
    "avvp train tencats_demo",
    "avvp train tencats_llp --data-root data/llp --seed 2",
    "avvp train han_demo --cfg-options train_cfg.max_epochs=12 --resume",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument_group("training").add_argument
    add(
        "--work-dir", metavar="DIR",
        help="the work directory, for checkpoints, logs and results (default: work_dirs/CONFIG, or "
        "work_dirs/CONFIG-2 and so on if that already holds a run)",
    )  # fmt: skip
    add(
        "--resume", nargs="?", const=True, metavar="PATH",
        help="continue a run from PATH, which is an epoch_N.pth or a work directory. With no PATH, continue "
        "from the last epoch in the work directory, or start a new run if there is none",
    )  # fmt: skip
    add("--seed", type=int, metavar="N", help="the random seed (default: the config's randomness.seed)")
    add(
        "--no-validate", action="store_const", const=False, dest="validate",
        help="skip validation, and save the last epoch as best.pth",
    )  # fmt: skip
    add(
        "--precision", choices=["auto", "fp32", "bf16"],
        help="the precision of training; auto uses bf16 if the hardware supports it natively, and fp32 "
        "otherwise (default: the config's precision, or else auto)",
    )  # fmt: skip
    add(
        "--amp", action="store_const", const="bf16", dest="precision",
        help="train in mixed precision; the same as --precision bf16",
    )  # fmt: skip
    add(
        "--deterministic", action="store_const", const=True,
        help="use only deterministic GPU kernels; this turns CUDA graphs off",
    )  # fmt: skip
    group = parser.add_argument_group("device and distributed training")
    add_launcher(group)
    add = group.add_argument
    add(
        "--auto-scale-lr", action="store_const", const=True,
        help="multiply the learning rate by the total batch size of all processes, divided by the config's "
        "auto_scale_lr.base_batch_size",
    )  # fmt: skip
    add(
        "--diff-rank-seed", action="store_const", const=True,
        help="give each process its own random seed, so that their dropout masks differ",
    )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.config import load_settings

    flags = {
        "resume": args.resume,
        "precision": args.precision,
        "validate": args.validate,
        "auto_scale_lr.enable": args.auto_scale_lr,
        "randomness.diff_rank_seed": args.diff_rank_seed,
        "randomness.deterministic": args.deterministic,
    }
    seed = {} if args.seed is None else {"randomness.seed": args.seed}
    options = collect_config_options(args, **flags) | seed
    settings = load_settings(args.config, options, imports=False)  # Report errors before importing torch.

    from avvp_zoo.engine.training import train
    from avvp_zoo.evaluation.score_table import format_results

    training_run = train(args.config, options)
    if not is_main_process(args):
        return
    print(f"\n{format_results(training_run.results)}\n")
    epoch = training_run.protocol["epoch"]
    print(f"Saved {f'epoch {epoch}' if epoch else 'the model'} as {training_run.best}")
    if settings.save_timeline and training_run.results["test"]:
        from avvp_zoo.benchmark.run_evaluator import RunEvaluator
        from avvp_zoo.reports.timeline import draw_truth_against_runs

        draw_truth_against_runs(training_run.timeline, {"prediction": RunEvaluator(training_run.folder)})
        print(f"Prediction against truth: {training_run.timeline}")
