"""Hugging Face image and video backbones."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from avvp_zoo.errors import summarize_error
from avvp_zoo.extraction.extractors.base import Extractor, validate_count
from avvp_zoo.extraction.sampling import Picture, compute_frame_offsets
from avvp_zoo.extraction.uncropped_frames import UncroppedPicture
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.utils.devices import fork_random_state
from avvp_zoo.utils.pretrained import load_visual_backbone

_MAX_IMAGE_SIDE = 1080
# The methods that run only the visual encoder of a model that has other components too.
_ENCODER_METHODS = ("get_video_features", "get_image_features", "get_vision_features")


@EXTRACTORS.register_module()
class HFVisual(Extractor):
    """Embeds each segment with a `transformers` image or video backbone, after the model's own processor.

    The embedding is the model's pooled output. Without one, it is the mean of the last hidden states.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
        frames: How many evenly spaced frames to take from each segment. An image model's embeddings of them
            are averaged. The default is 1 for an image model, and the clip length for a video model.
    """

    modality = "visual"
    alias = "hf"

    def __init__(self, model: str = "facebook/dinov2-small", frames: int | None = None) -> None:
        super().__init__()
        self.backbone, self.processor, self.clip_length = load_visual_backbone(model)
        frame_count = (self.clip_length or 1) if frames is None else frames
        validate_count("frames", frame_count, max(64, self.clip_length or 1))
        offsets = compute_frame_offsets(frame_count)
        try:
            self.reads = self._choose_frame_spec(offsets)
            black_frames = np.zeros((frame_count, *self.reads.size, 3), np.uint8)
            with torch.no_grad(), fork_random_state():
                self(torch.from_numpy(self.prepare(black_frames))[None])
        except Exception as error:  # An unsupported architecture raises many exception types.
            raise ValueError(
                f"{model} cannot embed {frame_count} frames from their pixels alone "
                f"({summarize_error(error)}). Choose a backbone such as facebook/dinov2-small"
                + ("" if frames is None else ", or leave out `frames`")
            ) from error

    def _choose_frame_spec(self, offsets: list[list[float]]) -> Picture:
        square, wide = (self.prepare(np.zeros((1, 48, width, 3), np.uint8)).shape[-2:] for width in (48, 64))
        if square != wide:  # The processor keeps the aspect ratio, but a batch needs one size.
            side = 224 if square == (48, 48) else square[0]
            return Picture((side, side), offsets, "bicubic")
        side = max(2 * max(square), _MAX_IMAGE_SIDE // len(offsets[0]))
        return UncroppedPicture((side, side), offsets, "bicubic")

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        images = [Image.fromarray(frame) for frame in chunk]
        pixels = self.processor(images, return_tensors="pt")[self.processor.model_input_names[0]]
        return pixels.flatten(0, -4).float().numpy()

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        methods = _ENCODER_METHODS if self.clip_length else _ENCODER_METHODS[1:]
        encode = next(
            (getattr(self.backbone, m) for m in methods if hasattr(self.backbone, m)), self.backbone
        )
        output = encode(pixels)
        if not isinstance(output, Tensor):
            if getattr(output, "pooler_output", None) is not None:
                output = output.pooler_output
            else:
                output = output.last_hidden_state
        if output.ndim == 4:  # (N, channels, height, width)
            return output.float().mean((2, 3))
        return output.float().mean(1) if output.ndim == 3 else output.float()

    def forward(self, batch: Tensor) -> Tensor:
        if self.clip_length:
            return self._embed_pixels(batch)
        return torch.stack([self._embed_pixels(frames) for frames in batch.unbind(1)]).mean(0)
