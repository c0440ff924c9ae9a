import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers as hf
from extraction.clips import write_clip
from extraction.test_extractors import compute_cosines, extract_stacked_features, load_extractor

from avvp_zoo import AVVPError

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
TEXT = SIZES | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
CROP = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
MIT = {f"mit_{key}": value for key, value in SIZES.items()}

# The model, its processor, the frames in a segment, and the reference embedding.
BACKBONES = {
    "dinov2": lambda: (
        hf.Dinov2Model(hf.Dinov2Config(**VISION)),
        hf.BitImageProcessor(**CROP),
        1,
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "vit_classifier": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
        hf.ViTImageProcessor(size={"height": 16, "width": 16}),
        1,
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "resnet": lambda: (
        hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 16}),
        1,
        lambda model, pixels: model(pixels).pooler_output.flatten(1),
    ),
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8)),
        hf.CLIPImageProcessor(**CROP),
        1,
        lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
    ),
    "xclip": lambda: (
        hf.XCLIPModel(
            hf.XCLIPConfig(text_config=TEXT, vision_config=VISION | MIT | {"num_frames": 2}, projection_dim=8)
        ),
        hf.VideoMAEImageProcessor(**CROP),
        2,
        lambda model, pixels: model.get_video_features(pixels).pooler_output,
    ),
    "videomae": lambda: (
        hf.VideoMAEModel(hf.VideoMAEConfig(**VISION, num_frames=2)),
        hf.VideoMAEVideoProcessor(**CROP),
        2,
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
}


@pytest.fixture
def frames():
    rng = np.random.default_rng(0)
    write_clip(Path("clip.mp4"), 2, make_frame=lambda *_: rng.integers(0, 256, (32, 48, 3), np.uint8))
    with av.open("clip.mp4") as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def extract_backbone_features(precision="fp32"):
    return extract_stacked_features([Path("clip.mp4")], *load_extractor("hf:model", "visual", precision))


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_matches_library_processor_and_forward(name, frames):
    torch.manual_seed(0)
    model, processor, frame_count, embed = BACKBONES[name]()
    model.eval().requires_grad_(False).save_pretrained("model")
    processor.save_pretrained("model")
    clips = [[frames[start + i] for i in {1: [5], 2: [2, 7]}[frame_count]] for start in (0, 10)]
    pixels = [processor(clip, return_tensors="pt")[processor.model_input_names[0]] for clip in clips]
    expected = embed(model, torch.cat(pixels))
    np.testing.assert_allclose(extract_backbone_features(), expected, atol=1e-5)
    assert compute_cosines(extract_backbone_features("bf16"), expected).min() > 0.99


def test_processor_without_crop_gives_one_input_size():
    hf.Dinov2Model(hf.Dinov2Config(**VISION)).save_pretrained("model")
    hf.BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained("model")
    assert load_extractor("hf:model", "visual")[0].reads.size == (16, 16)


def test_text_model_is_rejected():
    hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained("model")
    with pytest.raises(AVVPError, match="not an image or video backbone"):
        load_extractor("hf:model", "visual")


def test_remote_code_is_not_run():
    Path("model").mkdir()
    Path("model/code.py").write_text("open('executed', 'w').close()")
    auto_map = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    Path("model/config.json").write_text(json.dumps({"model_type": "remote", "auto_map": auto_map}))
    with pytest.raises(AVVPError, match="custom code"):
        load_extractor("hf:model", "visual")
    assert not Path("executed").exists()
