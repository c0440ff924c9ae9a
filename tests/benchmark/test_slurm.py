"""The Slurm executor. The tests that submit need the cluster that `.ci/slurm start` runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from submitit.core.utils import JobPaths
from tiny_data import QUICK_TRAINING_ARGS

from avvp_zoo.benchmark.jobs import Job
from avvp_zoo.benchmark.slurm import executor, submission
from avvp_zoo.benchmark.slurm.options import build_submitit_parameters
from avvp_zoo.benchmark.slurm.submission import run_slurm_command
from avvp_zoo.errors import AVVPError

# It imports only submitit, so these jobs wait and do not compute.
WAITING_TASK_SOURCE = """
import json, os, time
from pathlib import Path
from submitit.helpers import Checkpointable

class WaitingTask(Checkpointable):
    def __init__(self, job, result_path):
        self.run_dir, self.result_path = job.run_dir, result_path

    def __call__(self):
        self.run_dir.mkdir(exist_ok=True)
        with (self.run_dir / "starts.txt").open("a") as file:
            print(os.environ["SLURM_JOB_ID"], file=file)
        while not Path("release").exists():
            time.sleep(0.1)
        (self.run_dir / "results.json").touch()
        partial_path = self.result_path.with_suffix(".partial")
        partial_path.write_text(json.dumps({"format_version": 1, "error_message": None, "warnings": []}))
        partial_path.rename(self.result_path)
"""

# On its first start, a Slurm job blocks in epoch 2.
BLOCKING_HOOK_SOURCE = """
import os, time
from pathlib import Path
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module(force=True)
class BlockingHook(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1 and "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            runner.writer.wait()
            Path("blocked.partial").write_text(os.environ["SLURM_JOB_ID"])
            Path("blocked.partial").rename("blocked")
            time.sleep(280)
"""


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, run_slurm_command("squeue", "--states=all")
        time.sleep(0.2)


def read_starts(run_dir):
    path = Path(run_dir, "starts.txt")
    return path.read_text().split() if path.exists() else []


def create_jobs(*names):
    return [Job(Path("config.py"), {}, run_dir=Path(name)) for name in names]


def create_executor(**options):
    return executor.SlurmExecutor(Path("it's a work dir"), options, None, "cpu")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    if not (config_path := os.environ.get("AVVP_TEST_SLURM_CONF")):
        pytest.skip("needs AVVP_TEST_SLURM_CONF, which is the output of `.ci/slurm start`")
    monkeypatch.setenv("SLURM_CONF", config_path)
    monkeypatch.setattr(executor, "_QUEUE_POLL_SECONDS", 1)
    yield
    for directory in tmp_path.rglob("avvp-*"):
        run_slurm_command("scancel", f"--name={directory.name}")


@pytest.fixture
def waiting_tasks(cluster, monkeypatch, tmp_path):
    Path("waiting_task.py").write_text(WAITING_TASK_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(submission, "SlurmTask", __import__("waiting_task").WaitingTask)
    yield
    del sys.modules["waiting_task"]


def test_benchmark_survives_killed_submitter_and_timeout(avvp, cluster, roots, environment):
    Path("blocking_hook.py").write_text(BLOCKING_HOOK_SOURCE)
    shutil.copytree(roots["Custom"], "data")
    arguments = ["han_custom", "--seeds", "7,", "--data-root", "data", "--import", "blocking_hook.py"]
    arguments += [*QUICK_TRAINING_ARGS, "train_cfg.max_epochs=3"]
    slurm_arguments = [*arguments, "custom_hooks=[{'type': 'BlockingHook'}]", "--executor", "slurm"]
    command = [sys.executable, "-m", "avvp_zoo", "benchmark", *slurm_arguments]
    with subprocess.Popen(command, env=environment | {"SLURM_CONF": os.environ["SLURM_CONF"]}) as submitter:
        wait_until(lambda: Path("blocked").exists() or submitter.poll() is not None)
        submitter.kill()
    assert submitter.returncode == -signal.SIGKILL
    run_slurm_command("scancel", "--signal=USR2", Path("blocked").read_text())  # as before the time limit
    slurm_table = avvp("benchmark", *slurm_arguments).out

    assert len(list(Path().glob("work_dirs/benchmark/slurm/avvp-*"))) == 1
    (run_dir,) = Path().glob("work_dirs/benchmark/han_custom-*/seed_7")
    log = (run_dir / "console.log").read_text()
    assert (log.count("Epoch  1/3"), log.count("after epoch 1, with its seed 7")) == (1, 1)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the job
    try:
        avvp("train", "han_custom", "--seed", 7, "--work-dir", "han_custom", *arguments[3:5], *arguments[7:])
    finally:
        torch.set_num_threads(thread_count)
    actual, expected = (torch.load(f"{path}/epoch_3.pth")["state_dict"] for path in (run_dir, "han_custom"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert slurm_table == avvp("benchmark", "han_custom", "--work-dir", "local").out


def test_array_is_reattached_and_requeued_after_preemption(waiting_tasks, caplog):
    jobs = create_jobs("first", "second")
    with closing(create_executor()) as interrupted_executor:
        interrupted_executor.submit_jobs(jobs)
    (array_id,) = caplog.text.partition("scancel ")[2].split()
    wait_until(lambda: read_starts("first") and read_starts("second"))
    with closing(create_executor()) as slurm_executor:
        slurm_executor.submit_jobs(jobs)
        run_slurm_command("sbatch", "--wait", "--partition=urgent", "--cpus-per-task=2", "--wrap=true")
        Path("release").touch()
        results = [slurm_executor.wait_for_result() for _ in jobs]
    assert {(job.run_dir.name, result.error_message) for job, result in results} == {
        ("first", None),
        ("second", None),
    }
    for name in ("first", "second"):
        first_job_id, second_job_id = read_starts(name)
        assert first_job_id == second_job_id
    assert array_id in read_starts("first") + read_starts("second")


def test_incomplete_submission_is_replaced_and_cancelled_job_is_reported(waiting_tasks, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    jobs = create_jobs("first", "second")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JobPaths, "move_temporary_file", interrupt)  # submitit's first step after `sbatch`
        create_executor().submit_jobs(jobs)
    slurm_executor = create_executor()
    slurm_executor.submit_jobs(jobs)
    wait_until(lambda: read_starts("first") and read_starts("second"))
    job_names = [path.name for path in Path().rglob("avvp-*")]
    assert len(run_slurm_command("squeue", "--noheader", f"--name={','.join(job_names)}").splitlines()) == 2

    run_slurm_command("scancel", *read_starts("first")[:1], "--signal=KILL")
    job, result = slurm_executor.wait_for_result()
    assert job == jobs[0]
    assert "without a result. (Slurm job " in result.error_message
    assert Path(result.error_message.rpartition(", log ")[2].removesuffix(")")).is_file()
    Path("release").touch()
    job, result = slurm_executor.wait_for_result()
    assert (job, result.error_message, len(read_starts("second"))) == (jobs[1], None, 1)
    with pytest.raises(AVVPError, match=r"(?s)Slurm rejected.*invalid partition"):
        create_executor(partition="missing").submit_jobs(create_jobs("third"))


def test_job_stopped_without_requeue_is_resubmitted_up_to_limit(monkeypatch):
    def query_queue(job_names):
        return {(name, 0): submission.QueueEntry("1", "PREEMPTED") for name in job_names}

    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(submission.Submission, "submit_jobs", lambda *args: ["1"])
    monkeypatch.setattr(executor, "query_queue", query_queue)
    monkeypatch.setattr(executor, "_QUEUE_POLL_SECONDS", 0)
    monkeypatch.setattr(executor, "_FILE_POLL_SECONDS", 0)
    slurm_executor = create_executor(max_num_timeout=2)
    slurm_executor.submit_jobs(create_jobs("run"))
    assert "ended as PREEMPTED" in slurm_executor.wait_for_result()[1].error_message
    records = [json.loads(path.read_text()) for path in Path().rglob("submission.json")]
    assert records == [{"format_version": 1, "runs": [str(Path("run").resolve())]}] * 3


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("2:30", 3), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470)]
)
def test_time_accepts_sbatch_formats(text, minutes):
    assert build_submitit_parameters({"time": text})["time"] == minutes


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("partiton=gpu", "Did you mean 'partition'?"),
        ("reservation=x", "sbatch.NAME=VALUE"),
        ("timeout_min=5", "Use time"),
        ("sbatch.job-name=x", "finds its jobs by their name"),
        ("time=soon", "must be in minutes"),
        ("time=1", "would never train"),
        ("cpus_per_task=many", "must be an integer >= 1"),
        ("comment=a\nb", "on one line"),
        ("gpus-per-node=1", "needs sbatch, which is not on PATH"),
    ],
)
def test_invalid_slurm_setup_is_rejected(avvp, monkeypatch, option, expected):
    monkeypatch.setenv("PATH", "")
    avvp("benchmark", "han_demo", "--executor", "slurm", "--slurm", option, fails=expected)
    avvp("benchmark", "han_demo", "--slurm", option, fails="Add --executor slurm")
    assert not Path("work_dirs").exists()
