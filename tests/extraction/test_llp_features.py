"""The extractors of LLP's published features, and prediction with checkpoints that were trained on them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from extraction.clips import write_clip
from extraction.test_extractors import embed_waveform, load_extractor
from PIL import Image
from tiny_data import QUICK_TRAINING_ARGS
from tiny_networks import save_laion_clap
from torch import nn

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.extraction.extractors.vggish import VGGishNetwork
from avvp_zoo.extraction.media import Media
from avvp_zoo.inference.trained import TrainedModel
from avvp_zoo.structures import Batch
from avvp_zoo.utils import pretrained

LLP_TYPES = {"audio": ["VGGish"], "visual": ["ResNet152OnJPEG", "R2Plus1DOnJPEG"]}


class PooledProjection(nn.Module):
    """A stand-in for a visual network that has its output width, and runs in microseconds."""

    def __init__(self, width):
        super().__init__()
        self.projection = nn.Linear(3, width)
        self.preprocess_cfg = {"mean": [0.5] * 3, "std": [0.5] * 3, "size": 16}

    def forward(self, pixels):
        return self.projection(pixels.flatten(2).mean(2))


@pytest.fixture(scope="module")
def llp_weights_dir(tmp_path_factory):
    weights_dir = tmp_path_factory.mktemp("llp_weights")
    torch.manual_seed(0)
    network = VGGishNetwork(stem_channels=2, hidden_width=16)
    # The published file predates the zip format.
    torch.save(network.state_dict(), weights_dir / "vggish.pth", _use_new_zipfile_serialization=False)
    save_laion_clap(weights_dir, stem_width=96)
    return weights_dir


@pytest.fixture(autouse=True)
def llp_networks(llp_weights_dir, monkeypatch):
    from torchvision import models

    def load_torchvision(name, tag, weights):
        width = {"resnet152": 2048, "r2plus1d_18": 512}[name]
        return PooledProjection(width), models.get_model_weights(name)[tag].transforms()

    def load_open_clip(model, tag):
        return nn.ModuleDict({"visual": PooledProjection(768)}), None

    monkeypatch.setenv("AVVP_WEIGHTS", str(llp_weights_dir))
    monkeypatch.setattr("avvp_zoo.extraction.extractors.vision.load_torchvision", load_torchvision)
    monkeypatch.setattr("avvp_zoo.extraction.extractors.vision.load_open_clip", load_open_clip)


def get_extractor_types(extractor_config):
    return {modality: [config["type"] for config in extractor_config[modality]] for modality in LLP_TYPES}


def test_vggish_front_end_matches_reference_values():
    times = np.arange(16_000) / 16_000
    chirp = 0.5 * np.sin(2 * np.pi * (100 * times + 3700 * times**2))
    log_mel = load_extractor("vggish", "audio")[0].prepare(chirp.astype(np.float32))
    assert log_mel.shape == (96, 64)
    # From `log_mel_spectrogram` in VGGish's mel_features.py.
    expected = [3.3631, 3.6141, 3.2424, 4.1916, 4.4239, 4.9633]
    np.testing.assert_allclose(log_mel[[0, 0, 10, 40, 70, 95], [0, 2, 17, 42, 56, 63]], expected, atol=1e-3)


def test_vggish_nearest_resampling_aliases_like_moviepy(tmp_path):
    def compute_peak(choice):
        extractor = load_extractor(choice, "audio")[0]
        ((_, chunk),) = Media.probe(path, 100).decode([extractor.reads])
        return extractor.prepare(chunk)[10:].max()

    def synthesize_12_khz_tone(times):
        return 0.3 * np.sin(2 * np.pi * 12_000 * times)

    path = write_clip(tmp_path / "v.wav", 1, None, "pcm_s16le", 44_100, make_waveform=synthesize_12_khz_tone)
    assert compute_peak("vggish") < -3
    assert compute_peak("vggish:resampling=nearest") > 3


def test_vggish_flattens_channels_last_and_ends_in_relu():
    waveform = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)
    extractor = load_extractor("vggish", "audio")[0]
    feature_maps = extractor.network.features(torch.from_numpy(extractor.prepare(waveform))[None, None])
    logits = extractor.network.embeddings[:-1](feature_maps.permute(0, 2, 3, 1).flatten(1))
    assert logits.shape == (1, 128)
    assert logits.min() < 0
    np.testing.assert_allclose(embed_waveform("vggish", waveform), logits.relu(), atol=1e-6)


def test_vggish_download_is_verified_and_cached(llp_weights_dir, tmp_path, monkeypatch):
    downloads = []

    def download_url_to_file(url, destination, hash_prefix, progress):
        downloads.append((url.rpartition("/")[2], hash_prefix))
        Path(destination).write_bytes((llp_weights_dir / "vggish.pth").read_bytes())

    monkeypatch.delenv("AVVP_WEIGHTS")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download_url_to_file)
    for _ in range(2):
        assert pretrained.load_vggish(dict, None).keys() == VGGishNetwork(1, 1).state_dict().keys()
    assert downloads == [("vggish-10086976.pth", "10086976")]


@pytest.mark.parametrize("height, width", [(90, 160), (310, 270)])
def test_resnet_jpeg_frames_match_torchvision_resize_and_crop(tmp_path, height, width):
    from torchvision.transforms import CenterCrop, Resize

    frame = np.random.default_rng(0).integers(0, 256, (height // 10, width // 10, 3), np.uint8)
    frame = frame.repeat(10, 0).repeat(10, 1)
    spec = load_extractor("resnet152-jpeg", "visual")[0].reads
    path = write_clip(tmp_path / "v.mp4", 1, audio=None, make_frame=lambda time: frame)
    ((_, chunk),) = Media.probe(path, 100).decode([spec])
    assert chunk.shape == (8, 224, 224, 3)
    jpeg = io.BytesIO()
    Image.fromarray(frame).save(jpeg, "JPEG")
    expected = CenterCrop(224)(Resize(256)(Image.open(jpeg)))
    np.testing.assert_allclose(
        spec.create_sampler()._decode_jpeg(jpeg.getvalue()).astype(int), expected, atol=1
    )


def test_extract_llp_preset_writes_llp_widths(avvp, tmp_path):
    avvp("extract", write_clip(tmp_path / "v.mp4", 2), "--out", "root", "--preset", "llp")
    stored = json.loads(Path("root/features/recipe.json").read_text())
    assert get_extractor_types(stored["extractors"]) == LLP_TYPES
    assert stored["widths"] == {"audio": [128], "visual": [2048, 512]}
    assert np.load("root/features/visual/v.npy").shape == (2, 2560)


@pytest.mark.parametrize(
    "config, expected_types",
    [
        ("han_llp", LLP_TYPES),
        ("coleaf_llp", LLP_TYPES | {"visual": ["ResNet152FramesOnJPEG", "R2Plus1DOnJPEG"]}),
        ("tencats_llp", {"audio": ["LaionCLAPTokenMap"], "visual": ["OpenCLIP", "R2Plus1DOnJPEG"]}),
    ],
)
def test_llp_checkpoint_predicts_on_video(avvp, roots, tmp_path, config, expected_types):
    avvp("train", config, "--data-root", roots["LLP"], "--work-dir", "run", *QUICK_TRAINING_ARGS)
    # A stored extractor config would change the fingerprint, so existing runs could not resume.
    assert (Checkpoint.load("run/best.pth").spec.recipe is None) == (expected_types["audio"] == ["VGGish"])
    avvp("predict", write_clip(tmp_path / "v.mp4", 2), "--checkpoint", "run/best.pth", "--out", "out")
    result = json.loads(Path("out/v.json").read_text())
    assert get_extractor_types(result["model"]["extractors"]) == expected_types


def test_nonlinear_encoder_reads_resnet_frames_separately(avvp, roots):
    avvp("train", "cmpae_llp", "--data-root", roots["LLP"], "--work-dir", "run", *QUICK_TRAINING_ARGS)
    model = TrainedModel("run/best.pth", {}, torch.device("cpu"), None, None)
    audio, frames, motion = torch.randn(1, 3, 128), torch.randn(1, 3, 8, 2048), torch.randn(1, 3, 512)
    batch = Batch(["v"], {"audio": [audio], "visual": [frames, motion]}, torch.ones(1, 3, dtype=torch.bool))
    with torch.no_grad():
        (expected,) = model.model.decode(model.model(batch), batch)
    features = {"audio": [audio[0].numpy()], "visual": [frames[0].flatten(1).numpy(), motion[0].numpy()]}
    np.testing.assert_array_equal(model.parse(features, 3, list(LLP_TYPES))[0], expected.segment_prob)


def test_token_map_model_reads_windows_aligned_to_clap_chunks(avvp, roots):
    avvp("train", "nrep_llp", "--data-root", roots["LLP"], "--work-dir", "run", *QUICK_TRAINING_ARGS)
    model = TrainedModel("run/best.pth", {}, torch.device("cpu"), None, None)
    assert get_extractor_types(model.extractor_config)["audio"] == ["LaionCLAPTokenWindows"]
    rng = np.random.default_rng(0)
    features = {
        modality: [
            rng.standard_normal((23, *spec.shape), np.float32)
            for spec in model.spec.get_inputs(modality).values()
        ]
        for modality in LLP_TYPES
    }
    second_chunk = {modality: [array[10:20] for array in arrays] for modality, arrays in features.items()}
    prob = model.parse(features, 23, list(LLP_TYPES))[0]
    assert len(prob) == 23
    np.testing.assert_array_equal(prob[10:20], model.parse(second_chunk, 10, list(LLP_TYPES))[0])
