"""The head of UWAV's teacher (Lai et al., CVPR 2025)."""

import torch
from einops import rearrange
from torch import Tensor, nn

from avvp_zoo.models.kernels import linear
from avvp_zoo.models.layers import MLP
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import DataSpec, Prediction, Streams

_SCALES = (3.2912, 4.6052)  # CLAP's and CLIP's log scales, which the authors use without exponentiating


@MODELS.register_module()
class TextSpaceHead(Head):
    """The head of UWAV's teacher, which scores each segment against each class's text embedding eᶜ.

        zᵐₜ = κᵐ MLPᵐ(hᵐₜ) · eᶜ

    Here z is the logit, and κ is a fixed scale for each modality. A video's probability is its best
    segment's.

    Args:
        width: The model's width, d.
        spec: The data's description, with the classes' text embeddings as they are stored.
        class_embeddings: The classes' text embeddings, scaled to unit length.
        normalise: Whether to use the embeddings of unit length, and not the stored ones.
    """

    replayable = True
    supports_one_modality = True
    scales: Tensor

    def __init__(
        self, width: int, spec: DataSpec, class_embeddings: dict[str, Tensor], normalise: bool = True
    ) -> None:
        super().__init__()
        self.modalities = spec.modalities
        self.register_buffer("scales", torch.tensor(select_modalities(_SCALES, self.modalities)))
        self.mlps = nn.ModuleList()
        for modality in self.modalities:
            text = class_embeddings[modality] if normalise else torch.tensor(spec.prompts[modality][:-1])
            self.register_buffer(modality, text, persistent=False)
            self.mlps.append(MLP([width, text.shape[1], text.shape[1]]))

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        products = [
            linear(mlp(h), self.get_buffer(m))
            for mlp, h, m in zip(self.mlps, streams.values, self.modalities)
        ]
        logit = rearrange(self.scales, "m -> m 1 1 1") * torch.stack(products).float()
        prob = logit.sigmoid()
        modality_prob = (prob * rearrange(streams.mask, "b t -> b t 1")).amax(2)
        return Prediction(prob, modality_prob, modality_prob.amax(0), segment_logit=logit)
