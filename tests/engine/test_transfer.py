"""Fine-tuning, frozen modules, and datasets with other classes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.text.tables import read_prompt_table, write_prompt_table

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ZERO_LR = "optim_wrapper.optimizer.lr=0.0"


@pytest.fixture
def other_root(custom_root):
    """The same videos, with the classes reversed and Bell renamed to Chime."""
    root = shutil.copytree(custom_root, custom_root.with_name("other"), ignore=lambda *_: ["pseudo_labels"])
    for path in [*root.glob("*.csv"), root / "classes.txt"]:
        path.write_text(path.read_text().replace("Bell", "Chime"))
    (root / "classes.txt").write_text("\n".join((root / "classes.txt").read_text().split()[::-1]))
    for path in root.glob("prompts/*.npz"):
        write_prompt_table(
            path, {re.sub("bell", "chime", key): row for key, row in read_prompt_table(path).items()}
        )
    return root


@pytest.fixture
def train(avvp, custom_root):
    def run_training(config, work_dir, *options, root=custom_root, **expected):
        return avvp(
            "train",
            config,
            "--data-root",
            root,
            "--work-dir",
            work_dir,
            *QUICK_TRAINING_ARGS,
            *options,
            **expected,
        ).err

    return run_training


def load_weights(work_dir):
    return torch.load(f"{work_dir}/best.pth")["state_dict"]


def test_load_from_matches_classes_by_name(train, other_root):
    train("coleaf_custom", "first")
    stderr = train(
        "coleaf_custom", "second", "load_from=first/best.pth", ZERO_LR, "--seed", 7, root=other_root
    )
    assert "lacks the class(es) Chime" in stderr
    assert "do not fit" not in stderr
    first, second = (Predictions.load(f"{work_dir}/test.npz") for work_dir in ("first", "second"))
    shared = ["Car", "Cat", "Dog", "Guitar", "Speech"]
    for key in ("segment_prob", "modality_prob"):
        np.testing.assert_allclose(
            getattr(second.select_classes(shared), key), getattr(first.select_classes(shared), key), atol=1e-5
        )
    tokens = "reference.attention.tokens.0"
    assert torch.equal(load_weights("second")[tokens][0, :5], load_weights("first")[tokens][0, 1:].flip(0))


def test_load_from_adds_module_while_others_are_frozen(train):
    train("han_custom", "first")
    added = (
        "model.temporal.type=MultiHopGAT",
        "model.frozen=[encoder,attention]",
        "load_from=first/best.pth",
    )
    assert "temporal (MultiHopGAT) is new" in train("han_custom", "second", *added)
    first, second = load_weights("first"), load_weights("second")
    assert {key.split(".")[1] for key in first if not torch.equal(first[key], second[key])} == {"head"}
    assert not avvp_zoo.load_model("second/best.pth").train().branch.attention.training

    moved = "model.temporal=[{'type': 'CATS'}, {'type': 'MultiHopGAT'}]"
    assert "the checkpoint's head (MMILHead) is not used" in train(
        "han_custom", "third", moved, "model.head.type=ATPHead", "load_from=second/best.pth", ZERO_LR
    )
    assert torch.equal(
        load_weights("third")["branch.temporal.1.convs.0.bias"], second["branch.temporal.convs.0.bias"]
    )


def test_load_from_rejects_incompatible_checkpoint(train):
    train("han_custom", "first")
    load_from = "load_from=first/best.pth"
    train("han_custom", "a", load_from, "model.width=16", fails="No weight of first/best.pth fits")
    train(
        "han_custom",
        "b",
        load_from,
        "model.temporal.type=CATS",
        "model.frozen=[temporal]",
        fails="is frozen, but",
    )
    train(
        "han_custom", "c", load_from, "model.frozen=[encoder,attention,head]", fails="Every weight is frozen"
    )


def test_load_from_skips_encoder_of_other_features(train, other_root):
    train("han_custom", "first")
    for path in other_root.glob("features/audio/*"):
        np.save(path, 50 * np.load(path))
    assert "encoder (LinearEncoder) was trained on other features" in train(
        "han_custom", "second", "load_from=first/best.pth", root=other_root
    )


def test_cross_dataset_evaluation_scores_shared_classes(avvp, train, custom_root, other_root):
    train("han_custom", "run", "train_cfg.max_epochs=4", "optim_wrapper.optimizer.lr=0.01")
    assert (
        "over the 5 of 6 classes"
        in avvp("test", "run/best.pth", "--data-root", other_root, "--work-dir", "t", "--dump", "d.npz").out
    )
    scores = json.loads(next(Path("t").glob("*/results.json")).read_text())["test"]
    score = ("score", "d.npz", "--dataset", "custom", "--data-root", other_root, "--json")
    assert json.loads(avvp(*score, "--shared-classes").out) == scores

    # The same as if the class had never been annotated or predicted.
    for path in [*custom_root.glob("*.csv"), custom_root / "classes.txt"]:
        text = re.sub(r"^(.*\t\d+\t)?Bell\n", "", path.read_text(), flags=re.MULTILINE)
        path.write_text(re.sub("Bell,?", "", text))
    reduced = Predictions.load("run/test.npz").select_classes(["Car", "Cat", "Dog", "Guitar", "Speech"])
    assert avvp_zoo.score(reduced, "custom", custom_root) == pytest.approx(scores)
    assert scores["mean"] > 30


def test_open_vocabulary_model_runs_on_other_classes(avvp, train, other_root):
    train(EXAMPLES / "text_head_demo.py", "run", "dataset.type=Custom")
    command = ("test", "run/best.pth", "--data-root", other_root, "--dump", "d.npz")
    assert "classes that the model has" not in avvp(*command).out
    renamed, original = Predictions.load("d.npz"), Predictions.load("run/test.npz")
    assert "Chime" in renamed.classes
    np.testing.assert_allclose(renamed.segment_prob[..., ::-1], original.segment_prob, atol=1e-5)

    table = other_root / "prompts/audio.npz"
    write_prompt_table(table, {key: row[::-1] for key, row in read_prompt_table(table).items()})
    avvp(*command, fails="not from the text encoder")
