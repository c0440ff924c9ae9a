import shutil

import numpy as np
import pytest
import torch
from extraction.clips import make_tone, write_clip
from PIL import Image
from torch.nn import functional as F

from avvp_zoo import MODELS, AVVPError
from avvp_zoo.data.features.resampling import pool_clap_token_map
from avvp_zoo.extraction.choices import resolve_extractors
from avvp_zoo.extraction.extractors.clap import _LogMel
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.pipeline import Runtime, extract_features
from avvp_zoo.text.embedding import get_text_tower_config
from avvp_zoo.utils import pretrained

WAVEFORM = make_tone(np.arange(480_000) / 48_000).astype(np.float32)


def load_extractor(choice, modality, precision="fp32", batch_size=10):
    runtime = Runtime.from_options("cpu", precision, batch_size)
    return runtime.load_extractor(resolve_extractors(choice, modality)[0]), runtime


def extract_stacked_features(paths, extractor, runtime):
    videos = extract_features([Media.probe(path, 100) for path in paths], [extractor], runtime)
    return np.concatenate(
        [video.features[extractor.modality][0].read(0, video.media.segments) for video in videos]
    )


def embed_waveform(choice, waveform):
    extractor, runtime = load_extractor(choice, "audio")
    return runtime.run(extractor, [extractor.prepare(waveform)])


def compute_cosines(a, b):
    return F.cosine_similarity(torch.as_tensor(a), torch.as_tensor(b), dim=-1)


@pytest.mark.parametrize(
    "choice, modality, width",
    [
        ("clap", "audio", 16),
        ("clap-tokens", "audio", 32),
        ("hf:tiny/whisper,window=2", "audio", 8),
        ("hf:tiny/wav2vec2,window=2", "audio", 16),
        ("clip:Tiny", "visual", 12),
    ],
)
def test_extractors_are_stable_across_batch_size_and_precision(videos, tiny_weights, choice, modality, width):
    paths = sorted(videos.iterdir())
    unbatched = extract_stacked_features(paths, *load_extractor(choice, modality, batch_size=1))
    assert unbatched.shape == (6, width)
    assert unbatched.dtype == np.float32
    np.testing.assert_allclose(
        extract_stacked_features(paths, *load_extractor(choice, modality, batch_size=64)),
        unbatched,
        atol=1e-4,
    )
    assert (
        compute_cosines(
            extract_stacked_features(paths, *load_extractor(choice, modality, "bf16")), unbatched
        ).min()
        > 0.995
    )


def test_clip_matches_open_clip_with_pillow_resize(tmp_path, tiny_weights):
    import av
    import open_clip

    frame = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    path = write_clip(tmp_path / "v.mp4", 1, make_frame=lambda time: frame)
    with av.open(path) as file:
        image = list(file.decode(video=0))[5].to_image().resize((16, 16), Image.Resampling.BICUBIC)
    model, _, transform = open_clip.create_model_and_transforms("Tiny", str(tiny_weights / "Tiny/openai.pt"))
    expected = model.eval().encode_image(transform(image)[None], normalize=True).detach()
    np.testing.assert_allclose(
        extract_stacked_features([path], *load_extractor("clip:Tiny", "visual")), expected, atol=3e-3
    )


def test_valor_sampling_takes_ten_of_eighty_frames_from_first_to_last(tmp_path, tiny_weights):
    def render_frame_index(time):
        return np.full((32, 48, 3), round(time * 8) * 3, np.uint8)

    path = write_clip(
        tmp_path / "v.mov", 10, "libx264", frame_times=np.arange(80) / 8, make_frame=render_frame_index
    )
    reads = load_extractor("clip:Tiny,sampling=valor", "visual")[0].reads
    frame_indices = [chunk.mean() / 3 for _, chunk in Media.probe(path, 100).decode([reads])]
    assert frame_indices == pytest.approx(np.linspace(0, 79, 10).round(), abs=0.9)


@pytest.mark.parametrize("truncation", ["fusion", "rand_trunc"])
def test_clap_log_mel_matches_preprocessor(truncation):
    from transformers import ClapFeatureExtractor

    preprocessor = ClapFeatureExtractor(truncation=truncation)
    waveform = WAVEFORM + np.random.default_rng(0).normal(0, 0.01, len(WAVEFORM)).astype(np.float32)
    expected = preprocessor(waveform, sampling_rate=48_000)["input_features"][0][0]
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(
            _LogMel(preprocessor)(torch.tensor(waveform)[None])[0, 0], expected, atol=0.005
        )


@torch.no_grad()
def test_clap_matches_transformers(tiny_weights):
    model, processor = pretrained.load_clap("laion/clap-htsat-fused")

    def build_inputs(waveform):
        mel = processor.feature_extractor(
            np.trunc(waveform * 32767) / 32767, sampling_rate=48_000, return_tensors="pt"
        )
        return {"input_features": mel["input_features"].float(), "is_longer": torch.tensor([[False]])}

    expected = model.get_audio_features(**build_inputs(WAVEFORM[:48_000])).pooler_output
    np.testing.assert_allclose(embed_waveform("clap", WAVEFORM[:48_000]), expected, atol=1e-4)
    token_map = model.audio_model(**build_inputs(WAVEFORM)).last_hidden_state[0]
    assert token_map.shape == (32, 2, 32)
    expected = pool_clap_token_map(token_map.flatten(1).T.numpy(), 10)
    np.testing.assert_allclose(embed_waveform("clap-tokens", WAVEFORM), expected, atol=1e-3)


@pytest.mark.parametrize("choice, modality, width", [("clap", "audio", 16), ("clip:Tiny", "visual", 12)])
def test_text_encoders_output_unit_vectors_independent_of_padding(tiny_weights, choice, modality, width):
    encoder = MODELS.build(get_text_tower_config({modality: resolve_extractors(choice, modality)}, modality))
    batched = encoder(["a dog", "a very much longer sentence about rain"])
    assert batched.shape == (2, width)
    assert not torch.allclose(*batched)
    torch.testing.assert_close(batched.norm(dim=1), torch.ones(2))
    torch.testing.assert_close(encoder(["a dog"]), batched[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "choice, name, width", [("r2plus1d", "r2plus1d_18", 512), ("resnet152:frames=2", "resnet152", 2048)]
)
def test_torchvision_networks_load_a_local_copy(tmp_path, monkeypatch, choice, name, width):
    from torchvision import models

    model_kwargs = {"zero_init_residual": True} if name == "resnet152" else {}
    network = models.get_model(name, **model_kwargs).eval()
    torch.save(network.state_dict(), tmp_path / f"{name}.pth")
    monkeypatch.setenv("AVVP_WEIGHTS", str(tmp_path))
    extractor, runtime = load_extractor(choice, "visual")
    path = write_clip(tmp_path / "v.mp4", 1)
    ((_, clip),) = Media.probe(path, 100).decode([extractor.reads])
    transform = next(iter(models.get_model_weights(name))).transforms()
    network.fc, pixels = torch.nn.Identity(), transform(torch.from_numpy(clip).permute(0, 3, 1, 2))
    with torch.no_grad():
        expected = network(pixels[None] if name == "r2plus1d_18" else pixels).mean(0, keepdim=True)
    assert expected.shape == (1, width)
    np.testing.assert_allclose(
        extract_stacked_features([path], extractor, runtime), expected, rtol=1e-2, atol=1e-3
    )


def test_log_mel_puts_a_tone_in_its_band():
    features = embed_waveform(
        "log-mel", np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000).astype(np.float32)
    )
    low, tone_mel, high = 1127 * np.log1p(np.array([125, 1000, 7500]) / 700)
    assert features.shape == (1, 96, 64)
    assert set(features[0].argmax(1)) == {round((tone_mel - low) / (high - low) * 65) - 1}


def test_download_error_names_weights_and_local_path(monkeypatch):
    import open_clip.factory
    import transformers

    def raise_network_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(transformers.ClapModel, "from_pretrained", raise_network_error)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", raise_network_error)
    with pytest.raises(AVVPError, match=r"no route\n.*DIR/laion/clap-htsat-fused and set AVVP_WEIGHTS"):
        load_extractor("clap", "audio")
    with pytest.raises(AVVPError, match=r"DIR/ViT-L-14-quickgelu/openai\.safetensors"):
        load_extractor("clip", "visual")


def test_loading_rejects_missing_weights(tiny_weights, tmp_path):
    from safetensors.torch import load_file, save_file

    for tag in ("", "no_such_tag"):
        with pytest.raises(AVVPError, match="Cannot load the weights Tiny"):
            load_extractor(f"clip:Tiny,pretrained={tag}", "visual")
    weights = shutil.copytree(tiny_weights / "tiny/whisper", tmp_path / "partial") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items() if "conv1" not in k}, weights)
    with pytest.raises(AVVPError, match=r"they lack the tensor encoder\.conv1"):
        load_extractor("hf:partial", "audio")
