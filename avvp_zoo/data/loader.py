"""Batches of videos of similar length, gathered directly from the feature stores."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from avvp_zoo.data.features.store import Store
from avvp_zoo.data.splits import SplitData
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import Batch, EventTimes

# Shuffled videos are sorted by length within pools of this many batches.
_POOL_BATCHES = 16
_MAX_EVAL_SEGMENTS = 1280
_MAX_EVAL_INPUT_VALUES = 16_000_000


def split_into_batches(
    order: np.ndarray, lengths: np.ndarray, batch_size: int, max_segments: int
) -> list[np.ndarray]:
    """Split `order` into batches of at most `max_segments` after padding, or else of one video."""
    starts = [0]
    max_length = 0
    for index, length in enumerate(lengths[order].tolist()):
        video_count = index - starts[-1] + 1
        max_length = max(max_length, length)
        if video_count > 1 and (video_count > batch_size or video_count * max_length > max_segments):
            starts.append(index)
            max_length = length
    return np.split(order, starts[1:])


def _sample_crop_starts(
    lengths: np.ndarray, crop_counts: np.ndarray, crop_length: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the starts of each video's `crop_counts` crops: evenly spaced, and jittered by half a crop."""
    max_starts = (lengths - crop_length).clip(min=0)
    starts = np.concatenate([np.linspace(0, last, count) for last, count in zip(max_starts, crop_counts)])
    starts += rng.uniform(-0.5, 0.5, len(starts)) * crop_length
    return starts.round().clip(0, max_starts.repeat(crop_counts)).astype(np.int64)


def _crop_events(
    spans: np.ndarray, labels: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays of an `EventTimes` within each crop. An event outside it gets the label -1."""
    clipped = (spans - starts[:, None, None]).clip(0, lengths[:, None, None]).astype(np.float32)
    return clipped, np.where(clipped[..., 1] > clipped[..., 0], labels, -1)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # Only CUDA has read a temporary by the time that such a copy returns (pytorch/pytorch#139550).
    return tensor.to(device, non_blocking=device.type == "cuda")


def _wrap_memmap(store: Store) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only
        return torch.from_numpy(store.array)


class DeviceCache:
    """A cache of the stores on a GPU, which a benchmark worker reuses between runs."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, torch.device], Tensor] = {}

    def evict_unused(self, splits: Iterable[SplitData]) -> None:
        names = {store.name for data in splits for store in data.get_stores()}
        self._tensors = {key: tensor for key, tensor in self._tensors.items() if key[0] in names}

    def get_tensors(self, data: SplitData, device: torch.device) -> dict[str, Tensor]:
        """Return a split's stores by name, on the device if they fit in half of its free memory."""
        uncached_stores = [store for store in data.get_stores() if (store.name, device) not in self._tensors]
        if (
            uncached_stores
            and sum(store.array.nbytes for store in uncached_stores) < _get_free_memory(device) / 2
        ):
            self._tensors |= {
                (store.name, device): _wrap_memmap(store).to(device) for store in uncached_stores
            }
        return {
            store.name: self._tensors.get((store.name, device), _wrap_memmap(store))
            for store in data.get_stores()
        }


def _get_free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class _StoreReader:
    """Gathers videos from a store's `tensor`, which is on the host or on the device."""

    def __init__(self, tensor: Tensor, store: Store, device: torch.device) -> None:
        self.tensor = tensor
        self.store = store
        self.device = device

    def gather_videos(self, video_indices: np.ndarray, starts: np.ndarray, length: int) -> Tensor:
        row_indices = self.store.get_row_indices(video_indices, length)
        if starts.any():
            last_rows = self.store.offsets[video_indices] + self.store.lengths[video_indices] - 1
            row_indices = np.minimum(row_indices + starts[:, None], last_rows[:, None])
        index = _to_device(torch.from_numpy(row_indices.ravel()), self.tensor.device)
        return _to_device(self.tensor.index_select(0, index).unflatten(0, row_indices.shape), self.device)


class Loader:
    """Yields `{"batch": Batch}`. With a `batch_size` it serves training: shuffled, and with labels.

    Evaluation batches do not depend on the number of processes, so neither do the scores.

    Args:
        pad_to_multiple: Pad batches to a multiple of this many segments, or to the split's longest video.
        drop_last: Skip the videos that would leave an epoch's last training batch incomplete.
        group_by_length: Put training videos of similar length in one batch, which reduces padding.
        crop_segments: Replace a longer training video by enough random crops of this length to cover it.
        min_steps: Repeat the training split within an epoch until each process has this many batches.
    """

    def __init__(
        self,
        data: SplitData,
        device: torch.device | str = "cpu",
        batch_size: int | None = None,
        max_segments: int = 8192,
        rank: int = 0,
        world_size: int = 1,
        pad_to_multiple: int = 1,
        device_cache: DeviceCache | None = None,
        drop_last: bool = False,
        group_by_length: bool = True,
        crop_segments: int | None = None,
        min_steps: int | None = None,
    ) -> None:
        self.crop_segments = crop_segments
        self.min_steps = min_steps or 1
        self.drop_last = drop_last
        self.group_by_length = group_by_length
        self.dataset = data
        self.device = torch.device(device)
        self.batch_size = batch_size
        self.max_segments = max_segments
        self.rank = rank
        self.world_size = world_size
        self.pad_to_multiple = pad_to_multiple
        self._lengths = data.lengths.clip(max=crop_segments)
        self._max_length = int(self._lengths.max())
        self._crop_counts = -(-data.lengths // self._lengths)
        self._has_crops = bool((self._crop_counts > 1).any())
        if self._has_crops and not (data.segment_labels and data.segment_labels.event_spans):
            raise AVVPError(
                f"train_dataloader.crop_segments is {crop_segments}, but this model does not train on exact "
                "event times, so the labels of a crop are unknown. Set it to None."
            )
        self._offsets = data.lengths.cumsum() - data.lengths
        tensors = (device_cache or DeviceCache()).get_tensors(data, self.device)

        def build_reader(store: Store) -> _StoreReader:
            return _StoreReader(tensors[store.name], store, self.device)

        self._features = {modality: list[_StoreReader]() for modality in data.dataset.modalities}
        for name, spec in data.get_input_specs().items():
            self._features[spec.modality].append(build_reader(data.features[name]))
        self._pseudo_labels = {
            modality: build_reader(store) for modality, store in data.pseudo_labels.items()
        }
        self.shuffle(0, 0)

    def shuffle(self, seed: int, epoch: int) -> None:
        """Build an epoch's batches from `seed` and `epoch` alone, so that a resumed run repeats them."""
        self._batches = self._build_batches(seed, epoch)

    def _build_batches(self, seed: int, epoch: int) -> list[np.ndarray]:
        """Return this process's batches, each as (B, 2) rows of a video's index and its first segment."""
        if self.batch_size is None:
            lengths = self._lengths
            values_per_segment = sum(store.array[0].size for store in self.dataset.features.values())
            max_segments = min(_MAX_EVAL_SEGMENTS, _MAX_EVAL_INPUT_VALUES // values_per_segment)
            order = np.argsort(lengths, kind="stable")
            batches = [
                np.column_stack([videos, np.zeros_like(videos)])
                for videos in split_into_batches(order, lengths, len(lengths), max_segments)
            ]
        else:
            rng = np.random.default_rng([seed, epoch])
            batches = []
            while len(batches) <= (self.min_steps - 1) * self.world_size:
                batches += self._sample_training_pass(self.batch_size, rng)
            # Processes average their gradients at every step, so each needs as many batches.
            batches += (batches * self.world_size)[: -len(batches) % self.world_size]
        return batches[self.rank :: self.world_size]

    def _sample_training_pass(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return shuffled batches that cover the split once."""
        videos = np.arange(len(self.dataset)).repeat(self._crop_counts)
        starts = np.zeros_like(videos)
        if self._has_crops:
            starts = _sample_crop_starts(self.dataset.lengths, self._crop_counts, self._max_length, rng)
        lengths = self._lengths[videos]
        order = rng.permutation(len(lengths))
        if self.drop_last and len(order) > batch_size:  # A smaller split still gets its one batch.
            order = order[: len(order) - len(order) % batch_size]
        if self.group_by_length:
            pool_indices = np.arange(len(order)) // (_POOL_BATCHES * batch_size)
            order = order[np.lexsort((lengths[order], pool_indices))]
        batches = split_into_batches(order, lengths, batch_size, self.max_segments)
        if np.ptp(lengths):
            batches = [batches[index] for index in rng.permutation(len(batches))]
        samples = np.column_stack([videos, starts])
        return [samples[indices] for indices in batches]

    def count_batches(self, seed: int, epochs: int) -> int:
        """Count the batches of all epochs. With videos of different lengths, the count varies by epoch."""
        if not np.ptp(self._lengths):
            return epochs * len(self)
        return sum(len(self._build_batches(seed, epoch)) for epoch in range(epochs))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        return ({"batch": self.gather(*samples.T)} for samples in self._batches)

    def gather(self, video_indices: np.ndarray, starts: np.ndarray | None = None) -> Batch:
        """Return the batch of these videos. `starts` holds the first segment of each one's crop."""

        def to_tensor(array: np.ndarray) -> Tensor:
            return _to_device(torch.from_numpy(array), self.device)

        starts = np.zeros_like(video_indices) if starts is None else starts
        lengths = self._lengths[video_indices]
        length = int(lengths.max())
        length = min(length + -length % self.pad_to_multiple, self._max_length)
        mask = np.arange(length) < lengths[:, None]
        batch = Batch(
            names=[self.dataset.names[video] for video in video_indices],
            inputs={
                modality: [reader.gather_videos(video_indices, starts, length) for reader in readers]
                for modality, readers in self._features.items()
            },
            mask=to_tensor(mask),
            labels=None
            if self.batch_size is None
            else to_tensor(self.dataset.labels[video_indices].astype(np.float32)),
            pseudo_labels={
                modality: reader.gather_videos(video_indices, starts, length)
                for modality, reader in self._pseudo_labels.items()
            },
        )
        if self.batch_size is None:
            return batch
        if (modality_labels := self.dataset.modality_labels) is not None:
            by_modality = np.ascontiguousarray(modality_labels[video_indices].swapaxes(0, 1), np.float32)
            batch = replace(batch, modality_labels=to_tensor(by_modality))
        if (annotations := self.dataset.segment_labels) is None:
            return batch
        if annotations.event_spans is not None:
            events = annotations.event_spans.gather_videos(video_indices)
            if self._has_crops:
                events = _crop_events(*events, starts, lengths)
            batch = replace(batch, events=EventTimes(*map(to_tensor, events)))
        segment_labels = np.zeros((*mask.shape, *annotations.labels.shape[1:]), np.float32)
        segment_labels[mask] = annotations.labels[
            ((self._offsets[video_indices] + starts)[:, None] + np.arange(length))[mask]
        ]
        if self._has_crops:  # A crop loses the labels that occur only outside it.
            is_timed_crop = annotations.is_timed[video_indices] & (self._crop_counts[video_indices] > 1)
            keeps_label = segment_labels.any(1) | ~is_timed_crop[:, None, None]  # (B, 2, C)
            labels = self.dataset.labels[video_indices] & keeps_label.any(1)
            batch = replace(batch, labels=to_tensor(labels.astype(np.float32)))
            if batch.modality_labels is not None:
                batch = replace(
                    batch, modality_labels=batch.modality_labels * to_tensor(keeps_label).transpose(0, 1)
                )
        by_modality = np.ascontiguousarray(np.moveaxis(segment_labels, 2, 0))
        return replace(
            batch, segment_labels=to_tensor(by_modality), timed=to_tensor(annotations.is_timed[video_indices])
        )
