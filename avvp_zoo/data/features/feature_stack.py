"""Feature streams that are published as HDF5 arrays, with one row for each video."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.errors import AVVPError


@contextmanager
def open_hdf5(path: Path, key: str = "/") -> Iterator[Any]:
    """Open one array of an HDF5 file, without reading it."""
    import h5py

    try:
        # A read-only data root may be on a file system that has no locks.
        with h5py.File(path, "r", locking=False) as file:
            yield file[key]
    except (OSError, KeyError) as error:
        raise AVVPError(f"Cannot read {path}: {error.args[-1]}. Delete it, and download it again.") from error


@dataclass(frozen=True, kw_only=True)
class FeatureStack(FeatureFiles):
    """The array `key` in one or more HDF5 files. `shape` is that of one video."""

    key: str
    stems_by_file: Mapping[str, Sequence[str]]  # by file name, the video of each row

    @cached_property
    def _locations(self) -> dict[str, tuple[str, int]]:
        return {
            stem: (file, row) for file, stems in self.stems_by_file.items() for row, stem in enumerate(stems)
        }

    def get_path(self, stem: str) -> Path:
        return self.folder / self._locations[stem][0]

    def get_source(self, stem: str) -> str:
        return f"{self.get_path(stem)}[{self._locations[stem][1]}]"

    def check_row_count(self, file_name: str) -> None:
        """Raise unless the file has one row for each video that the annotations assign to it."""
        path, video_count = self.folder / file_name, len(self.stems_by_file[file_name])
        with open_hdf5(path, self.key) as array:
            if array.shape[:1] != (video_count,):
                raise AVVPError(
                    f"{path} has shape {array.shape}, but the annotations list {video_count:,} videos for "
                    "it. Replace it with the published file."
                )

    def get_signatures(self, stems: Sequence[str]) -> list[tuple[int, ...]]:
        """Return for each video the file's size per row, its mtime and ctime, and the row index."""
        file_signatures = {}
        for file_name in dict.fromkeys(self._locations[stem][0] for stem in stems):
            self.check_row_count(file_name)
            file_stat = (self.folder / file_name).stat()
            row_bytes = file_stat.st_size // len(self.stems_by_file[file_name])
            file_signatures[file_name] = (row_bytes, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        return [
            (*file_signatures[file_name], row) for file_name, row in map(self._locations.__getitem__, stems)
        ]

    def read_array(self, source: str) -> np.ndarray:
        path, _, row = source.removesuffix("]").rpartition("[")
        with open_hdf5(Path(path), self.key) as array:
            return np.asarray(array[int(row)])
