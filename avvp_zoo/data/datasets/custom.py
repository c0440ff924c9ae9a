"""A user-defined dataset, with any classes, video names and lengths."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.datasets.class_list import read_classes
from avvp_zoo.data.datasets.tabular import TabularDataset
from avvp_zoo.data.features.feature_file import StoredLengths
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.tables import find_table
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import MODALITIES, SPLITS, Events, Grid


@DATASETS.register_module()
class Custom(TabularDataset):
    """A dataset of your own videos, with features for one modality or both.

    `avvp init` writes its tables, and `avvp extract` or `avvp import-features` its features.
    docs/reference/data.md gives the layout.

    Args:
        root: The data root.
        noise_ratios: The path of a table from `avvp noise`, for the methods that denoise labels.
        segment_seconds: The length of a segment. By default it is the hop that all feature streams record,
            or 1 s if they differ.
        modality: `audio` or `visual`, to read only that modality's features, whatever else the root holds.
    """

    feature_root: FeatureRoot
    split_files: ClassVar = {"train": "train.csv", "val": "val.csv", "test": "test.csv"}
    event_files: ClassVar = {"audio": "eval_audio.csv", "visual": "eval_visual.csv"}
    times_are_optional = True
    how_to_get = (
        "Set --data-root to a directory with classes.txt and {train,val,test}.csv, which `avvp init` writes, "
        "and features/{audio,visual}/NAME.npy, which `avvp extract` writes. With no val.csv, train with "
        "--no-validate."
    )

    def __init__(
        self,
        root: Path,
        noise_ratios: str | None = None,
        segment_seconds: float | None = None,
        modality: str | None = None,
    ) -> None:
        super().__init__(root, noise_ratios)
        if modality not in (None, *MODALITIES):
            raise AVVPError(f"dataset.modality must be 'audio' or 'visual', got {modality!r}.")
        self._selected_modality = modality
        self.feature_root = FeatureRoot(self.root)
        if segment_seconds is None:
            segment_seconds = self.feature_root.get_common_hop([modality] if modality else MODALITIES)
        if type(segment_seconds) is bool or not (
            isinstance(segment_seconds, int | float) and 0 < segment_seconds < math.inf
        ):
            raise AVVPError(f"dataset.segment_seconds must be a number > 0, got {segment_seconds!r}.")
        self.grid = Grid(float(segment_seconds))
        if len(stored := self.feature_root.list_stored_modalities()) == 1 and not modality:
            self.how_to_get += f" To use only the {stored[0]} features, set dataset.modality={stored[0]}."

    @cached_property
    def classes(self) -> list[str]:
        return read_classes(self.require_path(find_table(self.root / "classes.txt")))

    def _is_annotated(self, modality: str) -> bool:
        """Return whether an event or a label is given for `modality` specifically."""
        is_exclusive = np.array(MODALITIES) == modality
        label_sets = [self.videos(split).modality_labels for split in SPLITS if self.has_split(split)]
        flag_sets = [labels.swapaxes(1, 2) for labels in label_sets if labels is not None]
        flag_sets.append(self._annotations[1].modalities)
        return any((flags == is_exclusive).all(-1).any() for flags in flag_sets)

    @cached_property
    def _modalities(self) -> tuple[str, ...]:
        if self._selected_modality:
            return (self._selected_modality,)
        return self.feature_root.resolve_modalities(self._is_annotated)

    def _requires_event_table(self, modality: str) -> bool:
        if self._selected_modality:
            return modality == self._selected_modality
        return modality in (self.feature_root.list_stored_modalities() or MODALITIES)

    def features(self) -> dict[str, FeatureFiles]:
        return self.feature_root.get_streams(self.grid, self._modalities)

    def describe_features(self) -> None:
        """Return `None`, because a `custom` root has only its own features."""

    def get_default_label_files(self) -> dict[str, FeatureFiles]:
        shape = (None, len(self.classes))
        return {
            modality: FeatureFiles(modality, self.root / "pseudo_labels" / modality, shape=shape)
            for modality in MODALITIES
        }

    @cached_property
    def _modality_files(self) -> list[FeatureFiles]:
        return [FeatureFiles(modality, self.root / "features" / modality) for modality in MODALITIES]

    def has_files(self, name: str) -> bool:
        return any(Path(files.get_source(name)).exists() for files in self._modality_files)

    @cached_property
    def _stored_lengths(self) -> StoredLengths:
        return StoredLengths(self.features().values())

    def get_end_times(self, names: list[str]) -> np.ndarray:
        """Return each video's length from its features, or inf. The annotations hold no durations."""
        return self.grid.to_seconds(self._stored_lengths.get_lengths(names))

    def events(self, split: str) -> Events:
        """Return the events, truncated where they end in a tail of the video that is too short for a row."""
        events = super().events(split)
        names = self.videos(split).names
        end_times = self.get_end_times([names[video] for video in events.video])
        is_in_tail = events.offset <= end_times + self.feature_root.get_max_tail_seconds()
        offset = np.where(is_in_tail, np.minimum(events.offset, end_times), events.offset)
        return replace(events, offset=offset).select((events.onset < offset) | (offset == events.offset))
