"""Running the training step as a CUDA graph, so that the GPU does not wait for Python."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avvp_zoo.engine.runner.compilation import compiles_to_cuda_graphs
from avvp_zoo.engine.runner.optimizer import override_param_groups

LossTerms = dict[str, Tensor]

# Each graph holds a batch on the device. Keys beyond this limit run in eager mode.
_MAX_GRAPHS = 64
_TESTED_HOOKS = (
    "IterTimerHook", "LoggerHook", "ParamSchedulerHook", "EMAHook", "EarlyStoppingHook",
)  # fmt: skip


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _is_from_mmengine(instance: object) -> bool:
    return type(instance).__module__.startswith("mmengine.")


def _is_graph_safe_hook(hook: object) -> bool:
    if _is_from_mmengine(hook):
        return type(hook).__name__ in _TESTED_HOOKS
    return vars(type(hook)).get("replayable", False)


def find_eager_mode_reason(runner: Any) -> str | None:
    """Return why a run on a CUDA device uses eager mode, or None if CUDA graphs are known to be safe."""
    wrapper = runner.optim_wrapper
    optimizer = wrapper.optimizer
    clipping = wrapper.clip_grad_kwargs or {}
    if not runner.settings.replay:
        return "the config sets replay=False"
    if compiles_to_cuda_graphs(runner.settings):
        return "the options in compile make torch.compile capture CUDA graphs of its own"
    if runner.distributed:
        return "the run is distributed over several processes"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic kernels are enabled"
    if runner.settings.optim_wrapper.accumulative_counts > 1:
        return "gradients are accumulated"
    fused = all(group.get("fused") for group in optimizer.param_groups)
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not fused:
        return "the optimizer is not Adam or AdamW with fused=True"
    if clipping.get("error_if_nonfinite"):
        return "optim_wrapper.clip_grad sets error_if_nonfinite"
    for scheduler in runner.param_schedulers or []:
        if not _is_from_mmengine(scheduler) or scheduler.param_name != "lr":
            return f"{type(scheduler).__name__} may change more than the learning rate"
    for hook in runner.hooks:
        if not _is_graph_safe_hook(hook):
            return f"{type(hook).__name__} does not declare replayable = True"
    if unsafe_names := runner.parser.unreplayable_modules:
        return f"{unsafe_names[0]} does not declare replayable = True"
    return None


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]  # static buffers that the graph reads
    names: list[str]
    values: Tensor  # static buffer that the graph writes the loss terms to


class CUDAGraphRunner:
    """Runs a step eagerly the first time that its key appears, captures it the second time, then replays it.

    The step does everything: autocast, forward, backward, clipping, the update and `zero_grad`. After a
    failed capture, every step runs in eager mode.

    Args:
        on_failure: Receives the cause of a failed capture, and undoes the step's side effects in Python.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, device: torch.device, on_failure: Callable[[str], None]
    ) -> None:
        self.optimizer = optimizer
        self.on_failure = on_failure
        self.has_failed = False
        self.warmed_up_keys: set[Hashable] = set()
        self.graphs: dict[Hashable, _CapturedGraph] = {}
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.learning_rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]

    def __call__(self, step: Callable[[], LossTerms], inputs: Sequence[Tensor], key: Hashable) -> LossTerms:
        """Take a step.

        Args:
            inputs: All the tensors that `step` reads and that change from one call to the next.
            key: Two calls with one key and equal shapes launch the same kernels with the same numbers.
        """
        key = key, *(tensor.shape for tensor in inputs)
        # A key's first call creates the optimizer's state and the libraries' handles, so it is not captured.
        should_capture = key in self.warmed_up_keys and key not in self.graphs
        if should_capture and not self.has_failed and len(self.graphs) < _MAX_GRAPHS:
            self._try_capture(step, inputs, key)
        self.warmed_up_keys.add(key)
        if key not in self.graphs:
            return step()

        captured = self.graphs[key]
        for static_input, new_input in zip(captured.inputs, inputs):
            static_input.copy_(new_input)
        for lr, group in zip(self.learning_rates, self.optimizer.param_groups):
            lr.fill_(group["lr"])
        captured.graph.replay()
        # The graphs share one memory pool, so the next replay may overwrite these values.
        return dict(zip(captured.names, captured.values.clone()))

    def _try_capture(self, step: Callable[[], LossTerms], inputs: Sequence[Tensor], key: Hashable) -> None:
        try:
            self.graphs[key] = self._capture(step, inputs)
            return
        except Exception as error:  # If the step itself has a bug, eager mode raises this again.
            # The first error says why, and ending the capture then raises a second one.
            cause = str(error.__context__ or error).strip().partition("\n")[0]
        # The traceback no longer references the step's tensors, so their memory can be released.
        self.has_failed = True
        self.on_failure(cause)
        self.close()

    def _capture(self, step: Callable[[], LossTerms], inputs: Sequence[Tensor]) -> _CapturedGraph:
        """Capture a step, which runs none of its kernels."""
        graph = torch.cuda.CUDAGraph()
        # The learning rate is a tensor only during the capture, so that schedulers still see floats.
        capturable = [{"lr": lr, "capturable": True} for lr in self.learning_rates]
        with (
            override_param_groups(self.optimizer.param_groups, capturable),
            _capture_graph(graph, self.pool, self.stream),
        ):
            terms = step()
            values = torch.stack([term.detach() for term in terms.values()])
        return _CapturedGraph(graph, inputs, list(terms), values)

    def close(self) -> None:
        """Free the graphs and their memory now. CUDA forbids doing so while a later run captures."""
        torch.cuda.synchronize()
        self.graphs.clear()
        torch.cuda.empty_cache()


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture as `torch.cuda.graph` does, but leave CUDA usable if the capture fails.

    When CUDA has invalidated a capture, `capture_end` raises before it cleans up, at least in
    torch 2.11. The generator then rejects every later draw, and the allocator keeps referencing the graph.
    """
    # The allocator cannot release cached memory during a capture.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    random_state = generator.clone_state()
    try:
        with torch.cuda.stream(stream):
            # `thread_local` lets another thread copy a checkpoint off the device meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
    except BaseException:
        generator.graphsafe_set_state(random_state)
        with suppress(RuntimeError):  # `capture_end` may have got that far.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise
    finally:
        # `capture_begin` has queued the graph's random state on that stream.
        torch.cuda.current_stream().wait_stream(stream)
