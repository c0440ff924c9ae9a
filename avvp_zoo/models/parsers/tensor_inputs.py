"""A `Batch` from plain tensors or arrays."""

from typing import Any

import torch
from torch import Tensor

from avvp_zoo.errors import AVVPError
from avvp_zoo.models.kernels import is_exporting
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, Prediction, Proposals

# This lets `torch.export` flatten a model's output.
torch.export.register_dataclass(Prediction, serialized_type_name="avvp_zoo.Prediction")
torch.export.register_dataclass(Proposals, serialized_type_name="avvp_zoo.Proposals")


def _to_stream_tensors(features: Any, spec: DataSpec, modality: str, device: torch.device) -> list[Tensor]:
    input_specs = list(spec.get_inputs(modality).values())
    tensors = [
        torch.as_tensor(array, device=device)
        for array in (features if isinstance(features, list | tuple) else [features])
    ]
    if len(tensors) != len(input_specs):
        raise AVVPError(
            f"The model reads {len(input_specs)} kind(s) of {modality} features "
            f"({', '.join(spec.get_inputs(modality))}), but got {len(tensors)}. Give a list with one tensor "
            "for each."
        )
    streams = []
    for tensor, stream in zip(tensors, input_specs):
        leading_axis_count = tensor.ndim - len(stream.shape)
        if leading_axis_count not in (1, 2) or tensor.shape[-1] != stream.width:
            shape = ", ".join(map(str, stream.shape))
            raise AVVPError(
                f"The {modality} features have the shape {tuple(tensor.shape)}, but the model expects "
                f"(segments, {shape}) or (videos, segments, {shape})."
            )
        tensor = tensor if len(stream.shape) > 2 else tensor.float()  # Raw frames stay bytes.
        streams.append(tensor if leading_axis_count == 2 else tensor[None])
    return streams


def _is_given(features: Any) -> bool:
    return bool(features) if isinstance(features, list | tuple) else features is not None


def to_batch(audio: Any, visual: Any, spec: DataSpec, device: torch.device) -> Batch:
    """Return a `Batch` unchanged, or build one from the audio and visual features of equally long videos."""
    if isinstance(audio, Batch) and visual is None:
        return audio
    given = {m: features for m, features in zip(MODALITIES, (audio, visual)) if _is_given(features)}
    if len(spec.modalities) == 1 and tuple(given) != spec.modalities:
        (modality,) = spec.modalities
        raise AVVPError(
            f"The model reads only {modality} features. Call it as model({modality}=...) or model(batch)."
        )
    if tuple(given) != spec.modalities or isinstance(audio, Batch):
        raise AVVPError(
            "Call a model as model(audio, visual) or model(batch), with any other argument by name."
        )
    streams = {m: _to_stream_tensors(features, spec, m, device) for m, features in given.items()}
    sizes = [tuple(stream.shape[:2]) for tensors in streams.values() for stream in tensors]
    if any(size != sizes[0] for size in sizes):
        raise AVVPError(
            f"The input tensors hold different numbers of videos or segments: {sorted(set(sizes))}. Give "
            "them all the same (videos, segments)."
        )
    video_count, length = sizes[0]
    names = [] if is_exporting() else [str(index) for index in range(video_count)]
    return Batch(names, streams, torch.ones(video_count, length, dtype=torch.bool, device=device))
