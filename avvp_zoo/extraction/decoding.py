"""Decoding many files at once, in worker processes."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.chunk_layout import ChunkSpec
from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.utils.workers import LocalWorker, ProcessWorker, Worker, count_usable_cores

_PREFETCH_CHUNKS = 16
_PREFETCH_FILES = 2
_MAX_PROCESSES = 16
# Starting a process takes about as long as decoding this much video.
_MIN_SECONDS_PER_PROCESS = 120
# One core runs the extractors, and one receives the workers' chunks.
_RESERVED_CORES = 2


class Chunk(NamedTuple):
    spec_index: int
    values: np.ndarray


@dataclass(frozen=True)
class EndOfFile:
    media: Media  # with its measured duration and its notes
    error: MediaError | None = None


def _decode_files(requests: Iterator[Any]) -> Iterator[Chunk | EndOfFile]:
    for media, specs, thread_count in requests:
        try:
            yield from map(Chunk._make, media.decode(specs, thread_count))
        except MediaError as error:
            yield EndOfFile(media, error)
        else:
            yield EndOfFile(media)


def count_processes(files: Sequence[Media], core_count: int) -> int:
    """Return how many decoder processes are worth their start-up time. With 0, the caller decodes."""
    useful_count = math.ceil(sum(media.seconds for media in files) / _MIN_SECONDS_PER_PROCESS)
    count = min(len(files), useful_count, core_count - _RESERVED_CORES, _MAX_PROCESSES)
    return count if count > 1 else 0


class DecoderPool:
    """A pool of decoder processes. They start immediately, so that they import while the extractors load."""

    def __init__(self, process_count: int = 0) -> None:
        if process_count < 0:
            raise AVVPError(f"--workers must be an integer >= 0, got {process_count}.")
        self._processes = [
            ProcessWorker(_decode_files, prefetch_count=_PREFETCH_CHUNKS) for _ in range(process_count)
        ]
        self._thread_count = max(1, count_usable_cores() // process_count) if process_count else 0

    def close(self) -> None:
        for process in self._processes:
            process.close()

    def decode_files(
        self, files: Sequence[Media], specs: Sequence[ChunkSpec]
    ) -> Iterator[tuple[int, Chunk | EndOfFile]]:
        """Yield (index in `files`, chunk), and an `EndOfFile` after each file's last chunk.

        Workers are read in round-robin order, so the order of chunks, and thus every batch, is deterministic.
        """
        pending_files = deque(enumerate(files))
        workers: Sequence[Worker] = self._processes or [LocalWorker(_decode_files)]
        rotation = deque((worker, deque[int]()) for worker in workers)

        def assign_next_file(worker: Worker, file_indices: deque[int]) -> None:
            if pending_files:
                file_index, media = pending_files.popleft()
                worker.send((media, specs, self._thread_count))
                file_indices.append(file_index)

        for assignment in [*rotation] * _PREFETCH_FILES:
            assign_next_file(*assignment)
        while rotation:
            worker, file_indices = rotation.popleft()
            if not file_indices:
                continue
            reply = worker.receive()
            yield file_indices[0], reply
            if isinstance(reply, EndOfFile):
                file_indices.popleft()
                assign_next_file(worker, file_indices)
            rotation.append((worker, file_indices))
