"""Sending scores and settings to MMEngine's back ends, such as TensorBoard, wandb and MLflow."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any

from mmengine.hooks import LoggerHook

from avvp_zoo.config.settings import ModuleConfig, TrainingSettings


def log_scores(runner: Any, prefix: str, scores: Mapping[str, float], epoch: int) -> None:
    """Log scores under names such as `val/segment/Type_at_AV`. MLflow rejects an `@` in a name."""
    scalars = {f"{prefix}/{key.replace('@', '_at_')}": value for key, value in scores.items()}
    runner.visualizer.add_scalars(scalars, step=epoch, file_path=f"{runner.timestamp}.json")


class SplitLoggerHook(LoggerHook):
    """MMEngine's logging hook, but validation scores are named after their split."""

    replayable = True

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        _, line = runner.log_processor.get_log_after_epoch(runner, len(runner.val_dataloader), "val")
        runner.logger.info(line)
        log_scores(runner, "val", metrics or {}, runner.epoch)

    def after_run(self, runner: Any) -> None:
        """Leave the back ends open for the test scores. The runner closes them."""


def fill_visualizer_defaults(visualizer: ModuleConfig | None) -> ModuleConfig | None:
    """Return a copy of `visualizer`, overriding those of MMEngine's defaults that MLflow rejects."""
    visualizer = deepcopy(visualizer)
    for backend in (visualizer or {}).get("vis_backends") or []:
        if backend["type"] == "MLflowVisBackend":
            import mlflow

            # MMEngine's default is a file store, which MLflow no longer accepts.
            backend.setdefault("tracking_uri", mlflow.get_tracking_uri())
            # The other settings may have class names as keys.
            backend.setdefault("tracked_config_keys", [field.name for field in fields(TrainingSettings)])
    return visualizer
