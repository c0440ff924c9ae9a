"""Rejecting the hooks and parameter schedulers that cannot work in this package's training loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import avvp_zoo.utils.workarounds  # noqa: F401

# isort: split
from mmengine import hooks
from mmengine.optim import ReduceOnPlateauParamScheduler
from mmengine.registry import HOOKS, PARAM_SCHEDULERS

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.runner import averaging  # noqa: F401  It registers its hook.
from avvp_zoo.engine.runner.metric import list_score_names
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.building import decodes_intervals
from avvp_zoo.registry import get_registered_class

_UNSUPPORTED_HOOKS = {
    hooks.CheckpointHook: "its checkpoints would not load. Set default_hooks.checkpoint instead",
    hooks.ParamSchedulerHook: "the runner has one already, so each scheduler would step twice. Remove it",
    hooks.NaiveVisualizationHook: "it draws images. Remove it, and draw predictions with `avvp analyze`",
    hooks.PrepareTTAHook: "there is no data pipeline for test-time augmentation. Remove it",
    hooks.NPUProfilerHook: "NPUs are not supported. Use ProfilerHook instead",
}
_MONITOR_HINT = 'Set monitor="mean", rule="greater".'


def _validate_monitor(
    cls: type, arguments: Mapping[str, Any], val: SplitData | None, has_intervals: bool
) -> None:
    name = cls.__name__
    if val is None:
        raise AVVPError(
            f"{name} monitors a validation score, but this run has no validation. Remove {name}, or train "
            "with a validation split and without --no-validate."
        )
    if "monitor" not in arguments and not cls.__module__.startswith("mmengine."):
        return  # A subclass may set its own.
    score_names = list_score_names(val, has_intervals)
    if (monitor := arguments.get("monitor")) not in score_names:
        cause = f"has monitor={monitor!r}, which is not a" if monitor else "needs a `monitor` that names a"
        raise AVVPError(
            f"{name} {cause} validation score of this dataset. {_MONITOR_HINT} "
            f"{suggest_name(str(monitor), score_names)}"
        )
    # MMEngine's schedulers default to "less", and its hook infers a rule only from some names.
    infers_rule = issubclass(cls, hooks.EarlyStoppingHook) and any(
        key.lower() in monitor.lower() for key in hooks.EarlyStoppingHook._default_greater_keys
    )
    if arguments.get("rule") is None and not infers_rule and cls.__module__.startswith("mmengine."):
        raise AVVPError(f'{name} monitors {monitor!r}, where higher is better. Set rule="greater".')


def validate_hooks_and_schedulers(
    settings: Settings, val: SplitData | None, hook_objects: Sequence[Any] = ()
) -> None:
    """Reject an unsupported hook, and a hook or scheduler that monitors a score that `val` does not give."""
    groups = [(HOOKS, settings.custom_hooks), (PARAM_SCHEDULERS, settings.param_scheduler)]
    components = [
        (get_registered_class(registry, config), config)
        for registry, configs in groups
        for config in ensure_list(configs)
    ]
    components += [(type(hook), vars(hook)) for hook in hook_objects if isinstance(hook, hooks.Hook)]
    for cls, arguments in components:
        for unsupported_class, reason in _UNSUPPORTED_HOOKS.items():
            if issubclass(cls, unsupported_class):
                raise AVVPError(f"The hook {cls.__name__} cannot be used, because {reason}.")
        if issubclass(cls, hooks.EarlyStoppingHook | ReduceOnPlateauParamScheduler):
            _validate_monitor(cls, arguments, val, decodes_intervals(settings.model))
    if sum(issubclass(cls, hooks.EMAHook) for cls, _ in components) > 1:
        raise AVVPError("A checkpoint holds the weights of only one EMAHook. Remove the others.")
