"""A dataset with only some of its classes, for scoring a model that lacks the others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos
from avvp_zoo.data.tables import Lookup
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import Events, Grid


class ClassSubset(Dataset):
    """The classes of `dataset` that are in `predicted_classes`. All videos remain, so false events count."""

    def __init__(self, dataset: Dataset, predicted_classes: Sequence[str]) -> None:
        super().__init__(dataset.root)
        lookup = Lookup(predicted_classes)
        self.dataset = dataset
        self._class_indices = [
            index for index, name in enumerate(dataset.classes) if lookup.find_index(name) is not None
        ]
        if not self._class_indices:
            raise AVVPError(
                f"{dataset.root} shares no class with the predictions. They have "
                f"{format_truncated_list(predicted_classes, 10)}, and it has "
                f"{format_truncated_list(dataset.classes, 10)}. Use the same name for a class in both."
            )
        self.grid = dataset.grid
        self.scorer = dataset.scorer
        self.audio_visual_only = dataset.audio_visual_only
        self.published_faults = dataset.published_faults

    @property
    def classes(self) -> list[str]:
        return [self.dataset.classes[index] for index in self._class_indices]

    def videos(self, split: str) -> Videos:
        videos = self.dataset.videos(split)
        return Videos(videos.names, videos.labels[:, self._class_indices])

    def events(self, split: str) -> Events:
        events = self.dataset.events(split)
        events = events.select(np.isin(events.label, self._class_indices))
        return replace(events, label=np.searchsorted(self._class_indices, events.label))

    def features(self) -> dict[str, FeatureFiles]:
        return self.dataset.features()

    def describe_features(self) -> str | None:
        return self.dataset.describe_features()

    def has_times(self, split: str) -> bool:
        return self.dataset.has_times(split)

    def get_timed_names(self, split: str) -> list[str]:
        return self.dataset.get_timed_names(split)

    def get_single_modality(self) -> str | None:
        return self.dataset.get_single_modality()

    def get_all_names(self) -> list[str]:
        return self.dataset.get_all_names()

    def durations(self, names: list[str]) -> np.ndarray:
        return self.dataset.durations(names)

    def get_segment_counts(self, names: list[str], grid: Grid) -> np.ndarray:
        return self.dataset.get_segment_counts(names, grid)

    def get_end_times(self, names: list[str]) -> np.ndarray:
        return self.dataset.get_end_times(names)
