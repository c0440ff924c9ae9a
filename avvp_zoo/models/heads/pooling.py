"""Heads that pool segment probabilities with learned attention over time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avvp_zoo.models.class_wise import ClassWiseLinear
from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.layers import softmax_over_time, to_modality_pair
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams


def attention_pool(
    logit: Tensor, time_score: Tensor, mask: Tensor, modality_weight: Tensor | None = None
) -> Prediction:
    """Pool over time: pᵐ = Σₜ softmaxₜ(score) · σ(logit). With no modality weights, p is the larger pᵐ."""
    logit = logit.float()
    prob = logit.sigmoid()
    weighted = softmax_over_time(time_score, mask) * prob
    modality_prob = weighted.sum(2)
    video_prob = (
        modality_prob.amax(0) if modality_weight is None else (weighted * modality_weight).sum((0, 2))
    )
    return Prediction(prob, modality_prob, video_prob, segment_logit=logit)


@MODELS.register_module()
class MMILHead(Head):
    """HAN's multimodal multiple-instance pooling, which averages segment probabilities with attention.

        pᵐₜ = σ(W h);  w = softmax over time;  a = softmax over modality;  pᵐ = Σₜ w pᵐₜ;  p = Σₘ Σₜ w a pᵐₜ

    The attention weights w and a come from linear maps of the features h. The modalities share all weights.
    With one modality, a = 1.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, width: int, num_classes: int, data_modalities: tuple[str, ...] = MODALITIES) -> None:
        super().__init__()
        self.classifier = Linear(width, num_classes)
        self.time_attention = Linear(width, num_classes)
        self.modality_attention = Linear(width, num_classes) if len(data_modalities) > 1 else None

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        h = streams.values
        modality_weight = (
            None if self.modality_attention is None else self.modality_attention(h).float().softmax(0)
        )
        return attention_pool(self.classifier(h), self.time_attention(h), streams.mask, modality_weight)


@MODELS.register_module()
class ClassWiseMMILHead(Head):
    """MM-CSE's head: `MMILHead` on the extra `per_class`, with separate weights for each class.

    Args:
        num_classes: The number of classes, C.
        class_width: The width of each class's feature in `per_class`.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    needs = ("per_class",)

    def __init__(
        self, num_classes: int, class_width: int = 128, data_modalities: tuple[str, ...] = MODALITIES
    ) -> None:
        super().__init__()
        self.classifier = ClassWiseLinear(num_classes, class_width, 1)
        self.time_attention = ClassWiseLinear(num_classes, class_width, 1)
        self.modality_attention = (
            ClassWiseLinear(num_classes, class_width, 1) if len(data_modalities) > 1 else None
        )

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        h = streams.extras["per_class"]
        logit = self.classifier(h)[..., 0]
        time_score = self.time_attention(h)[..., 0]
        modality_weight = (
            None if self.modality_attention is None else self.modality_attention(h)[..., 0].float().softmax(0)
        )
        return attention_pool(logit, time_score, streams.mask, modality_weight)


@MODELS.register_module()
class UnimodalHead(Head):
    """The head of CoLeaF's reference branch, which pools each modality over time with its own weights.

        pᵐ = Σₜ softmaxₜ(W′ᵐ h) · σ(Wᵐ h)

    The video's joint probability is the larger of the two.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        classifier_dropout: The (audio, visual) dropout rates on the classifier's input. The attention over
            time gets no dropout.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    training_settings = ("classifier_dropout",)

    def __init__(
        self,
        width: int,
        num_classes: int,
        classifier_dropout: Sequence[float] = (0.0, 0.0),
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.classifiers = nn.ModuleList(Linear(width, num_classes) for _ in data_modalities)
        self.time_attentions = nn.ModuleList(Linear(width, num_classes) for _ in data_modalities)
        dropout_rates = to_modality_pair("classifier_dropout", classifier_dropout)
        self.dropouts = nn.ModuleList(Dropout(p) for p in select_modalities(dropout_rates, data_modalities))

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        modalities = streams.values.unbind()
        logit = torch.stack(
            [layer(dropout(h)) for layer, dropout, h in zip(self.classifiers, self.dropouts, modalities)]
        )
        time_score = torch.stack([layer(h) for layer, h in zip(self.time_attentions, modalities)])
        return attention_pool(logit, time_score, streams.mask)


@MODELS.register_module()
class ATPHead(Head):
    """Adaptive temporal pooling, reconstructed for FC2, which learns how sharply to pool over time.

        pᵐ = Σₜ softmaxₜ(score(h) / τ) · σ(W h)

    The temperature τ > 0 is learned for each modality and class. A small one selects the best segment, and a
    large one averages them all.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(self, width: int, num_classes: int, data_modalities: tuple[str, ...] = MODALITIES) -> None:
        super().__init__()
        self.classifier = Linear(width, num_classes)
        self.score = Linear(width, num_classes)
        self.log_temperature = nn.Parameter(torch.zeros(len(data_modalities), 1, 1, num_classes))

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        logit = self.classifier(streams.values)
        time_score = self.score(streams.values) / self.log_temperature.exp()
        return attention_pool(logit, time_score, streams.mask)
