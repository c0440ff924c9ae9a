"""The hybrid attention layer of HAN (Tian, Li and Xu, ECCV 2020), and its uses."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Dropout, Linear
from avvp_zoo.models.layers import prepend_tokens
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.models.slots import Attention
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Attended, Streams


class HANLayer(nn.Module):
    """One layer of HAN, on (2, B, T, d). The modalities share its weights.

        h = LN(x + Drop(MHA(x, x)) + Drop(MHA(x, other modality)))
        out = LN(h + Drop(W₂ Drop(ReLU(W₁ h))))

    Args:
        width: d.
        heads: The number of heads in both attention layers.
        feed_forward: The hidden width; d if None.
        dropout: The dropout rate throughout the layer, including on the attention weights.
    """

    has_cross_attention = True

    def __init__(self, width: int, heads: int, feed_forward: int | None, dropout: float) -> None:
        super().__init__()
        self.self_attention = MultiheadAttention(width, heads, dropout)
        if self.has_cross_attention:
            self.cross_attention = MultiheadAttention(width, heads, dropout)
        self.linear1 = Linear(width, feed_forward or width)
        self.linear2 = Linear(feed_forward or width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor, within: Tensor | None = None) -> Tensor:
        """Apply the layer. A caller that already has `attend_within(x, mask)` passes it as `within`."""
        within = self.attend_within(x, mask) if within is None else within
        across = self.dropout(self.cross_attention.attend_to_other_modality(x, mask))
        return self.apply_norm_and_feed_forward(within + across)

    def attend_within(self, x: Tensor, mask: Tensor) -> Tensor:
        return x + self.dropout(self.self_attention(x, x, mask))

    def apply_norm_and_feed_forward(self, attended: Tensor) -> Tensor:
        h = self.norm1(attended)
        hidden = self.dropout(F.relu(self.linear1(h)))
        return self.norm2(h + self.dropout(self.linear2(hidden)))


class AudioFirstLayer(HANLayer):
    """VALOR's layer: audio is updated first, and visual then attends to the updated audio."""

    def forward(self, x: Tensor, mask: Tensor, within: Tensor | None = None) -> Tensor:
        within = self.attend_within(x, mask) if within is None else within
        audio, visual = x
        within_audio, within_visual = within
        audio = self.apply_norm_and_feed_forward(
            within_audio + self.dropout(self.cross_attention(audio, visual, mask))
        )
        visual = self.apply_norm_and_feed_forward(
            within_visual + self.dropout(self.cross_attention(visual, audio, mask))
        )
        return torch.stack([audio, visual])


class SelfAttentionLayer(HANLayer):
    """HAN's layer without its cross-attention, which is a plain post-norm transformer layer."""

    has_cross_attention = False

    def forward(self, x: Tensor, mask: Tensor, within: Tensor | None = None) -> Tensor:
        return self.apply_norm_and_feed_forward(self.attend_within(x, mask) if within is None else within)


@MODELS.register_module()
class HANAttention(Attention):
    """HAN's hybrid attention, in which each segment attends to its own modality and to the other.

    The modalities share its weights. Each layer computes:

        h = LN(x + Drop(MHA(x, x)) + Drop(MHA(x, other modality)))
        out = LN(h + Drop(W₂ Drop(ReLU(W₁ h))))

    The input and the output are both (2, B, T, d). With one modality there is no cross-attention.

    Args:
        width: The model's width, d.
        layers: The number of layers. They start from the same weights.
        heads: The number of heads in each attention layer.
        feed_forward: The hidden width of each layer's feed-forward network. The default is d.
        dropout: The dropout rate throughout each layer, including on the attention weights.
        cross_attention: Whether segments attend to the other modality. JoMoLD's first stage turns this off.
        audio_first: Whether audio is updated first, so that visual attends to the updated audio, as in VALOR.
        unimodal_share: The fraction of the output that is computed without cross-attention, as in CMPAE. The
            rest is computed with it.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        width: int,
        layers: int = 1,
        heads: int = 1,
        feed_forward: int | None = None,
        dropout: float = 0.1,
        cross_attention: bool = True,
        audio_first: bool = False,
        unimodal_share: float = 0.0,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        cross_attention = cross_attention and len(data_modalities) > 1
        layer_class = AudioFirstLayer if audio_first else HANLayer
        layer = (layer_class if cross_attention else SelfAttentionLayer)(width, heads, feed_forward, dropout)
        self.layers = nn.ModuleList(deepcopy(layer) for _ in range(layers))
        self.cross_attention = cross_attention
        self.audio_first = audio_first
        self.unimodal_share = unimodal_share

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        if self.cross_attention and (with_unimodal or self.unimodal_share):
            x, unimodal = compute_full_and_unimodal_outputs(self.layers, streams)
            blended = x.lerp(unimodal, self.unimodal_share) if self.unimodal_share else x
            return Attended(streams.replace(blended), streams.replace(unimodal) if with_unimodal else None)

        x = streams.values
        for layer in self.layers:
            x = layer(x, streams.mask)
        return Attended(streams.replace(x))


def compute_full_and_unimodal_outputs(layers: Iterable[Any], streams: Streams) -> tuple[Tensor, Tensor]:
    """Return the layers' full output, and the one that JoMoLD and CMPAE get by skipping cross-attention."""
    x = unimodal = streams.values
    for index, layer in enumerate(layers):
        within = layer.attend_within(x, streams.mask)
        # The two have the same input only in the first layer, where they share their self-attention.
        unimodal_within = layer.attend_within(unimodal, streams.mask) if index else within
        unimodal = layer.apply_norm_and_feed_forward(unimodal_within)
        x = layer(x, streams.mask, within)
    return x, unimodal


@MODELS.register_module()
class TwoViewHANAttention(HANAttention):
    """NREP's attention: `HANAttention` that also passes on its output without cross-attention.

    That second output is the extra `unimodal` (2, B, T, d).

    It takes the arguments of `HANAttention`.
    """

    replayable = True
    needs_both_modalities = "its two outputs differ only by the attention between the modalities"
    provides = ("unimodal",)

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        x, unimodal = compute_full_and_unimodal_outputs(self.layers, streams)
        blended = x.lerp(unimodal, self.unimodal_share) if self.unimodal_share else x
        output = streams.replace(blended, unimodal=unimodal)
        return Attended(output, output.replace(unimodal) if with_unimodal else None)


@MODELS.register_module()
class ClassTokenAttention(Attention):
    """The attention of CoLeaF's reference branch, which never mixes the modalities.

    Each modality has its own self-attention layer over C learned class tokens and its T segments. The extra
    `token_prob` (2, B, C) holds each class's probability, the sigmoid of the mean of its token's channels.
    The input and the output are both (2, B, T, d).

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        heads: The number of heads in each attention layer.
        feed_forward: The hidden width of each layer's feed-forward network. The default is d.
        dropout: The dropout rate throughout each layer, including on the attention weights.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    provides = ("token_prob",)

    def __init__(
        self,
        width: int,
        num_classes: int,
        heads: int = 1,
        feed_forward: int | None = None,
        dropout: float = 0.1,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.tokens = nn.ParameterList(torch.zeros(1, num_classes, width) for _ in data_modalities)
        self.layers = nn.ModuleList(
            SelfAttentionLayer(width, heads, feed_forward, dropout) for _ in data_modalities
        )
        self.num_classes = num_classes

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        length = streams.mask.shape[1]
        mask = F.pad(streams.mask, (self.num_classes, 0), value=True)
        segments = []
        token_logits = []
        for x, tokens, layer in zip(streams.values, self.tokens, self.layers):
            assert isinstance(layer, HANLayer)
            within = prepend_tokens(tokens, x) + layer.dropout(
                layer.self_attention.attend_with_prefix_tokens(tokens, x, mask)
            )
            tokens, x = layer.apply_norm_and_feed_forward(within).split([self.num_classes, length], 1)
            segments.append(x)
            token_logits.append(tokens.sum(-1).float() / x.shape[-1])
        values = torch.stack(segments)
        return Attended(streams.replace(values, token_prob=torch.stack(token_logits).sigmoid()))
