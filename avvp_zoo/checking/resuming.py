"""Checking that a module keeps no state outside the `state_dict`, which is all that resuming restores."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Batch, Clock
from avvp_zoo.utils.devices import fork_random_state

_STEPS_BEFORE = (Clock(epoch=5, batch=0), Clock(epoch=5, batch=1))
_STEP_AFTER = Clock(epoch=6, batch=0)  # A run is resumed between two epochs.
_LEARNING_RATE = 1e-3
_HINT = "keep it in a tensor of a fixed shape, with register_buffer"


def _iter_members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        yield from value.named_parameters(recurse=False)
        yield from value.named_buffers(recurse=False)
        yield from value.named_children()
        base_attributes = vars(nn.Module())
        yield from ((name, member) for name, member in vars(value).items() if name not in base_attributes)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif not callable(value):
        yield from getattr(value, "__dict__", {}).items()


def _iter_state(value: Any, name: str, ancestor_ids: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield everything that a value holds, by dotted name, in a form that `==` compares."""
    if isinstance(value, Tensor):
        yield name, value.detach().double().numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield name, value.tobytes()
    elif isinstance(value, int | float | str | set):
        yield name, value if isinstance(value, set) else repr(value)  # NaN is not equal to itself.
    elif id(value) not in ancestor_ids:
        for key, member in _iter_members(value):
            yield from _iter_state(member, f"{name}.{key}", (*ancestor_ids, id(value)))


def _run_training_steps(model: SingleBranchParser, batch: Batch) -> None:
    for clock in _STEPS_BEFORE:
        model.zero_grad()
        loss = torch.stack(list(model.loss(batch, clock).values())).sum()
        if loss.requires_grad:
            loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= _LEARNING_RATE * parameter.grad.clamp(-1, 1)


def _load_state_dict(model: SingleBranchParser, state_dict: Mapping[str, Any]) -> None:
    for name, value in state_dict.items():
        assert isinstance(value, Tensor), f"a checkpoint cannot hold {name}; {_HINT}"
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise AssertionError(f"its checkpoint does not load, so {_HINT}. {cause}") from error


def _run_next_step(
    model: SingleBranchParser, module_path: str, batch: Batch
) -> tuple[Tensor, dict[str, Any]]:
    """Return the losses of one more step, and the module's state after it, when caches have been refilled."""
    with fork_random_state(0):
        losses = torch.stack(list(model.loss(batch, _STEP_AFTER).values()))
    return losses, dict(_iter_state(model.get_modules_at(module_path)[0], "self"))


def check_resuming(
    model: SingleBranchParser, resumed: SingleBranchParser, module_path: str, batch: Batch
) -> None:
    """Train `model`, load it into `resumed`, and raise an AssertionError if the two then differ.

    Args:
        resumed: The same model, newly built.
        module_path: The path of the module whose attributes are compared.
    """
    _run_training_steps(model.train(), batch)
    _load_state_dict(resumed.train(), model.state_dict())
    losses, state = _run_next_step(model, module_path, batch)
    resumed_losses, resumed_state = _run_next_step(resumed, module_path, batch)
    for name in state | resumed_state:
        assert state.get(name) == resumed_state.get(name), f"resuming would lose {name}; {_HINT}"
    assert torch.equal(losses, resumed_losses), (
        "a resumed run would differ, because the module keeps state in a global, a class attribute or a "
        "private random generator; keep state in buffers, and draw random numbers from torch's default "
        "generator"
    )
