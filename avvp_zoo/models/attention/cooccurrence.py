"""Fine-grained semantic enhancement, from MM-CSE (Zhao et al., AAAI 2025)."""

from copy import deepcopy

import torch
from einops import rearrange
from torch import Tensor, nn

from avvp_zoo.models.kernels import Dropout, Linear, linear
from avvp_zoo.models.layers import cosine_similarity, mean_over_time
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.models.slots import Attention
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Attended, Streams


def _compute_global_context(keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two factors of F(k, v) = σ(cos(k, g)) g, where g is each class's mean of v over time."""
    g = rearrange(mean_over_time(values.flatten(-2), mask), "m b (c k) -> m b 1 c k", c=values.shape[-2])
    return cosine_similarity(keys, g)[..., None].sigmoid().to(g.dtype), g


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, feed_forward: int, dropout: float, cross_modal: bool) -> None:
        super().__init__()
        self.within_attention = MultiheadAttention(width, heads, dropout)
        self.within_key = Linear(width, width)
        self.within_value = Linear(width, width)
        self.within_output = Linear(width, width)
        self.cross_modal = cross_modal
        if cross_modal:
            self.cross_attention = MultiheadAttention(width, heads, dropout)
            self.cross_projection = Linear(width, width)
            self.cross_output = Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.linear1 = Linear(width, feed_forward)
        self.linear2 = Linear(feed_forward, width)
        self.dropout = Dropout(dropout)

    def _apply_feed_forward(self, summed: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.linear1(self.norm(summed)).relu()))

    def forward(self, h: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the output and each attention's (2, B, T, heads, C, C) weights."""
        # A linear layer's output is a view, and changing it in place would make the backward pass copy it.
        other_modality = h.flip(0) if self.cross_modal else None
        attended, within_weights = self.within_attention.attend_with_weights(h, h)
        p = attended + h
        keys = self.within_key(p).relu()
        values = self.within_value(p).relu()
        within_gate, within_g = _compute_global_context(keys, values, mask)
        if other_modality is None:
            return self._apply_feed_forward(self.within_output(h + within_gate * within_g)), [within_weights]

        attended, cross_weights = self.cross_attention.attend_with_weights(h, other_modality)
        q = attended + h
        keys = self.cross_projection(q).relu()
        values = self.cross_projection(other_modality).relu()
        cross_gate, cross_g = _compute_global_context(keys, values, mask)

        # W₁(h + σ₁ g₁) + W₂(h + σ₂ g₂), multiplied out so that each g is projected once for its video.
        w1 = self.within_output
        w2 = self.cross_output
        summed = linear(h, w1.weight + w2.weight, w1.bias + w2.bias)
        summed = summed.addcmul(within_gate, linear(within_g, w1.weight))
        summed = summed.addcmul(cross_gate, linear(cross_g, w2.weight))

        return self._apply_feed_forward(summed), [within_weights, cross_weights]


@MODELS.register_module()
class CooccurrenceAttention(Attention):
    """MM-CSE's attention between the classes of a segment, which learns which classes occur together.

    It updates the extra `per_class`, and the modalities share its weights. With a modality's features h and
    the other's o, each layer computes:

        R = ReLU ∘ Linear;  F(k, v) = σ(cos(k, g)) g;  g = meanₜ v
        p = h + MHA(h, h);  within = W₁(h + F(R₁ p, R₂ p))
        q = h + MHA(h, o);  cross = W₂(h + F(R₃ q, R₃ o));  out = W R(LN(within + cross))

    The extra `class_attention` (2, 2, B, T, C, C) holds the last layer's attention maps. Its first axis is
    the queries' modality, and its second is attention within that modality and then across. With one
    modality there is no `cross`, and both axes have size 1.

    Args:
        class_width: The width of each class's feature in `per_class`.
        layers: The number of layers. They start from the same weights.
        heads: The number of heads in each attention layer.
        feed_forward: The hidden width of each layer's feed-forward network.
        dropout: The dropout rate on the attention weights and the feed-forward network's hidden layer.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    needs = ("per_class",)
    provides = ("per_class", "class_attention")

    def __init__(
        self,
        class_width: int = 128,
        layers: int = 4,
        heads: int = 8,
        feed_forward: int = 512,
        dropout: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        layer = _Layer(class_width, heads, feed_forward, dropout, cross_modal=len(data_modalities) > 1)
        self.layers = nn.ModuleList(deepcopy(layer) for _ in range(layers))

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        h = streams.extras["per_class"]
        for layer in self.layers:
            h, attention_weights = layer(h, streams.mask)
        attention_maps = torch.stack([weights.float().mean(-3) for weights in attention_weights], 1)
        return Attended(streams.replace(streams.values, per_class=h, class_attention=attention_maps))
