import errno
import io
import json
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tiny_data import QUICK_TRAINING_ARGS

from avvp_zoo import AVVPError, load_model
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.data import loader
from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.engine.runner.loop import TrainLoop
from avvp_zoo.models.losses import MutualLoss


@pytest.fixture
def train(avvp, roots):
    def run_training(config, work_dir, epochs, *extra, **expected):
        options = (
            *QUICK_TRAINING_ARGS,
            f"train_cfg.max_epochs={epochs}",
            "param_scheduler.step_size=1",
            "train_dataloader.batch_size=8",
        )
        work_dir_flag = ("--work-dir", work_dir) if work_dir else ()
        arguments = ("--data-root", roots["Custom"], *work_dir_flag, *options, *extra)
        return avvp("train", config, *arguments, **expected)

    return run_training


def has_same_weights(first, second):
    a, b = (torch.load(path, weights_only=True)["state_dict"] for path in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("config", ["han_custom", "tencats_custom"])
def test_resume_matches_uninterrupted_run(train, config):
    train(config, "whole", 4, "--seed", 5)
    train(config, "halves", 2, "--seed", 5)
    Path("halves/best.pth").unlink()
    train(config, "halves", 4, "--resume")
    assert has_same_weights("whole/epoch_4.pth", "halves/epoch_4.pth")
    assert has_same_weights("whole/best.pth", "halves/best.pth")
    for name in ("results.json", "history.json"):
        assert Path("whole", name).read_text() == Path("halves", name).read_text()


def test_resume_with_accumulation_and_varying_batch_count(train, monkeypatch):
    lengths, run_epoch = [], TrainLoop.run_epoch
    monkeypatch.setattr(
        TrainLoop, "run_epoch", lambda loop: lengths.append(len(loop.dataloader)) or run_epoch(loop)
    )
    monkeypatch.setattr(loader, "_POOL_BATCHES", 1 / 8)  # Unsorted videos give batches of many sizes.
    options = ("train_dataloader.max_segments=44", "optim_wrapper.accumulative_counts=5")
    train("han_custom", "whole", 6, *options)
    train("han_custom", "halves", 3, *options)
    train("han_custom", "halves", 6, *options, "--resume")
    assert has_same_weights("whole/epoch_6.pth", "halves/epoch_6.pth")
    assert len(set(lengths)) > 1, "The epochs must differ in their number of batches."
    assert sum(lengths[:3]) % 5, "The run must be interrupted within an accumulation."


def test_async_save_overlaps_next_epoch_and_snapshots_state(train, monkeypatch):
    train("han_custom", "one", 1)
    second_epoch_done, save, run_epoch, saved = threading.Event(), torch.save, TrainLoop.run_epoch, []

    def run_epoch_and_notify(loop):
        run_epoch(loop)
        if loop.epoch == 2:
            second_epoch_done.set()

    def save_after_second_epoch(stored, file):
        assert second_epoch_done.wait(30)
        saved.append(stored)
        save(stored, file)

    monkeypatch.setattr(TrainLoop, "run_epoch", run_epoch_and_notify)
    monkeypatch.setattr(torch, "save", save_after_second_epoch)
    train("han_custom", "two", 2)
    expected = torch.load("one/epoch_1.pth")
    torch.testing.assert_close(saved[0]["state_dict"], expected["state_dict"], atol=0, rtol=0)
    torch.testing.assert_close(saved[0]["training"]["optimizer"], expected["training"]["optimizer"])
    assert len(saved[0]["training"]["history"]) == 1


def test_failed_save_stops_run(train, monkeypatch):
    def raise_disk_full(stored, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    assert "Epoch  2/" not in train("han_custom", "run", 9, fails=["epoch_1.pth", "No space left"]).err


def test_resume_restores_ema_hook(train):
    ema_option = "custom_hooks=[{'type': 'EMAHook', 'momentum': 0.3}]"
    train("han_custom", "whole", 3, ema_option)
    train("han_custom", "halves", 1, ema_option)
    train("han_custom", "halves", 3, ema_option, "--resume")
    assert has_same_weights("whole/epoch_3.pth", "halves/epoch_3.pth")
    results, history = (
        json.loads(Path("whole", name).read_text()) for name in ("results.json", "history.json")
    )
    assert results["val"] == history["epochs"][results["protocol"]["epoch"] - 1]["val"]


def test_seed_flag_overrides_config(train):
    train("han_custom", "flag", 1, "randomness.seed=7", "--seed", 3)
    train("han_custom", "three", 1, "randomness.seed=3")
    train("han_custom", "seven", 1, "randomness.seed=7")
    assert has_same_weights("flag/best.pth", "three/best.pth")
    assert not has_same_weights("flag/best.pth", "seven/best.pth")


def test_train_never_overwrites_another_run(train):
    train("han_custom", None, 1)
    first = Path("work_dirs/han_custom")
    original_bytes = (first / "best.pth").read_bytes()
    train("han_custom", None, 1, "--seed", 2)
    train("han_custom", None, 2, "--resume")
    assert Path("work_dirs/han_custom-2/epoch_2.pth").exists()
    train("han_custom", first, 1, fails="already holds a run")
    train(
        "han_custom", first, 3, "--resume", "work_dirs/han_custom-2/epoch_2.pth", fails="already holds a run"
    )
    train("coleaf_custom", first, 2, "--resume", fails=["Cannot resume from", "must keep its settings"])
    train("han_custom", first, 2, "--resume", first / "best.pth", fails="holds only weights")
    with FileLock(first / ".lock"):
        train("han_custom", first, 2, "--resume", fails="Another run")
    assert (first / "best.pth").read_bytes() == original_bytes


def test_load_from_initialises_weights(train):
    train("han_custom", "first", 1)
    train(
        "han_custom", "second", 1, "load_from=first/best.pth", "optim_wrapper.optimizer.lr=0.0", "--seed", 9
    )
    assert has_same_weights("first/best.pth", "second/best.pth")
    train("han_custom", "second", 2, "load_from=first/best.pth", "optim_wrapper.optimizer.lr=0.0", "--resume")
    assert Path("second/epoch_2.pth").exists()


@pytest.mark.parametrize(
    "interruption", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_interrupted_save_keeps_last_checkpoint(train, roots, monkeypatch, capsys, interruption):
    from avvp_zoo.cli import main

    train("han_custom", "run", 1)
    before = {path: path.read_bytes() for path in Path("run").glob("*.pth")}

    def save_half(stored, file):
        file.write(b"PK half a file")
        raise interruption

    monkeypatch.setattr(torch, "save", save_half)
    status = main(["train", "run/han_custom.py", "--resume", "--cfg-options", "train_cfg.max_epochs=2"])
    assert (status, "No space left" in capsys.readouterr().err) in [(1, True), (130, False)]
    assert {path: path.read_bytes() for path in Path("run").glob("*.p*") if path.suffix != ".py"} == before


def test_save_propagates_keyboard_interrupt(train):
    class Interrupted(io.BytesIO):
        def write(self, data):
            if self.tell() > 2000:
                raise KeyboardInterrupt
            return super().write(data)

    train("han_custom", "run", 1)
    checkpoint, save = Checkpoint.load("run/best.pth"), torch.save
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", lambda stored, file: save(stored, Interrupted()))
        checkpoint.save("copy.pth")


def test_out_of_memory_error_names_setting(train, monkeypatch):
    monkeypatch.setattr(TrainLoop, "run_epoch", lambda loop: torch.empty(1 << 55))
    train("han_custom", "run", 1, fails=["Memory ran out", "max_segments"])


def test_non_finite_loss_error_names_term(train, monkeypatch):
    def compute_nan_loss(self, step):
        return step.prediction.video_prob.mean() * (torch.nan if step.clock == (2, 1) else 1)

    monkeypatch.setattr(MutualLoss, "forward", compute_nan_loss)
    train(
        "coleaf_custom",
        "run",
        3,
        "replay=False",
        fails="loss_mutual became NaN or infinite in batch 2 of epoch 2",
    )
    assert all(p.isfinite().all() for p in load_model("run/epoch_1.pth").parameters())
    assert not Path("run/epoch_2.pth").exists()


@pytest.mark.parametrize(
    ("config", "option", "message"),
    [
        ("coleaf_custom", "model.width=32", "model.head.type is MMILHead in the checkpoint"),
        ("tencats_custom", "model.width=32", "without text"),
        ("han_custom", "model.width=64", "(32, 32) in the checkpoint"),
        (
            "han_custom",
            "model.attention.heads=4",
            "model.attention.heads is 1 in the checkpoint and 4 in the config",
        ),
    ],
)
def test_load_into_rejects_mismatched_model(avvp, train, roots, config, option, message):
    train("han_custom", "run", 1)
    avvp(
        "test",
        config,
        "run/best.pth",
        "--data-root",
        roots["Custom"],
        *QUICK_TRAINING_ARGS,
        option,
        fails=["does not fit", message],
    )


def test_evaluation_rejects_other_extractors_and_reorders_classes(avvp, custom_root):
    def record_extractor(model):
        write_extractor_config(custom_root, {"audio": [{"type": "CLAP", "model": model}], "visual": []}, {})

    record_extractor("one")
    avvp("train", "han_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS)
    record_extractor("another")
    avvp("test", "run/han_custom.py", "run/best.pth", fails=["one", "another"])
    (custom_root / "classes.txt").write_text("Speech\nGuitar\nDog\nCat\nCar\nBell\n")
    record_extractor("one")
    avvp("test", "run/best.pth", "--work-dir", "reordered")
    trained, tested = (
        next(Path(work_dir).rglob("results.json")).read_text() for work_dir in ("run", "reordered")
    )
    assert json.loads(tested)["test"] == pytest.approx(json.loads(trained)["test"])


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


def test_load_never_runs_code(avvp, train):
    torch.save({"format_version": 1, "model": Exploit()}, "evil.pth")
    avvp("test", "han_demo", "evil.pth", fails="could run code")
    avvp("convert", "coleaf", "evil.pth", "out.pth", fails="could run code")

    train("han_custom", "run", 1)
    Path("planted.py").write_text("import os; os.mkdir('exploited')")
    stored = torch.load("run/best.pth", weights_only=True)
    stored["config"] |= {"custom_imports": {"imports": ["planted"]}, "_base_": "planted.py"}
    torch.save(stored, "imports.pth")
    stored["config"]["model"]["head"]["type"] = "planted.Head"
    torch.save(stored, "dotted.pth")
    sys.path.insert(0, str(Path.cwd()))
    try:
        load_model("imports.pth")
        avvp("test", "run/han_custom.py", "imports.pth")
        avvp("test", "imports.pth")
        with pytest.raises(AVVPError, match="No model part is registered"):
            load_model("dotted.pth")
    finally:
        sys.path.pop(0)
    assert not Path("exploited").exists()


def test_load_rejects_damaged_foreign_and_newer_checkpoints(avvp, train):
    train("han_custom", "run", 1)
    Path("cut.pth").write_bytes(Path("run/best.pth").read_bytes()[:5000])
    torch.save({"fc_a.weight": torch.ones(2, 2)}, "theirs.pth")
    torch.save(torch.load("run/best.pth", weights_only=True) | {"format_version": 99}, "newer.pth")
    for name, message in {
        "cut": "truncated",
        "theirs": "avvp convert",
        "newer": "Upgrade",
        "absent": "not a file",
    }.items():
        avvp("test", "han_custom", f"{name}.pth", fails=[f"{name}.pth", message])
    avvp("convert", "han", "theirs.pth", "out.pth", fails="not the authors' han checkpoint")


def test_converted_checkpoint_can_be_evaluated(avvp, roots):
    from avvp_zoo import create_model

    branch = create_model("han_llp", data_root=roots["LLP"]).branch
    audio, visual, layer = branch.encoder.audio, branch.encoder.visual, branch.attention.layers[0]
    original_modules = {
        "fc_a": audio.projections[0],
        "fc_v": visual.projections[0],
        "fc_st": visual.projections[1],
    }
    original_modules |= {
        "fc_fusion": visual.fuse,
        "fc_prob": branch.head.classifier,
        "fc_frame_att": branch.head.time_attention,
    }
    original_modules |= {"fc_av_att": branch.head.modality_attention, "audio_encoder": layer.norm1}
    state = {
        f"{name}.{key}": value
        for name, module in original_modules.items()
        for key, value in module.state_dict().items()
    }
    for key, value in layer.state_dict().items():
        state[
            "hat_encoder.layers.0."
            + key.replace("self_attention", "self_attn").replace("cross_attention", "cm_attn")
        ] = value
    torch.save(state, "theirs.pt")
    avvp("convert", "han", "theirs.pt", "ours.pth")
    torch.testing.assert_close(load_model("ours.pth").branch.state_dict(), branch.state_dict())
    assert "Type@AV" in avvp("test", "han_llp", "ours.pth", "--data-root", roots["LLP"]).out
    avvp("convert", "han", "theirs.pt", "ours.pth", fails="already exists")


def test_evaluation_is_not_saved_under_another_run(train, avvp):
    train("han_custom", None, 1)
    train("han_custom", "other", 1)
    avvp("test", "work_dirs/han_custom")
    avvp("test", "other")
    tested_in = sorted(path.parts[1] for path in Path("work_dirs").glob("*/*/results.json"))
    assert tested_in == ["han_custom", "han_custom_test"]
