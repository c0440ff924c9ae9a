"""The hook that stops a pruned trial."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmengine.hooks import Hook


class PruningHook(Hook):
    """Stops training once `should_prune(history, max_epochs)` is true."""

    priority = "LOWEST"  # after the checkpoint hook, which extends the history
    replayable = True

    def __init__(self, should_prune: Callable[[Sequence[Mapping[str, Any]], int], bool]) -> None:
        self.should_prune = should_prune

    def before_train(self, runner: Any) -> None:
        self.after_epoch(runner)  # The trial may have been killed just after it was pruned.

    def after_epoch(self, runner: Any, **results: Any) -> None:
        if self.should_prune(runner.checkpoint_hook.history, runner.max_epochs):
            runner.train_loop.stop_training = True
