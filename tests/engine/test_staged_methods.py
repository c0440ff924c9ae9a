"""The methods with stages run as one command, and their rules hold on other shapes than LLP's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, write_custom

import avvp_zoo
from avvp_zoo.checking.host import build_host_batch, build_host_spec
from avvp_zoo.checking.replay import check_replay
from avvp_zoo.models.losses import SegmentMixupBCE
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.stages import soft, subsets, swap
from avvp_zoo.structures import Batch
from avvp_zoo.text.embedding import TextRequest


@pytest.fixture
def text_space(monkeypatch, roots):
    """Give every prompt a random embedding as wide as its modality's features."""
    widths = {
        modality: np.load(next((roots["Custom"] / "features" / modality).iterdir())).shape[1]
        for modality in ("audio", "visual")
    }

    def embed(request):
        return np.random.default_rng(0).standard_normal(
            (len(request.prompts), widths[request.table_path.stem]), np.float32
        )

    monkeypatch.setattr(TextRequest, "embed", embed)


def load_stage_labels(modality):
    return [np.load(path) for path in sorted(Path("runs/stages").glob(f"labels-*/seed_*/{modality}/*.npy"))]


@pytest.mark.parametrize("method", ["ma", "lsld", "leap", "nrep", "mmcse", "uwav_student"])
def test_staged_method_trains_and_checkpoint_reproduces_scores(avvp, roots, text_space, method):
    base = ["stages.base.options={'train_cfg.max_epochs': 1}"] * (method == "ma")
    avvp(
        "train",
        f"{method}_custom",
        "--data-root",
        roots["Custom"],
        "--work-dir",
        "runs/a",
        *QUICK_TRAINING_ARGS,
        *base,
    )
    assert len(load_stage_labels("audio")) == len(load_stage_labels("visual")) == 24
    results = json.loads(Path("runs/a/results.json").read_text())
    assert results["protocol"]["labels_tuned_on_validation"] == (method == "uwav_student")
    assert avvp_zoo.test("runs/a/best.pth").results["test"] == results["test"]


def test_uwav_accepts_teacher_with_other_classes(roots):
    size_options = {"train_cfg.max_epochs": 1, "model.width": 32, "model.attention.layers": 1}
    teacher = {**size_options, "data_root": str(roots["UnAV100"])}
    options = {
        **size_options,
        "data_root": str(roots["LLP"]),
        "work_dir": "runs/a",
        "stages.teacher.options": teacher,
    }
    assert avvp_zoo.train("uwav_llp", options).results["protocol"]["labels_tuned_on_validation"]
    labels = np.stack(load_stage_labels("audio"))
    assert labels.shape == (8, 10, 25)
    assert ((labels > 0) & (labels < 1)).any()
    assert not labels[..., 4:].any()


def test_soft_labels_drop_absent_class_unless_keep_absent():
    logits, label_mask, truth = np.arange(4.0)[:, None], np.ones((4, 1), bool), np.zeros((4, 1), bool)
    assert not soft.compute_soft_labels(
        logits, label_mask, soft.fit_thresholds(logits, label_mask, truth, False), 2
    ).any()
    assert (
        soft.compute_soft_labels(logits, label_mask, soft.fit_thresholds(logits, label_mask, truth, True), 2)
        > 0.5
    ).all()


def test_subset_labels_select_nearest_subset():
    table = {"other": [0, 0, 1], "a": [1, 0, 0], "b": [0, 1, 0], "a and b": [1, 1, 0]}
    segments = np.array([[1, 0.1, 0], [1, 1, 0], [0, 0.2, 1], [0, 1, 0.1]])
    video_labels = np.array([[1, 1], [1, 0]])
    embeddings = np.array(
        [table[prompt] for prompt in subsets.build_subset_prompts(video_labels, ["a", "b"], "")]
    )
    labels = subsets.select_nearest_subsets([segments] * 2, video_labels, embeddings)
    assert labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1], [1, 0], [1, 0], [0, 0], [0, 0]]


def test_swap_partners_are_disjoint_and_tiled():
    labels = np.array([[1, 0], [0, 1], [1, 1], [1, 0]], bool)
    partners = swap.draw_partners(labels, 0)
    assert partners[[0, 2, 3]].tolist() == [1, 2, 1]
    assert partners[1] in (0, 3)

    spec, model_inputs = build_host_spec({}), []
    original, partner = build_host_batch(spec, [5], 5), build_host_batch(spec, [2], 4)

    def model(batch):
        model_inputs.append(batch.inputs)
        return type("Prediction", (), {"modality_prob": torch.zeros(2, 1, 5)})

    swap.predict_with_swapped_tracks(model, original, partner)
    assert torch.equal(model_inputs[1]["audio"][0], original.inputs["audio"][0])
    assert torch.equal(model_inputs[1]["visual"][0], partner.inputs["visual"][0][:, [0, 1, 0, 1, 0]])


def test_mixup_samples_beta_and_excludes_padding():
    loss, mask = SegmentMixupBCE(1.7), torch.arange(6) < torch.tensor([[2], [6], [1]])
    assert loss.shares.var().item() == pytest.approx(1 / (4 * (2 * 1.7 + 1)), rel=1e-2)
    valid_indices = mask.flatten().nonzero()[:, 0]
    torch.manual_seed(0)
    for partners in loss.sample_mixup(mask)[1]:
        assert torch.equal(partners[valid_indices].sort().values, valid_indices)
        assert not torch.equal(partners[valid_indices], valid_indices)


@pytest.mark.parametrize("length", [9, 300])
def test_local_attention_matches_torch_band_mask(length, monkeypatch):
    monkeypatch.setattr("avvp_zoo.models.layers._BLOCK_VALUES", 1 << 16)
    attention, x = MultiheadAttention(8, 2, 0.0), torch.randn(2, length, 8)
    out_of_band = (torch.arange(length)[:, None] - torch.arange(length)).abs() > 2
    expected, _ = torch.nn.MultiheadAttention.forward(
        attention, *[x.transpose(0, 1)] * 3, attn_mask=out_of_band
    )
    torch.testing.assert_close(attention(x, x, torch.ones(2, length).bool(), 2), expected.transpose(0, 1))


def test_scene_noise_perturbs_only_static_directions(tmp_path):
    root, rng = write_custom(tmp_path / "data", train=200), np.random.default_rng(0)
    for path in (root / "features/visual").iterdir():
        features = rng.standard_normal((len(np.load(path)), 8))
        features[:, 0] = 3 * rng.standard_normal()
        np.save(path, features)
    model = avvp_zoo.create_model("recommended_custom", data_root=root)
    batch = build_host_batch(model.spec, [2000], 2000)
    batch.inputs["visual"][0][..., 0] = 3
    before, after = batch.inputs["visual"][0], model.transforms[0](batch).inputs["visual"][0]
    assert abs(after[..., 0].mean()) < 1.5 < after[..., 0].std()
    assert (after - before)[..., 1:].std() < 0.1
    size_options = build_host_batch(model.spec, [4, 6], 6)
    check_replay(
        model.train(),
        Batch(
            size_options.names, size_options.inputs, size_options.mask, torch.ones(2, len(model.spec.classes))
        ),
    )
