"""Gated fusion of the attention and graph outputs, from TEn-CATS (arXiv 2509.04086)."""

from collections.abc import Sequence

import torch
from torch import nn

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import blend_by_gate, to_modality_tensor
from avvp_zoo.models.modalities import check_modality_setting
from avvp_zoo.models.slots import Gate
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Streams


@MODELS.register_module()
class GatedFusion(Gate):
    """TEn-CATS's gate, which mixes the attention's output with the temporal block's.

        G = σ(W [attended ‖ refined] + b)
        out = G ⊙ attended + (1 − G) ⊙ refined

    The input and the output are both (2, B, T, d).

    Args:
        width: The model's width, d.
        modalities: The modalities that take in the temporal block's output. Any other keeps its attention
            output.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True

    def __init__(
        self,
        width: int,
        modalities: Sequence[str] = MODALITIES,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        check_modality_setting(modalities, data_modalities)
        self.gate = Linear(2 * width, width)
        self.modality_mask = [float(modality in modalities) for modality in data_modalities]
        # An untrained temporal block mostly blurs, so the gate is initialised to favour `attended`.
        nn.init.constant_(self.gate.bias, 2.0)

    def forward(self, attended: Streams, refined: Streams) -> Streams:
        f_han = attended.values
        f_cats = refined.values.to(f_han.dtype)
        if not all(self.modality_mask):
            f_cats = blend_by_gate(to_modality_tensor(self.modality_mask, f_han), f_cats, f_han)
        gate = self.gate(torch.cat([f_han, f_cats], -1)).sigmoid()  # Eq. 12
        return attended.replace(blend_by_gate(gate, f_han, f_cats))  # Eq. 13
