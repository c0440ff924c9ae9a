"""Keeping the best and the last checkpoint, and showing progress."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from mmengine.hooks import Hook, RuntimeInfoHook

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.settings import CheckpointHookConfig
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.runner.saving import BackgroundWriter
from avvp_zoo.metrics.fscore import EXCLUSIVE_MEAN, VIDEO_SCORE
from avvp_zoo.utils.console import estimate_remaining_time, logger, show_progress

Scores = dict[str, float]


class BestAndLastHook(Hook):
    """Writes `epoch_N.pth`, `best.pth` and `history.json` after each epoch.

    It prunes the older epochs that `default_hooks.checkpoint` does not retain. `epoch_N.pth` also holds the
    best weights and the history. It is written first, so that the other files can be restored from it
    whenever a run is killed.
    """

    priority = "VERY_LOW"
    replayable = True

    def __init__(self, metric: str, writer: BackgroundWriter, settings: CheckpointHookConfig) -> None:
        self.metric = metric
        self.writer = writer
        self.settings = settings
        self.history: list[dict[str, Any]] = []
        self.best: Checkpoint | None = None

    def restore_state(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.training is not None
        self.history = checkpoint.training["history"]
        self.best = _extract_best_checkpoint(checkpoint)

    def before_train(self, runner: Any) -> None:
        if self.history and runner.rank == 0:
            if runner.epoch < runner.max_epochs and not runner.train_loop.stop_training:
                runner.run_dir.archive_results(runner.epoch)
            _update_run_directory(runner.run_dir, self.history, self.best, self.settings)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self.writer.raise_if_failed()

    def after_epoch(self, runner: Any, losses: Scores, scores: Scores | None) -> None:
        score = None
        if scores is not None:
            details = runner.val_evaluator.metrics[0].evaluation.details
            score = details.compute_exclusive_mean() if self.metric == EXCLUSIVE_MEAN else scores[self.metric]
        self.history.append(
            {"epoch": runner.epoch, "losses": losses, "val": scores, "selection_score": score}
        )

        last = runner.create_checkpoint(selection_score=score)
        best_score = self.best.meta["selection_score"] if self.best else None
        improved = runner.val_loop is None or (
            score is not None and (best_score is None or score > best_score)
        )
        # The video-level score saturates before localization does, so its ties go to the later epoch.
        improved |= scores is not None and VIDEO_SCORE in scores and score == best_score
        if improved:
            self.best = replace(last, training=None)
        if runner.rank != 0:
            return
        run_dir = runner.run_dir

        def write_files(state: dict[str, Any]) -> None:
            checkpoint = replace(last, **state)
            checkpoint.save(run_dir.get_checkpoint_path(checkpoint.meta["epoch"]))
            new_best = _extract_best_checkpoint(checkpoint) if improved else None
            _update_run_directory(run_dir, state["training"]["history"], new_best, self.settings)

        best = self.best and {"state_dict": self.best.state_dict, "meta": self.best.meta}
        training = {**last.training, "history": list(self.history), "best": best}
        self.writer.submit(write_files, {"state_dict": last.state_dict, "training": training})


def _extract_best_checkpoint(last: Checkpoint) -> Checkpoint | None:
    best = (last.training or {}).get("best")
    return best and replace(last, state_dict=best["state_dict"], meta=best["meta"], training=None)


def _update_run_directory(
    run_dir: RunDirectory,
    history: list[dict[str, Any]],
    new_best: Checkpoint | None,
    settings: CheckpointHookConfig,
) -> None:
    if new_best is not None:
        new_best.save(run_dir.best)
    run_dir.write_history(history)
    saved_epochs = run_dir.list_saved_epochs()
    for epoch in set(saved_epochs) - {history[-1]["epoch"], *settings.select_retained_epochs(saved_epochs)}:
        run_dir.get_checkpoint_path(epoch).unlink()


class NonBlockingInfoHook(RuntimeInfoHook):
    """Skips MMEngine's read of each step's losses, which synchronizes the host with the device."""

    replayable = True

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        pass


class ConsoleHook(Hook):
    """Shows a progress bar with the remaining time, and logs one line for each epoch."""

    priority = "LOWEST"
    replayable = True

    def __init__(self, checkpoint_hook: BestAndLastHook, stack: ExitStack) -> None:
        self.checkpoint_hook = checkpoint_hook
        self.stack = stack

    def before_train(self, runner: Any) -> None:
        self.start_time = time.monotonic()
        self.start_epoch = self.epoch = runner.epoch
        self.loss: float | None = None
        self.advance = self.stack.enter_context(
            show_progress("Training", runner.max_epochs - runner.epoch, lambda: self._format_details(runner))
        )

    def before_train_epoch(self, runner: Any) -> None:
        self.epoch = runner.epoch + 1

    def _format_details(self, runner: Any) -> str:
        details = f"{runner.settings.name}: epoch {self.epoch}/{runner.max_epochs}"
        if self.loss is not None:
            details += f", loss {self.loss:.4f}"
        if means := [entry["val"]["mean"] for entry in self.checkpoint_hook.history if entry["val"]]:
            details += f", val mean {means[-1]:.1f}"
            if (best := self.checkpoint_hook.best) is not None:
                details += f", best epoch {best.meta['epoch']}"
        return details

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if (batch_idx + 1) % runner.train_loop.log_interval == 0:  # The loop has just read the losses.
            self.loss = runner.message_hub.get_scalar("train/loss").current()
        self.advance(1 / len(runner.train_dataloader))

    def after_epoch(self, runner: Any, losses: Scores, scores: Scores | None) -> None:
        self.loss = losses["loss"]
        line = f"Epoch {runner.epoch:>2}/{runner.max_epochs}  loss {losses['loss']:8.4f}"
        if scores is not None and self.checkpoint_hook.best is not None:
            best_marker = "*" if self.checkpoint_hook.best.meta["epoch"] == runner.epoch else " "
            line += f"  val mean {scores['mean']:5.1f}"
            if self.checkpoint_hook.metric != "mean":
                selection_score = self.checkpoint_hook.history[-1]["selection_score"]
                line += f"  {self.checkpoint_hook.metric} {selection_score:5.1f}"
            line += f" {best_marker}"
        completed_fraction = (runner.epoch - self.start_epoch) / (runner.max_epochs - self.start_epoch)
        remaining_time = estimate_remaining_time(time.monotonic() - self.start_time, completed_fraction)
        logger.info(f"{line}  {remaining_time} left")

    def after_train(self, runner: Any) -> None:
        self.stack.close()
