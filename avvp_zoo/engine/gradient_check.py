"""Checking, before training, that every trainable module receives a gradient."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from avvp_zoo.data.loader import Loader
from avvp_zoo.data.splits import SplitData
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Batch, Clock
from avvp_zoo.utils.devices import fork_random_state

_TRIAL_BATCH_SIZE = 2
_MIN_TRIAL_EPOCHS = 10  # A short test run may end before a loss starts.


def _iter_trial_batches(
    data: SplitData, device: torch.device, max_epochs: int
) -> Iterator[tuple[Batch, Clock]]:
    """Yield two small batches for each epoch, since the losses depend on the epoch and the batch's parity."""
    loader = Loader(data, batch_size=_TRIAL_BATCH_SIZE)
    # A loss on event times learns only from the videos that have them, so those come first.
    has_event_times = (
        np.zeros(len(data), bool) if data.segment_labels is None else data.segment_labels.is_timed
    )
    order = np.lexsort((data.lengths, ~has_event_times))
    for step in range(2 * max(max_epochs, _MIN_TRIAL_EPOCHS)):
        video_indices = order.take(
            range(step * _TRIAL_BATCH_SIZE, (step + 1) * _TRIAL_BATCH_SIZE), mode="wrap"
        )
        yield loader.gather(video_indices).to(device), Clock(epoch=step // 2 + 1, batch=step % 2)


def _mock_pseudo_labels(batch: Batch) -> Batch:
    """Return `batch` with its video-level labels as pseudo labels, for those of a stage that has not run."""
    assert batch.labels is not None
    labels = batch.labels[:, None] * batch.mask[..., None]
    return replace(batch, pseudo_labels=dict.fromkeys(batch.inputs, labels))


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _has_gradient(module: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in module.parameters())


def check_gradient_flow(
    parser: SingleBranchParser, data: SplitData, device: torch.device, max_epochs: int
) -> None:
    """Reject a model with a module that no loss reaches. Its ablation would wrongly show no effect."""
    if not _is_trainable(parser):
        raise AVVPError(
            "Every weight is frozen, so nothing can learn. Remove at least one module from model.frozen."
        )
    trial_model = deepcopy(parser).to(device).train()
    unreached_modules = {
        module_path: module
        for module_path, module in trial_model.named_slot_modules()
        if _is_trainable(module)
    }
    needs_mock_labels = not data.pseudo_labels and parser.data_needs.pseudo_labels in (
        "training",
        "every split",
    )
    with fork_random_state():
        for batch, clock in _iter_trial_batches(data, device, max_epochs):
            terms = trial_model.loss(_mock_pseudo_labels(batch) if needs_mock_labels else batch, clock)
            loss = sum(terms.values(), torch.zeros((), device=device))
            if loss.requires_grad:
                loss.backward()
            unreached_modules = {
                module_path: module
                for module_path, module in unreached_modules.items()
                if not _has_gradient(module)
            }
            if not unreached_modules:
                return
    names = [
        f"{type(module).__name__} in model.{module_path}" for module_path, module in unreached_modules.items()
    ]
    raise AVVPError(
        f"No loss reaches {format_truncated_list(names, 5)}, so it gets no gradient and cannot learn. "
        "Probably no downstream module reads its output. Remove it from the model, or choose a head or a "
        "loss that reads it."
    )
