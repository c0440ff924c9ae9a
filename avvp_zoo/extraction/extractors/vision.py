"""Pretrained image and video networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.extraction.extractors.base import Extractor, validate_count
from avvp_zoo.extraction.jpeg_frames import JPEGFrameSpec
from avvp_zoo.extraction.keyframes import KeyframePicture
from avvp_zoo.extraction.sampling import Picture, compute_frame_offsets
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.utils.pretrained import load_open_clip, load_siglip, load_torchvision, read_siglip_interpolation

# Ten of a clip's 80 eighths of a second, evenly from the first to the last. One falls in each second.
_VALOR_FRAME_OFFSETS = [[(round(79 * second / 9) + 0.5) / 8 - second] for second in range(10)]


def _normalize_pixels(clips: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Turn (..., H, W, 3) bytes into standardized (..., 3, H, W) values."""
    pixels = clips / 255
    return ((pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)).movedim(-1, -3)


@EXTRACTORS.register_module()
class OpenCLIP(Extractor):
    """Embeds one frame of each second with OpenCLIP, as a unit vector that can be compared with text.

    The frame is resized to the model's input size without cropping.

    Args:
        model: The name of an OpenCLIP architecture.
        pretrained: One of that architecture's OpenCLIP tags, or a local file of weights.
        sampling: Which frame to take. `middle` is each second's middle frame. `valor-jpeg` picks, compresses
            and resizes frames as VALOR does. `valor` is an approximation of that, for features that earlier
            releases extracted.
    """

    modality = "visual"
    alias = "clip"
    text_tower = "CLIPText"

    def __init__(
        self, model: str = "ViT-L-14-quickgelu", pretrained: str = "openai", sampling: str = "middle"
    ) -> None:
        super().__init__()
        if sampling not in ("middle", "valor-jpeg", "valor"):
            raise ValueError(f"sampling must be middle, valor-jpeg or valor, got {sampling!r}")
        self.tower = load_open_clip(model, pretrained)[0].visual
        preprocess_cfg = self.tower.preprocess_cfg
        self.pixel_statistics = preprocess_cfg["mean"], preprocess_cfg["std"]
        size = (
            (preprocess_cfg["size"],) * 2
            if isinstance(preprocess_cfg["size"], int)
            else tuple(preprocess_cfg["size"])
        )
        if sampling == "valor-jpeg":
            self.reads = JPEGFrameSpec(size, compute_frame_offsets(1), antialias=False)
        elif sampling == "valor":
            self.reads = Picture(size, _VALOR_FRAME_OFFSETS, antialias=False)
        else:
            self.reads = Picture(size, compute_frame_offsets(1), preprocess_cfg["interpolation"])

    def forward(self, batch: Tensor) -> Tensor:
        output = self.tower(_normalize_pixels(batch[:, 0], *self.pixel_statistics))
        # Captioning models return their tokens too.
        return F.normalize((output[0] if isinstance(output, tuple) else output).float(), dim=-1)


@EXTRACTORS.register_module()
class SigLIP(Extractor):
    """Embeds each second's middle frame with SigLIP 1, as a unit vector that can be compared with text.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    modality = "visual"
    alias = "siglip"
    text_tower = "SigLIPText"

    def __init__(self, model: str = "google/siglip-base-patch16-224") -> None:
        super().__init__()
        self.tower = load_siglip(model)[0].vision_model
        self.reads = Picture((self.tower.config.image_size,) * 2, compute_frame_offsets(1), "bicubic")

    def forward(self, batch: Tensor) -> Tensor:
        output = self.tower(_normalize_pixels(batch[:, 0], [0.5] * 3, [0.5] * 3))
        return F.normalize(output.pooler_output.float(), dim=-1)


@EXTRACTORS.register_module()
class SigLIP2(SigLIP):
    """Embeds each second's middle frame with SigLIP 2, as a unit vector that can be compared with text.

    Unlike `SigLIP`, it resizes frames with the interpolation that the model's preprocessor names.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    alias = "siglip2"
    text_tower = "SigLIP2Text"

    def __init__(self, model: str = "google/siglip2-base-patch16-224") -> None:
        super().__init__(model)
        self.reads = Picture(
            (self.tower.config.image_size,) * 2, compute_frame_offsets(1), read_siglip_interpolation(model)
        )


@EXTRACTORS.register_module()
class SigLIPChanges(SigLIP):
    """Embeds one frame of each second with SigLIP 1 or 2, choosing the frame so as to catch brief events.

    Of five frames in each second it takes the middle one, unless another differs far more from the recent
    background. If the frame has hardly changed, the previous embedding is reused.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    alias = "siglip-changes"
    text_tower = "SigLIPText"

    def __init__(self, model: str = "google/siglip-base-patch16-224") -> None:
        super().__init__(model)
        size = (self.tower.config.image_size,) * 2
        self.reads = KeyframePicture(size, compute_frame_offsets(5), read_siglip_interpolation(model))


@EXTRACTORS.register_module()
class R2Plus1D(Extractor):
    """Extracts motion features with R(2+1)D-18 (Kinetics-400), from eight 112×112 frames a second.

    Args:
        weights: A local file with the state dict. By default torchvision's weights are downloaded.
    """

    modality = "visual"
    alias = "r2plus1d"

    def __init__(self, weights: str | None = None) -> None:
        super().__init__()
        self.network, transforms = load_torchvision("r2plus1d_18", "KINETICS400_V1", weights)
        self.network.fc = nn.Identity()
        self.pixel_statistics = (transforms.mean, transforms.std)
        self.reads = Picture((112, 112), compute_frame_offsets(8))

    def forward(self, batch: Tensor) -> Tensor:
        return self.network(_normalize_pixels(batch, *self.pixel_statistics).transpose(1, 2))


@EXTRACTORS.register_module()
class R2Plus1DOnJPEG(R2Plus1D):
    """Extracts the features of `R2Plus1D` from frames that are sampled and JPEG-compressed as LLP's were.

    Args:
        weights: A local file with the state dict. By default torchvision's weights are downloaded.
    """

    alias = "r2plus1d-jpeg"

    def __init__(self, weights: str | None = None) -> None:
        super().__init__(weights)
        self.reads = JPEGFrameSpec((112, 112), compute_frame_offsets(8))


@EXTRACTORS.register_module()
class ResNet152(Extractor):
    """Extracts ResNet-152 (ImageNet) features from center crops of frames, averaged over each second.

    Args:
        weights: A local file with the state dict. By default torchvision's weights are downloaded.
        frames: How many evenly spaced frames to take from each second.
    """

    modality = "visual"
    alias = "resnet152"

    def __init__(self, weights: str | None = None, frames: int = 8) -> None:
        super().__init__()
        validate_count("frames", frames, 64)
        self.network, transforms = load_torchvision("resnet152", "IMAGENET1K_V1", weights)
        self.network.fc = nn.Identity()
        self.pixel_statistics = (transforms.mean, transforms.std)
        self.reads = Picture((224, 224), compute_frame_offsets(frames), crop=224 / 256)

    def _embed_frames(self, batch: Tensor) -> list[Tensor]:
        return [
            self.network(_normalize_pixels(frames, *self.pixel_statistics)).float()
            for frames in batch.unbind(1)
        ]

    def forward(self, batch: Tensor) -> Tensor:
        features = self._embed_frames(batch)
        return sum(features[1:], features[0]) / len(features)


@EXTRACTORS.register_module()
class ResNet152OnJPEG(ResNet152):
    """Extracts the features of `ResNet152` from frames that are sampled and JPEG-compressed as LLP's were.

    Each of a second's eight frames is resized to a shorter side of 256, and then center-cropped to 224×224.

    Args:
        weights: A local file with the state dict. By default torchvision's weights are downloaded.
    """

    alias = "resnet152-jpeg"

    def __init__(self, weights: str | None = None) -> None:
        super().__init__(weights)
        self.reads = JPEGFrameSpec((224, 224), compute_frame_offsets(8), crop=224 / 256)


@EXTRACTORS.register_module()
class ResNet152FramesOnJPEG(ResNet152OnJPEG):
    """Concatenates the eight frame features that `ResNet152OnJPEG` averages, into 8 × 2048 values.

    Models that were trained on LLP with a nonlinear encoder, such as CoLeaF, read the frames separately.

    Args:
        weights: A local file with the state dict. By default torchvision's weights are downloaded.
    """

    alias = "resnet152-jpeg-frames"
    frames_per_row = 8

    def forward(self, batch: Tensor) -> Tensor:
        return torch.cat(self._embed_frames(batch), 1)
