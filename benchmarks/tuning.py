"""Compares `avvp tune` with a grid search at an equal number of training epochs.

Usage: python benchmarks/tuning.py DATA_ROOT [--seeds N] [--work-dir DIR]
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

import avvp_zoo
from avvp_zoo.benchmark.table_formats import format_markdown_table

CONFIG = "han_custom"
MAX_EPOCHS = 8
OPTIONS = {"model.width": 32, "train_dataloader.batch_size": 32, "train_cfg.max_epochs": MAX_EPOCHS}
SPACE = {
    "optim_wrapper.optimizer.lr": "log:1e-4:1e-1",
    "optim_wrapper.optimizer.weight_decay": "log:1e-6:1e-2",
    "model.attention.dropout": "0.0:0.6",
}
# The centres of equal cells of that space.
GRID = dict(zip(SPACE, [[3e-4, 3e-3, 3e-2], [1e-5, 1e-3], [0.1, 0.3, 0.5]]))
# Chosen after the searches, whose best trials all have a weight decay near the upper bound.
ADJUSTED_GRID = GRID | {"optim_wrapper.optimizer.weight_decay": [1e-5, 1e-2]}
POINT_COUNT = math.prod(map(len, GRID.values()))
EPOCH_BUDGET = POINT_COUNT * MAX_EPOCHS


def search_grid(
    grid: dict[str, Any], options: dict[str, Any], seed_count: int, work_dir: Path
) -> list[list[float]]:
    """Return the settings tried, the epochs, and the chosen setting's two scores, for each seed."""
    result = avvp_zoo.run_benchmark(CONFIG, options, seeds=seed_count, sweep=grid, work_dir=work_dir, jobs=1)
    rows = [row for row in result.rows if row.swept]
    outcomes = []
    for index in range(seed_count):
        best = rows[int(np.argmax([row.val[index]["mean"] for row in rows]))]
        outcomes.append([POINT_COUNT, EPOCH_BUDGET, best.val[index]["mean"], best.scores[index]["mean"]])
    return outcomes


def search_with_optuna(options: dict[str, Any], seed: int, work_dir: Path) -> list[float]:
    """Add trials while a complete one fits into the budget, and return the same values as `search_grid`."""
    trial_count = epoch_count = 0
    while new_trial_count := (EPOCH_BUDGET - epoch_count) // MAX_EPOCHS:
        trial_count += new_trial_count
        result = avvp_zoo.run_tuning(
            CONFIG, SPACE, trial_count, options, seed=seed, work_dir=work_dir, jobs=1
        )
        trial_count = len(result.trials)
        epoch_count = sum(trial.epochs for trial in result.trials)
    run = avvp_zoo.train(result.best_config, {"work_dir": str(work_dir / "best"), "resume": True})
    return [trial_count, epoch_count, run.results["val"]["mean"], run.results["test"]["mean"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/tuning_comparison"))
    args = parser.parse_args()
    options = OPTIONS | {"data_root": args.data_root}
    seeds = range(1, args.seeds + 1)
    outcomes = {
        "grid": search_grid(GRID, options, args.seeds, args.work_dir / "grid"),
        "adjusted grid": search_grid(ADJUSTED_GRID, options, args.seeds, args.work_dir / "grid"),
        "avvp tune": [search_with_optuna(options, seed, args.work_dir / f"tune_{seed}") for seed in seeds],
    }
    cells = [["search", "seed", "settings", "epochs", "validation mean", "test mean"]]
    for name, rows in outcomes.items():
        for seed, row in [*zip(map(str, seeds), rows), ("mean", np.mean(rows, axis=0).tolist())]:
            cells.append([name, seed, *(f"{count:.0f}" for count in row[:2]), *(f"{x:.1f}" for x in row[2:])])
    print(format_markdown_table(cells))


if __name__ == "__main__":
    main()
