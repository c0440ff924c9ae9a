"""Print the speed figures of docs/reference/performance.md for this machine.

    python benchmarks/speed.py [SECTION ...] [--data-root LLP] [--authors FILE.json] [--cpu-time]

Without --data-root, `training` and `replay` write random features in LLP's layout to a temporary directory
(5 GB): speed does not depend on their values. Every figure is taken in a process of its
own, through the `avvp` command. `--authors` names timings of the authors' code on this machine, to print
ratios against. Any further config that it names is timed too:

    {"han_llp": {"videos_per_second": 110, "validation_seconds": 11.7}, "scoring_seconds": 0.83}

The ratios of validation and of the whole epoch need the authors' figures to be from the same --data-root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from random_data import write_custom, write_llp, write_recordings, write_unimported_features

from avvp_zoo import f_scores, list_configs, open_dataset
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.utils.console import format_columns

# The papers without public code are compared with the authors' CoLeaF, which they extend.
BASELINES = {
    "han_llp": "han_llp",
    "coleaf_llp": "coleaf_llp",
    "valor_plusplus_llp": "valor_plusplus_llp",
    "temtg_llp": "coleaf_llp",
    "tencats_llp": "coleaf_llp",
}
# The data root's own pseudo labels stand in for a teacher's, since speed does not depend on their values.
WITHOUT_STAGES = ["dataset.pseudo_labels=None", "dataset.noise_ratios=None", "load_from=None"]
CPU_TIME_VARIABLE = "AVVP_PROBE_CPU_TIME"

type Table = list[list[str]]


def select_baselines(args: argparse.Namespace) -> dict[str, str]:
    """Return the configs to time, each with the config whose authors' code it is compared with."""
    baselines = BASELINES | {config: config for config in args.authors if config in list_configs()}
    return {config: baselines.get(config, config) for config in args.configs or baselines}


def read_time() -> float:
    if CPU_TIME_VARIABLE not in os.environ:
        return time.perf_counter()
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure_min_seconds(action: Callable[[], object], repeats: int = 5) -> float:
    seconds = []
    for _ in range(repeats):
        start_time = read_time()
        action()
        seconds.append(read_time() - start_time)
    return min(seconds)


def run_avvp(*args: object) -> None:
    """Run a command. Importing torch first, which the probe does, dates the start-up from there."""
    search_paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_paths)}
    module = "probe" if args[0] == "train" else "avvp_zoo"
    process = subprocess.run(
        [sys.executable, "-m", module, *map(str, args)], env=environment, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stderr)


def run_probe(config: str, root: Path, precision: str = "auto", *overrides: str) -> dict[str, float]:
    """Return the probe's measurements of a warm epoch."""
    with tempfile.TemporaryDirectory() as directory:
        epoch_count = 2 if CPU_TIME_VARIABLE in os.environ else 3
        options = [f"train_cfg.max_epochs={epoch_count}", "custom_hooks=[{'type': 'Probe'}]", *overrides]
        options += [*WITHOUT_STAGES, "validate=True", "train_cfg.val_interval=1"]
        run_avvp(
            "train",
            config,
            "--data-root",
            root,
            "--work-dir",
            directory,
            "--precision",
            precision,
            "--cfg-options",
            *options,
        )
        return json.loads(Path(directory, "probe.json").read_text())


def format_ratio(measured: float, reference: float | None, is_time: bool = False) -> str:
    return "" if reference is None else f"{reference / measured if is_time else measured / reference:.1f}x"


def time_training(args: argparse.Namespace) -> Table:
    header = [
        "videos/s",
        "ratio",
        "of peak",
        "validation s",
        "ratio",
        "whole epoch s",
        "ratio",
        "first step s",
    ]
    rows = [["config", "precision", *header]]
    for config, baseline in select_baselines(args).items():
        # This packs the features.
        run_avvp("check", config, "--data-root", args.data_root, "--cfg-options", *WITHOUT_STAGES)
        for requested_precision in ("auto", "fp32"):
            run = run_probe(config, args.data_root, requested_precision, *args.cfg_options)
            precision = "bf16" if run["bf16"] else "fp32"
            rows.append([config, precision, *format_training_cells(run, args.authors.get(baseline))])
            if precision == "fp32":
                break
    return rows


def format_training_cells(run: dict[str, float], reference: dict[str, float] | None) -> list[str]:
    peak = run["peak_flops"]
    speed = run["videos"] / run["epoch_seconds"]
    ratios = ["", "", ""]
    if reference is not None:
        reference_epoch = run["videos"] / reference["videos_per_second"] + reference["validation_seconds"]
        ratios = [
            format_ratio(speed, reference["videos_per_second"]),
            format_ratio(run["validation_seconds"], reference["validation_seconds"], is_time=True),
            format_ratio(run["whole_epoch_seconds"], reference_epoch, is_time=True),
        ]
    return [
        f"{speed:.0f}",
        ratios[0],
        f"{speed * run['flops_per_video'] / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
        f"{run['validation_seconds']:.2f}",
        ratios[1],
        f"{run['whole_epoch_seconds']:.2f}",
        ratios[2],
        f"{run['first_step_seconds']:.1f}",
    ]


def time_scoring(directory: Path, authors: dict[str, Any]) -> Table:
    root = write_llp(directory / "llp", with_features=False)
    llp = open_dataset("llp", root)
    rng = np.random.default_rng(0)
    names = llp.videos("test").names
    events = llp.events("test")
    truth = np.zeros((len(names), 10, 2, 25), bool)
    for video, label, onset, offset, modalities in zip(*list(vars(events).values())[:5]):
        truth[video, int(onset) : int(offset), modalities, label] = True
    predicted = truth ^ (rng.random(truth.shape) < 0.1) & truth.any((1, 2), keepdims=True)
    function = measure_min_seconds(lambda: f_scores(predicted, truth), 20)
    cells = [
        (names[n], t, t + 1, llp.classes[c], ("audio", "visual")[m]) for n, t, m, c in np.argwhere(predicted)
    ]
    write_table(directory / "events.tsv", [*EVENT_COLUMNS, "modality"], cells)
    ratio = format_ratio(function, authors.get("scoring_seconds"), True)
    score = ("score", directory / "events.tsv", "--dataset", "llp", "--data-root", root)
    return [
        [f"f_scores, {len(names):,} videos", f"{function:.4f}", ratio],
        time_command(f"score, {len(cells):,} rows", *score, repeats=3),
    ]


def time_command(title: str, *args: object, repeats: int = 1) -> list[str]:
    return [f"avvp {title}", f"{measure_min_seconds(partial(run_avvp, *args), repeats):.2f}", ""]


def time_seeds(directory: Path) -> Table:
    run_avvp("check", "han_demo")  # This writes and packs the demo data.
    benchmark = ("benchmark", "han_demo", "--cfg-options", "train_cfg.max_epochs=1", "--seeds")
    return [
        time_command(
            f"benchmark han_demo, 1 epoch, {count} seed(s)",
            *benchmark,
            count,
            "--work-dir",
            directory / str(count),
        )
        for count in (1, 8)
    ]


def time_importing(directory: Path, video_count: int = 10_000) -> Table:
    root = directory / "imported"
    source = write_unimported_features(root, directory / "features", video_count)
    check = ("check", "recommended_custom", "--data-root", root)
    return [
        time_command(
            f"import-features, {video_count:,} videos",
            "import-features",
            source,
            "--out",
            root,
            "--modality",
            "audio",
        ),
        time_command("check recommended_custom on them, empty cache", *check),
        time_command("check recommended_custom on them, cached", *check),
    ]


def time_predicting(directory: Path, video_count: int = 240) -> Table:
    root = directory / "extracted"
    recordings = write_recordings(root, directory / "recordings", video_count)
    imports = ("--import", Path(__file__).with_name("mean_log_mel.py"))
    run_avvp("extract", recordings, "--out", root, "--audio", "mean-log-mel", "--visual", "none", *imports)
    work_dir = directory / "han"
    train = ("train", "han_custom", "--data-root", root, "--work-dir", work_dir, *imports)
    predict = ("predict", recordings, "--checkpoint", work_dir, "--features", root, *imports)
    return [
        time_command(
            f"train han_custom, 1 epoch, {video_count} recordings",
            *train,
            "--cfg-options",
            "train_cfg.max_epochs=1",
        ),
        *(
            time_command(f"predict --features on them, {title}", *predict, "--out", directory / "predictions")
            for title in ("first run", "all finished")
        ),
    ]


def time_commands(args: argparse.Namespace) -> Table:
    """Whole processes. Those that import torch run once each."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, AVVP_CACHE=str(Path(name, "cache"))):
        directory = Path(name)
        return [
            ["", "seconds", "ratio"],
            time_command("--help", "--help", repeats=5),
            *time_scoring(directory, args.authors),
            *time_seeds(directory),
            *time_importing(directory),
            *time_predicting(directory),
        ]


def time_scaling(args: argparse.Namespace) -> Table:
    rows = [["config", "videos", "T", "epoch s", "segments/s", "peak GB, file cache aside"]]
    cases = [("han_custom", 1000, 10), ("han_custom", 10_000, 10)]
    cases += [(c, 7200 // t, t) for c in ("han_custom", "tencats_custom") for t in (10, 60, 600)]
    for config, videos, length in cases:
        with tempfile.TemporaryDirectory() as directory:
            run = run_probe(config, write_custom(Path(directory), videos, length))
        seconds = run["epoch_seconds"]
        memory = f"{run['peak_bytes'] / 1e9:.2f}"
        rows.append(
            [
                config,
                f"{videos:,}",
                str(length),
                f"{seconds:.2f}",
                f"{videos * length / seconds:,.0f}",
                memory,
            ]
        )
    return rows


def time_cuda_graphs(args: argparse.Namespace) -> Table:
    rows = [["config", "eager epoch s", "CUDA graphs epoch s", "ratio to the authors", "CUDA graphs peak GB"]]
    for config, baseline in select_baselines(args).items():
        # By the fifth epoch every step has been captured. Without a GPU, nothing is replayed.
        eager_run, graph_run = (
            run_probe(
                config, args.data_root, "auto", "train_cfg.max_epochs=6", f"replay={on}", *args.cfg_options
            )
            for on in (False, True)
        )
        speed = graph_run["videos"] / graph_run["epoch_seconds"]
        seconds = [f"{run['epoch_seconds']:.2f}" for run in (eager_run, graph_run)]
        reference_speed = args.authors.get(baseline, {}).get("videos_per_second")
        rows.append(
            [config, *seconds, format_ratio(speed, reference_speed), f"{graph_run['gpu_bytes'] / 1e9:.2f}"]
        )
    return rows


SECTIONS: dict[str, Callable[[argparse.Namespace], Table]] = {
    "training": time_training,
    "replay": time_cuda_graphs,
    "commands": time_commands,
    "scaling": time_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all but replay)"
    )
    parser.add_argument("--data-root", type=Path)
    parser.add_argument("--authors", type=Path)
    parser.add_argument("--configs", nargs="+", default=[], help="the configs for training and replay")
    parser.add_argument("--cfg-options", nargs="+", default=[], help="their overrides, such as compile=True")
    parser.add_argument(
        "--cpu-time", action="store_true", help="measure CPU time on one thread, for a shared machine"
    )
    args = parser.parse_args()
    if not set(args.sections) <= SECTIONS.keys():
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    sections = args.sections or [name for name in SECTIONS if name != "replay"]
    args.authors = json.loads(args.authors.read_text()) if args.authors else {}
    if args.cpu_time:
        os.environ |= {CPU_TIME_VARIABLE: "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["AVVP_CACHE"] = str(Path(directory, "cache"))
        if args.data_root is None and {"training", "replay"} & set(sections):
            args.data_root = write_llp(Path(directory, "llp"))
        for section in sections:
            print(format_columns(SECTIONS[section](args)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
