"""FC2's modules. test_predict.py trains it from video files."""

import pytest
import torch

from avvp_zoo import load_config
from avvp_zoo.models.building import build_model
from avvp_zoo.structures import Batch, DataSpec, InputSpec


def build_fc2(frames, size):
    torch.manual_seed(0)
    inputs = {"audio": InputSpec("audio", (96, 64)), "visual": InputSpec("visual", (frames, size, size, 3))}
    return build_model(load_config("fc2_custom").model, DataSpec(["a", "b"], inputs))


def sample_inputs(model, length):
    audio, visual = ((1, length, *spec.shape) for spec in model.spec.inputs.values())
    return {"audio": [torch.randn(audio)], "visual": [torch.randint(256, visual, dtype=torch.uint8)]}


def build_batch(inputs, mask):
    return Batch(["v"], inputs, torch.tensor([mask]), torch.tensor([[1.0, 0.0]]))


def test_fc2_paper_input_size_yields_one_token_per_clip():
    model = build_fc2(16, 224).eval()
    inputs, networks = sample_inputs(model, 1), model.branch.encoder.networks
    assert networks["visual"][0](inputs["visual"][0][0]).shape == (1, 1024)
    assert networks["audio"][0](inputs["audio"][0][0]).shape == (1, 512)
    assert model(build_batch(inputs, [True])).segment_prob.shape == (2, 1, 1, 2)


def test_fc2_batch_norm_ignores_padding():
    model = build_fc2(2, 64)
    padded = sample_inputs(model, 5)
    unpadded = {modality: [streams[0][:, :3]] for modality, streams in padded.items()}
    padded_output = model.branch.encoder(build_batch(padded, [True] * 3 + [False] * 2)).values[:, :, :3]
    torch.testing.assert_close(padded_output, model.branch.encoder(build_batch(unpadded, [True] * 3)).values)


@pytest.mark.parametrize("length", [1, 3])
def test_fc2_gradients_reach_both_stem_convolutions(length):
    model = build_fc2(2, 32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(build_batch(sample_inputs(model, length), [True] * length), mode="loss").values())
    loss.backward()
    for network in model.branch.encoder.networks.values():
        assert 0 < network[0].stages[0].weight.grad.norm() < torch.inf


def test_gcma_and_atp_train_on_stored_features(avvp, custom_root):
    overrides = (
        "model.fusion.type=GCMA",
        "model.head.type=ATPHead",
        "model.width=32",
        "train_cfg.max_epochs=1",
    )
    avvp("train", "han_custom", "--data-root", custom_root, "--work-dir", "run", "--cfg-options", *overrides)
    weights = torch.load("run/best.pth")["state_dict"]
    assert "branch.fusion.gate.weight" in weights
    assert weights["branch.head.log_temperature"].any()


def test_fc2_rejects_feature_vectors_with_extraction_hint(avvp, custom_root):
    avvp("train", "fc2_custom", "--data-root", custom_root, fails="--audio log-mel")
