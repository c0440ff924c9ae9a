"""CATS learns the duration of each class's events, and each control removes the effect that it ablates."""

from types import SimpleNamespace

import numpy as np
import torch
from tiny_data import save_array

import avvp_zoo
from avvp_zoo.checking.host import build_host_batch, build_host_spec
from avvp_zoo.data.tables import write_table
from avvp_zoo.models.fusion import BiT
from avvp_zoo.models.losses import HopLoss
from avvp_zoo.models.temporal import CATSVariant
from avvp_zoo.models.text import PredictedText, ShiftedText
from avvp_zoo.structures import Streams
from avvp_zoo.text.tables import write_prompt_table
from avvp_zoo.text.templates import NO_EVENT, TENCATS_TEMPLATES, build_class_prompts

DURATIONS = torch.tensor([2, 4, 8])


def test_hop_loss_recovers_event_durations():
    torch.manual_seed(0)
    classes, onsets = torch.arange(12) % 3, torch.randint(4, (12, 1))
    is_active = (torch.arange(24) >= onsets) & (torch.arange(24) < onsets + DURATIONS[classes, None])
    labels = torch.eye(3)[classes]
    prob = (is_active[..., None] * labels[:, None]).expand(2, -1, -1, -1)
    streams = Streams(torch.zeros(2, 12, 24, 4), torch.ones(12, 24).bool())
    cats = CATSVariant(4, 3, layers=0, noise=0.1, gain=20.0)
    optimizer = torch.optim.Adam(cats.parameters(), 2e-3)
    for _ in range(150):
        optimizer.zero_grad()
        prediction = SimpleNamespace(extras=cats(streams, lambda _: prob).extras, segment_prob=prob)
        HopLoss()(SimpleNamespace(prediction=prediction, labels=labels, batch=streams)).backward()
        optimizer.step()
    hop_prob, decay = cats.compute_class_statistics()
    assert ((hop_prob > 0.015).sum(1) == DURATIONS - 1).all()  # An event of n segments spans n − 1 hops.
    assert (DURATIONS * decay / 3 > 0.3).all()
    assert (DURATIONS * decay / 3 < 1).all()


def test_local_variant_recovers_durations_from_video_labels(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for index in range(128):
        labels, features = np.flatnonzero(rng.random(3) < 0.4), rng.normal(0, 0.1, (2, 20, 8))
        for label, onset in zip(labels, rng.integers(12, size=3)):
            features[:, onset : onset + DURATIONS[label], label] += 1
        save_array(tmp_path / f"features/audio/{index}.npy", features[0])
        save_array(tmp_path / f"features/visual/{index}.npy", features[1])
        rows.append((index, ",".join("abc"[label] for label in labels)))
    write_table(tmp_path / "train.csv", ["filename", "event_labels"], rows)
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    prompts = [
        *(prompt for t in TENCATS_TEMPLATES.values() for prompt in build_class_prompts(t, list("abc"))),
        NO_EVENT,
    ]
    for modality in ("audio", "visual"):
        write_prompt_table(
            tmp_path / f"prompts/{modality}.npz", {prompt: rng.normal(size=8) for prompt in prompts}
        )
    options = {"data_root": str(tmp_path), "validate": False, "model.width": 32, "param_scheduler": None}
    run = avvp_zoo.train(
        "tencats_local_custom", options | {"optim_wrapper.optimizer.lr": 1e-3, "train_cfg.max_epochs": 20}
    )
    hop_prob, decay = avvp_zoo.load_model(run.folder / "best.pth").branch.temporal.compute_class_statistics()
    assert (hop_prob > 1 / 8).sum(1).diff().min() > 0
    assert hop_prob[0].argmax() == 0
    assert decay[2] < decay[:2].min() / 2


def test_hop_controls_ignore_preferences():
    prob, mask = torch.ones(1, 40, 1), torch.ones(1, 40).bool()
    hop_counts = {}
    for hops in ("learned", "fixed", "random"):
        cats = CATSVariant(4, 1, hops=hops).eval()
        cats.hop_preference.data = torch.arange(9.0)[None]
        hop_counts[hops] = (
            cats.build_graph(*cats.compute_preference_and_decay(prob), mask).edge_mask[0, :30, 1:].sum(0)
        )
    assert hop_counts["learned"].tolist() == [0] * 6 + [30] * 3
    assert hop_counts["fixed"].tolist() == [30] * 3 + [0] * 6
    assert hop_counts["random"].sum() == 90
    assert hop_counts["random"].min() > 0
    assert hop_counts["random"].max() < 20


def test_bit_with_zero_reach_reads_only_same_segment():
    bit, mask = BiT(8, reach=0, summary=False).eval(), torch.ones(1, 5).bool()
    features, text = (torch.randn(2, 1, 5, 8, requires_grad=True) for _ in range(2))
    bit(Streams(features, mask), Streams(text, mask)).values[:, :, 2, 0].sum().backward()
    for source in (features, text):
        assert (source.grad.abs().sum((0, 1, 3)) > 0).tolist() == [False, False, True, False, False]


def test_shifted_text_rolls_by_half_video_length():
    spec = build_host_spec({})
    predicted, shifted = (cls(spec, 5, TENCATS_TEMPLATES) for cls in (PredictedText, ShiftedText))
    for classifier in predicted.classifiers.values():
        torch.nn.init.normal_(classifier.weight)
    shifted.load_state_dict(predicted.state_dict())
    batch = build_host_batch(spec, [6], 9)
    active = predicted(batch).active[:, :, :6]
    assert torch.equal(shifted(batch).active[:, :, :6], active.roll(3, 2))
    assert not torch.equal(active, active.roll(3, 2))
