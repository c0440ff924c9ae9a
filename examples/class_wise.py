"""A block that passes per-class features to a head. Try `avvp train examples/class_wise_demo.py`."""

from collections.abc import Callable

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo import MODELS
from avvp_zoo.models import Head, Temporal
from avvp_zoo.models.heads import attention_pool
from avvp_zoo.structures import Prediction, Streams


@MODELS.register_module()
class ClassWiseBlock(Temporal):
    """Adds a feature of width `size` for each class: the extra `class_features`, (2, B, T, C, size)."""

    provides = ("class_features",)
    supports_one_modality = True
    class_major = ("split.weight", "split.bias")  # So `load_from` can match its rows to classes.
    replayable = True

    def __init__(self, width: int, num_classes: int, size: int = 16) -> None:
        super().__init__()
        self.split = nn.Linear(width, num_classes * size)
        self.size = size

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        class_features = rearrange(F.relu(self.split(streams.values)), "... (c k) -> ... c k", k=self.size)
        return streams.replace(streams.values, class_features=class_features)


@MODELS.register_module()
class ClassWiseHead(Head):
    """Reads each class's logit, and its weight over time, from that class's own features."""

    needs = ("class_features",)
    supports_one_modality = True
    replayable = True

    def __init__(self, num_classes: int, size: int = 16) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, num_classes, size) / size**0.5)

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        logit, time_score = einsum(
            streams.extras["class_features"], self.weight, "m b t c k, out c k -> out m b t c"
        )
        return attention_pool(logit, time_score, streams.mask)
