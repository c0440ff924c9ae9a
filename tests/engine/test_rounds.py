"""EviPLS's rounds in one command, and its modules on other shapes than LLP's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from engine.test_staged_methods import text_space  # noqa: F401
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.checking.host import build_host_batch, build_host_spec
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.engine.plan import make_plan
from avvp_zoo.models.building import build_model
from avvp_zoo.stages.refine import refine_labels


def find_stage_dir(stage):
    (stage_dir,) = Path("runs/stages").glob(f"{stage}-*/seed_*/")
    return stage_dir


@pytest.fixture
def train(avvp, roots, text_space):  # noqa: F811
    def run_train(work_dir, *options, **outcome):
        path_arguments = ("--data-root", roots["Custom"], "--work-dir", work_dir)
        return avvp("train", "evipls_custom", *path_arguments, *QUICK_TRAINING_ARGS, *options, **outcome)

    return run_train


def test_second_round_continues_from_first_with_refined_labels(train, roots):
    assert "except that" not in train("runs/a", "model.losses.contrast=None").err
    first, second = (
        Checkpoint.load(find_stage_dir("first_round") / "best.pth"),
        Checkpoint.load("runs/a/best.pth"),
    )
    assert first.config["model"] == second.config["model"]
    assert not first.config["model"]["losses"]["contrast"]
    learning_rates = [
        checkpoint.parse_settings().optim_wrapper.optimizer["lr"] for checkpoint in (first, second)
    ]
    assert learning_rates[0] == 2 * learning_rates[1]
    assert not (find_stage_dir("first_round") / "test.npz").exists()
    assert second.spec.lineage.validation_chose == {"thresholds", "epoch"}

    model = first.build()
    for video in avvp_zoo.open_split(avvp_zoo.open_dataset("custom", roots["Custom"])):
        evidence = model(video.audio, video.visual).extras["segment_evidence"][:, 0].detach().numpy()
        for modality, modality_evidence in zip(("audio", "visual"), evidence):
            before, after = (
                np.load(find_stage_dir(stage) / modality / f"{video.name}.npy")
                for stage in ("labels", "refined")
            )
            assert set(np.unique(before)) <= {0, 1}
            assert not np.array_equal(before, after)
            np.testing.assert_allclose(after, refine_labels(before, modality_evidence, 0.3), atol=1e-5)

    manual_options = (f"load_from={first.path}", f"dataset.pseudo_labels={find_stage_dir('refined')}")
    assert "Stage" not in train("by hand", "model.losses.contrast=None", *manual_options).err
    torch.testing.assert_close(
        Checkpoint.load("by hand/best.pth").state_dict, second.state_dict, atol=0, rtol=0
    )


def test_refine_label_accepts_one_modality_and_hashes_label_content(train, roots):
    labels = shutil.copytree(roots["Custom"] / "pseudo_labels", "mine")
    shutil.rmtree("mine/audio")
    options = {f"stages.{name}.labels": "mine" for name in ("first_round", "refined")}
    train("runs/a", *(f"{key}={value}" for key, value in options.items()))
    assert [path.name for path in find_stage_dir("refined").glob("*/")] == ["visual"]
    assert not json.loads(Path("runs/a/results.json").read_text())["protocol"]["labels_tuned_on_validation"]

    standalone_options = {
        "stages.refined.checkpoint": str(find_stage_dir("first_round") / "best.pth"),
        "load_from": None,
    }
    settings = load_settings(
        "evipls_custom", {**options, **standalone_options, "data_root": str(roots["Custom"])}
    )
    before = make_plan(settings).stages["refined"].fingerprint
    path = Path(labels, "visual/train_000.npy")
    np.save(path, np.load(path) * 0.5)
    assert make_plan(settings).stages["refined"].fingerprint != before


def test_evipls_llp_uses_unav100_teacher(roots):
    size_options = {"train_cfg.max_epochs": 1, "model.width": 32}
    teacher = {**size_options, "model.attention.layers": 1, "data_root": str(roots["UnAV100"])}
    options = {
        **size_options,
        "data_root": str(roots["LLP"]),
        "work_dir": "runs/a",
        "stages.teacher.options": teacher,
    }
    protocol = avvp_zoo.train("evipls_llp", options).results["protocol"]
    assert protocol["labels_tuned_on_validation"]
    assert protocol["timed_videos"] == 4
    assert len(list(find_stage_dir("refined").glob("*/*.npy"))) == 16


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (f"model={load_settings('valor_custom').model | {'_delete_': True}}", "with CrossEvidenceHead"),
        ("stages.first_round.rate_factor=twice", "must be a positive number"),
        ("stages.refined.blend=30", "from 0 to 1"),
        ("stages.refined.labels=nowhere", "nowhere/audio/ is missing"),
    ],
    ids=["no evidence", "rate", "blend", "labels"],
)
def test_invalid_option_fails_before_any_round_trains(train, option, message):
    train("runs/a", option, fails=message)
    assert not Path("runs/stages").exists()


def test_swap_loss_truncates_to_shorter_video():
    spec = build_host_spec({})
    model = build_model(load_settings("evipls_custom", {"model.width": 16}).model, spec).eval()
    batch = build_host_batch(spec, [9, 4], 9)
    truncated_batch = replace(batch, mask=batch.mask & batch.mask.flip(0))
    full_loss, truncated_loss = (
        model(variant, mode="loss")["loss_visual_branch_swap"] for variant in (batch, truncated_batch)
    )
    torch.testing.assert_close(full_loss, truncated_loss)
    assert model(build_host_batch(spec, [5], 5), mode="loss")["loss_swap"].isfinite()  # It swaps with itself.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swap_pass_inherits_autocast_dtype(dtype):
    spec, output_dtypes = build_host_spec({}), []
    model = build_model(load_settings("evipls_custom", {"model.width": 16}).model, spec)
    model.branch.head.presence.register_forward_hook(lambda *call: output_dtypes.append(call[-1].dtype))
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        model(build_host_batch(spec, [5, 3], 5), mode="loss")
    assert output_dtypes == [dtype, dtype]
