"""The Long Form Audio-visual Video dataset (Hou et al., ACM TOMM 2024), as published."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos
from avvp_zoo.data.features.feature_file import StoredLengths
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.tables import EVENT_COLUMNS, MODALITY_FLAGS, Lookup, read_table
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.metrics.scorers import LFAVScorer
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import MODALITIES, Events
from avvp_zoo.utils.console import logger

LFAV_CLASSES = (
    "accordion", "alarm", "banjo", "bicycle", "car", "car_alarm", "cat", "cello", "chainsaw", "cheering",
    "chicken_rooster", "clapping", "cry", "dance", "dog", "drum", "fixed-wing_aircraft", "frisbee", "guitar",
    "helicopter", "horse", "laughter", "piano", "playing_basketball", "playing_badminton", "playing_baseball",
    "playing_ping-pong", "playing_tennis", "playing_soccer", "playing_volleyball", "rodents", "shofar",
    "singing", "speech", "violin",
)  # fmt: skip
# Nine videos have one of these labels. They are not classes, and the authors' loader drops them.
_IGNORED_LABELS = ("silent", "toilet_flush", "train")
# The directories are named as in the authors' scripts.
STREAMS = {
    "vggish": ("audio", "audio-feat-vggish-align", 128),
    "res18": ("visual", "visual-feat-res18-align", 512),
    "r2plus1d_18": ("visual", "visual-feat-r2plus1d-align", 512),
}


@DATASETS.register_module()
class LFAV(Dataset):
    """The Long Form Audio-visual Video dataset, whose videos last minutes and have one row per second.

    Args:
        root: The data root, as `avvp prepare lfav` fills it.
        modality_labels: Whether training uses LFAV's separate audio and visual video-level labels. If false,
            it uses only their union, as on LLP.
        features_dir: A directory that `avvp extract` or `avvp import-features` wrote. Its features replace
            the published ones.
    """

    scorer = LFAVScorer()
    published_faults = 0.05  # The annotations give no durations, so how many events overrun is not known.
    published_duplicates = 0.005

    def __init__(self, root: Path, modality_labels: bool = True, features_dir: str | None = None) -> None:
        super().__init__(root)
        self.gives_modality_labels = modality_labels
        self._videos: dict[str, Videos] = {}
        self._events: dict[str, Events] = {}
        if features_dir:
            self.feature_root = FeatureRoot(features_dir)
        self._stored_lengths = StoredLengths(self.features().values())
        directories = ", ".join(f"{directory}/" for _, directory, _ in STREAMS.values())
        self.how_to_get = (
            f"LFAV needs {{train,val,test}}/*.csv and {directories} under the data root. Download them with "
            f"`avvp prepare lfav --data-root {self.root}`, or point --data-root at your copy."
        )

    @property
    def classes(self) -> list[str]:
        return list(LFAV_CLASSES)

    def _get_table_path(self, split: str, content: str) -> Path:
        return self.root / split / f"{split}_{content}.csv"

    def _get_video_list_path(self, split: str) -> Path:
        return self._get_table_path(split, "weakly" if split == "train" else "weak_av")

    def has_split(self, split: str) -> bool:
        return self._get_video_list_path(split).exists()

    def _read_labels(self, path: Path) -> Videos:
        label_lookup = Lookup([*LFAV_CLASSES, *_IGNORED_LABELS])
        table = read_table(self.require_path(path), ["filename", "event_labels"], classes=label_lookup)
        names = table.columns["filename"]
        if not names or len(set(names)) < len(names):
            raise AVVPError(f"{path} must list each video once, and at least one. {self.how_to_get}")
        labels = np.zeros((len(names), len(label_lookup.names)), bool)
        for row in range(len(names)):
            labels[row, table.parse_labels(row, label_lookup)] = True
        return Videos(names, labels[:, : len(LFAV_CLASSES)])

    def _read_modality_labels(self, split: str, modality: str, names: list[str]) -> np.ndarray:
        path = self._get_table_path(split, f"{modality}_weakly")
        videos = self._read_labels(path)
        if missing_names := sorted(set(names) - set(videos.names)):
            raise AVVPError(
                f"{path} has no row for {format_truncated_list(missing_names)}, which "
                f"{self._get_video_list_path(split)} lists. {self.how_to_get}"
            )
        return videos.get_labels(names)

    def videos(self, split: str) -> Videos:
        if split not in self._videos:
            union_videos = self._read_labels(self._get_video_list_path(split))
            by_modality = np.stack(
                [self._read_modality_labels(split, modality, union_videos.names) for modality in MODALITIES],
                1,
            )
            # One validation video has a visual label that the published union lacks.
            labels = union_videos.labels | by_modality.any(1)
            modality_labels = by_modality if self.gives_modality_labels else None
            self._videos[split] = Videos(union_videos.names, labels, modality_labels)
        return self._videos[split]

    def _read_events(self, split: str, modality: str) -> Events:
        classes = Lookup(LFAV_CLASSES)
        table = read_table(
            self.require_path(self._get_table_path(split, modality)), EVENT_COLUMNS, classes=classes
        )
        rows = range(len(table.line_numbers))
        pairs = [(row, label) for row in rows for label in table.parse_labels(row, classes)]
        row, label = np.array(pairs, np.int64).reshape(-1, 2).T
        onset = table.parse_seconds("onset")[row]
        # The column `offset` is an event's last second, not its end.
        offset = table.parse_seconds("offset")[row] + 1
        modalities = np.tile(MODALITY_FLAGS[modality], (len(row), 1))
        events = Events(row, label, onset, offset, modalities)
        return events.renumber(table.columns["filename"], self.videos(split).names)

    def events(self, split: str) -> Events:
        """Return the non-empty events, clipped to the end of their videos' features."""
        if split == "train":
            return Events.create_empty()
        if split not in self._events:
            events = Events.join([self._read_events(split, modality) for modality in MODALITIES])
            end_times = self.get_end_times(self.videos(split).names)[events.video]
            clipped = replace(events, offset=np.minimum(events.offset, end_times))
            valid_events = self._events[split] = clipped.select(clipped.onset < clipped.offset)
            if ignored_count := len(events) - len(valid_events):
                logger.warning(
                    f"{split}_audio.csv and {split}_visual.csv: {ignored_count:,} event(s) are ignored, "
                    "because they end before they start or start after their video's end."
                )
        return self._events[split]

    def features(self) -> dict[str, FeatureFiles]:
        if feature_root := self.feature_root:
            return feature_root.get_streams(self.grid, feature_root.resolve_modalities())
        return {
            name: FeatureFiles(modality, self.root / directory, shape=(None, width))
            for name, (modality, directory, width) in STREAMS.items()
        }

    def get_truncated_lengths(self, name: str, row_counts: dict[str, int]) -> tuple[int, int]:
        return min(row_counts.values()), min(row_counts.values())

    def get_end_times(self, names: list[str]) -> np.ndarray:
        """Return each video's length from its features, or inf. The annotations hold no durations."""
        return self._stored_lengths.get_lengths(names)
