"""A head with no weights for any one class. Train it with `avvp train examples/text_head_demo.py`."""

import torch
from einops import einsum
from torch import Tensor, nn

from avvp_zoo import MODELS
from avvp_zoo.models import Head
from avvp_zoo.models.heads import attention_pool
from avvp_zoo.structures import Prediction, Streams


@MODELS.register_module()
class TextHead(Head):
    """logit = h · (W eᶜ) + b, where eᶜ embeds class c's prompt. The logits also weigh the segments."""

    replayable = True
    supports_one_modality = True

    def __init__(self, width: int, class_embeddings: dict[str, Tensor]) -> None:  # Both are injected.
        super().__init__()
        self.projections = nn.ModuleDict()
        for modality, embeddings in class_embeddings.items():
            # Not persistent, so the checkpoint's weights fit any classes.
            self.register_buffer(modality, embeddings, persistent=False)
            self.projections[modality] = nn.Linear(embeddings.shape[1], width)
        self.bias = nn.Parameter(torch.tensor(-2.0))

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        class_vectors = torch.stack([self.projections[m](self.get_buffer(m)) for m in self.projections])
        logit = einsum(streams.values, class_vectors, "m b t d, m c d -> m b t c") + self.bias
        return attention_pool(logit, logit, streams.mask)
