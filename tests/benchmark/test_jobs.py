"""The worker processes of `avvp benchmark`."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.benchmark import jobs
from avvp_zoo.benchmark.scheduling import list_seeds
from avvp_zoo.cli import build_command_parser
from avvp_zoo.utils.locking import lock_directory

STATEFUL_LOSS_SOURCE = """
from itertools import count
from avvp_zoo import MODELS
from avvp_zoo.models import Loss

STEPS = count(1)

@MODELS.register_module()
class Growing(Loss):
    def forward(self, step):
        return next(STEPS) * step.prediction.video_prob.mean()
"""


@pytest.fixture
def started_workers(monkeypatch):
    workers, worker_class = [], jobs.ProcessWorker
    monkeypatch.setattr(jobs, "ProcessWorker", lambda *args: workers.append(1) or worker_class(*args))
    return workers


def load_weights(pattern):
    (path,) = Path().glob(f"{pattern}/best.pth")
    return torch.load(path)["state_dict"]


def test_reused_worker_matches_standalone_training(avvp, roots, started_workers):
    data_args = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS)
    avvp(
        "benchmark", "han_custom", "coleaf_custom", "--seeds", 2, "--jobs", 1, "--work-dir", "all", *data_args
    )
    assert len(started_workers) == 1
    avvp("train", "coleaf_custom", "--seed", 2, "--work-dir", "alone", *data_args)
    torch.testing.assert_close(load_weights("all/coleaf*/seed_2"), load_weights("alone"), atol=0, rtol=0)
    assert next(Path().glob("all/han*/seed_2/console.log")).read_text().count("Training ") == 1


def test_user_defined_module_state_is_reset_between_runs(avvp, roots, started_workers):
    Path("stateful.py").write_text(STATEFUL_LOSS_SOURCE)
    options = ("custom_imports.imports=stateful", "model.losses.growing.type=Growing")
    data_args = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS, *options)
    avvp("benchmark", "han_custom", "--seeds", 2, "--jobs", 1, "--work-dir", "all", *data_args)
    avvp("train", "han_custom", "--seed", 2, "--work-dir", "alone", *data_args)
    torch.testing.assert_close(load_weights("all/*/seed_2"), load_weights("alone"), atol=0, rtol=0)


def test_locked_run_is_deferred_and_awaited():
    locked_job, other_job = (jobs.Job(Path("config.py"), {}, run_dir=Path(name)) for name in ("run", "other"))
    with closing(jobs.JobPool([{}])) as pool:
        with lock_directory(locked_job.run_dir, "console"):
            locked_job.log_path.write_text("Epoch 1")
            pool.submit_jobs([locked_job, other_job])
            assert pool.wait_for_result()[0] == other_job
            Path("run/results.json").touch()
        job, result = pool.wait_for_result()
    assert (job, result.error_message) == (locked_job, None)
    assert locked_job.log_path.read_text() == "Epoch 1"


def test_benchmark_sigterm_stops_workers(roots):
    command = [sys.executable, "-m", "avvp_zoo", "benchmark", "han_custom", "--data-root", roots["Custom"]]
    with subprocess.Popen([*command, *QUICK_TRAINING_ARGS, "train_cfg.max_epochs=5000"]) as parent:
        while parent.poll() is None and not list(Path().rglob("best.pth")):
            time.sleep(0.05)
        workers = psutil.Process(parent.pid).children()
        parent.terminate()
    _, alive = psutil.wait_procs(workers, timeout=5)
    alive = [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in alive:
        worker.kill()
    assert workers
    assert not alive


@pytest.mark.parametrize(
    ("text", "expected"), [("3", [1, 2, 3]), ("7,", [7]), ("42,0,4-6,5", [0, 4, 5, 6, 42]), ("4-4", [4])]
)
def test_seeds_are_count_or_list(text, expected):
    assert list_seeds(build_command_parser("benchmark").parse_args(["--seeds", text, "x"]).seeds) == expected


def test_run_benchmark_passes_table_options_and_rejects_bad_arguments(roots):
    options = {"data_root": str(roots["Custom"]), "model.width": 8, "train_cfg.max_epochs": 1}
    run = avvp_zoo.train("han_custom", options | {"work_dir": "run"})
    result = avvp_zoo.run_benchmark(Path("run"), columns=["Ao"], names={"run": "HAN"})
    assert result.rows[0].scores == [run.results["test"]]
    assert result.format_table("csv").startswith("method,segment/Ao,event/Ao,")
    assert result.format_table() == (result.work_dir / "table.md").read_text()
    assert "| HAN |" in result.format_table()
    for arguments in ({"seeds": []}, {"seeds": [-1]}, {"executor": "slrum"}, {"decoder": "x"}, {"jobs": 0}):
        with pytest.raises(avvp_zoo.AVVPError):
            avvp_zoo.run_benchmark("han_custom", options, **arguments)
