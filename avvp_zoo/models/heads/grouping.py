"""The head of MGN (Mo and Tian, NeurIPS 2022)."""

import torch
from einops import rearrange
from torch import nn

from avvp_zoo.models.grouping import Group, initialise_as_vit
from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import softmax_over_time
from avvp_zoo.models.slots import Head
from avvp_zoo.models.transformer import Block
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams


@MODELS.register_module()
class GroupingHead(Head):
    """MGN's head, which groups segments onto class tokens, and then the audio groups onto the visual ones.

        gᵐ, Aᵐ = Group(segments, tokens);  pᵐ = σ(wₘᵀ gᵐ);  pᵐₜ = pᵐ (1 + softmaxₜ Aᵐ), which can pass 1
        gᵃ, gᵛ ← Blocks(gᵃ ‖ gᵛ);  p = σ(wᵀ Group(gᵃ, gᵛ))

    It reads the extra `class_tokens`. `Group` pools its first argument onto its second, and A is its
    assignment of segments to classes.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        layers: The number of transformer blocks over both modalities' groups.
        heads: The number of heads in each attention layer.
        stochastic_depth: The probability that a block skips a residual branch for a video, in training.
    """

    replayable = True
    needs_both_modalities = "it groups the audio class groups onto the visual ones"
    needs = ("class_tokens",)

    def __init__(
        self, width: int, num_classes: int, layers: int = 6, heads: int = 8, stochastic_depth: float = 0.1
    ) -> None:
        super().__init__()
        self.groups = nn.ModuleList(Group(width, heads, num_classes) for _ in MODALITIES)
        self.classifiers = nn.ModuleList(Linear(width, 1) for _ in MODALITIES)
        self.blocks = nn.ModuleList(Block(width, heads, stochastic_depth) for _ in range(layers))
        self.joint_group = Group(width, heads, num_classes)
        self.joint_classifier = Linear(width, 1)
        initialise_as_vit(self)

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        tokens = streams.extras["class_tokens"]
        mask = streams.mask
        class_mask = mask.new_ones(tokens.shape[1:3])
        groups, assignments = zip(
            *(group(x, mask, g, class_mask) for group, x, g in zip(self.groups, streams.values, tokens))
        )
        logits = [classifier(g) for classifier, g in zip(self.classifiers, groups)]
        modality_prob = rearrange(logits, "m b c 1 -> m b c").float().sigmoid()
        time_weights = softmax_over_time(rearrange(list(assignments), "m b c t -> m b t c"), mask)
        segment_prob = rearrange(modality_prob, "m b c -> m b 1 c") * (1 + time_weights)

        joint_groups = torch.cat(groups, 1)
        for block in self.blocks:
            joint_groups = block(joint_groups, class_mask.repeat(1, 2))
        audio, visual = joint_groups.chunk(2, 1)
        joint, _ = self.joint_group(audio, class_mask, visual, class_mask)
        video_prob = rearrange(self.joint_classifier(joint), "b c 1 -> b c").float().sigmoid()
        return Prediction(segment_prob, modality_prob, video_prob)
