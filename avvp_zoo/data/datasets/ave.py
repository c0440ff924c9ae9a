"""The Audio-Visual Event dataset (Tian et al., ECCV 2018), weakly supervised."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.feature_stack import FeatureStack, open_hdf5
from avvp_zoo.data.features.resampling import pool_feature_map
from avvp_zoo.errors import AVVPError
from avvp_zoo.metrics.scorers import AVEScorer
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import Events
from avvp_zoo.utils.reading import read_text

ANNOTATION_FILE = "Annotations.txt"
BACKGROUND_FILE = "labels_noisy.h5"
_HDF5_KEY = "avadataset"
_VIDEO_SECONDS = 10


class _Sample(NamedTuple):
    name: str
    label: str
    onset: float
    offset: float
    video_id: str


@DATASETS.register_module()
class AVE(Dataset):
    """The Audio-Visual Event dataset, whose ten-second videos have one audio-visual event each.

    A video is named by its YouTube ID. An ID with several events has a row for each in the annotations. As in
    the authors' code, each row counts as a video, named ID, ID_2 and so on.

    Args:
        root: The data root, as `avvp prepare ave` fills it.
        background_videos: Whether to also train on the authors' videos with no event, as their weakly
            supervised code does.
        features_dir: A directory that `avvp extract` or `avvp import-features` wrote. Its features replace
            the published ones. The videos with no event have no IDs, and so are left out.
    """

    scorer = AVEScorer()
    audio_visual_only = True
    published_class_count = 28
    published_faults = 0.03
    published_duplicates = 0.03  # 10 of its 402 validation videos are in the training split too.

    def __init__(self, root: Path, background_videos: bool = True, features_dir: str | None = None) -> None:
        super().__init__(root)
        self.background_videos = background_videos and not features_dir
        if features_dir:
            self.feature_root = FeatureRoot(features_dir)
        self.how_to_get = (
            f"AVE needs {ANNOTATION_FILE} and its .h5 files in the data root. Download them with "
            f"`avvp prepare ave --data-root {self.root}`, or point --data-root at your copy."
        )

    @cached_property
    def _samples(self) -> list[_Sample]:
        """The rows of the annotation file. The splits and the features refer to them by index."""
        path = self.require_path(self.root / ANNOTATION_FILE)
        samples = []
        occurrences = Counter[str]()
        for line_number, line in enumerate(read_text(path).rstrip().splitlines(), 1):
            if line_number == 1 and line.startswith("Category&"):  # The copy beside the videos has a header.
                continue
            try:
                label, video, _, onset, offset = map(str.strip, line.split("&"))
                span = float(onset), float(offset)
            except ValueError:
                raise AVVPError(
                    f"{path}, line {line_number}: expected the form CLASS&ID&QUALITY&START&END. "
                    f"{self.how_to_get}"
                ) from None
            occurrences[video] += 1
            samples.append(
                _Sample(
                    video if occurrences[video] == 1 else f"{video}_{occurrences[video]}", label, *span, video
                )
            )
        return samples

    @cached_property
    def _background_names(self) -> list[str]:
        if not self.background_videos:
            return []
        with open_hdf5(self.require_path(self.root / BACKGROUND_FILE), _HDF5_KEY) as labels:
            return [f"background_{index:03}" for index in range(len(labels))]

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(sample.label for sample in self._samples))

    def _get_order_path(self, split: str) -> Path:
        return self.root / f"{split}_order.h5"

    def has_split(self, split: str) -> bool:
        return self._get_order_path(split).exists()

    def _read_split_samples(self, split: str) -> list[_Sample]:
        path = self._get_order_path(split)
        with open_hdf5(self.require_path(path), "order") as order:
            rows = order[:].tolist()
        if not rows or len(set(rows)) < len(rows) or not set(rows) <= set(range(len(self._samples))):
            raise AVVPError(f"{path} does not list distinct rows of {ANNOTATION_FILE}. {self.how_to_get}")
        return [self._samples[row] for row in rows]

    def videos(self, split: str) -> Videos:
        names = [sample.name for sample in self._read_split_samples(split)]
        names += self._background_names if split == "train" else []
        events = self.events(split)
        labels = np.zeros((len(names), len(self.classes)), bool)
        labels[events.video, events.label] = True
        return Videos(names, labels)

    def events(self, split: str) -> Events:
        _, labels, onset, offset, _ = zip(*self._read_split_samples(split))
        label = np.array([self.classes.index(name) for name in labels])
        modalities = np.ones((len(label), 2), bool)
        return Events(np.arange(len(label)), label, np.array(onset), np.array(offset), modalities)

    def training_events(self) -> Events:
        """Return the training videos' event times, which only a module such as `EventTimeBCE` requests."""
        return self.events("train")

    def _list_videos_by_file(self, modality: str) -> dict[str, list[str]]:
        """Return the video names in each feature file, or none before the annotations are downloaded."""
        is_annotated = (self.root / ANNOTATION_FILE).exists()
        videos = {f"{modality}_feature.h5": [sample.name for sample in self._samples] if is_annotated else []}
        if self.background_videos:
            is_listed = (self.root / BACKGROUND_FILE).exists()
            videos[f"{modality}_feature_noisy.h5"] = self._background_names if is_listed else []
        return videos

    def features(self) -> dict[str, FeatureFiles]:
        if feature_root := self.feature_root:
            file_stems = {sample.name: sample.video_id for sample in self._samples}
            return feature_root.get_streams(self.grid, feature_root.resolve_modalities(), file_stems)
        streams = {
            "vggish": ("audio", (_VIDEO_SECONDS, 128), None),
            "vgg19": ("visual", (_VIDEO_SECONDS, 7, 7, 512), pool_feature_map),
        }
        return {
            name: FeatureStack(
                modality,
                self.root,
                ".h5",
                shape,
                pool,
                key=_HDF5_KEY,
                stems_by_file=self._list_videos_by_file(modality),
            )
            for name, (modality, shape, pool) in streams.items()
        }

    def durations(self, names: list[str]) -> np.ndarray:
        return np.full(len(names), float(_VIDEO_SECONDS))
