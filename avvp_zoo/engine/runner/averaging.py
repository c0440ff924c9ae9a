"""Weight averaging that leaves the choice of the best epoch to the raw weights."""

from typing import Any

from mmengine.hooks import EMAHook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class RawValidationEMAHook(EMAHook):
    """MMEngine's `EMAHook`, except that validation during training scores the raw weights.

    Checkpoints and the final scores have the averaged weights of the epoch that the raw weights chose.
    """

    replayable = True

    def before_val_epoch(self, runner: Any) -> None:
        pass

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        pass
