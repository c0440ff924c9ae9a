"""The unimodal encoders of MGN (Mo and Tian, NeurIPS 2022)."""

import torch
from torch import nn
from torch.nn import functional as F

from avvp_zoo.models.grouping import Group, initialise_as_vit
from avvp_zoo.models.layers import prepend_tokens
from avvp_zoo.models.slots import Attention
from avvp_zoo.models.transformer import Block
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Attended, Streams

_MIXER_WINDOW_SIZE = 10


@MODELS.register_module()
class TokenTransformer(Attention):
    """MGN's transformer, which runs on each modality's segments together with C learned class tokens.

    The audio segments are then grouped onto the visual segments from before the blocks. The input and the
    output are both (2, B, T, d). The extras are `class_tokens` (2, B, C, d), after the blocks, and
    `learned_tokens` (2, C, d), before them.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        layers: The number of transformer blocks for each modality.
        heads: The number of heads in each attention layer.
        stochastic_depth: The probability that a block skips a residual branch for a video, in training.
        hard: Whether each audio segment is assigned to exactly one visual segment, as in MGN's released
            weights.
    """

    replayable = True
    needs_both_modalities = "it groups the audio segments onto the visual ones"
    provides = ("class_tokens", "learned_tokens")

    def __init__(
        self,
        width: int,
        num_classes: int,
        layers: int = 3,
        heads: int = 8,
        stochastic_depth: float = 0.1,
        hard: bool = True,
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.zeros(2, num_classes, width))
        self.stacks = nn.ModuleList(
            nn.ModuleList(Block(width, heads, stochastic_depth) for _ in range(layers)) for _ in MODALITIES
        )
        self.regroup_audio = Group(width, heads, _MIXER_WINDOW_SIZE, hard)
        initialise_as_vit(self)

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        mask = streams.mask
        sizes = [self.tokens.shape[1], streams.mask.shape[1]]
        extended_mask = F.pad(mask, (sizes[0], 0), value=True)
        outputs = []
        for x, tokens, stack in zip(streams.values, self.tokens, self.stacks):
            x = prepend_tokens(tokens[None], x)
            for block in stack.children():
                x = block(x, extended_mask)
            outputs.append(x)
        class_tokens, (audio, visual) = torch.stack(outputs).split(sizes, 2)
        audio, _ = self.regroup_audio(audio, mask, streams.visual, mask)
        values = torch.stack([audio, visual])
        # `FlopCounterMode` fails in inference mode on an output that is a parameter.
        learned_tokens = self.tokens.clone()
        return Attended(streams.replace(values, class_tokens=class_tokens, learned_tokens=learned_tokens))
