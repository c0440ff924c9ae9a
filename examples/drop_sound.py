"""A transform of the training batch. Train it with `avvp train examples/drop_sound_demo.py`."""

from dataclasses import replace

import torch

from avvp_zoo import MODELS
from avvp_zoo.models import Transform
from avvp_zoo.structures import Batch


@MODELS.register_module()
class DropSound(Transform):
    """Zeroes the (B, T, D) audio features of a fraction `rate` of the segments.

    The extra `heard` (B, T) is True for the other segments.
    """

    provides = ("heard",)
    replayable = True

    def __init__(self, rate: float = 0.1) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, batch: Batch) -> Batch:
        keep_mask = torch.rand(batch.mask.shape, device=batch.mask.device) >= self.rate
        audio = [stream * keep_mask[..., None] for stream in batch.inputs["audio"]]
        return replace(
            batch, inputs=batch.inputs | {"audio": audio}, extras=batch.extras | {"heard": keep_mask}
        )
