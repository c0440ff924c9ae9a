"""From a segment's active classes to its text feature."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.structures import DataSpec


class PromptProjection(nn.Module):
    """The mean embedding of the active classes' prompts, or that of "no event", projected to d.

    (2, B, T, C) → (2, B, T, d). Projecting the C + 1 prompts before the mean gives the same result.

    Args:
        spec: Holds the prompts' embeddings.
        width: d.
    """

    def __init__(self, spec: DataSpec, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleDict()
        for modality in spec.modalities:
            prompts = F.normalize(torch.tensor(spec.prompts[modality]), dim=-1)
            # Entries of unit variance, which the layer's initialisation assumes.
            self.register_buffer(modality, prompts * prompts.shape[1] ** 0.5, persistent=False)
            self.projections[modality] = Linear(prompts.shape[1], width)

    def forward(self, active: Tensor) -> Tensor:
        active_count = active.sum(-1, keepdim=True)
        weights = torch.cat([active / active_count.clamp(min=1), (active_count == 0).float()], -1)
        projected_prompts = torch.stack(
            [project(self.get_buffer(m)) for m, project in self.projections.items()]
        )
        text = rearrange(weights, "m b t prompt -> m (b t) prompt") @ projected_prompts
        return rearrange(text, "m (b t) d -> m b t d", b=active.shape[1])
