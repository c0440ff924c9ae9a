"""Parity of the UnAV detector with its authors' recorded outputs, at batch size 1."""

import json
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from golden import generate_tensors, load_manifest, load_recorded_outputs
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from tiny_data import save_array

from avvp_zoo import open_dataset
from avvp_zoo.checkpoints import conversion
from avvp_zoo.checkpoints.converters import CONVERTERS
from avvp_zoo.checkpoints.converters.rules import rename_key
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.loader import Loader
from avvp_zoo.inference.splits import predict_videos
from avvp_zoo.models.losses.boundaries import assign_events
from avvp_zoo.models.temporal import class_dependency
from avvp_zoo.structures import Clock

LENGTHS = (37, 200, 224, 250)
MANIFEST = load_manifest("unav")
EXPECTED = load_recorded_outputs("unav")
TARGET_KEYS = [rename_key(CONVERTERS["unav"].networks["state_dict_ema"], key)[0] for key in MANIFEST["model"]]
assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def generate_state_dict():
    """Return the authors' weights, with each convolution scaled by its number of input channels."""
    state_dict = {
        key: value / np.float32(value.shape[1] ** 0.5) if value.ndim == 3 and len(value) > 1 else value
        for key, value in generate_tensors("unav", "model").items()
    }
    return {f"module.{key}": torch.tensor(value) for key, value in (state_dict | MANIFEST["fixed"]).items()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Return the converted checkpoint, and the training split of the recorded videos."""
    root = tmp_path_factory.mktemp("unav")
    for stream, features in generate_tensors("unav", "inputs").items():
        for length in LENGTHS:
            save_array(root / f"av_features/video{length}_{stream}.npy", features[:length])
    (root / "annotations").mkdir()
    (root / "annotations/unav100_annotations.json").write_text(json.dumps({"database": MANIFEST["database"]}))
    averaged = generate_state_dict()
    raw = {key: 0 * value for key, value in averaged.items()}
    torch.save({"epoch": 3, "state_dict": raw, "state_dict_ema": averaged}, root / "model_best.pth.tar")
    settings = load_settings("unav_unav100", {"model.width": 16, "model.decoder.top_k": 60})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(conversion, "load_settings", lambda name: settings)
        conversion.convert_checkpoint("unav", root / "model_best.pth.tar", root / "unav.pth", root)
    checkpoint = Checkpoint.load(root / "unav.pth")
    dataset = open_dataset(settings.dataset, root)
    return checkpoint, open_checked_splits(dataset, ["train"], checkpoint.build().data_needs, False)["train"]


def gather_videos(data, *lengths):
    return Loader(data, batch_size=4).gather(np.array([LENGTHS.index(length) for length in lengths]))


def concatenate_points(proposals, tensors, video):
    """Return a video's real points of all scales."""
    return torch.cat([x[0, video, scale.mask[video]] for scale, x in zip(proposals, tensors)])


def test_conversion_records_window_and_event_times(converted):
    spec = converted[0].spec
    assert (spec.window, len(spec.lineage.timed), spec.grid.seconds) == (224, len(LENGTHS), 0.32)


@torch.no_grad()
@pytest.mark.parametrize("lengths", [*((length,) for length in LENGTHS), LENGTHS], ids=str)
def test_outputs_and_targets_match_alone_and_in_batch(converted, lengths, monkeypatch):
    monkeypatch.setattr(class_dependency, "_CHUNK_VALUES", 1 << 17)
    checkpoint, data = converted
    batch = gather_videos(data, *lengths)
    proposals = checkpoint.build()(batch).proposals
    is_positive, distances = assign_events(proposals, batch.events.spans[2:], batch.events.labels[2:], 4)
    point_counts = [scale.mask.shape[1] for scale in proposals]
    targets = (distances * is_positive[..., None]).split(point_counts, 2)
    outputs = {
        "logit": [scale.logit for scale in proposals],
        "distances": [scale.distances / scale.stride for scale in proposals],
        "target_classes": is_positive.float().split(point_counts, 2),
        "target_distances": [target / scale.stride for target, scale in zip(targets, proposals)],
    }
    for video, length in enumerate(lengths):
        for name, tensors in outputs.items():
            assert_close(concatenate_points(proposals, tensors, video), EXPECTED[f"{name}_{length}"])


def test_losses_and_gradients_match_over_three_steps(converted):
    checkpoint, data = converted
    model = checkpoint.build()
    model.objective.train()  # The normaliser is updated, with neither a crop nor drop-path.
    for length in LENGTHS[:3]:
        model.zero_grad()
        terms = model.loss(gather_videos(data, length), Clock())
        assert_close([term.item() for term in terms.values()], EXPECTED[f"losses_{length}"])
        sum(terms.values()).backward()
        squared_norms = defaultdict(float)
        for key, norm in zip(TARGET_KEYS, EXPECTED[f"gradient_norms_{length}"]):
            squared_norms[key] += norm**2
        actual = [model.get_parameter(key).grad.norm() for key in squared_norms]
        np.testing.assert_allclose(actual, np.sqrt(list(squared_norms.values())), atol=1e-5, rtol=1e-3)


def test_decoded_intervals_match(converted):
    checkpoint, data = converted
    intervals = predict_videos(checkpoint.build(), data).intervals
    for video, length in enumerate(LENGTHS[:3]):
        actual = intervals.select(intervals.video == video)
        assert_close(actual.score, EXPECTED[f"scores_{length}"])
        np.testing.assert_array_equal(actual.label, EXPECTED[f"labels_{length}"])
        assert_close(np.column_stack([actual.onset, actual.offset]), EXPECTED[f"segments_{length}"])


def test_crop_matches_at_given_window(converted, monkeypatch):
    checkpoint, data = converted
    crop = checkpoint.build().transforms
    monkeypatch.setattr(crop, "sample_windows", lambda *_: (torch.tensor([[20]]), torch.tensor([[224]])))
    batch = gather_videos(data, 250)
    cropped = crop(batch)
    spans, labels = (tensor[2, 0] for tensor in cropped.events)
    np.testing.assert_array_equal(labels[labels >= 0], EXPECTED["crop_labels"])
    assert_close(spans[labels >= 0] - 0.5, EXPECTED["crop_segments"])  # The authors count from a centre.
    assert torch.equal(cropped.inputs["audio"][0], batch.inputs["audio"][0][:, 20:244])


@pytest.mark.filterwarnings("ignore:Detected call")
def test_schedule_and_weight_decay_match(converted):
    model = converted[0].build()
    config = load_settings("unav_unav100").to_config()
    wrapper = build_optim_wrapper(model, config["optim_wrapper"] | {"type": "OptimWrapper"})
    decays = {group["params"][0]: group["weight_decay"] for group in wrapper.optimizer.param_groups}
    assert [decays[model.get_parameter(key)] for key in TARGET_KEYS] == list(1e-4 * EXPECTED["is_decayed"])

    optimizer = torch.optim.SGD([torch.zeros(1)], config["optim_wrapper"]["optimizer"]["lr"])
    schedulers = [
        PARAM_SCHEDULERS.build({**scheduler, "optimizer": optimizer, "epoch_length": 3})
        for scheduler in config["param_scheduler"]
    ]
    assert 3 * config["train_cfg"]["max_epochs"] == len(EXPECTED["learning_rates"])
    for expected in EXPECTED["learning_rates"]:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, abs=1e-12)
        for scheduler in schedulers:
            scheduler.step()
