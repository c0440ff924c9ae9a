"""Our changes to CATS, and the controls for ablating its hops."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.temporal.cats import CATS
from avvp_zoo.registry import MODELS


@MODELS.register_module()
class CATSVariant(CATS):
    """Our variant of `CATS`, with arguments that are not in its paper. Their defaults give the same block.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        summary: Whether to blend in the video's mean, u. It is the same for every segment, so it says nothing
            about when an event happens.
        noise: The scale of the Gumbel noise. At 1 it dominates preferences that a short schedule can learn.
        gain: A factor on the weights `W_K` and `w_λ`, which sets how fast they learn.
        hops: The way to choose hops: `learned`, or as a control `fixed` (the k shortest) or `random` (by
            position, the same for every class).
        **kwargs: The other arguments of `CATS`.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        width: int,
        num_classes: int,
        summary: bool = True,
        noise: float = 1.0,
        gain: float = 1.0,
        hops: str = "learned",
        **kwargs: Any,
    ) -> None:
        if hops not in ("learned", "fixed", "random"):
            raise ValueError(f"hops must be 'learned', 'fixed' or 'random', got {hops!r}")
        self.summary = summary
        self.noise = noise
        self.gain = gain
        self.hops = hops
        self.initial_preference /= gain
        self.initial_decay /= gain
        super().__init__(width, num_classes, **kwargs)

    def create_gate(self, width: int) -> None:
        if self.summary:
            super().create_gate(width)

    def blend_in_summary(self, h: Tensor, mask: Tensor) -> Tensor:
        return super().blend_in_summary(h, mask) if self.summary else h

    def get_class_weights(self) -> tuple[Tensor, Tensor]:
        return self.gain * self.hop_preference, self.gain * self.decay

    def sample_noise(self, reference: Tensor) -> Tensor:
        return self.noise * super().sample_noise(reference)

    def choose_hops(self, preference: Tensor) -> Tensor:
        if self.hops == "learned":
            return super().choose_hops(preference)
        hop = torch.arange(1, self.max_hop + 1, device=preference.device)
        if self.hops == "fixed":
            return super().choose_hops(-hop.expand_as(preference))
        # A hash of position and hop, so that evaluation stays deterministic.
        segment = rearrange(torch.arange(1, preference.shape[1] + 1, device=hop.device), "t -> t 1")
        return super().choose_hops(((7919 * segment + 104_729 * hop) ** 2 % 1009).expand_as(preference))
