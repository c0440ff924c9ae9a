"""A head that regresses the boundaries of events."""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from avvp_zoo.errors import AVVPError
from avvp_zoo.models.conv_transformer import (
    ConvStack,
    TemporalConv,
    build_scale_masks,
    concatenate_masks,
    concatenate_scales,
)
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Proposals, Streams

_PRIOR_PROB = 0.01


def _compute_covering_prob(proposals: Proposals, length: int) -> Tensor:
    """Return the (K, B, T, C) best probability among each segment's two nearest points that cover it."""
    prob = proposals.logit.sigmoid() * proposals.mask[..., None]
    if proposals.stride == 1:
        return prob
    segments = torch.arange(length, device=prob.device)
    before = segments // proposals.stride
    after = (before + 1).clamp(max=prob.shape[2] - 1)
    covering = []
    for points, side in ((before, 1), (after, 0)):
        gap = (segments - points * proposals.stride).abs()[:, None]
        is_covered = proposals.distances[..., side].index_select(2, points) >= gap
        # Past the last point, `after` equals `before`, whose distance to the onset says nothing.
        is_valid = (points > before)[:, None] if side == 0 else True
        covering.append(prob.index_select(2, points) * (is_covered & is_valid))
    return torch.maximum(*covering)


def pool_proposals(proposals: Sequence[Proposals], streams: Streams) -> Prediction:
    """Return a `Prediction` with `proposals`, and with the probabilities that follow from them.

    A segment takes the highest probability among each scale's two nearest points whose intervals cover its
    centre. A video takes the highest among its segments.
    """
    length = streams.mask.shape[1]
    prob = torch.stack([_compute_covering_prob(scale, length) for scale in proposals]).amax(0)
    prob = (prob * streams.mask[..., None]).expand(len(streams.values), -1, -1, -1)
    modality_prob = prob.amax(2)
    return Prediction(prob, modality_prob, modality_prob.amax(0), proposals=tuple(proposals))


@MODELS.register_module()
class BoundaryHead(Head):
    """The UnAV detector's two heads, which classify each point of a pyramid and regress event boundaries.

    Each head has two convolutions with a layer norm and a ReLU, and an output convolution. At scale l:

        logit = Classes(v ‖ a);  (distance to the onset, to the offset) = 2ˡ ReLU(gₗ Boundaries(v ‖ a))

    All scales share the weights, except for the learned gains gₗ. Each class has its own distances. The
    prediction's `proposals` hold both outputs, and its probabilities follow from them by `pool_proposals`.

    Args:
        width: The model's width, d, which is also the hidden width.
        num_classes: The number of classes, C.
        scales: The highest number of scales that it accepts.
        per_modality: Whether to detect audio and visual events separately. Otherwise it detects only
            audio-visual events, as in the paper, and both modalities get their probabilities.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    provides = ("proposals",)
    class_major = ("classifier.weight", "classifier.bias", "regressor.weight", "regressor.bias")

    def __init__(
        self,
        width: int,
        num_classes: int,
        scales: int = 6,
        per_modality: bool = False,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.track_count = len(data_modalities) if per_modality else 1
        widths = [len(data_modalities) * width, width, width]
        self.class_stack = ConvStack(widths)
        self.classifier = TemporalConv(width, num_classes * self.track_count, bias=True)
        nn.init.constant_(self.classifier.bias, -math.log(1 / _PRIOR_PROB - 1))
        self.boundary_stack = ConvStack(widths)
        self.regressor = TemporalConv(width, 2 * num_classes * self.track_count, bias=True)
        self.gains = nn.Parameter(torch.ones(scales))

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        if len(streams.scales) > len(self.gains):
            raise AVVPError(
                f"BoundaryHead has weights for {len(self.gains)} scales, but its input has "
                f"{len(streams.scales)}. Set model.head.scales={len(streams.scales)}."
            )
        masks = concatenate_masks(build_scale_masks(streams))
        x = concatenate_scales(streams)
        hidden, padding_value = self.class_stack(x, masks)
        logit = self.classifier(hidden, masks, padding_value).float()
        hidden, padding_value = self.boundary_stack(x, masks)
        regressed = self.regressor(hidden, masks, padding_value).float()

        lengths = [scale.mask.shape[1] for scale in streams.scales]
        logits = rearrange(logit, "b t (c k) -> k b t c", k=self.track_count).split(lengths, 2)
        regressed = rearrange(regressed, "b t (c k s) -> k b t c s", k=self.track_count, s=2)
        proposals = [
            Proposals(logits[level], (self.gains[level] * distances).relu() * 2**level, scale.mask, 2**level)
            for level, (scale, distances) in enumerate(zip(streams.scales, regressed.split(lengths, 2)))
        ]
        return pool_proposals(proposals, streams)
