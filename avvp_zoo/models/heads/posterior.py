"""A head that models why a segment carries its video's label."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout, Linear, elu
from avvp_zoo.models.layers import softmax_over_time
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams

_PRIOR_LOGIT = -4.0
# Adam moves a scalar parameter by about the learning rate each step, so without a gain b learns too slowly.
_BACKGROUND_GAIN = 20.0
_MEAN_FIELD_ITERATIONS = 3
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"elu": elu, "gelu": F.gelu}


def _sum_neighbours(values: Tensor) -> Tensor:
    """Return the sum of the previous and the next segment of (..., T, C), with zeros beyond both ends."""
    padded = F.pad(values, (0, 0, 1, 1))
    return padded[..., :-2, :] + padded[..., 2:, :]


@MODELS.register_module()
class PosteriorHead(Head):
    """The head of our recommended recipe, which models why a segment carries its video's label.

    A segment's video has label c if the event is in that segment, or else at a background rate b, which is
    learned for each modality and class:

        z = Wᵐ activation(h)
        label_prob = σ(z) + (1 − σ(z)) b      trained on video labels by `SegmentLabelBCE`
        segment_prob = σ(z − log b)           the event is here, given that the video has the label
        zᵐ = Σₜ softmaxₜ(z / τ) z;  p = σ(log Σₘ exp zᵐ)

    So a segment that does not show the event is explained by b, and is not pushed towards 1. Neighbouring
    segments and the other modality then adjust the logit of `segment_prob`, and `smoothing` averages the
    result with its neighbours. `label_prob` is an extra, (2, B, T, C).

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        continuity: The logit that each neighbouring segment adds at probability 1, or subtracts at 0.
        coupling: The logit that the other modality's segment adds at probability 1, or subtracts at 0.
            It has no effect with one modality.
        data_modalities: The modalities that the data has.
        activation: `"elu"` or `"gelu"`.
        dropout: The dropout rate after the activation.
        pooling_temperature: τ. A higher value pools the video's logit from more segments.
        smoothing: The weight of each neighbouring segment in a moving average of `segment_prob`, from 0 to
            1/3. Above 0, the prediction has no `segment_logit`.
    """

    replayable = True
    supports_one_modality = True
    provides = ("label_prob",)

    def __init__(
        self,
        width: int,
        num_classes: int,
        continuity: float = 1.0,
        coupling: float = 0.0,
        data_modalities: tuple[str, ...] = MODALITIES,
        activation: Literal["elu", "gelu"] = "elu",
        dropout: float = 0.0,
        pooling_temperature: float = 1.0,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be 'elu' or 'gelu', got {activation!r}")
        if not pooling_temperature > 0:
            raise ValueError(f"pooling_temperature must be above 0, got {pooling_temperature!r}")
        if not 0 <= smoothing <= 1 / 3:
            raise ValueError(f"smoothing must be from 0 to 1/3, got {smoothing!r}")
        self.classifiers = nn.ModuleList(Linear(width, num_classes) for _ in data_modalities)
        self.background = nn.Parameter(torch.zeros(len(data_modalities), 1, 1, num_classes))
        self.num_classes = num_classes
        self.continuity = continuity
        self.coupling = coupling
        self.activation = _ACTIVATIONS[activation]
        self.dropout = Dropout(dropout)
        self.pooling_temperature = pooling_temperature
        self.smoothing = smoothing

    def _smooth_logits(self, unary_logit: Tensor, mask: Tensor) -> Tensor:
        """Run mean-field inference on a chain over time, with edges between the modalities."""
        logit = unary_logit
        for _ in range(_MEAN_FIELD_ITERATIONS):
            message = (logit / 2).tanh() * rearrange(mask, "b t -> b t 1")  # 2σ(logit) − 1
            logit = unary_logit + self.continuity * _sum_neighbours(message)
            if len(message) > 1:
                logit = logit + self.coupling * message.flip(0)
        return logit

    def _smooth_probabilities(self, prob: Tensor, mask: Tensor) -> Tensor:
        """Return the moving average. At a video's ends, a segment keeps its missing neighbour's weight."""
        neighbour_weight = self.smoothing * rearrange(mask, "b t -> b t 1").float()
        centre_weight = 1 - _sum_neighbours(neighbour_weight)
        # Rounding can take the sum above 1.
        return (centre_weight * prob + _sum_neighbours(neighbour_weight * prob)).clamp(max=1)

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        activated = self.dropout(self.activation(streams.values))
        z = torch.stack([classifier(h) for classifier, h in zip(self.classifiers, activated)])
        z = z.float() + _PRIOR_LOGIT
        log_background = F.logsigmoid(_BACKGROUND_GAIN * self.background - math.log(self.num_classes))
        event_prob = z.sigmoid()
        posterior = self._smooth_logits(z - log_background, streams.mask)
        segment_prob = posterior.sigmoid()
        if self.smoothing:
            segment_prob = self._smooth_probabilities(segment_prob, streams.mask)
        pooled = (softmax_over_time(z / self.pooling_temperature, streams.mask) * z).sum(2)
        return Prediction(
            segment_prob=segment_prob,
            modality_prob=pooled.sigmoid(),
            video_prob=pooled.logsumexp(0).sigmoid(),
            segment_logit=None if self.smoothing else posterior,
            extras={"label_prob": event_prob + (1 - event_prob) * log_background.exp()},
        )
