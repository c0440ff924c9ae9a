"""Restoring the parameter schedulers and early stopping from a run's history.

A scheduler's stored state would end at the stored `max_epochs`, which a resumed run may raise. The history
also restores both from checkpoints of every format version.
"""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from math import inf
from typing import Any

from mmengine.hooks import EarlyStoppingHook, ParamSchedulerHook


def fast_forward_epochs(runner: Any, epoch_count: int, history: Sequence[Mapping[str, Any]]) -> None:
    """Step the schedulers and early stopping through `epoch_count` epochs, in the order that training did.

    The order matters, because each scheduler updates the value that the previous step left.
    """
    loop = runner.train_loop
    scheduler_hook = ParamSchedulerHook()
    early_stopping_hooks = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
    for hook in early_stopping_hooks:  # A hook object may hold the state of an earlier call of `train`.
        hook.wait_count = 0
        hook.best_score = -inf if hook.rule == "greater" else inf
    steps_by_iteration = any(not scheduler.by_epoch for scheduler in runner.param_schedulers or [])
    loader = copy(loop.dataloader)
    scores_by_epoch = {entry["epoch"]: entry["val"] for entry in history}
    with warnings.catch_warnings(action="ignore"):  # A scheduler expects an optimizer step first.
        for epoch in range(1, epoch_count + 1):
            if steps_by_iteration:
                loader.shuffle(runner.base_seed, epoch - 1)
                for batch_index in range(len(loader)):
                    scheduler_hook.after_train_iter(runner, batch_index)
            scheduler_hook.after_train_epoch(runner)
            loop._epoch = epoch
            # A run also validates after its last epoch. A longer run would not have validated there.
            if epoch % loop.val_interval == 0 and (scores := scores_by_epoch.get(epoch)):
                for monitoring_hook in (scheduler_hook, *early_stopping_hooks):
                    monitoring_hook.after_val_epoch(runner, dict(scores))
