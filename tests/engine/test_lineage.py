"""A result records all that produced it: its stages' inputs, its teachers' supervision and the code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from engine.test_stages import add_event_times, assert_same_weights, build_student_command
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo import MODELS
from avvp_zoo.cli import main
from avvp_zoo.config import load_settings
from avvp_zoo.engine import stage_runs
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.models.parsers import ModalityPairParser
from avvp_zoo.text.embedding import TextRequest
from avvp_zoo.text.tables import read_prompt_table, write_prompt_table


def read_protocol(work_dir):
    return json.loads(Path(work_dir, "results.json").read_text())["protocol"]


@pytest.fixture
def train(avvp, custom_root):
    def run_train(config, work_dir, *options, **expected):
        return avvp(
            "train",
            config,
            "--data-root",
            custom_root,
            "--work-dir",
            work_dir,
            *QUICK_TRAINING_ARGS,
            *options,
            **expected,
        )

    return run_train


@pytest.fixture
def text_space(monkeypatch):
    def embed(request):
        width = {"audio": 32, "visual": 48}[request.table_path.stem]
        return np.random.default_rng(0).standard_normal((len(request.prompts), width), np.float32)

    monkeypatch.setattr(TextRequest, "embed", embed)


def test_changed_prompts_invalidate_label_stage(train, custom_root):
    path = custom_root / "prompts/audio.npz"
    table = read_prompt_table(path)
    write_prompt_table(path, {text: -embedding for text, embedding in table.items()})
    train("uwav_student_custom", "runs/faulty")
    write_prompt_table(path, table)
    assert "is finished" not in train("uwav_student_custom", "runs/fixed").err
    train("uwav_student_custom", "fresh/run")
    assert_same_weights("runs/fixed", "fresh/run")


def test_stage_with_missing_files_runs_again(train, text_space):
    train("lsld_custom", "runs/whole")
    (labels,) = Path("runs/stages").glob("labels-*/seed_1")
    shutil.rmtree(labels / "audio")
    assert "has changed since its stage wrote it" in train("lsld_custom", "runs/again").err
    assert_same_weights("runs/whole", "runs/again")
    assert (labels.with_name("seed_1-changed-1") / "visual").is_dir()


def test_stage_recovers_from_kill_before_record(train, custom_root, text_space, monkeypatch):
    def interrupt_write(stage_dir, output):
        assert output.name == "best.pth"
        assert output.exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stage_runs, "_write_record", interrupt_write)
        command = ["train", "self_taught_custom", "--data-root", str(custom_root), "--work-dir", "runs/a"]
        assert main([*command, *QUICK_TRAINING_ARGS]) == 130
    train("self_taught_custom", "runs/a", "stages.labels.threshold=0.001")


def test_student_reports_teacher_supervision(avvp, custom_root):
    add_event_times(custom_root)
    out = avvp(*build_student_command(custom_root, "runs/student")).out
    assert read_protocol("runs/student")["timed_videos"] == 1
    assert "event times of 1 videos" in out
    assert "epoch chosen on validation" in out


@pytest.mark.parametrize(("config", "teacher"), [("ma_custom", "base"), ("jomold_custom", "estimator")])
def test_protocol_reports_teacher_selected_on_validation(train, config, teacher):
    train(config, "runs/a", f"stages.{teacher}.options={{'train_cfg.max_epochs': 1, 'model.width': 32}}")
    assert read_protocol("runs/a")["teacher_chosen_on_validation"]
    train("han_custom", "runs/b")
    assert not read_protocol("runs/b")["teacher_chosen_on_validation"]


def test_train_rejects_labels_from_teacher_trained_on_test_videos(avvp, custom_root, train, tmp_path):
    merged = shutil.copytree(custom_root, tmp_path / "merged")
    with (merged / "train.csv").open("a") as table:
        table.write((merged / "test.csv").read_text())
    for name in ("val.csv", "test.csv", "eval_audio.csv", "eval_visual.csv"):
        (merged / name).unlink()
    avvp(
        "train",
        "han_custom",
        "--data-root",
        merged,
        "--no-validate",
        "--work-dir",
        "teacher",
        *QUICK_TRAINING_ARGS,
    )
    avvp("label", "han_custom", "--data-root", merged, "--checkpoint", "teacher/best.pth", "--out", "labels")
    train("tencats_custom", "run", "dataset.pseudo_labels=labels", fails="trained on 7 of the 7 test videos")


def test_teacher_with_other_dataset_type_keeps_nested_stages(roots):
    options = {"data_root": str(roots["Demo"]), "stages.teacher.config": "jomold_custom"}
    plan = make_plan(load_settings(build_student_command(roots["Demo"], "")[1], options))
    teacher = plan.stages["teacher"].plan
    assert teacher.settings.dataset["type"] == "Demo"
    assert list(teacher.stages) == ["estimator", "noise"]


def test_nrep_loads_freezes_and_analyzes_both_branches(avvp, train, monkeypatch):
    train("nrep_custom", "runs/first")
    monkeypatch.setitem(MODELS.module_dict, "Pair", type("Pair", (ModalityPairParser,), {}))
    fine_tuning_options = ("load_from=runs/first/best.pth", "model.frozen=[encoder]", "model.type=Pair")
    assert "except that" not in train("nrep_custom", "runs/second", *fine_tuning_options).err
    first, second = (torch.load(f"runs/{name}/best.pth")["state_dict"] for name in ("first", "second"))
    unchanged = {key for key in first if torch.equal(first[key], second[key])}
    encoders = {key for key in first if ".encoder." in key}
    assert {key.partition(".")[0] for key in encoders} == {"branch", "visual_branch"}
    assert encoders <= unchanged < first.keys()
    assert "similarity.png" in avvp("analyze", "runs/first").out


FINGERPRINT_SCRIPT = """
import sys
from avvp_zoo.config import load_settings
from avvp_zoo.engine.plan import make_plan

def print_fingerprint():
    print(make_plan(load_settings("han_custom", {"data_root": sys.argv[1]})).fingerprint)

print_fingerprint()
for file, text in [("heads/pooling", "# A note"), ("fusion/gcma", "X = 1"), ("heads/pooling", "X = 1")]:
    with open(f"avvp_zoo/models/{file}.py", "a") as source:
        print(text, file=source)
    print_fingerprint()
"""


def test_fingerprint_tracks_only_used_built_in_modules(custom_root):
    package = Path(avvp_zoo.__file__).parent
    shutil.copytree(package, "avvp_zoo")
    shutil.copytree(avvp_zoo.config.CONFIG_DIR, "configs")
    command = [sys.executable, "-c", FINGERPRINT_SCRIPT, custom_root]
    first, commented, unused_module_edited, edited = subprocess.check_output(
        command, text=True, env=os.environ
    ).split()
    assert first == commented == unused_module_edited != edited
