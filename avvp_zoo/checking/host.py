"""A small host model for the module under test, and random batches for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avvp_zoo.models.assembly import find_extra_providers
from avvp_zoo.models.building import collect_model_prompts
from avvp_zoo.models.slots import SLOTS, get_slot_name
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, EventTimes, InputSpec

WIDTH = 32
NUM_CLASSES = 5
WINDOW = 17  # `spec.window`, which no training batch exceeds
_TEXT_WIDTH = 12
_EVENTS_PER_VIDEO = 4
# Modules that read and that make every scale of a pyramid.
_SCALE_READER = {"type": "BoundaryHead", "scales": 32, "per_modality": True}
_PYRAMID = {"type": "CrossModalPyramid", "scales": 2}
_HOST_CONFIG: dict[str, Any] = {
    "type": "AnchorReferenceParser",
    "width": WIDTH,
    "encoder": {"type": "LinearEncoder"},
    "text_source": {"type": "OracleText", "templates": dict.fromkeys(MODALITIES, "{}")},
    "fusion": {"type": "MLPFusion"},
    "attention": {"type": "HANAttention"},
    "temporal": {"type": "MultiHopGAT"},
    "head": {"type": "MMILHead"},
    "decoder": {"type": "JointGateDecoder"},
    "losses": {"video": {"type": "ModalityBCE"}},
    "reference_losses": {},
}


def _build_input_spec(modality: str, shape: tuple[int, ...]) -> InputSpec:
    """Describe a stream whose first feature is the same throughout a video, as a scene's would be."""
    total = np.eye(shape[-1])
    within_videos = np.diag(np.arange(shape[-1]) > 0)
    return InputSpec(
        modality, shape, np.zeros(shape[-1]), np.ones(shape[-1]), np.stack([total, within_videos])
    )


def build_host_spec(
    shapes: Mapping[str, tuple[int, ...]],
    module_configs: Sequence[Any] = (),
    modalities: Sequence[str] = MODALITIES,
) -> DataSpec:
    """Describe random data, with random embeddings of the classes and of the prompts of `module_configs`."""
    classes = [f"class {index}" for index in range(NUM_CLASSES)]
    prompt_counts = dict.fromkeys(modalities, NUM_CLASSES + 1)
    prompts_by_name = collect_model_prompts(
        {"type": _HOST_CONFIG["type"], "modules": module_configs, "text_source": _HOST_CONFIG["text_source"]},
        classes,
        modalities,
    )
    prompt_counts |= {name: len(prompts.texts) for name, prompts in prompts_by_name.items()}
    rng = np.random.default_rng(0)
    return DataSpec(
        classes=classes,
        inputs={m: _build_input_spec(m, shapes.get(m, (_TEXT_WIDTH,))) for m in modalities},
        prompts={
            name: rng.standard_normal((count, _TEXT_WIDTH), np.float32)
            for name, count in prompt_counts.items()
        },
        noise_ratios=np.full((2, NUM_CLASSES), 0.5),
        window=WINDOW,
    )


def build_host_config(
    module_config: Mapping[str, Any], slot: str, module: Any, beside: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a model config with `module_config` in `slot`, and with everything that `module` needs."""
    host = dict(_HOST_CONFIG)
    if slot == "transforms":  # The text source reads pseudo labels, which a transform need not know of.
        host["fusion"] = None
    slot_configs = [module_config]
    required_extras = [] if beside else list(getattr(module, "needs", ()))
    provided_extras = set[str]()
    for extra in required_extras:  # The list grows by the extras that the providers need in turn.
        if extra in provided_extras:
            continue
        candidates = [
            name
            for name in find_extra_providers(extra)
            if extra not in getattr(MODELS.module_dict[name], "needs", ())
        ]
        assert candidates, (
            f"it needs the extra {extra!r}, but no registered module provides it; pass a module that does in "
            "check_part's `beside`"
        )
        provider = MODELS.module_dict[candidates[-1]]
        provided_extras |= set(provider.provides) - set(getattr(provider, "needs", ()))
        required_extras += getattr(provider, "needs", ())
        if (provider_slot := get_slot_name(provider)) == slot:
            slot_configs.insert(0, {"type": candidates[-1]})
        elif provider_slot is not None:
            host[provider_slot] = {"type": candidates[-1]}
    declared_outputs = {*getattr(module, "provides", ()), *getattr(module, "needs", ())}
    if not declared_outputs.isdisjoint(("scales", "proposals")):
        host |= {"temporal": _PYRAMID, "head": _SCALE_READER}
    if slot == "head" and "proposals" in declared_outputs:
        host["losses"] = host["losses"] | {"boundaries": {"type": "DistanceIoULoss"}}
    if getattr(module, "needs_teacher", False):
        host["teacher"] = {"type": "MovingAverageTeacher"}
    if slot == "teacher":
        host["losses"] = host["losses"] | {"teacher": {"type": "TeacherConsistencyLoss"}}
    if getattr(module, "needs_event_times", False) and slot == "transforms":
        host |= {"head": _SCALE_READER, "losses": {"boundaries": {"type": "DistanceIoULoss"}}}
    if slot == "losses":
        host |= {**beside, slot: {"checked": module_config}}
    else:
        host |= {**beside, slot: slot_configs if SLOTS[slot].accepts_list else module_config}
    # The reference is there only as a peer for losses.
    reference = {"encoder": host["encoder"], "fusion": None, "temporal": None, "head": _HOST_CONFIG["head"]}
    return {"reference": reference, **host}


def _sample_events(lengths: list[int]) -> EventTimes:
    """Return random events that depend on each video's length alone. Each video's last entry is padding."""
    shape = (len(MODALITIES) + 1, _EVENTS_PER_VIDEO)
    generators = [torch.Generator().manual_seed(length) for length in lengths]
    spans = [n * torch.rand(*shape, 2, generator=rng).sort().values for n, rng in zip(lengths, generators)]
    labels = torch.stack([torch.randint(NUM_CLASSES, shape, generator=rng) for rng in generators], 1)
    labels[..., -1] = -1
    return EventTimes(torch.stack(spans, 1), labels)


def build_host_batch(spec: DataSpec, lengths: list[int], padded_length: int) -> Batch:
    """Return a random batch. A video's values depend on its length alone, and padding differs every time."""

    def sample_features(shape: tuple[int, ...], seed_offset: int) -> Tensor:
        values = 3 * torch.randn(len(lengths), padded_length, *shape)
        for video_values, length in zip(values, lengths):
            video_values[:length] = torch.randn(
                length, *shape, generator=torch.Generator().manual_seed(length + seed_offset)
            )
        return values

    def sample_labels(seed_offset: int) -> Tensor:
        return (sample_features((NUM_CLASSES,), seed_offset) > 0.8).float()

    return Batch(
        names=[str(length) for length in lengths],
        inputs={
            m: [sample_features(spec.inputs[m].shape, 200 + 100 * i)] for i, m in enumerate(spec.modalities)
        },
        mask=torch.arange(padded_length) < torch.tensor(lengths)[:, None],
        labels=(sample_features((NUM_CLASSES,), 400)[:, 0] > 0).float(),
        pseudo_labels={m: sample_labels(100 * i) for i, m in enumerate(spec.modalities)},
        segment_labels=torch.stack([sample_labels(500), sample_labels(600)]),
        timed=torch.tensor(lengths) % 2 == 0,
        events=_sample_events(lengths),
    )
