"""The modality axis. It has size 2 outside a model, and one entry for each modality of the data inside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MODALITIES, Prediction

_FIELDS_BY_MODALITY = ("segment_prob", "modality_prob", "segment_logit", "features", "encoded")


def select_modalities(pair: Any, modalities: Sequence[str]) -> Any:
    """Return the entries for `modalities` of an (audio, visual) sequence, or of a (2, ...) tensor."""
    if len(modalities) == len(MODALITIES):
        return pair
    index = MODALITIES.index(modalities[0])
    return pair[index : index + 1]


def expand_modalities(values: Tensor, modalities: Sequence[str], fill_value: float = 0) -> Tensor:
    """Return (2, ...) from (len(modalities), ...), with `fill_value` for an absent modality."""
    if len(modalities) == len(MODALITIES):
        return values
    return torch.cat([values if m in modalities else torch.full_like(values, fill_value) for m in MODALITIES])


def _get_tensors_by_modality(prediction: Prediction) -> dict[str, Tensor]:
    return {name: x for name in _FIELDS_BY_MODALITY if (x := getattr(prediction, name)) is not None}


def expand_prediction(prediction: Prediction, modalities: Sequence[str]) -> Prediction:
    """Return `prediction` with probability 0 for an absent modality. Its extras are unchanged."""
    if len(modalities) == len(MODALITIES):
        return prediction
    expanded: dict[str, Any] = {
        name: expand_modalities(x, modalities, -torch.inf if name == "segment_logit" else 0)
        for name, x in _get_tensors_by_modality(prediction).items()
    }
    return replace(prediction, **expanded)


def select_prediction(prediction: Prediction, modalities: Sequence[str]) -> Prediction:
    """Invert `expand_prediction`."""
    tensors = _get_tensors_by_modality(prediction)
    return replace(prediction, **{name: select_modalities(x, modalities) for name, x in tensors.items()})


def declares_one_modality(cls: type) -> bool:
    """Return whether `cls` itself sets `supports_one_modality`. A subclass may index both modalities."""
    return bool(vars(cls).get("supports_one_modality"))


def check_modality_support(cls: type, config_key: str, modalities: Sequence[str]) -> None:
    """Raise an AVVPError if the data has one modality, and the module class `cls` needs both."""
    if len(modalities) != 1 or declares_one_modality(cls):
        return
    prefix = f"The data has only {modalities[0]} features, but {cls.__name__} in {config_key}"
    if reason := getattr(cls, "needs_both_modalities", None):
        (absent,) = set(MODALITIES) - set(modalities)
        raise AVVPError(
            f"{prefix} needs both modalities: {reason}. Add {absent} features, or choose a method that runs "
            "on one modality, such as recommended_custom or han_custom."
        )
    raise AVVPError(
        f"{prefix} does not declare that it supports one modality. If it handles a modality axis of size 1, "
        "set supports_one_modality = True in its class, and test it with check_part; see "
        "docs/reference/slots.md#one-modality."
    )


def check_modality_setting(modalities: Sequence[str], data_modalities: Sequence[str]) -> None:
    """Raise a ValueError unless a module's setting `modalities` names at least one of `data_modalities`."""
    if not modalities or not set(modalities) <= set(MODALITIES):
        raise ValueError(f"modalities must be a list of 'audio' and 'visual', got {modalities!r}")
    if set(modalities).isdisjoint(data_modalities):
        raise ValueError(f"modalities is {modalities!r}, but the data has only {data_modalities[0]} features")
