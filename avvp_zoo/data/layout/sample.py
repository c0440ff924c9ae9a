"""A bounded sample of a stream's videos, so that the layout checks take constant time."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.data.features.time_grid import StreamGrid

MAX_VIDEOS = 96
MIN_VIDEOS = 3
# The fraction of the videos that must agree. The others may be damaged, which packing reports.
MIN_AGREEMENT = 0.8
_MAX_COLUMNS = 128


class Span(NamedTuple):
    """One event of a sampled video, in seconds."""

    label: int
    onset: float
    offset: float


def select_evenly[T](items: list[T], max_count: int = MAX_VIDEOS) -> list[T]:
    return items[:: max(1, -(-len(items) // max_count))]


@dataclass(frozen=True)
class StreamSample:
    """The sampled files of one modality, by the videos' stems."""

    files: FeatureFiles
    recorded_grid: StreamGrid | None
    shapes: dict[str, tuple[int, ...]]  # of the readable files
    spans: Mapping[str, list[Span]]

    @classmethod
    def read(
        cls, files: FeatureFiles, grid: StreamGrid | None, stems: list[str], spans: Mapping[str, list[Span]]
    ) -> "StreamSample":
        shapes = {}
        for stem in stems:
            with suppress(BadFileError):
                array = files.read_array(files.get_source(stem))
                if array.ndim >= 2 and array.size and array.dtype.kind in "fiub":
                    shapes[stem] = array.shape
        return cls(files, grid, shapes, {stem: spans[stem] for stem in shapes if stem in spans})

    @property
    def grid(self) -> StreamGrid:
        return self.recorded_grid or StreamGrid()

    @property
    def directory(self) -> Path:
        return self.files.folder

    def get_duration(self, stem: str) -> float:
        """Return the seconds from 0 to the end of the last row's window."""
        return 2 * self.grid.first_center + (self.shapes[stem][0] - 1) * self.grid.hop

    def get_last_offsets(self) -> dict[str, float]:
        return {stem: max(span.offset for span in spans) for stem, spans in self.spans.items()}

    def read_values(self, stem: str) -> np.ndarray:
        """Return all rows of a video's first columns, as a finite 2-D array."""
        array = self.files.read_array(self.files.get_source(stem))
        values = np.array(array.reshape(len(array), -1)[:, :_MAX_COLUMNS], np.float64)
        return np.nan_to_num(values, posinf=0, neginf=0)
