"""Cutting a published video's streams to the shortest one, as UnAV-100's authors do."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.feature_file import read_features, resample_to_segments
from avvp_zoo.data.features.store import Store
from avvp_zoo.utils.hashing import hash_values


class Truncation(NamedTuple):
    stem: str
    row_count: int  # to keep of each source file
    segment_count: int  # that those rows cover


def truncate_store(
    store: Store, files: FeatureFiles, truncations: Mapping[int, Truncation], average_frames: bool
) -> Store:
    """Return `store` with the videos at the indices in `truncations` cut, and padded with their last row.

    The map is copy-on-write, so a stream's cache entry stays independent of the other streams.
    """
    if not truncations:
        return store
    assert isinstance(store.array, np.memmap) and store.array.filename is not None
    array = np.memmap(store.array.filename, store.array.dtype, "c", shape=store.array.shape)
    for video_index, (stem, row_count, segment_count) in truncations.items():
        features = read_features(files.get_source(stem), files, segment_count)[:row_count]
        segments = resample_to_segments(features, files, segment_count, average_frames)
        indices = np.arange(store.lengths[video_index])
        array[store.offsets[video_index] + indices] = segments[indices.clip(max=len(segments) - 1)]
    name = f"{store.name}-{hash_values(list(truncations.items()))}"
    return Store(name, array, store.lengths, store.file_stats, store.mean, store.std)
