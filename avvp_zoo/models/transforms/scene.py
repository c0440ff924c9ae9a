"""A transform that replaces the static components of a video's features with noise."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from avvp_zoo.models.layers import disable_autocast
from avvp_zoo.models.slots import Transform
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec

_RIDGE = 0.1  # relative to the mean variance, so that directions with almost no variance are ignored


def _add_ridge(covariance: np.ndarray) -> np.ndarray:
    return covariance + _RIDGE * covariance.diagonal().mean() * np.eye(len(covariance))


class _StaticDirections(nn.Module):
    """Solves (within) a = ρ (total) a.

    Each u = (x − mean) · a has unit variance, a fraction ρ of it within videos.
    """

    mean: Tensor
    measure: Tensor
    rebuild: Tensor
    kept: Tensor

    def __init__(self, spec: InputSpec, static_below: float) -> None:
        super().__init__()
        assert spec.covariances is not None and spec.mean is not None
        total, within = map(_add_ridge, spec.covariances)
        cholesky_factor = np.linalg.cholesky(total)
        whitening = np.linalg.inv(cholesky_factor)
        within_fraction, directions = np.linalg.eigh(whitening @ within @ whitening.T)
        # If the videos vary little overall, only the most static directions are selected.
        limit = min(static_below, np.median(within_fraction) / 8)
        is_static = within_fraction < limit
        buffers = {
            "mean": spec.mean,
            "measure": whitening.T @ directions[:, is_static],
            "rebuild": (cholesky_factor @ directions[:, is_static]).T,
            "kept": within_fraction[is_static] / limit,
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.tensor(np.ascontiguousarray(array)).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not len(self.kept):
            return x
        with disable_autocast(x):
            u = (x - self.mean) @ self.measure
            noisy = self.kept * u + (1 - self.kept.square()).sqrt() * torch.randn_like(u)
            return x + (noisy - u) @ self.rebuild


@MODELS.register_module()
class SceneNoise(Transform):
    """Our augmentation that hides the scene, so that a model cannot mistake it for an event.

    It replaces by noise the features' directions that vary between videos, but hardly within one. Such a
    direction can tell that a video has an event, as a kitchen hints at frying, but never when. If a fraction
    ρ < ρ₀ of a direction's variance lies within videos, its standardised value u becomes:

        k u + √(1 − k²) noise, with k = ρ / ρ₀

    Args:
        spec: The data's description, with the features' covariances. A kind of feature without them is
            unchanged.
        static_below: The limit ρ₀. An eighth of the directions' median ρ is used instead, if that is lower.
    """

    replayable = True
    supports_one_modality = True
    needs_covariances = True

    def __init__(self, spec: DataSpec, static_below: float = 0.04) -> None:
        super().__init__()
        self.streams = nn.ModuleDict()
        for modality in spec.modalities:
            self.streams[modality] = nn.ModuleList(
                nn.Identity()
                if input_spec.covariances is None
                else _StaticDirections(input_spec, static_below)
                for input_spec in spec.get_inputs(modality).values()
            )

    def forward(self, batch: Batch) -> Batch:
        inputs = {
            m: [add_noise(x) for add_noise, x in zip(self.streams[m].children(), batch.inputs[m])]
            for m in self.streams
        }
        return replace(batch, inputs=inputs)
