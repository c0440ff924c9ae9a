"""Writing a stream's many small files into one, block by block, on all cores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.data.features.feature_file import read_features, resample_to_segments
from avvp_zoo.data.features.identity import SKETCH_SIZE, compute_sketch
from avvp_zoo.utils.console import show_progress
from avvp_zoo.utils.workers import LocalWorker, ProcessWorker, Worker, count_usable_cores

_BLOCK_BYTES = 16 << 20
_BLOCK_FILES = 128
# Starting a process takes about as long as reading this many blocks.
_BLOCKS_PER_PROCESS = 16
_MAX_PROCESSES = 16


@dataclass(frozen=True)
class FileStatistics:
    """Statistics of each of the N source files, 0 for an unreadable one. The field names are stored."""

    steps: np.ndarray  # rows in the file
    magnitudes: np.ndarray  # root mean square of its values
    checksums: np.ndarray  # of its values, whatever type they are stored in
    sketches: np.ndarray  # (N, SKETCH_SIZE), for near-duplicate detection


class BadFilesError(Exception):
    """Source files that cannot be packed."""

    def __init__(self, problems: list[str], file_stats: FileStatistics) -> None:
        self.problems = problems
        self.file_stats = file_stats


@dataclass(frozen=True)
class _Block:
    paths: Sequence[str]
    lengths: np.ndarray
    files: FeatureFiles
    average_frames: bool


@dataclass(frozen=True)
class _FileReport:
    problem: str | None = None
    steps: int = 0
    magnitude: float = 0.0
    checksum: int = 0
    sketch: Sequence[float] = (0.0,) * SKETCH_SIZE
    segments: int = 0
    layout: tuple[tuple[int, ...], str] = ((), "")  # of one segment: its shape and type


@dataclass
class _BlockReport:
    files: list[_FileReport] = field(default_factory=list)
    size: int = 0  # in bytes
    sums: dict[int, Any] = field(default_factory=dict)  # by width D: (2, D) of the values and their squares


def _flatten_rows(array: np.ndarray) -> np.ndarray:
    """Return (rows, D) float64 values, averaged over any frame axis."""
    return (array.mean(1) if array.ndim > 2 else array).reshape(-1, array.shape[-1]).astype(np.float64)


def _read_block(block: _Block) -> tuple[list[np.ndarray], _BlockReport]:
    arrays = []
    report = _BlockReport()
    for path, length in zip(block.paths, block.lengths):
        try:
            values = read_features(path, block.files, length)
        except BadFileError as error:
            report.files.append(_FileReport(f"{path} {error}"))
            continue
        array = resample_to_segments(values, block.files, length, block.average_frames)
        width = array.shape[-1]
        features = _flatten_rows(array)
        # A sketch identifies a video on any segment grid.
        sketch = compute_sketch(_flatten_rows(values) if block.files.resampler else features)
        moments = np.stack([features.mean(0), np.square(features).mean(0)])
        magnitude = float(moments[1].mean() ** 0.5)
        checksum = xxh3_64_intdigest(values.data)
        layout = (array.shape[1:], array.dtype.name)
        report.files.append(
            _FileReport(None, len(values), magnitude, checksum, sketch.tolist(), len(array), layout)
        )
        report.sums[width] = report.sums.get(width, 0) + len(array) * moments
        report.size += array.nbytes
        arrays.append(array)
    return arrays, report


def read_sketch(files: FeatureFiles, stem: str, length: float) -> np.ndarray:
    """Return the sketch of one source file without packing it, or zeros if it is unreadable."""
    _, report = _read_block(_Block([files.get_source(stem)], np.array([length]), files, average_frames=False))
    return np.array(report.files[0].sketch)


def _read_and_write(requests: Iterator[Any]) -> Iterator[_BlockReport | None]:
    """Read each block and report its size. Then write it at the offset that the next request specifies."""
    for block in requests:
        arrays, report = _read_block(block)
        yield report
        path, offset = next(requests)
        with Path(path).open("r+b") as file:
            file.seek(offset)
            file.writelines(array.data for array in arrays)
        yield None


def _build_index(paths: Sequence[str], files: list[_FileReport], sums: dict[int, Any]) -> dict[str, Any]:
    file_stats = FileStatistics(
        np.array([file.steps for file in files]),
        np.array([file.magnitude for file in files]),
        np.array([file.checksum for file in files], np.uint64),
        np.array([file.sketch for file in files]),
    )
    problems = [file.problem for file in files if file.problem]
    layouts = {path: file.layout for path, file in zip(paths, files) if not file.problem}
    shape, dtype = common_layout = Counter(layouts.values()).most_common(1)[0][0] if layouts else ((), "")
    problems += [
        f"{path} has rows of shape {layout[0]}, where the other files have {shape}"
        for path, layout in layouts.items()
        if layout != common_layout
    ]
    if problems:
        raise BadFilesError(problems, file_stats)
    lengths = np.array([file.segments for file in files])
    mean, square = sums[shape[-1]] / lengths.sum()
    std = np.sqrt((square - mean**2).clip(0))
    return {"lengths": lengths, "shape": shape, "dtype": dtype, "mean": mean, "std": std, **vars(file_stats)}


class Packer:
    """Starts worker processes once a stream is large enough, and reuses them until `close`."""

    def __init__(self) -> None:
        self._processes: list[Worker] = []

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()

    def _get_workers(self, files: FeatureFiles, block_count: int) -> list[Worker]:
        process_count = max(
            len(self._processes),
            min(block_count // _BLOCKS_PER_PROCESS, count_usable_cores(), _MAX_PROCESSES),
        )
        # Another process may be unable to import a function from outside the package.
        is_importable = files.to_segments is None or files.to_segments.__module__.startswith("avvp_zoo.")
        if process_count < 2 or not is_importable:
            return [LocalWorker(_read_and_write)]
        self._processes += [
            ProcessWorker(_read_and_write) for _ in range(process_count - len(self._processes))
        ]
        return self._processes[:block_count]

    def pack(
        self,
        output_path: Path,
        files: FeatureFiles,
        paths: Sequence[str],
        lengths: np.ndarray,
        max_file_size: int,
        average_frames: bool,
        title: str,
    ) -> dict[str, Any]:
        """Write all features into the empty file `output_path`, and return the index that describes them."""
        files_per_block = int(np.clip(_BLOCK_BYTES // max(max_file_size, 1), 1, _BLOCK_FILES))
        blocks = [
            _Block(
                paths[start : start + files_per_block],
                lengths[start : start + files_per_block],
                files,
                average_frames,
            )
            for start in range(0, len(paths), files_per_block)
        ]
        workers = self._get_workers(files, len(blocks))
        for worker, block in zip(workers, blocks):
            worker.send(block)

        reports = list[_FileReport]()
        sums = dict[int, Any]()
        offset = 0
        with show_progress(title, len(paths)) as advance:
            for block_index, worker in zip(range(len(blocks)), cycle(workers)):
                if block_index >= len(workers):
                    worker.receive()  # Its last block is written.
                report = worker.receive()
                worker.send((str(output_path), offset))
                if block_index + len(workers) < len(blocks):
                    worker.send(blocks[block_index + len(workers)])
                reports += report.files
                sums |= {width: sums.get(width, 0) + block_sums for width, block_sums in report.sums.items()}
                offset += report.size
                advance(len(report.files))
        for worker in workers:
            worker.receive()
        return _build_index(paths, reports, sums)
