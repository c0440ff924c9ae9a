"""`avvp tune`. Its jobs run in this process; tests/benchmark covers the executors."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import avvp_zoo
from avvp_zoo.benchmark import jobs
from avvp_zoo.config import load_settings
from avvp_zoo.errors import AVVPError
from avvp_zoo.tuning import algorithms, running
from avvp_zoo.tuning.pruning_hook import PruningHook
from avvp_zoo.tuning.scheduling import TrialScheduler
from avvp_zoo.tuning.space import Choices, Interval, parse_space
from avvp_zoo.tuning.study import Trial
from avvp_zoo.tuning.trial_job import PruningRule, TrialJob

LR = "optim_wrapper.optimizer.lr"
OPTIONS = {
    "data_root": "data",
    "model.width": 8,
    "train_cfg.max_epochs": 1,
    "train_dataloader.batch_size": 64,
}


class InProcessExecutor:
    parallelism = 1

    def __init__(self):
        self.queue, self.trained_names = [], []

    def execute_job(self, job):
        try:
            return jobs._execute_job(job, None)
        except AVVPError as error:
            return jobs.JobResult(f"error: {error}")

    def plan_jobs(self, planning_jobs):
        return [self.execute_job(job) for job in planning_jobs]

    def submit_jobs(self, training_jobs):
        self.queue += training_jobs

    def wait_for_result(self):
        job = self.queue.pop(0)
        self.trained_names.append(job.run_dir.name)
        return job, self.execute_job(job)

    def close(self):
        self.queue.clear()


class SimulatedExecutor(InProcessExecutor):
    """Writes a history that peaks at x=0.3, and ends the job at `queue_index` first."""

    def __init__(self, parallelism, queue_index, job_limit=None):
        super().__init__()
        self.parallelism, self.queue_index, self.job_limit = parallelism, queue_index, job_limit

    def execute_job(self, job):
        history = []
        while job.run_dir and len(history) < 4 and not job.pruning_rule.should_prune(history, 4):
            history.append({"epoch": len(history) + 1, "selection_score": -abs(job.options["x"] - 0.3)})
        if history:
            jobs.RunDirectory(job.run_dir).write_history(history)
        return jobs.JobResult(None, "fingerprint")

    def wait_for_result(self):
        assert len(self.queue) <= self.parallelism
        if len(self.trained_names) == self.job_limit:
            raise KeyboardInterrupt
        self.queue.insert(0, self.queue.pop(self.queue_index))
        return super().wait_for_result()


def simulate_search(name, executor, trial_count, seed=1):
    job = TrialJob(Path("config.py"), {"randomness.seed": seed})
    scheduler = TrialScheduler(job, {"x": Interval(0.0, 1.0, False)}, None, lambda _: 4, Path(name), executor)
    return scheduler.run_trials(trial_count)


@pytest.fixture
def executor(monkeypatch, roots):
    shutil.copytree(roots["Custom"], "data")
    instance = InProcessExecutor()
    monkeypatch.setattr(running, "create_executor", lambda *args: instance)
    return instance


@pytest.fixture
def skip_plot(monkeypatch):
    monkeypatch.setattr(running, "draw_trials", lambda *args: None)


def test_search_is_independent_of_job_order_and_interruptions():
    expected = simulate_search("uninterrupted", SimulatedExecutor(3, 0), 20)
    assert {trial.state for trial in expected} == {"complete", "pruned"}
    assert all((trial.epochs == 4) == (trial.state == "complete") for trial in expected)
    with pytest.raises(KeyboardInterrupt):
        simulate_search("resumed", SimulatedExecutor(3, -1, job_limit=9), 16)
    simulate_search("resumed", SimulatedExecutor(3, -1), 16)
    executor = SimulatedExecutor(3, -1)
    assert simulate_search("resumed", executor, 20) == expected
    assert len(executor.trained_names) == 4
    assert simulate_search("other", SimulatedExecutor(3, 0), 1, seed=2)[0].params != expected[0].params


def test_sampler_avoids_repeats_and_uses_scores():
    space = {"a": Choices([None, {"type": "A"}, [1, 2]]), "b": Interval(1, 4, False)}
    trials = []
    for index in range(12):
        params = algorithms.sample_params(space, trials, index, 1)
        trials.append(Trial(index + 1, params, index, "complete", params["b"]))
    assert len({json.dumps(trial.params) for trial in trials}) == 12

    space = {"x": Interval(0.0, 1.0, False)}
    trials = [Trial(index + 1, {"x": index / 30}, 0, "complete", -abs(index - 6)) for index in range(30)]
    assert all(abs(algorithms.sample_params(space, trials, 30, seed)["x"] - 0.2) < 0.2 for seed in range(5))


def test_pruning_needs_min_epochs_and_spares_last_epoch():
    rule = PruningRule([[[epoch, 50.0] for epoch in range(1, 9)]] * 5)
    history = [{"epoch": epoch, "selection_score": 40.0} for epoch in range(1, 9)]
    assert [rule.should_prune(history[:count], 8) for count in (0, 1, 2, 7, 8)] == [0, 0, 1, 1, 0]
    assert not replace(rule, min_epochs=3).should_prune(history[:2], 8)
    assert not rule.should_prune([{"epoch": 1, "selection_score": 60.0}, history[1]], 8)


def test_pruned_run_stays_stopped_when_resumed(executor):
    options = OPTIONS | {"train_cfg.max_epochs": 3, "work_dir": "run", "resume": True}
    for _ in range(2):
        run = avvp_zoo.train("han_custom", options, [PruningHook(lambda history, _: len(history) == 1)])
        assert len(run.read_history()) == 1


def test_tune_survives_divergence_and_writes_portable_config(avvp, executor, monkeypatch, tmp_path):
    Path("tuning_plugins").mkdir()
    Path("tuning_plugins/extra.py").touch()
    Path("tuning_plugin.py").touch()
    Path("data").rename("custom")
    Path("data").mkdir()
    Path("custom").rename("data/custom")  # the default data root
    options = [f"{key}={value}" for key, value in OPTIONS.items() if key != "data_root"]
    monkeypatch.setattr("sys.path", list(sys.path))
    result = avvp(
        "tune", "han_custom", "--space", f"{LR}=0.001,0.02,1e30", "--work-dir", "search", "--cfg-options",
        *options, "train_cfg.max_epochs=2", "--import", "tuning_plugin", "--import", "tuning_plugins.extra",
    )  # fmt: skip
    assert "has only 3 points" in result.err
    assert "NaN" in result.err
    assert [line.split()[-2] for line in result.out.splitlines()[2:5]] == ["complete", "complete", "failed"]
    assert Path("search/trials.png").stat().st_size and not list(Path().rglob("test.npz"))
    assert [json.loads(path.read_text())["test"] for path in Path().rglob("results.json")] == [None, None]

    best_trial = max(
        json.loads(Path("search/study.json").read_text())["trials"], key=lambda t: t["score"] or 0
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run = avvp_zoo.train("../search/best_config.py")
    assert run.results["val"]["mean"] == best_trial["score"]
    assert run.results["test"]
    trial_dir = tmp_path / f"search/trial_{best_trial['number']}"
    actual, expected = (torch.load(path / "best.pth")["state_dict"] for path in (run.folder, trial_dir))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    imports = load_settings("../search/best_config.py").custom_imports.imports
    assert imports == [str(tmp_path / "tuning_plugin.py"), "tuning_plugins.extra"]


def test_trials_share_stages(executor, skip_plot):
    stage = {
        "type": "Train",
        "config": "han_custom",
        "options": {"model.width": 8, "train_cfg.max_epochs": 1},
    }
    options = OPTIONS | {"stages.teacher": stage, "load_from": "@teacher"}
    result = avvp_zoo.run_tuning("han_custom", {"optim_wrapper.clip_grad.max_norm": "1.0:5.0"}, 2, options)
    assert [trial.state for trial in result.trials] == ["complete"] * 2
    assert len(list(result.work_dir.glob("stages/*/seed_*/best.pth"))) == 1


def test_changed_search_is_not_mixed(executor, skip_plot, monkeypatch):
    def run_tuning(spec="log:1e-3:1e-2", options=OPTIONS, **arguments):
        return avvp_zoo.run_tuning("han_custom", {LR: spec}, options=options, **{"trials": 1} | arguments)

    def remove_training_video():
        lines = Path("data/train.csv").read_text().splitlines()
        Path("data/train.csv").write_text("\n".join(lines[:-1]))

    assert run_tuning() == run_tuning()
    assert executor.trained_names == ["trial_1"]
    with pytest.raises(AVVPError, match="different --space"):
        run_tuning("log:1e-3:1e-1")
    with pytest.raises(AVVPError, match="different --seed"):
        run_tuning(seed=2)
    with pytest.raises(AVVPError, match="different config, data or code"):
        run_tuning(options=OPTIONS | {"model.width": 16})
    submit_jobs = executor.submit_jobs
    monkeypatch.setattr(
        executor, "submit_jobs", lambda new_jobs: remove_training_video() or submit_jobs(new_jobs)
    )
    with pytest.raises(AVVPError, match="changed during the search"):
        run_tuning(trials=2)
    with pytest.raises(AVVPError, match="different config, data or code"):
        run_tuning(trials=2)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("train_cfg.max_epoch=1,2", "Did you mean 'max_epochs'?"),
        ("model.attention.dropot=0:0.5", "Did you mean 'dropout'?"),
        ("optim_wrapper.optimizer.weight_decy=0:0.5", "Did you mean 'weight_decay'?"),
        (f"{LR}=log:0:1", "0 < LOW < HIGH"),
        (f"{LR}=0.1", "two or more values"),
        (f"{LR}=0.1,0.1", "distinct values"),
        ("randomness.seed=1:9", "--seed"),
        ("selection_metric=mean,segment/A", "what the validation score measures"),
        ("log_interval=1:9", "no hyperparameter"),
    ],
)
def test_invalid_space_is_rejected_before_training(avvp, executor, spec, expected):
    avvp("tune", "han_custom", "--data-root", "data", "--space", spec, fails=expected)
    assert not executor.trained_names


def test_integer_bounds_give_floats_where_config_has_float():
    space = parse_space(
        {"model.attention.dropout": "0:1", "model.width": "8:16"}, load_settings("han_custom")
    )
    assert [type(interval.low) for interval in space.values()] == [float, int]
