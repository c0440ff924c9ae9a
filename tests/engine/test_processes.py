"""Distributed runs, and runs that are killed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, write_custom

TOOLS_DIR = Path(__file__).resolve().parents[2] / "tools"

ALL_METHODS_SCRIPT = """
import sys
import torch
import avvp_zoo
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from avvp_zoo.config import load_settings
import avvp_zoo.engine.runner.process

@HOOKS.register_module()
class SaveWeightsHook(Hook):
    def after_train(self, runner):
        torch.save(runner.parser.state_dict(), f"{runner.work_dir}/rank{runner.rank}.pt")

options = {"launcher": "pytorch", "model.width": 16, "train_cfg.max_epochs": 4}
options |= {"randomness.diff_rank_seed": True, "train_dataloader.batch_size": 9}
options |= {"custom_hooks": [{"type": "SaveWeightsHook"}]}
with avvp_zoo.engine.runner.process.join_process_group(load_settings("han_custom", options)):
    for method in sys.argv[3:]:
        root = sys.argv[2 if method == "fc2" else 1]
        # CoLeaF's losses change in epoch 4, and all others by epoch 2.
        schedule = {"train_cfg.max_epochs": 4 if method == "coleaf" else 2}
        avvp_zoo.train(f"{method}_custom", options | schedule | {"work_dir": method, "data_root": root})

    options["data_root"] = sys.argv[1]
    labels = {f"stages.{name}.labels": f"{sys.argv[1]}/pseudo_labels" for name in ("first_round", "refined")}
    avvp_zoo.train("evipls_custom", options | labels | {"work_dir": "evipls", "train_cfg.max_epochs": 1})

    options |= {"model.teacher.type": "MovingAverageTeacher", "model.teacher.decay": 0.7}
    options |= {"model.losses.teacher.type": "TeacherConsistencyLoss"}
    avvp_zoo.train("han_custom", options | {"work_dir": "teacher"})
    avvp_zoo.train("han_custom", options | {"work_dir": "resumed", "train_cfg.max_epochs": 2})
    avvp_zoo.train("han_custom", options | {"work_dir": "resumed", "resume": True})
"""


def run_command(command, environment):
    process = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def read_test_scores(work_dir):
    return json.loads(next(Path(work_dir).rglob("results.json")).read_text())["test"]


def test_distributed_training_keeps_ranks_identical(roots, environment):
    methods = ["han", "jomold", "cmpae", "coleaf", "valor", "temtg", "tencats", "recommended", "fc2"]
    Path("every.py").write_text(ALL_METHODS_SCRIPT)
    launcher = [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={environment['PORT']}",
    ]
    run_command([*launcher, "every.py", roots["Custom"], roots["raw"], *methods], environment)
    for method in [*methods, "evipls", "teacher"]:
        first, second = (torch.load(f"{method}/rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert second["teacher.steps"] == 8
    torch.testing.assert_close(second, torch.load("resumed/rank1.pt"), atol=0, rtol=0)


def test_distributed_scripts_match_single_process_scores(avvp, tmp_path, environment):
    # Three batches, so that the two ranks hold shards of unequal size.
    data = ("--data-root", write_custom(tmp_path / "data", test=270), *QUICK_TRAINING_ARGS)
    printed = run_command(
        [TOOLS_DIR / "dist_train.sh", "han_custom", 2, "--work-dir", "run", *data], environment
    )
    run_command(
        [TOOLS_DIR / "dist_test.sh", "han_custom", "run/best.pth", 2, "--work-dir", "two", *data], environment
    )
    avvp("test", "han_custom", "run/best.pth", "--work-dir", "one", *data)
    assert printed.count("Type@AV") == 1
    assert read_test_scores("run") == read_test_scores("two") == read_test_scores("one")


SLOW_STAGE_SCRIPT = """
import sys, time
import avvp_zoo
from avvp_zoo.engine.staging import Stage

@avvp_zoo.STAGES.register_module()
class SlowRatios(Stage):
    def run(self, inputs, folder, device):
        time.sleep(9)
        (folder / "ratios.tsv").write_text("class\\taudio\\tvisual\\n" + sys.argv[2])
        return folder / "ratios.tsv"

options = {"launcher": "pytorch", "env_cfg.dist_cfg.timeout": 6, "data_root": sys.argv[1], "work_dir": "run"}
options |= {"model.width": 16, "train_cfg.max_epochs": 1}
options |= {"stages.noise.type": "SlowRatios", "dataset.noise_ratios": "@noise"}
avvp_zoo.train("han_custom", options)
"""


def test_ranks_wait_for_stage_beyond_dist_timeout(roots, environment):
    Path("slow.py").write_text(SLOW_STAGE_SCRIPT)
    rows = "".join(f"{name}\t0\t0\n" for name in (roots["Custom"] / "classes.txt").read_text().splitlines())
    address = ["--master-addr=127.0.0.1", f"--master-port={environment['PORT']}"]
    run_command(["torchrun", "--nproc-per-node=2", *address, "slow.py", roots["Custom"], rows], environment)
    assert Path("run/results.json").exists()


def test_slurm_launcher_joins_two_processes(roots, environment, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1\n")
    (tmp_path / "scontrol").chmod(0o755)
    environment |= {
        "PATH": f"{tmp_path}{os.pathsep}{environment['PATH']}",
        "SLURM_NTASKS": "2",
        "SLURM_NODELIST": "local",
    }
    command = [
        sys.executable,
        TOOLS_DIR / "train.py",
        "han_custom",
        "--data-root",
        roots["Custom"],
        "--launcher",
        "slurm",
        *QUICK_TRAINING_ARGS,
    ]
    tasks = [
        subprocess.Popen(
            command,
            env=environment | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert ["Type@AV" in task.communicate(timeout=120)[0] for task in tasks] == [True, False]
    assert "processes: 2" in "".join(log.read_text() for log in Path("work_dirs").rglob("*.log"))


# Importing torch takes longer than a small run, so each run is forked from a process that has imported it.
KILL_AND_RESUME_SCRIPT = """
import os, random, shutil, signal, sys, time
import avvp_zoo.engine.training, torch._dynamo
from avvp_zoo.cli import main
from avvp_zoo.checkpoints.format import Checkpoint
from pathlib import Path

def run_child(work_dir, kill_after=None):
    start_time = time.monotonic()
    if not (pid := os.fork()):
        os._exit(main([*sys.argv[2:], "--work-dir", work_dir, "--resume"]))
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL if kill_after is not None else 0), status
    return time.monotonic() - start_time, status

os.environ["AVVP_CACHE"] = "cache"
seconds, _ = run_child("whole")
shutil.rmtree("cache")
rng, latest, kills = random.Random(0), 0, 0
while kills < 20:
    if sys.argv[1] == "packing":
        shutil.rmtree("killed", ignore_errors=True)
        for path in Path("data/features").glob("*/*_000.npy"):
            path.touch()
    _, status = run_child("killed", rng.uniform(0.05, 0.45) * seconds)
    kills += status != 0
    epochs = [Checkpoint.load(path).meta["epoch"] for path in Path("killed").glob("*.pth")]
    assert sys.argv[1] == "packing" or max(epochs, default=0) >= latest
    latest = max(epochs, default=0)
    if status == 0 or Path("killed/results.json").exists():
        assert Path("killed/results.json").read_text() == Path("whole/results.json").read_text()
        shutil.rmtree("killed")
        latest = 0
run_child("killed")
"""


@pytest.mark.parametrize(("phase", "video_count", "max_epochs"), [("training", 24, 8), ("packing", 700, 1)])
def test_resume_after_twenty_kills_matches_uninterrupted_run(
    tmp_path, environment, phase, video_count, max_epochs
):
    root = write_custom(tmp_path / "data", train=video_count)
    options = (*QUICK_TRAINING_ARGS, f"train_cfg.max_epochs={max_epochs}", "train_dataloader.batch_size=128")
    run_command(
        [
            sys.executable,
            "-c",
            KILL_AND_RESUME_SCRIPT,
            phase,
            "train",
            "han_custom",
            "--data-root",
            root,
            *options,
        ],
        environment,
    )
    uninterrupted, killed = (
        torch.load(f"{work_dir}/epoch_{max_epochs}.pth")["state_dict"] for work_dir in ("whole", "killed")
    )
    torch.testing.assert_close(uninterrupted, killed, atol=0, rtol=0)
    assert read_test_scores("whole") == read_test_scores("killed")
    assert not list(tmp_path.rglob("*.partial"))
