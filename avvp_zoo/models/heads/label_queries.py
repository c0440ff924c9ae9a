"""The head of LEAP (Zhou et al., ECCV 2024)."""

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.slots import Head
from avvp_zoo.models.transformer import QueryLayer
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import DataSpec, Prediction, Streams


@MODELS.register_module()
class LEAPHead(Head):
    """LEAP's head, in which each class's text embedding e is a query that attends to a modality's segments.

        q = W e;  q ← Layer(q, hᵐ), for each layer;  pᵐ = σ(wₘᵀ q);  p = 1[pᵃ ≥ ½ or pᵛ ≥ ½]
        pᵐₜ = σ(the last layer's scaled products of its q′ and hᵐₜ, averaged over the heads)

    `Layer` is a pre-norm transformer layer, and q′ is its queries after attention.

    Args:
        width: The model's width, d.
        spec: The data's description, with the classes' text embeddings as they are stored.
        class_embeddings: The classes' text embeddings, of unit length. Both modalities use the visual ones,
            unless the data has only audio.
        layers: The number of layers for each modality.
        heads: The number of heads in each attention layer.
        dropout: The dropout rate on each layer's two residual branches, and inside its feed-forward network.
        attention_dropout: The dropout rate on the attention weights.
        standardise: Whether to scale the embeddings to entries of unit size. If False, they are used as
            stored.
    """

    replayable = True
    supports_one_modality = True
    training_settings = ("dropout", "attention_dropout")
    embeddings: Tensor

    def __init__(
        self,
        width: int,
        spec: DataSpec,
        class_embeddings: dict[str, Tensor],
        layers: int = 2,
        heads: int = 8,
        dropout: float = 0.2,
        attention_dropout: float = 0.1,
        standardise: bool = False,
    ) -> None:
        super().__init__()
        text_modality = spec.modalities[-1]
        normalised = class_embeddings[text_modality]
        embeddings = (
            normalised * normalised.shape[1] ** 0.5
            if standardise
            else torch.tensor(spec.prompts[text_modality][:-1])
        )
        self.register_buffer("embeddings", embeddings, persistent=False)
        self.to_queries = Linear(embeddings.shape[1], width)
        self.stacks = nn.ModuleList(
            nn.ModuleList(QueryLayer(width, heads, dropout, attention_dropout) for _ in range(layers))
            for _ in spec.modalities
        )
        self.classifiers = nn.ModuleList(Linear(width, 1) for _ in spec.modalities)

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        queries = repeat(self.to_queries(self.embeddings), "c d -> b c d", b=streams.mask.shape[0])
        segment_logits = []
        video_logits = []
        for h, stack, classifier in zip(streams.values, self.stacks, self.classifiers):
            q = queries
            for layer in stack.children():
                assert isinstance(layer, QueryLayer)
                q_prime = layer.attend(q, h, streams.mask)
                q = layer.apply_feed_forward(q_prime)
            segment_logits.append(layer.attention.compute_mean_scores(q_prime, h))  # type: ignore[union-attr, operator]
            video_logits.append(classifier(q))
        segment_prob = rearrange(segment_logits, "m b c t -> m b t c").float().sigmoid()
        modality_prob = rearrange(video_logits, "m b c 1 -> m b c").float().sigmoid()
        return Prediction(segment_prob, modality_prob, (modality_prob >= 0.5).any(0).float())
