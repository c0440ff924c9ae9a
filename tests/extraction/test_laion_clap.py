"""Checkpoints of the `laion-clap` library, run through `transformers`."""

import numpy as np
import pytest
import torch
from extraction.test_extractors import WAVEFORM, embed_waveform, load_extractor
from tiny_networks import save_laion_clap
from torch.nn import functional as F

from avvp_zoo import MODELS, AVVPError
from avvp_zoo.data.features.resampling import pool_clap_token_map, window_clap_token_map

# The noise keeps every mel band above the rounding error of laion-clap's fp32 STFT.
NOISY_WAVEFORM = WAVEFORM + np.random.default_rng(0).normal(0, 0.01, len(WAVEFORM)).astype(np.float32)
QUANTIZED_WAVEFORM = np.trunc(NOISY_WAVEFORM * 32767) / 32767


@pytest.fixture
def source_model(tmp_path, monkeypatch):
    monkeypatch.setenv("AVVP_WEIGHTS", str(tmp_path))
    torch.manual_seed(0)
    return save_laion_clap(tmp_path)


@torch.no_grad()
def test_laion_checkpoint_reproduces_source_model(source_model, tmp_path):
    from transformers import AutoTokenizer, ClapFeatureExtractor

    preprocessor = ClapFeatureExtractor(frequency_min=50)
    log_mel = preprocessor(QUANTIZED_WAVEFORM, sampling_rate=48_000, return_tensors="pt")["input_features"]
    output = source_model.audio_model(log_mel.float(), is_longer=torch.tensor([[False]]))
    token_map = output.last_hidden_state[0].flatten(1).T.numpy()
    for choice, resample in [("tokens", pool_clap_token_map), ("token-windows", window_clap_token_map)]:
        actual = embed_waveform(f"laion-clap-{choice}", NOISY_WAVEFORM)
        np.testing.assert_allclose(actual, resample(token_map, 10), atol=1e-3)

    tokens = AutoTokenizer.from_pretrained(tmp_path / "FacebookAI/roberta-base")("a dog", return_tensors="pt")
    expected = F.normalize(source_model.text_projection(source_model.text_model(**tokens).pooler_output))
    torch.testing.assert_close(MODELS.build({"type": "LaionCLAPText"})(["a dog"]), expected)


@pytest.mark.usefixtures("source_model")
def test_laion_checkpoint_without_fusion_is_rejected(tmp_path):
    state_dict = torch.load(tmp_path / "lukewys/laion_clap/630k-fusion-best.pt")["state_dict"]
    torch.save({key: value for key, value in state_dict.items() if "fusion" not in key}, "unfused.pt")
    with pytest.raises(AVVPError, match=r"unfused\.pt: .*with feature fusion, but it lacks the tensor"):
        load_extractor("laion-clap:unfused.pt", "audio")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")  # laion-clap's outdated calls
@torch.no_grad()
def test_transformers_matches_laion_clap_on_same_weights(tmp_path):
    laion_clap = pytest.importorskip("laion_clap", reason="needs the [laion] extra")
    torch.manual_seed(0)
    reference = laion_clap.CLAP_Module(enable_fusion=True, device="cpu").eval()
    batch_norm = reference.model.audio_branch.bn0
    batch_norm.running_mean.normal_(-20, 3)
    batch_norm.running_var.uniform_(100, 300)
    for parameter in reference.model.parameters():  # Layer norms and biases start out interchangeable.
        parameter += 0.02 * torch.randn_like(parameter)
    path = tmp_path / "random.pt"
    state_dict = {f"module.{key}": value for key, value in reference.model.state_dict().items()}
    torch.save({"state_dict": state_dict}, path)

    second = NOISY_WAVEFORM[:48_000]
    expected = reference.get_audio_embedding_from_data([second])
    np.testing.assert_allclose(embed_waveform(f"laion-clap:{path}", second), expected, atol=1e-5)

    audio_config = reference.model_cfg["audio_cfg"]
    log_mel = laion_clap.training.data.get_mel(torch.from_numpy(QUANTIZED_WAVEFORM), audio_config)
    inputs = {"mel_fusion": log_mel.expand(1, 4, -1, -1), "longer": torch.tensor([[False]])}
    steps = reference.model.audio_branch(inputs, device="cpu")["fine_grained_embedding"][0, ::32].numpy()
    expected = pool_clap_token_map(np.tile(steps, (2, 1)), 10)
    actual = embed_waveform(f"laion-clap-tokens:{path}", NOISY_WAVEFORM)
    np.testing.assert_allclose(actual, expected, atol=1e-4)

    prompts = ["This is a sound of frying (food)", "rain", "a very long prompt " * 30]
    encoder = MODELS.build({"type": "LaionCLAPText", "checkpoint": str(path)})
    np.testing.assert_allclose(encoder(prompts), reference.get_text_embedding(prompts), atol=1e-6)
