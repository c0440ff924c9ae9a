"""The extractors of zero-shot parsing: long windows, change-based frame sampling, SigLIP 2 and taggers."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from extraction.clips import make_tone, write_clip
from extraction.test_extractors import WAVEFORM, embed_waveform, extract_stacked_features, load_extractor

from avvp_zoo import MODELS, AVVPError
from avvp_zoo.extraction.choices import resolve_extractors
from avvp_zoo.extraction.keyframes import KeyframePicture
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.sampling import compute_frame_offsets
from avvp_zoo.text.vocabulary import load_audioset_counts

SIGLIP2 = "google/siglip2-base-patch16-224"


def build_static_scene(object_intervals):
    """Render a static camera with sensor noise, and a white square during each (start, stop) interval."""
    rng = np.random.default_rng(0)

    def render_frame(time):
        pixels = rng.integers(56, 64, (64, 64, 3), np.uint8)
        if any(start <= time < stop for start, stop in object_intervals):
            pixels[20:32, 20:32] = 255
        return pixels

    return render_frame


def test_change_sampler_keeps_brief_objects_and_repeats_static_frames(tmp_path):
    path = write_clip(
        tmp_path / "v.mp4", 9, audio=None, make_frame=build_static_scene([(2.6, 2.9), (5.6, 6.4)])
    )
    chunks = [
        chunk
        for _, chunk in Media.probe(path, 100).decode([KeyframePicture((16, 16), compute_frame_offsets(5))])
    ]
    assert [second for second, chunk in enumerate(chunks) if chunk.max() > 200] == [2, 5, 6]
    assert [t for t in range(1, 9) if not np.array_equal(chunks[t], chunks[t - 1])] == [2, 3, 5, 7]


@pytest.mark.parametrize("batch_size", [1, 64])
def test_extraction_embeds_repeated_chunks_once_per_file(tmp_path, tiny_weights, batch_size):
    paths = [
        write_clip(tmp_path / f"{t}.mp4", 4, audio=None, make_frame=build_static_scene([(t, 4)]))
        for t in (1, 3)
    ]
    extractor, runtime = load_extractor("siglip-changes", "visual", batch_size=batch_size)
    embedded = []
    extractor.register_forward_hook(lambda module, inputs, features: embedded.extend(features.numpy()))
    features = extract_stacked_features(paths, extractor, runtime)
    assert len(embedded) == 4
    np.testing.assert_array_equal(features, np.stack(embedded)[[0, 1, 1, 1, 2, 2, 2, 3]])


def test_clap_windows_embeds_uniform_loudness_in_one_pass(tiny_weights):
    extractor, runtime = load_extractor("clap-windows", "audio")
    passes, tokens = [], []
    extractor.tower.register_forward_hook(lambda module, inputs, output: passes.extend(output.pooler_output))
    extractor.projection.register_forward_pre_hook(lambda module, inputs: tokens.append(inputs[0]))
    assert runtime.run(extractor, [WAVEFORM]).shape == (10, 16)
    assert len(passes) == 1
    torch.testing.assert_close(tokens[0].mean(0), passes[0], atol=1e-5, rtol=0)


def test_clap_windows_isolates_loud_seconds(tiny_weights):
    quiet = np.random.default_rng(0).normal(0, 0.003, (10, 48_000)).astype(np.float32)
    features = []
    for pitch in (1, 3):
        window = quiet.copy()
        window[4] += make_tone(pitch + np.arange(48_000) / 48_000)
        features.append(embed_waveform("clap-windows", window.ravel()))
    assert np.flatnonzero(np.abs(features[0] - features[1]).max(1) > 1e-6).tolist() == [4]


@pytest.mark.parametrize("choice", ["siglip2", f"siglip:{SIGLIP2}", f"siglip-changes:{SIGLIP2}"])
def test_siglip2_matches_preprocessor_resize(tmp_path, tiny_weights, choice):
    import transformers as hf

    frame = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    path = write_clip(tmp_path / "v.mp4", 1, make_frame=lambda time: frame)
    with av.open(path) as file:
        image = list(file.decode(video=0))[5].to_image()
    pixels = hf.SiglipImageProcessor.from_pretrained(tiny_weights / SIGLIP2)(image, return_tensors="pt")
    model = hf.SiglipModel.from_pretrained(tiny_weights / SIGLIP2)
    expected = model(torch.ones(1, 40, dtype=torch.long), **pixels).image_embeds.detach()
    np.testing.assert_allclose(
        extract_stacked_features([path], *load_extractor(choice, "visual")), expected, atol=2e-3
    )


def test_siglip2_lowercases_prompts_and_stored_configs_keep_interpolation(tiny_weights):
    upper, lower, other = MODELS.build({"type": "SigLIP2Text"})(["A Dog", "a dog", "a cat"])
    assert torch.allclose(upper, lower, atol=1e-6)
    assert not torch.allclose(other, lower, atol=1e-4)
    assert load_extractor({"type": "SigLIP", "model": SIGLIP2}, "visual")[0].reads.interpolation == "bicubic"


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_tagger_matches_transformers_in_audioset_order(tiny_weights):
    import transformers as hf

    model_dir, waveform = tiny_weights / "tiny/tagger", WAVEFORM[:32_000]
    inputs = hf.AutoFeatureExtractor.from_pretrained(model_dir)(
        waveform, sampling_rate=16_000, return_tensors="pt"
    )
    bark, speech, _ = (
        hf.AutoModelForAudioClassification.from_pretrained(model_dir)(**inputs).logits[0].sigmoid()
    )
    expected = [
        {"Bark": bark.item(), "Speech": speech.item()}.get(name, -1) for name in load_audioset_counts()
    ]
    np.testing.assert_allclose(
        embed_waveform("tagger:tiny/tagger,window=2", waveform), [expected] * 2, atol=1e-5
    )
    with pytest.raises(AVVPError, match="must predict AudioSet's classes"):
        load_extractor("tagger:tiny/keywords", "audio")


def test_predict_prepends_clap_to_tagger_and_reuses_stored_features(avvp, tiny_weights, tmp_path):
    def run_predict(out, *options):
        avvp("predict", write_clip(tmp_path / "v.wav", video=None, audio="pcm_s16le"), "--out", out, *options)
        return json.loads(Path(out, "v.json").read_text())

    options = ("--classes", "dog", "--threshold", "1e-30")
    tagged = run_predict("a", *options, "--audio", "tagger:tiny/tagger", "--features", "root")
    assert [config["type"] for config in tagged["model"]["extractors"]["audio"]] == [
        "CLAPWindows",
        "HFTagger",
    ]
    assert run_predict("b", *options, "--features", "root")["events"] == tagged["events"]
    assert run_predict("c", *options)["events"] != tagged["events"]


def test_yamnet_detects_barks(shared):
    pytest.importorskip("ai_edge_litert")
    if not (weights := os.environ.get("AVVP_TEST_YAMNET")):
        pytest.skip("needs AVVP_TEST_YAMNET, the path of YAMNet's file")
    features = extract_stacked_features(
        [shared / "cases/short/barks.opus"],
        *load_extractor(resolve_extractors(f"yamnet:{weights}", "audio"), "audio"),
    )
    assert np.flatnonzero(features[:, [*load_audioset_counts()].index("Dog")] > 0.3).tolist() == [3, 8]
    assert (features[0] == -1).sum() == 6
