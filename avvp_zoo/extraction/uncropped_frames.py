"""Frames that keep their aspect ratio, for an extractor that resizes and crops them itself."""

from dataclasses import dataclass

import av
import numpy as np

from avvp_zoo.extraction.sampling import FrameSampler, Picture, resize_image, to_upright_rgb


@dataclass(frozen=True)
class UncroppedPicture(Picture):
    """Frames at their own size. Those that exceed `size` on both sides are scaled down, to bound memory."""

    def create_sampler(self) -> "UncroppedFrameSampler":
        return UncroppedFrameSampler(self)


class UncroppedFrameSampler(FrameSampler):
    def _resize_frame(self, frame: av.VideoFrame | None) -> np.ndarray:
        if frame is None:
            return super()._resize_frame(frame)
        image = to_upright_rgb(frame).copy()
        height, width = image.shape[:2]
        scale = min(self.spec.size) / min(height, width)
        if scale >= 1:
            return image
        return resize_image(image, (round(height * scale), round(width * scale)), self.spec)

    def _build_chunk(self, clip: list[np.ndarray]) -> np.ndarray:
        size = clip[-1].shape[:2]  # A stream can change its resolution within a segment.
        return np.stack(
            [image if image.shape[:2] == size else resize_image(image, size, self.spec) for image in clip]
        )
