"""Checking, without a GPU, that a model's training step can be captured in a CUDA graph.

A captured graph runs no Python. So on meta tensors, steps with one `replay_key` must call the same operators
with the same scalars, read no tensor but the model's and the batch's, and never synchronise with the host.
"""

import pickle
import random
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Batch, Clock

# Both parities, in early epochs and in one after any warm-up or decay.
_CLOCKS = tuple(
    Clock(*epoch_and_batch)
    for epoch_and_batch in [(1, 0), (1, 1), (1, 6), (2, 0), (3, 2), (4, 7), (9, 1), (999, 5001)]
)
_output_layouts: dict[Hashable, Any] = {}


def _get_layout(value: Any) -> Any:
    """Return all that a meta kernel can read of an argument."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_get_layout, value)) if isinstance(value, list | tuple) else (value, type(value))


def _run_meta_operator(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator. Most meta kernels are slow Python, so the layout of a new meta tensor is cached."""
    if operator.is_view or operator._schema.is_mutable:
        return operator(*args, **kwargs)
    key = operator, torch.get_default_dtype(), _get_layout([args, *kwargs.items()])
    if key not in _output_layouts:
        output = operator(*args, **kwargs)
        if not (isinstance(output, Tensor) and output.is_meta):
            return output
        _output_layouts[key] = _get_layout(output)
    shape, stride, dtype = _output_layouts[key]
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")


class _OperatorTrace(TorchDispatchMode):
    """Records every operator call. A tensor's storage is identified by its order of appearance."""

    def __init__(self, static_tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[str] = []
        self._storage_indices: dict[torch.UntypedStorage, int] = {}
        self._register_tensors(static_tensors)

    def _register_tensors(self, tensors: Any) -> None:
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(tensor, Tensor):
                self._storage_indices.setdefault(tensor.untyped_storage(), len(self._storage_indices))

    def _describe_argument(self, value: Any, operator: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe_argument(element, operator) for element in value]
        if not isinstance(value, Tensor):
            return value
        assert value.is_meta, f"{operator} reads a tensor on the host (the CPU)"
        assert value.untyped_storage() in self._storage_indices, (
            f"{operator} reads a tensor that is built from Python scalars or retained from another step; "
            "register it as a buffer"
        )
        return f"tensor {self._storage_indices[value.untyped_storage()]}"

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        described_kwargs = {
            key: self._describe_argument(value, operator) for key, value in (kwargs or {}).items()
        }
        self.calls.append(f"{operator}{self._describe_argument(args, operator)}{described_kwargs or ''}")
        try:
            result = _run_meta_operator(operator, args, kwargs or {})
        except (RuntimeError, NotImplementedError) as error:
            raise AssertionError(
                f"{operator} makes the host (the CPU) read a value, as .item() does"
            ) from error
        self._register_tensors(result)
        return result


def _get_host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _iter_traces(model: SingleBranchParser, batch: Batch) -> Iterator[tuple[Clock, list[str]]]:
    state = [*model.parameters(), *model.buffers()]
    for step_index, clock in enumerate(_CLOCKS):
        names = [f"video {step_index}.{index}" for index in range(len(batch.names))]
        step_batch = replace(batch.to("meta"), names=names)
        random_state = _get_host_random_state()
        with _OperatorTrace([*state, *step_batch.tensors()]) as trace:
            torch.stack(list(model.loss(step_batch, clock).values())).sum().backward()
        model.zero_grad()
        assert _get_host_random_state() == random_state, (
            "it draws a random number on the host (the CPU); draw it with torch, on the batch's device"
        )
        yield clock, trace.calls


def check_replay(model: SingleBranchParser, batch: Batch) -> None:
    """Raise an AssertionError with the cause if the model's training step is unsafe in a CUDA graph."""
    model = deepcopy(model).to("meta").train()
    first_trace_by_key: dict[Hashable, tuple[Clock, list[str]]] = {}
    try:
        for clock, calls in _iter_traces(model, batch):
            first_clock, expected_calls = first_trace_by_key.setdefault(
                model.replay_key(clock), (clock, calls)
            )
            for expected_call, actual_call in zip_longest(expected_calls, calls):
                assert expected_call == actual_call, (
                    f"it calls {expected_call} at {first_clock} but {actual_call} at {clock}, although "
                    "replay_key is the same for both; return from replay_key every value that the module "
                    "derives from the clock"
                )
    except (AssertionError, RuntimeError, TypeError) as error:  # torch raises these for `.numpy()` etc.
        raise AssertionError(f"it sets replayable = True, but cannot run in a CUDA graph: {error}") from error
