"""Lists of modules, extras, transforms and class embeddings, through the guide's examples."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo import MODELS, AVVPError, check_part, create_model
from avvp_zoo.checking.host import build_host_batch
from avvp_zoo.config.plugins import import_modules
from avvp_zoo.models import Loss, Temporal
from avvp_zoo.structures import Streams

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PLUGINS = {
    "mixup": ["MixupLoss"],
    "text_head": ["TextHead"],
    "class_wise": ["ClassWiseBlock", "ClassWiseHead"],
    "drop_sound": ["DropSound"],
    "mean_teacher": ["TeacherLabelBCE"],
}


@pytest.fixture
def make_model(roots):
    import_modules(list(PLUGINS), EXAMPLES)

    def build_with_slots(config="han_custom", **slots):
        options = {f"model.{slot}": value for slot, value in slots.items()}
        return create_model(config, data_root=roots["Custom"], options={"model.width": 16, **options})

    return build_with_slots


def make_batch(model):
    batch = build_host_batch(model.spec, [9, 4, 7], 9)
    return type(batch)(batch.names, batch.inputs, batch.mask, torch.eye(3, len(model.spec.classes)))


@pytest.mark.parametrize("name", PLUGINS)
def test_example_uses_public_api_trains_and_passes_check_part(avvp, name):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert len(source.splitlines()) < 60
    assert "._" not in source.replace(".__init__", "")
    avvp(
        "train", EXAMPLES / f"{name}_demo.py", "--work-dir", "run", "--cfg-options", "train_cfg.max_epochs=4"
    )
    assert json.loads(Path("run/results.json").read_text())["test"]["mean"] > 55
    for module_name in PLUGINS[name]:
        check_part(module_name)


def test_example_configs_load_and_run_in_mmengine(roots):
    program = f"""
from pathlib import Path
from mmengine import Config
from mmengine.registry import RUNNERS
for path in Path({str(EXAMPLES)!r}).glob("*_demo.py"):
    assert Config.fromfile(path).model.type
cfg = Config.fromfile({str(EXAMPLES / "smoothing_demo.py")!r})
cfg.merge_from_dict({{"data_root": {str(roots["Demo"])!r}, "train_cfg.max_epochs": 1}})
runner = RUNNERS.build(cfg)
assert type(runner.train().branch.temporal).__name__ == "LocalSmoothing"
assert runner.test() == runner.run.results["test"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@MODELS.register_module(force=True)
class Affine(Temporal):
    """A module that builds new `Streams`, and so drops the extras of its input."""

    def __init__(self, scale=1.0, shift=0.0):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, streams, classify):
        return Streams(self.scale * streams.values + self.shift, streams.mask)


def test_slot_list_runs_in_order_and_propagates_extras(make_model):
    model = make_model(
        temporal=[{"type": "ClassWiseBlock"}, {"type": "Affine", "shift": 1}, {"type": "Affine", "scale": 2}]
    )
    batch = make_batch(model)
    attended = model.branch.attention(model.branch.encoder(batch)).streams.values
    prediction = model(batch)
    torch.testing.assert_close(prediction.features, 2 * (attended + 1))
    assert prediction.extras["class_features"].shape == (2, 3, 9, 6, 16)


def test_two_attention_modules_match_one_with_two_layers(make_model):
    layer = {"type": "HANAttention"}
    two_layers, two_modules = (
        make_model(attention=layer | {"layers": 2}),
        make_model(attention=[layer, layer]),
    )
    two_modules.load_state_dict(dict(zip(two_modules.state_dict(), two_layers.state_dict().values())))
    batch = make_batch(two_layers)
    for expected, actual in zip(
        two_layers.predict_full_and_unimodal(batch, True), two_modules.predict_full_and_unimodal(batch, True)
    ):
        torch.testing.assert_close(actual.segment_prob, expected.segment_prob)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        (
            {"head": {"type": "ClassWiseHead"}},
            "needs the extra 'class_features'.*Put ClassWiseBlock before it",
        ),
        ({"losses": {"a": {"type": "AsymmetricLoss", "tokens": True}}}, "Put ClassTokenAttention"),
        ({"losses": {"a": {"type": "EventAwareNCE"}}}, "compares two branches"),
        ({"head": [{"type": "MMILHead"}]}, "one module, not a list"),
        ({"frozen": ["encodr"]}, "Did you mean 'encoder'"),
    ],
)
def test_create_model_rejects_invalid_slot_config(make_model, slots, message):
    with pytest.raises(AVVPError, match=message):
        make_model(**slots)


@MODELS.register_module(force=True)
class AudioFractionLoss(Loss):
    needs = ("heard",)

    def forward(self, step):
        return step.batch.extras["heard"].float().mean() + step.batch.inputs["audio"][0].abs().sum()


def test_transforms_apply_only_in_training(make_model):
    model = make_model(
        transforms=[{"type": "DropSound", "rate": 1.0}], losses={"heard": {"type": "AudioFractionLoss"}}
    )
    batch = make_batch(model)
    assert model.train()(batch, mode="loss")["loss_heard"] == 0
    assert "heard" not in model.eval()(batch).extras


def test_forward_accepts_single_video_arrays(make_model, roots):
    model, dataset = make_model(), avvp_zoo.open_dataset("custom", roots["Custom"])
    split = avvp_zoo.open_split(dataset, "test")
    video = split[-1]
    assert (video.name, len(list(split))) == (split["test_006"].name, 7)
    np.testing.assert_array_equal(video.audio, np.load(roots["Custom"] / "features/audio/test_006.npy"))
    (result,) = model(video.audio, torch.tensor(video.visual).double(), mode="predict")
    expected = avvp_zoo.predict_split(model, dataset).segment_prob[-len(video.audio) :]
    np.testing.assert_allclose(result.segment_prob, expected, atol=1e-5)
    assert model(torch.zeros(5, 3, 32), torch.zeros(5, 3, 48)).video_prob.shape == (5, 6)
    with pytest.raises(AVVPError, match=r"audio features have the shape \(\d+, 48\)"):
        model(video.visual, video.audio)


def test_registry_allows_redefinition_but_rejects_name_collision():
    cell = "from avvp_zoo import MODELS\n@MODELS.register_module()\nclass {}: pass"
    for _ in range(2):
        exec(cell.format("InACell"), namespace := {"__name__": "__main__"})
        assert MODELS.module_dict["InACell"] is namespace["InACell"]
    with pytest.raises(KeyError, match="already registered"):
        exec(cell.format("CATS"), {"__name__": "__main__"})


@MODELS.register_module(force=True)
class RandomLoss(Loss):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def forward(self, step):
        uncertainty = step.prediction.extras["modality_uncertainty"].mean()
        prob = step.prediction.segment_prob * torch.rand_like(step.prediction.segment_prob) * np.random.rand()
        return uncertainty + (prob[:, step.batch.mask] if self.masked else prob).sum()


def test_check_part_accepts_random_loss_with_given_head():
    beside = {"head": {"type": "EvidentialHead"}}
    check_part({"type": "RandomLoss", "masked": True}, beside=beside)
    with pytest.raises(AssertionError, match="padding changes the loss"):
        check_part({"type": "RandomLoss", "masked": False}, beside=beside)


def test_checkpoint_needs_imports_only_for_inference_modules(avvp, roots):
    data = ("--data-root", roots["Demo"])
    imports = ("--import", EXAMPLES / "text_head.py")
    avvp(
        "train",
        EXAMPLES / "mixup_demo.py",
        *data,
        *imports,
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
        "model.head.type=TextHead",
    )
    command = [sys.executable, "-m", "avvp_zoo", "test", "run/best.pth", *data, "--work-dir", "shared"]
    stderr = subprocess.run(command, capture_output=True).stderr
    assert b"registered as TextHead" in stderr
    assert b"--import" in stderr
    subprocess.run([*command, *imports], check=True)
    trained, tested = (
        json.loads(path.read_text())
        for path in (Path("run/results.json"), *Path("shared").glob("*/results.json"))
    )
    assert tested["test"] == trained["test"]
    assert all(
        tested["protocol"][key] == trained["protocol"][key] for key in ("config", "model", "parameters")
    )
