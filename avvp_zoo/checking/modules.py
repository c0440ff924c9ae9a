"""`check_part`: the tests that every module must pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avvp_zoo.checking.decoders import check_decoder
from avvp_zoo.checking.host import (
    NUM_CLASSES,
    WIDTH,
    WINDOW,
    build_host_batch,
    build_host_config,
    build_host_spec,
)
from avvp_zoo.checking.localisation import (
    check_interval_decoder,
    get_proposal_outputs,
    get_proposal_shapes,
    get_scale_shapes,
)
from avvp_zoo.checking.replay import check_replay
from avvp_zoo.checking.resuming import check_resuming
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.assembly import build_module, ensure_list
from avvp_zoo.models.building import build_model, declares_replayable
from avvp_zoo.models.modalities import declares_one_modality
from avvp_zoo.models.slots import SLOTS, IntervalDecoder, get_slot_name
from avvp_zoo.registry import MODELS, get_registered_class
from avvp_zoo.structures import MODALITIES, Batch, Clock, DataSpec, Prediction, Streams
from avvp_zoo.utils.devices import fork_random_state

_LENGTHS = [14, 6, 1, 11]
_MAX_LENGTH = max(_LENGTHS)
_CLOCK = Clock(epoch=5, batch=0)


def _build_training_batch(model: Any, padded_length: int = _MAX_LENGTH) -> Batch:
    """Return a batch for the model. As in training, a transform gets only the labels that a module needs."""
    batch = build_host_batch(model.spec, _LENGTHS, padded_length)
    if model.transforms is not None and model.data_needs.pseudo_labels == "none":
        batch = replace(batch, pseudo_labels={})
    if model.transforms is not None and not model.data_needs.segment_labels:
        batch = replace(batch, segment_labels=None, timed=None)
    if model.transforms is not None and not model.data_needs.event_times:
        batch = replace(batch, events=None)
    return batch


def _get_expected_batch_shapes(batch: Batch) -> list[tuple[Any, tuple[int, ...]]]:
    """Return (tensor, expected shape) pairs. A transform may change B and T, so they come from its mask."""
    video_count, length = batch.mask.shape
    streams = [stream for modality_streams in batch.inputs.values() for stream in modality_streams]
    label_shapes = [
        (batch.segment_labels, (2, video_count, length, NUM_CLASSES)),
        (batch.timed, (video_count,)),
        *((labels, (video_count, length, NUM_CLASSES)) for labels in batch.pseudo_labels.values()),
    ]
    if batch.events is not None:
        event_shape = (len(MODALITIES) + 1, video_count, batch.events.labels.shape[-1])
        label_shapes += zip(batch.events, ((*event_shape, 2), event_shape))
    return [
        (batch.labels, (video_count, NUM_CLASSES)),
        *((stream, (video_count, length, *stream.shape[2:])) for stream in streams),
        *((labels, shape) for labels, shape in label_shapes if labels is not None),
    ]


def _get_expected_shapes(slot: str, output: Any, model: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """Return (output tensor, expected shape) pairs."""
    video_count = len(_LENGTHS)
    # A teacher returns a whole model's output, whose modality axis always has size 2.
    modality_count = len(MODALITIES if slot == "teacher" else model.modalities)
    segment_shape = (modality_count, video_count, _MAX_LENGTH, NUM_CLASSES)
    if slot == "losses" and output is None and modality_count == 1:
        return []
    if slot in ("losses", "targets"):
        return [(output, () if slot == "losses" else (modality_count, video_count, NUM_CLASSES))]
    if slot == "decoder":  # Its videos are grouped by length, so `check_decoder` checks its shape.
        return []
    if slot == "text_source":
        return [(output.active, segment_shape)]
    expected_type = {"transforms": Batch, "head": Prediction, "teacher": Prediction}.get(slot, Streams)
    assert isinstance(output, expected_type), (
        f"it returns {type(output).__name__}, expected {expected_type.__name__}"
    )
    if isinstance(output, Batch):
        return _get_expected_batch_shapes(output)
    if isinstance(output, Prediction):
        shapes = (segment_shape, (modality_count, video_count, NUM_CLASSES), (video_count, NUM_CLASSES))
        probabilities = (output.segment_prob, output.modality_prob, output.video_prob)
        return [*zip(probabilities, shapes), *get_proposal_shapes(output.proposals, segment_shape)]
    assert isinstance(output, Streams)
    return get_scale_shapes(output, (modality_count, video_count, _MAX_LENGTH, model.width))


def _compute_losses(model: Any, batch: Batch, seed: int = 0) -> Tensor:
    """Return the loss terms under one seed. A loss or a transform may draw random numbers in any mode."""
    with fork_random_state(seed):
        for transform in ensure_list(model.transforms):
            batch = transform(batch)
        return torch.stack(list(model.loss(batch, _CLOCK).values()))


def _compute_outputs(model: Any, batch: Batch) -> list[Tensor]:
    """Return the predictions and decisions for the batch's first video, without its padding."""
    prediction = model(batch)
    decisions = model(batch, mode="predict")[0].decisions
    return [
        prediction.segment_prob[:, 0, : len(decisions)],
        torch.from_numpy(decisions).float(),
        prediction.modality_prob[:, 0],
        prediction.video_prob[0],
        *get_proposal_outputs(prediction.proposals),
    ]


def _check_outputs(model: Any, module: Any, slot: str) -> None:
    provided: set[str] = set()

    def check_output(_module: Any, inputs: Any, output: Any) -> None:
        output = output.streams if slot == "attention" else output
        for value, shape in _get_expected_shapes(slot, output, model):
            assert tuple(value.shape) == shape, f"it returns the shape {tuple(value.shape)}, expected {shape}"
        provided.update(getattr(output, "extras", ()))
        if getattr(output, "coarser", ()) and not getattr(inputs[0], "coarser", ()):
            provided.add("scales")
        if slot == "head" and output.proposals:
            provided.add("proposals")

    batch = _build_training_batch(model)
    with module.register_forward_hook(check_output):
        first, second = ([*_compute_outputs(model, batch), _compute_losses(model, batch)] for _ in range(2))
    assert all(x.isfinite().all() for x in first), "its output is not finite"
    assert all(map(torch.equal, first, second)), (
        "two evaluations of one batch differ; use randomness only when self.training is True"
    )
    undeclared = provided & {"scales", "proposals"} - set(getattr(module, "provides", ()))
    assert not undeclared, f"it returns {min(undeclared)}, so add {min(undeclared)!r} to its `provides`"
    missing_extras = set(getattr(module, "provides", ())) - provided
    assert not missing_extras, (
        f"it does not add the extra {min(missing_extras)!r}, although its `provides` lists it"
    )


def _check_padding(model: Any) -> None:
    for length in _LENGTHS:
        unpadded = _compute_outputs(model, build_host_batch(model.spec, [length], length))
        padded = _compute_outputs(model, build_host_batch(model.spec, [length, *_LENGTHS], WINDOW))
        assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(unpadded, padded)), (
            f"padding or other videos change the output for a video of {length} segment(s); use the mask to "
            "ignore padded segments, and do not mix the videos of a batch"
        )
    batch = _build_training_batch(model)
    loss = _compute_losses(model, batch)
    # What a random module draws can depend on the batch's shape, so for it only the padding's values change.
    is_random = any(not torch.equal(loss, _compute_losses(model, batch, seed)) for seed in (1, 2, 3))
    repadded_loss = _compute_losses(model, _build_training_batch(model, _MAX_LENGTH if is_random else WINDOW))
    assert torch.allclose(loss.sum(), repadded_loss.sum(), atol=1e-4, rtol=1e-4), (
        "padding changes the loss; use the mask to ignore padded segments"
    )


def _check_long_video(model: Any) -> None:
    length = WINDOW + 3
    try:
        model(build_host_batch(model.spec, [length], length), mode="predict")
    except (AssertionError, IndexError, RuntimeError) as error:
        raise AssertionError(
            f"it fails on {length} segments, with spec.window = {WINDOW} ({error}); only training is limited "
            "to spec.window, and a validation or test video may be longer"
        ) from error


def _check_gradients(model: Any, module: Any, slot: str) -> None:
    batch = _build_training_batch(model)
    terms = model.loss(batch, _CLOCK)
    assert "loss_checked" not in terms or terms["loss_checked"].requires_grad, "the loss has no gradient"
    prediction, _ = model.predict_full_and_unimodal(replace(batch, labels=None), with_unimodal=False)
    outputs = [*vars(prediction).values(), *prediction.extras.values()]
    outputs += get_proposal_outputs(prediction.proposals)
    differentiable_outputs = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad]
    torch.stack(
        [*terms.values(), *((x * torch.randn_like(x)).sum() for x in differentiable_outputs)]
    ).sum().backward()
    for name, parameter in module.named_parameters():
        assert not parameter.requires_grad or parameter.grad is not None, f"no gradient reaches {name}"
    assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters()), (
        "a gradient is not finite"
    )
    if SLOTS[slot].in_branch:
        assert slot == "encoder" or all(p.grad is not None for p in model.branch.encoder.parameters()), (
            "it blocks the gradient to the encoder; do not detach its input"
        )


def _build_host_config_and_spec(
    config: Mapping[str, Any], slot: str, shapes: Mapping[str, tuple[int, ...]], beside: Mapping[str, Any]
) -> tuple[dict[str, Any], DataSpec]:
    """Return the config of a host model for the module `config`, and the description of its data."""
    module_config = {
        key: value for key, value in config.items() if slot != "losses" or key not in ("weight", "epochs")
    }
    module = build_module(slot, module_config, build_host_spec(shapes, [config]), WIDTH)
    host_config = build_host_config(config, slot, module, beside)
    spec = build_host_spec(shapes, [host_config])
    encoder = build_module("encoder", host_config["encoder"], spec, WIDTH)
    if next(encoder.parameters(), None) is None:  # An encoder without weights has a fixed output width.
        width = encoder(build_host_batch(spec, _LENGTHS, _MAX_LENGTH)).values.shape[-1]
        host_config |= {"width": width, "temporal": None}
    return host_config, spec


def _get_checked_module(model: Any, slot: str) -> tuple[str, Any]:
    """Return the module path of the slot under test, and the module under test."""
    module_path = "objective.terms.loss_checked" if slot == "losses" else slot
    return module_path, ensure_list(model.get_modules_at(module_path)[0])[-1]


def _check_one_modality(
    host_config: Mapping[str, Any], slot: str, shapes: Mapping[str, tuple[int, ...]], modality: str
) -> None:
    # A loss between the modalities returns None here, and a model needs at least one term.
    host_config = {**host_config, "losses": {"video": {"type": "ModalityBCE"}, **host_config["losses"]}}
    try:
        model = build_model(host_config, build_host_spec(shapes, [host_config], [modality]))
    except AVVPError:  # Rejecting the data when the model is built meets the contract.
        return
    _, module = _get_checked_module(model, slot)
    try:
        with torch.no_grad():
            _check_outputs(model.eval(), module, slot)
        _check_gradients(model.train(), module, slot)
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise AssertionError(
            f"it sets supports_one_modality = True, but fails on data with only {modality} features: {error}"
        ) from error


def check_part(
    part: str | Mapping[str, Any],
    slot: str | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    beside: Mapping[str, Any] | None = None,
) -> None:
    """Test that a registered module meets the contract of its slot.

    The module is put into a small model with random data, on the CPU. The checks are that its output has the
    right shape, that padding does not change it, that evaluation is deterministic, that every parameter gets
    a gradient, and that resuming loses no state. If the module sets `replayable = True`, it must also be safe
    to run in a CUDA graph. If it sets `supports_one_modality = True`, its shapes and gradients are also
    checked on audio-only and on visual-only data. The function returns nothing if all of them pass.

    Args:
        part: The module's registered name, or its config, as in `dict(type="CATS", top_k=2)`.
        slot: The slot that it goes in. This is needed only if it does not inherit from a slot's base class.
        shapes: The shape of one segment's input, by modality, for an encoder that does not read vectors.
        beside: Modules to put in other slots, as in `dict(head=dict(type="EvidentialHead"))`. By default,
            registered modules are added that provide the extras which this module `needs`.

    Raises:
        AssertionError: If a check fails. The message says which.
    """
    config = {"type": part} if isinstance(part, str) else dict(part)
    cls = get_registered_class(MODELS, config)
    slot = "losses" if slot == "loss" else slot or get_slot_name(cls)
    assert slot in SLOTS, (
        f"{config['type']} does not inherit from a slot's base class, or the given slot does not exist. "
        f"Pass slot= as one of {', '.join(SLOTS)}."
    )
    with fork_random_state(0):
        try:
            host_config, spec = _build_host_config_and_spec(config, slot, shapes or {}, beside or {})
            model = build_model(host_config, spec)
            module_path, module = _get_checked_module(model, slot)
            with torch.no_grad():
                model.eval()
                if isinstance(module, IntervalDecoder):
                    check_interval_decoder(model)
                elif slot == "decoder":
                    check_decoder(model)
                _check_outputs(model, module, slot)
                _check_padding(model)
                _check_long_video(model)
            _check_gradients(model.train(), module, slot)
            batch = _build_training_batch(model)
            untrained = build_model(host_config, spec)
            if declares_replayable(cls):
                check_replay(untrained, batch)
            check_resuming(untrained, build_model(host_config, spec), module_path, batch)
            for modality in MODALITIES if declares_one_modality(cls) else ():
                _check_one_modality(host_config, slot, shapes or {}, modality)
        except AssertionError as error:
            raise AssertionError(f"{config['type']} fails in the slot {slot}: {error}") from error
