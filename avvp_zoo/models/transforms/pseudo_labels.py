"""A transform for unlabelled videos."""

from dataclasses import replace

import torch
from einops import rearrange

from avvp_zoo.models.slots import Transform
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch


@MODELS.register_module()
class LabelsFromPseudoLabels(Transform):
    """Replaces a video's labels by the classes that its pseudo labels hold in any segment or modality.

    This lets a model train on unlabelled videos.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "training"

    def forward(self, batch: Batch) -> Batch:
        if not batch.pseudo_labels:
            return batch
        segment_labels = torch.stack(list(batch.pseudo_labels.values())).amax(0)
        labels = (segment_labels * rearrange(batch.mask, "b t -> b t 1")).amax(1).float()
        return replace(batch, labels=labels, modality_labels=None)
