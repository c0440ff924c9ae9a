"""Identifying a video by its features, under any name and in any dtype."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

SKETCH_SIZE = 8
# Distances relative to the median one. A copy may have been stored in float16. A video of the same name
# may also have been extracted again, on another device or at another precision.
_MAX_COPY_DISTANCE = 0.005
_MAX_REEXTRACTION_DISTANCE = 0.15
# A lineage that mixes extractors has a meaningless spread, so the queries' spread bounds it.
_MAX_SPREAD_RATIO = 4
_MIN_VIDEOS_FOR_SPREAD = 3
_MAX_STATIC_RESIDUAL = 1e-3


@cache
def _build_projection(size: int, count: int) -> np.ndarray:
    """Return a fixed pseudo-random (size, count) matrix. An RNG's output may change with NumPy's version."""
    position = np.arange(1, size + 1)[:, None]
    return np.sqrt(2) * np.cos(position**2 * np.sqrt([2, 3, 5, 7][:count]))


def compute_sketch(features: np.ndarray) -> np.ndarray:
    """Project (T, D) features to `SKETCH_SIZE` values, roughly preserving the distances between videos."""
    temporal_projection = np.stack(
        [
            np.full(len(features), 1 / len(features)),
            _build_projection(len(features), 1)[:, 0] / len(features) ** 0.5,
        ]
    )
    return (temporal_projection @ features @ _build_projection(features.shape[1], 4)).ravel() / 2


def hash_stems(stems: Sequence[str]) -> np.ndarray:
    return np.array([xxh3_64_intdigest(stem.encode()) >> 1 for stem in stems], np.int64)


class Match(NamedTuple):
    """A query video, and the reference videos that have its features."""

    query_index: int
    reference_indices: np.ndarray
    stream: int | None = None  # the query's matching stream, or None if all streams match


@dataclass(frozen=True)
class Identities:
    """N videos. Names are hashed, so that a published checkpoint does not disclose them."""

    names: np.ndarray  # (N,) int64
    sketches: np.ndarray  # (N, streams, SKETCH_SIZE); zeros for a stream that is blank, unreadable or absent

    @classmethod
    def from_stems(cls, stems: Sequence[str], sketches: Sequence[np.ndarray]) -> "Identities":
        return cls(hash_stems(stems), np.stack(sketches, 1).astype(np.float32))

    def __or__(self, other: "Identities") -> "Identities":
        existing, added = _pad_streams(self.sketches, other.sketches)
        existing_sketches = {sketch.tobytes() for sketch in existing}
        is_new = np.array([sketch.tobytes() not in existing_sketches for sketch in added], bool)
        return Identities(
            np.concatenate([self.names, other.names[is_new]]), np.concatenate([existing, added[is_new]])
        )

    def _group_indices_by_name(self) -> dict[int, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.names.tolist()):
            indices[name].append(index)
        return indices

    def _is_single_video(self, indices: np.ndarray, spreads: np.ndarray) -> bool:
        """Return whether the videos at `indices` all have the first one's name, or all of its features."""
        sketches = self.sketches[indices] / spreads[: self.sketches.shape[1]]
        is_copy = _compute_distance(sketches[0], sketches) < _MAX_COPY_DISTANCE
        return bool((is_copy | (self.names[indices] == self.names[indices[0]])).all())

    def iter_matches(self, others: "Identities") -> Iterator[Match]:
        """Yield the videos of `self` that match a video of `others` in all streams."""
        queries, references = _pad_streams(self.sketches, others.sketches)
        spreads = _compute_spreads(queries, references)
        queries, references = queries / spreads, references / spreads
        is_dynamic = ~_is_static(queries)
        indices_by_name = others._group_indices_by_name()
        lookups = [_SketchLookup(stream[:, None]) for stream in references.swapaxes(0, 1)]
        for index, (name, query) in enumerate(zip(self.names.tolist(), queries)):
            # If the root mean square distance is within a radius, so is the distance in some stream.
            candidates = set(indices_by_name.get(name, ()))
            for lookup, sketch in zip(lookups, query):
                candidates.update(lookup.find_videos(sketch, _MAX_COPY_DISTANCE).tolist())
            if not candidates:
                continue
            indices = np.array(sorted(candidates))
            is_close = _compute_distance(query, references[indices]) < np.where(
                others.names[indices] == name, _MAX_REEXTRACTION_DISTANCE, _MAX_COPY_DISTANCE
            )
            # Silence or a still frame is no evidence if the other streams are blank on only one side.
            has_stream = references[indices].any(-1)
            is_close &= (has_stream == query.any(-1)).all(1) | (has_stream & is_dynamic[index]).any(1)
            if len(query) == 1:  # Nor is it if there is no other stream.
                is_close &= is_dynamic[index, 0] | (others.names[indices] == name)
            if is_close.any():
                yield Match(index, indices[is_close])

    def iter_stream_matches(self, others: "Identities") -> Iterator[Match]:
        """Yield each stream of `self` that identifies a video of `others`, at any stream position.

        Unrelated videos may share silence, black frames or stock music. So a stream identifies no video if
        several different videos have it, or if it is constant over time and the names differ.
        """
        spreads = _compute_spreads(*_pad_streams(self.sketches, others.sketches))
        indices_by_name = others._group_indices_by_name()
        for stream, queries in enumerate(self.sketches.swapaxes(0, 1)):
            queries, references = queries / spreads[stream], others.sketches / spreads[stream]
            query_lookup, reference_lookup = _SketchLookup(queries[:, None]), _SketchLookup(references)
            is_static = _is_static(queries)
            for index in np.flatnonzero(queries.any(1)).tolist():
                query, distance = queries[index], np.inf
                if same_name_indices := indices_by_name.get(int(self.names[index])):
                    sketches = references[same_name_indices].reshape(-1, 1, SKETCH_SIZE)
                    distance = _compute_distance(query[None], sketches).min()
                if distance >= _MAX_REEXTRACTION_DISTANCE:
                    if is_static[index] or not len(reference_lookup.find_videos(query, _MAX_COPY_DISTANCE)):
                        continue
                    distance = _MAX_COPY_DISTANCE
                radius = 2 * distance + _MAX_COPY_DISTANCE  # Any other video must be clearly more distant.
                indices = reference_lookup.find_videos(query, radius)
                if others._is_single_video(indices, spreads) and self._is_single_video(
                    query_lookup.find_videos(query, radius), spreads
                ):
                    yield Match(index, indices, stream)


class _SketchLookup:
    """Radius search over the non-blank streams of (N, streams, SKETCH_SIZE) sketches."""

    def __init__(self, sketches: np.ndarray) -> None:
        videos, streams = sketches.any(-1).nonzero()
        order = sketches[videos, streams, 0].argsort()
        self._videos = videos[order]
        self._sketches = sketches[self._videos, streams[order]]
        self._sort_keys = self._sketches[:, 0].copy()

    def find_videos(self, sketch: np.ndarray, radius: float) -> np.ndarray:
        """Return the index of each video that has a stream within `radius` of `sketch`."""
        start, stop = self._sort_keys.searchsorted((sketch[0] - radius, sketch[0] + radius), "right")
        differences = self._sketches[start:stop] - sketch
        return self._videos[start:stop][np.vecdot(differences, differences) <= radius**2]


def _pad_streams(*sketches: np.ndarray) -> list[np.ndarray]:
    """Append blank streams, so that all arrays have the same stream count."""
    stream_count = max(array.shape[1] for array in sketches)
    return [np.pad(array, [(0, 0), (0, stream_count - array.shape[1]), (0, 0)]) for array in sketches]


def _is_static(sketches: np.ndarray) -> np.ndarray:
    """Return which streams are blank or constant over time. The halves of their sketches are parallel."""
    mean, weighted_sum = np.split(sketches, 2, -1)
    direction = mean / np.linalg.norm(mean, axis=-1, keepdims=True).clip(1e-30)
    residual = weighted_sum - direction * np.vecdot(direction, weighted_sum)[..., None]
    return np.linalg.norm(residual, axis=-1) <= _MAX_STATIC_RESIDUAL * np.linalg.norm(mean, axis=-1)


def _compute_spread(stream: np.ndarray) -> float:
    """Return the median distance of a non-blank sketch from the median one."""
    sketches = stream[stream.any(1)]
    return float(np.median(np.linalg.norm(sketches - np.median(sketches, 0), axis=1))) if len(sketches) else 0


def _compute_spreads(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the (streams, 1) units of distance."""
    spreads = []
    for query_stream, reference_stream in zip(queries.swapaxes(0, 1), references.swapaxes(0, 1)):
        spread = _compute_spread(reference_stream)
        if query_stream.any(1).sum() >= _MIN_VIDEOS_FOR_SPREAD and (bound := _compute_spread(query_stream)):
            spread = min(max(spread, bound), _MAX_SPREAD_RATIO * bound)
        spreads.append(max(spread, 1e-6 * float(np.abs(query_stream).max(initial=0)), 1e-12))
    return np.array(spreads)[:, None]


def _compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the root mean square distance over the streams that are blank in neither, or else infinity."""
    is_comparable = first.any(-1) & second.any(-1)
    squared_distance = (np.square(first - second).sum(-1) * is_comparable).sum(-1)
    return np.where(is_comparable.any(-1), np.sqrt(squared_distance / is_comparable.sum(-1).clip(1)), np.inf)
