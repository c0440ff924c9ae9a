"""Running a generator function in a worker process, or in the calling process.

A worker is a new interpreter, because a fork can deadlock once threads or CUDA exist. It exits when its
parent does, even after SIGKILL. The process executors of `concurrent.futures` and loky do not fit: their
workers outlive a killed parent and cannot stream replies, and the former import the caller's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from queue import Queue, SimpleQueue
from typing import IO, Any, Protocol

from avvp_zoo.errors import AVVPError

# Iterates over the requests as they arrive, and yields any number of replies to each.
RequestHandler = Callable[[Iterator[Any]], Iterator[Any]]

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_BOOTSTRAP_CODE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from avvp_zoo.utils.workers import _run_worker; _run_worker()"
)


class WorkerDiedError(AVVPError):
    """A worker process crashed or was killed."""


class Worker(Protocol):
    def send(self, request: Any) -> None: ...

    def receive(self) -> Any:
        """Return the next reply, or raise the handler's exception."""

    def close(self) -> None: ...


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity, which a cluster scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class LocalWorker:
    """Runs `handler` lazily in the calling process, one reply for each `receive`."""

    def __init__(self, handler: RequestHandler) -> None:
        self._requests = deque[Any]()
        self._replies = handler(iter(self._requests.popleft, None))

    def send(self, request: Any) -> None:
        self._requests.append(request)

    def receive(self) -> Any:
        return next(self._replies)

    def close(self) -> None:
        self._replies = iter(())


class ProcessWorker:
    """Runs a request handler in a new interpreter.

    Args:
        handler: A module-level generator function, which the worker imports by name.
        environment: Environment variables to set in the worker.
        prefetch_count: The maximum number of replies queued in the worker. The handler blocks at this limit.
    """

    def __init__(
        self,
        handler: RequestHandler,
        environment: Mapping[str, str] = SINGLE_THREAD_ENVIRONMENT,
        prefetch_count: int = 1,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP_CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=1 << 18,
            env={**os.environ, **environment},
        )
        self.send(sys.path)
        self.send((handler, prefetch_count))

    def send(self, request: Any) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports a dead worker.
            _write_message(request, self._process.stdin)

    def receive(self) -> Any:
        assert self._process.stdout is not None
        try:
            reply, error = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise WorkerDiedError(
                f"A worker process exited with status {self._process.wait()} before it finished its work. "
                "The machine may have run out of memory."
            ) from None
        if error is not None:
            raise error
        return reply

    def kill(self) -> None:
        """Kill the process. A `receive` in another thread then raises `WorkerDiedError`."""
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self.kill()


def _write_message(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _run_worker() -> None:
    """Run the handler in the worker process, with one thread for requests and one for replies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    reply_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Output of `print` must not corrupt the reply stream.
    handler, prefetch_count = pickle.load(sys.stdin.buffer)
    requests = SimpleQueue[Any]()
    replies = Queue[tuple[Any, Exception | None]](prefetch_count)

    def forward_messages(receive: Callable[[], Any], send: Callable[[Any], None]) -> None:
        try:
            while True:
                send(receive())
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):  # The parent has exited.
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    incoming = (lambda: pickle.load(sys.stdin.buffer), requests.put)
    outgoing = (replies.get, lambda reply: _write_message(reply, reply_pipe))
    for endpoints in (incoming, outgoing):
        threading.Thread(target=forward_messages, args=endpoints, daemon=True).start()
    try:
        for reply in handler(iter(requests.get, None)):
            replies.put((reply, None))
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        replies.put((None, error))
    threading.Event().wait()
