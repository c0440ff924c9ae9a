"""The feature store: one stream of one split, checked and packed once into a memory-mapped file."""

from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.array_file import BadFileError, map_array
from avvp_zoo.data.features.packing import FileStatistics, Packer
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import get_cache_dir
from avvp_zoo.utils.writing import atomic_write, remove_partial_files

# A store of another layout is replaced, like one whose sources have changed.
_LAYOUT_VERSION = 3
_SLOT_VERSION = 2
_MAX_COVARIANCE_ROWS = 30_000


@dataclass(frozen=True)
class Store:
    name: str  # changes whenever the features do
    array: np.ndarray  # (sum of lengths, ...), memory-mapped
    lengths: np.ndarray  # (N,) segments
    file_stats: FileStatistics
    mean: np.ndarray  # (D,)
    std: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def compute_covariances(self) -> np.ndarray | None:
        """Return (2, D, D): over all segments, and within videos. A large split is sampled evenly.

        Return None for raw frames, or if there are too few segments for a well-conditioned estimate.
        """
        if self.array.ndim > 3 or len(self.array) - len(self.lengths) < 2 * len(self.mean):
            return None
        stride = -(-len(self.array) // _MAX_COVARIANCE_ROWS)
        spans = zip(self.offsets[::stride], self.lengths[::stride])
        videos = [
            self.array[start : start + length].reshape(length, -1, len(self.mean)).mean(1)
            for start, length in spans
        ]
        features = np.concatenate(videos)
        centred = (features - features.mean(0), np.concatenate([video - video.mean(0) for video in videos]))
        covariances = np.stack([deviations.T @ deviations for deviations in centred]).astype(
            np.float64
        ) / len(features)
        return covariances if covariances[1].any() else None

    def get_row_indices(self, video_indices: np.ndarray, length: int) -> np.ndarray:
        """Return (len(video_indices), length). Past a video's end, its last row is repeated."""
        return self.offsets[video_indices, None] + np.minimum(
            np.arange(length), self.lengths[video_indices, None] - 1
        )


def _has_extra_axes(path: str) -> bool:
    try:
        return map_array(path).ndim > 2
    except BadFileError:
        return False


def open_store(
    files: FeatureFiles,
    split: str,
    stems: list[str],
    lengths: np.ndarray,
    average_frames: bool,
    packer: Packer,
) -> Store:
    """Return the packed stream, packing it first if its source files are new or have changed."""
    paths = [files.get_source(stem) for stem in stems]
    signatures = files.get_signatures(stems)
    resampler = getattr(files.to_segments, "__qualname__", None)
    # Files with one row per segment have no frames to average, so all models use the same store.
    average_frames &= resampler is not None or files.shape is None or len(files.shape) > 2
    source = (files.folder.resolve(), files.suffix, files.shape, files.columns)
    # These are omitted if they have no effect, which keeps existing cache entries valid.
    conversions = [repr(files.resampler)] if files.resampler else []
    conversions += ["squeeze"] if files.squeeze and _has_extra_axes(paths[0]) else []
    slot = hash_values(_SLOT_VERSION, source, resampler, average_frames, split, *conversions)
    cache_dir = get_cache_dir("features")
    base_path = (
        cache_dir
        / f"{slot}-{hash_values(_LAYOUT_VERSION, files.column_order, stems, signatures, lengths.tolist())}"
    )
    data_path = base_path.with_suffix(".rows")
    index_path = base_path.with_suffix(".npz")

    with lock_directory(cache_dir, slot):
        with suppress(Exception):  # Repacking fixes any error in a cache entry.
            return _load_store(data_path, index_path)
        remove_partial_files(cache_dir, slot)
        for outdated_path in cache_dir.glob(f"{slot}-*"):
            # A run that has it mapped keeps reading it. Windows then raises, and a later packing deletes it.
            with suppress(PermissionError):
                outdated_path.unlink()
        with atomic_write(data_path) as file:
            title = f"Packing {split} {Path(*files.folder.parts[-2:])}/*{files.suffix}"
            max_file_size = max(size for size, *_ in signatures)
            index = packer.pack(Path(file.name), files, paths, lengths, max_file_size, average_frames, title)
        with atomic_write(index_path) as file:
            np.savez(file, **index)
        return _map_store(data_path, index)


def _load_store(data_path: Path, index_path: Path) -> Store:
    with np.load(index_path) as index:
        return _map_store(data_path, dict(index))


def _map_store(data_path: Path, index: dict[str, np.ndarray]) -> Store:
    shape = (int(index["lengths"].sum()), *map(int, index["shape"]))
    array = np.memmap(data_path, str(index["dtype"]), "r").reshape(shape)
    file_stats = FileStatistics(*(index[field.name] for field in fields(FileStatistics)))
    return Store(data_path.stem, array, index["lengths"], file_stats, index["mean"], index["std"])
