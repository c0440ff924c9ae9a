"""The moving-average teacher. The tests of CUDA graphs and of distributed runs also cover it."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo import MODELS, AVVPError
from avvp_zoo.checking.host import build_host_batch, build_host_config, build_host_spec
from avvp_zoo.config import load_settings
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.models import Loss
from avvp_zoo.models.building import build_model
from avvp_zoo.structures import Clock

EXAMPLES_DIR = Path(__file__).resolve().parents[2] / "examples"
SPEC = build_host_spec({})
BATCH = build_host_batch(SPEC, [6, 3], 6)


@MODELS.register_module(force=True)
class TeacherProbeLoss(Loss):
    needs_teacher = True

    def forward(self, step):
        self.teacher_prediction = step.teacher
        return step.prediction.video_prob.mean()


def build_model_with_teacher(config="han_custom", group="losses", options=None, **teacher):
    teacher_options = {
        "model.width": 16,
        "model.teacher": {"type": "MovingAverageTeacher", **teacher},
        f"model.{group}.probe": {"type": "TeacherProbeLoss"},
    }
    return build_model(load_settings(config, teacher_options | (options or {})).model, SPEC)


def get_teacher_prediction(model):
    return next(
        module for _, module in model.named_slot_modules() if isinstance(module, TeacherProbeLoss)
    ).teacher_prediction


@pytest.mark.parametrize(
    ("warm_up", "decays"), [(True, [0, 1 / 2, 2 / 3, 0.7, 0.7]), (False, [0, *[0.7] * 4])]
)
def test_teacher_tracks_moving_average_in_custom_loop(warm_up, decays):
    model = build_model_with_teacher(decay=0.7, warm_up=warm_up)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=1)
    average = deepcopy(model.branch.state_dict())
    for decay in decays:
        average = {
            key: decay * average[key] + (1 - decay) * x for key, x in model.branch.state_dict().items()
        }
        optimizer.zero_grad()
        sum(model(BATCH, mode="loss").values()).backward()
        optimizer.step()
        torch.testing.assert_close(dict(model.teacher.model.branch.state_dict()), average)
    model.eval()(BATCH, mode="loss")
    torch.testing.assert_close(dict(model.teacher.model.branch.state_dict()), average)


@pytest.mark.parametrize(
    ("config", "group"),
    [("han_custom", "losses"), ("coleaf_custom", "reference_losses"), ("nrep_custom", "visual_losses")],
)
def test_loss_receives_detached_eval_mode_prediction(config, group):
    model = build_model_with_teacher(config, group)
    with torch.no_grad():
        for weight in model.branch.parameters():  # as `load_from` changes them, after the teacher was built
            weight += 0.01
    model(BATCH, mode="loss")
    teacher_prob = get_teacher_prediction(model).segment_prob
    assert not teacher_prob.requires_grad
    torch.testing.assert_close(teacher_prob, model.eval()(BATCH).segment_prob)


@pytest.mark.parametrize("before_transforms", [True, False])
def test_teacher_input_follows_before_transforms(before_transforms):
    import_modules(["drop_sound"], EXAMPLES_DIR)
    drop_audio_options = {"model.transforms": [{"type": "DropSound", "rate": 1.0}]}
    model = build_model_with_teacher(options=drop_audio_options, before_transforms=before_transforms)
    model(BATCH, mode="loss")
    batch = BATCH if before_transforms else model.transforms[0](BATCH)
    torch.testing.assert_close(get_teacher_prediction(model).segment_prob, model.eval()(batch).segment_prob)


def test_teacher_skips_forward_until_loss_is_active():
    model, calls = build_model_with_teacher(options={"model.losses.probe.epochs": (2, None)}), []
    model.teacher.register_forward_hook(lambda *_: calls.append(int(model.teacher.steps)))
    for epoch in (1, 2):
        model(BATCH, clock=Clock(epoch), mode="loss")
    assert calls == [2]


def test_teacher_copies_batch_norm_statistics():
    spec = build_host_spec({"audio": (8, 8), "visual": (4, 8, 8, 3)})
    networks = {"audio": {"type": "AEnc", "channels": (4,)}, "visual": {"type": "VEnc", "channels": (4,)}}
    encoder = {"encoder": {"type": "ConvEncoder", **networks}}
    model = build_model(build_host_config({"type": "MovingAverageTeacher"}, "teacher", None, encoder), spec)
    batch = build_host_batch(spec, [2, 3], 3)
    model(batch, mode="loss")
    statistics = deepcopy(dict(model.branch.encoder.named_buffers()))
    model(batch, mode="loss")
    assert any(buffer.any() for name, buffer in statistics.items() if name.endswith("running_mean"))
    torch.testing.assert_close(dict(model.teacher.model.branch.encoder.named_buffers()), statistics)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.teacher": None}, "TeacherProbeLoss learns from a teacher. Set model.teacher"),
        ({"model.losses.probe": {"type": "VideoBCE"}}, "no loss reads it"),
        ({"model.teacher.decay": 99.9}, "from 0 to 1"),
    ],
)
def test_teacher_rejects_invalid_config(options, message):
    with pytest.raises(AVVPError, match=message):
        build_model_with_teacher(options=options)


@pytest.fixture
def train(avvp, roots):
    def run_train(work_dir, epochs, *options):
        path_arguments = ("--data-root", roots["Demo"], "--work-dir", work_dir)
        sizes = (f"train_cfg.max_epochs={epochs}", "train_dataloader.batch_size=8")
        return avvp(
            "train",
            EXAMPLES_DIR / "mean_teacher_demo.py",
            *path_arguments,
            *QUICK_TRAINING_ARGS,
            *sizes,
            *options,
        )

    return run_train


def test_teacher_resumes_bitwise_with_accumulation_and_ema_hook(train):
    options = ("optim_wrapper.accumulative_counts=2", "custom_hooks=[{'type': 'EMAHook', 'momentum': 0.3}]")
    train("whole", 4, *options)
    train("halves", 2, *options)
    train("halves", 4, *options, "--resume")
    uninterrupted, resumed = (torch.load(f"{work_dir}/epoch_4.pth") for work_dir in ("whole", "halves"))
    assert uninterrupted["state_dict"]["teacher.steps"] == 12
    torch.testing.assert_close(uninterrupted["state_dict"], resumed["state_dict"], atol=0, rtol=0)
    assert uninterrupted["training"]["history"] == resumed["training"]["history"]


def test_teacher_is_unused_in_inference_and_reset_by_load_from(train, roots):
    train("first", 2)
    with_teacher = avvp_zoo.load_model("first/best.pth")
    without_teacher = avvp_zoo.create_model("han_demo", "first/best.pth", options={"model.width": 32})
    batch = build_host_batch(without_teacher.spec, [4], 4)
    assert without_teacher.teacher is None
    assert torch.equal(with_teacher(batch).segment_prob, without_teacher(batch).segment_prob)
    assert torch.load("first/best.pth")["meta"]["parameters"] == sum(
        p.numel() for p in without_teacher.parameters()
    )

    assert "except that" not in train("second", 1, "load_from=first/best.pth").err
    assert torch.load("second/best.pth")["state_dict"]["teacher.steps"] == 3
