"""Detecting from their statistics that two sets of features were extracted differently."""

import numpy as np

from avvp_zoo.structures import InputSpec


def _compute_magnitude(spec: InputSpec) -> float:
    assert spec.mean is not None and spec.std is not None
    return float(np.sqrt(np.mean(spec.mean**2 + spec.std**2)))


def describe_scale_mismatch(
    train_spec: InputSpec, spec: InputSpec, video_count: int, same_extractors: bool
) -> str | None:
    """Describe how `spec` differs from `train_spec` by more than sampling error, or return None.

    The tolerance grows as `video_count` shrinks. Raw frames have a fixed scale, and are not compared.

    Args:
        same_extractors: Both record the same extractors, so a shift of the mean is due to the content.
    """
    if train_spec.mean is None or train_spec.std is None or spec.mean is None or len(spec.shape) > 2:
        return None
    train_magnitude = _compute_magnitude(train_spec)
    magnitude = _compute_magnitude(spec)
    if not train_magnitude or train_spec.width != spec.width:
        return None
    max_ratio = 1.5 + 8 / video_count**0.5
    if not train_magnitude / max_ratio <= magnitude <= train_magnitude * max_ratio:
        return f"their values are around {magnitude:.3g}, against {train_magnitude:.3g} in training"
    shift = np.linalg.norm(spec.mean - train_spec.mean)
    spread = np.linalg.norm(train_spec.std)
    if not same_extractors and spread and shift > (1 + 3 / video_count**0.5) * spread:
        return f"their mean lies {shift / spread:.1f} standard deviations from that in training"
    return None
