"""The training loop."""

from collections import defaultdict
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from mmengine import dist
from mmengine.runner import EpochBasedTrainLoop, set_random_seed
from torch import Tensor

from avvp_zoo.engine.runner import cuda_graphs
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MAX_CUDA_GRAPH_SEGMENTS, Batch, Clock
from avvp_zoo.utils.console import logger


class TrainLoop(EpochBasedTrainLoop):
    """MMEngine's loop, with these changes:

    - Each epoch is seeded from the run's seed and its number, so resuming needs no stored random state.
    - Hooks get each step's losses as tensors. The log reads them once every `log_interval` steps.
    - On a GPU, steps run as CUDA graphs where possible.
    - Accumulated gradients are applied at each epoch's end, so a checkpoint leaves none behind.
    - Hooks get `after_epoch`, after validation.
    """

    def __init__(
        self, runner: Any, dataloader: Any, max_epochs: int, val_interval: int = 1, log_interval: int = 50
    ) -> None:
        super().__init__(runner, dataloader, max_epochs, val_interval=val_interval)
        self.log_interval = log_interval
        self._max_iters = dataloader.count_batches(runner.base_seed, max_epochs)
        self._graph_runner: cuda_graphs.CUDAGraphRunner | None = None
        self._pending_losses: list[dict[str, Tensor]] = []
        self._epoch_losses: dict[str, list[float]] = defaultdict(list)

    def run(self) -> torch.nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        self._graph_runner = self._build_graph_runner()
        try:
            while self._epoch < self._max_epochs and not self.stop_training:
                self._train_and_validate()
        finally:
            if self._graph_runner is not None:
                self._graph_runner.close()
        if self._epoch < self._max_epochs:
            logger.info(f"A hook stopped training early, after epoch {self._epoch}.")
        runner.writer.wait()
        runner.call_hook("after_train")
        return runner.model

    def _build_graph_runner(self) -> cuda_graphs.CUDAGraphRunner | None:
        runner = self.runner
        if not cuda_graphs.supports_cuda_graphs(runner.device):
            return None
        reason = cuda_graphs.find_eager_mode_reason(runner)
        message = f"Training in eager mode, which is slower than CUDA graphs, because {reason}."
        if reason is None:
            message = "Training with CUDA graphs"
            has_long_videos = self.dataloader.dataset.lengths.max() > MAX_CUDA_GRAPH_SEGMENTS
            message += (
                f", except on videos of over {MAX_CUDA_GRAPH_SEGMENTS} segments." if has_long_videos else "."
            )
        logger.info(message)
        runner.logger.info(message)
        if reason is not None:
            return None
        return cuda_graphs.CUDAGraphRunner(
            runner.optim_wrapper.optimizer, runner.device, self._fall_back_to_eager
        )

    def _fall_back_to_eager(self, cause: str) -> None:
        # Graph capture runs no kernel, so the weights are unchanged and the gradients are invalid.
        self.runner.optim_wrapper.zero_grad()
        message = (
            f"Cannot capture the training step as a CUDA graph ({cause}). Continuing in eager mode, which "
            "is slower but gives the same weights."
        )
        logger.warning(message)
        self.runner.logger.warning(message)

    def _train_and_validate(self) -> None:
        runner = self.runner
        self.dataloader.shuffle(runner.base_seed, self._epoch)
        set_random_seed(int(np.random.SeedSequence([runner.seed, self._epoch]).generate_state(1)[0]))
        runner.optim_wrapper.initialize_count_status(runner.model, 0, len(self.dataloader))
        self._epoch_losses.clear()
        self.run_epoch()
        self._check_weights()
        for buffer in runner.parser.buffers():  # Batch statistics differ between processes.
            dist.broadcast(buffer)
        scores = self._validate()
        losses = {name: float(np.mean(values)) for name, values in self._epoch_losses.items()}
        runner.call_hook("after_epoch", losses=losses, scores=scores)

    def _validate(self) -> dict[str, float] | None:
        val_loop = self.runner.val_loop
        is_scheduled = self._epoch % self.val_interval == 0
        if val_loop is None or not (is_scheduled or self._epoch == self._max_epochs):
            return None
        was_stopped: bool = self.stop_training  # type: ignore[has-type]  # MMEngine's loop defines it.
        scores = val_loop.run()
        if not is_scheduled:  # A longer run does not validate here, so this must not stop a resumed one.
            self.stop_training = was_stopped
        return scores

    def _run_step(self, batch: Batch, clock: Clock) -> dict[str, Tensor]:
        runner = self.runner
        step = partial(runner.model.train_step, {"batch": batch, "clock": clock}, runner.optim_wrapper)
        if self._graph_runner is None or batch.mask.shape[1] > MAX_CUDA_GRAPH_SEGMENTS:
            return step()
        return self._graph_runner(step, batch.tensors(), runner.parser.replay_key(clock))

    def run_iter(self, idx: int, data_batch: dict[str, Any]) -> None:
        runner = self.runner
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        terms = self._run_step(data_batch["batch"], Clock(self._epoch + 1, idx))
        outputs = {name: term.detach() for name, term in terms.items()}
        self._pending_losses.append(outputs)
        if (idx + 1) % self.log_interval == 0 or idx + 1 == len(self.dataloader):
            for name, mean in self._read_losses(idx + 1 - len(self._pending_losses)).items():
                runner.message_hub.update_scalar(f"train/{name}", mean)
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=dict(outputs))
        self._iter += 1

    def _read_losses(self, first_batch: int) -> dict[str, float]:
        """Return each loss term's mean since the last call, or raise at the first non-finite value."""
        # A term that is absent in a step counts as 0 there.
        names = list(dict.fromkeys(name for terms in self._pending_losses for name in terms))
        zero = torch.zeros_like(self._pending_losses[0]["loss"])
        steps = [torch.stack([terms.get(name, zero) for name in names]) for terms in self._pending_losses]
        values = torch.stack(steps).numpy(force=True)
        self._pending_losses.clear()
        is_non_finite = ~np.isfinite(values)
        if is_non_finite.any():
            step = is_non_finite.any(1).argmax()
            terms = ", ".join(name for name in compress(names, is_non_finite[step]) if name != "loss")
            batch = first_batch + step + 1
            raise self._build_divergence_error(
                f"{terms or 'The loss'} became NaN or infinite in batch {batch}"
            )
        for name, column in zip(names, values.T):
            self._epoch_losses[name] += column.tolist()
        return dict(zip(names, values.mean(0).tolist()))

    def _check_weights(self) -> None:
        sums = torch.stack([parameter.detach().sum() for parameter in self.runner.parser.parameters()])
        if not sums.isfinite().all():
            self._epoch -= 1
            raise self._build_divergence_error("The weights became NaN or infinite in the last batch")

    def _build_divergence_error(self, cause: str) -> AVVPError:
        return AVVPError(
            f"{cause} of epoch {self._epoch + 1}. Earlier checkpoints are untouched. Lower "
            "optim_wrapper.optimizer.lr, or run `avvp check` to see whether the features have an unusual "
            "scale."
        )
