import argparse
import shlex
from pathlib import Path
from typing import Any

from avvp_zoo.cli.executor_options import add_executor_arguments
from avvp_zoo.cli.options import add_config, collect_config_options, parse_sweep_option
from avvp_zoo.errors import AVVPError

DESCRIPTION = (
    "Search a config's hyperparameters with Optuna, on the validation split. Trials that fall behind are "
    "pruned, and no trial is tested. The work directory receives best_config.py, a table of the trials "
    "(trials.md and trials.csv) and a plot (trials.png). If you run the command again, it continues the "
    "search."
)
EXAMPLES = (
    "avvp tune han_demo --space optim_wrapper.optimizer.lr=log:1e-5:1e-2 model.width=64,128 --trials 20",
    "avvp tune han_llp --space model.attention.dropout=0:0.5 --executor slurm --slurm gpus_per_node=1",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument_group("search").add_argument
    add(
        "--space", nargs="+", action="extend", required=True, type=parse_sweep_option, metavar="KEY=SPEC",
        help="the config fields to search. SPEC is a list a,b,c, a range LOW:HIGH, or log:LOW:HIGH for a "
        "range on a log scale. A range is of integers if both bounds are, unless the config's value is a "
        "float",
    )  # fmt: skip
    add(
        "--trials", type=int, default=20, metavar="N",
        help="the total number of trials, including those already in the work directory (default: 20)",
    )  # fmt: skip
    add(
        "--seed", type=int, metavar="N",
        help="the seed of the sampler and of every trial (default: the config's randomness.seed)",
    )  # fmt: skip
    add(
        "--min-epochs", type=int, metavar="N",
        help="the epochs that a trial trains before it can be pruned; train_cfg.max_epochs or more turns "
        "pruning off (default: a quarter of train_cfg.max_epochs)",
    )  # fmt: skip
    group = parser.add_argument_group("runs")
    group.add_argument(
        "--work-dir", dest="tuning_dir", type=Path, metavar="DIR",
        help="the work directory, for the trials and the results (default: work_dirs/tune/CONFIG)",
    )  # fmt: skip
    add_executor_arguments(group, default_slurm_job_count=4)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.tuning.running import run_tuning

    space: dict[str, Any] = {}
    for key, spec in args.space:
        if key in space:
            raise AVVPError(f"--space lists {key} twice. Remove one of them.")
        space[key] = spec
    result = run_tuning(
        args.config,
        space,
        args.trials,
        collect_config_options(args, precision=args.precision),
        seed=args.seed,
        min_epochs=args.min_epochs,
        work_dir=args.tuning_dir,
        executor=args.executor,
        slurm=dict(args.slurm),
        jobs=args.jobs,
        imports=args.imports,
    )
    print(result.table)
    print(f"Plot: {result.work_dir / 'trials.png'}")
    print(f"Trial {result.best_trial.number} is the best on validation. To train and test its config, run:")
    print(f"avvp train {shlex.quote(str(result.best_config))}")
