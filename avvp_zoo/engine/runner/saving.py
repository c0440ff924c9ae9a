"""Writing a run's files in the background, while the next epoch trains."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy nested dicts and lists, applying `function` to each tensor. Shared tensors stay shared."""
    return _map_tensors(function, value, {})


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any, mapped: dict[int, Tensor]) -> Any:
    # A recursive closure would form a reference cycle, which keeps the copies until a garbage collection.
    if isinstance(value, Tensor):
        if id(value) not in mapped:
            mapped[id(value)] = function(value)
        return mapped[id(value)]
    if isinstance(value, Mapping):
        return {key: _map_tensors(function, item, mapped) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_map_tensors(function, item, mapped) for item in value)
    return value


def iter_unloadable_types(value: Any) -> Iterator[type]:
    """Yield the types in a nested `value` that are neither tensors nor plain data."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if type(value) in (list, tuple, set):
        for item in value:
            yield from iter_unloadable_types(item)
    elif not isinstance(value, Tensor | None) and type(value) not in (bool, int, float, str):
        yield type(value)


class BackgroundWriter:
    """Runs one job at a time, in order. A job's failure is raised by the next call of any method."""

    def __init__(self, device: torch.device) -> None:
        self._job: Future[None] | None = None
        # On the training stream, each copy to the host would wait for every queued step.
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None

    def submit(self, write: Callable[[Any], None], state: Any) -> None:
        """Call `write` with `state` moved to the CPU. Nothing may change its tensors from now on."""
        self.wait()
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        else:  # Other devices are not known to be safe from two threads.
            state = map_tensors(Tensor.cpu, state)
        # The thread ends with its job. While it lived, its OpenMP threads would slow every training step.
        self._thread = ThreadPoolExecutor(1)
        self._job = self._thread.submit(self._run_job, write, state)
        self._thread.shutdown(wait=False)

    def _run_job(self, write: Callable[[Any], None], state: Any) -> None:
        if self._stream is not None:
            # A new thread starts on GPU 0, and leaving the stream would create a context there.
            torch.cuda.set_device(self._stream.device)
            with torch.cuda.stream(self._stream):
                state = map_tensors(Tensor.cpu, state)
        write(state)

    def raise_if_failed(self) -> None:
        if self._job is not None and self._job.done():
            self.wait()

    def wait(self) -> None:
        job = self._job
        self._job = None
        if job is not None:
            self._thread.shutdown()  # The thread holds the state's tensors until it ends.
            job.result()

    def close(self) -> None:
        """Finish the last job, even when the run ends in an error."""
        self.wait()
