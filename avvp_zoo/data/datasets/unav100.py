"""UnAV-100 (Geng et al., CVPR 2023)."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos
from avvp_zoo.data.datasets.uwav import get_uwav_feature_files
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.resampling import pool_to_length
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import Events, Grid
from avvp_zoo.utils.reading import read_json

ANNOTATION_FILE = "annotations/unav100_annotations.json"
_HOP = 0.32
_WINDOW = 0.96
# A native step stands for the hop around the centre of its window.
GRIDS = {"second": Grid(), "native": Grid(_HOP, (_WINDOW - _HOP) / 2)}
_SUBSETS = {"train": "train", "val": "validation", "test": "test"}
_STREAMS = {"vggish": ("audio", 128), "rgb": ("visual", 1024), "flow": ("visual", 1024)}


def _count_native_steps(seconds: np.ndarray) -> np.ndarray:
    return np.maximum(np.floor((seconds - _WINDOW) / _HOP + 1e-6) + 1, 1)


@DATASETS.register_module()
class UnAV100(Dataset):
    """The UnAV-100 dataset of untrimmed videos, whose labelled events are all audio-visual.

    Args:
        root: The data root, as `avvp prepare unav100` fills it.
        grid: The length of a segment. `second` pools the features to one row per second, and `native` keeps
            their steps of 0.32 s.
        features: The published features to read. `standard` is VGGish and I3D. `uwav` is UWAV's CLAP and CLIP
            features, which need the grid `second`.
        features_dir: A directory that `avvp extract` or `avvp import-features` wrote. Its features replace
            the published ones.
    """

    audio_visual_only = True
    published_class_count = 100
    published_faults = 0.005
    published_duplicates = 0.005

    def __init__(
        self, root: Path, grid: str = "second", features: str = "standard", features_dir: str | None = None
    ) -> None:
        super().__init__(root)
        if grid not in GRIDS:
            raise AVVPError(f"UnAV-100 has no grid {grid!r}. {suggest_name(str(grid), GRIDS)}")
        if features != "standard" and (features, grid) != ("uwav", "second"):
            raise AVVPError(
                f"UnAV-100 cannot be read with dataset.features={features!r} and dataset.grid={grid!r}. The "
                "features must be 'standard' or 'uwav', and 'uwav' needs the grid 'second'."
            )
        self.grid = GRIDS[grid]
        self.feature_set = features
        directories, flag = (
            ("av_features/", "") if features == "standard" else ("feats_CL*/", " --features uwav")
        )
        self.how_to_get = (
            f"UnAV-100 needs {ANNOTATION_FILE} and {directories} under the data root. Download them with "
            f"`avvp prepare unav100{flag} --data-root {self.root}`, or point --data-root at your copy."
        )
        if features_dir:
            self.feature_root = FeatureRoot(features_dir)

    @cached_property
    def _database(self) -> dict[str, Any]:
        path = self.require_path(self.root / ANNOTATION_FILE)
        try:
            return {
                name: {
                    "subset": video["subset"].lower(),
                    "duration": float(video["duration"]),
                    "events": [
                        (event["label_id"], event["label"], *map(float, event["segment"]))
                        for event in video["annotations"]
                    ],
                }
                for name, video in read_json(path)["database"].items()
            }
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AVVPError(f"{path} is not in UnAV-100's format ({error!r}). {self.how_to_get}") from error

    @cached_property
    def classes(self) -> list[str]:
        pairs = {event[:2] for video in self._database.values() for event in video["events"]}
        return list(dict.fromkeys(label for _, label in sorted(pairs)))

    def _list_video_names(self, split: str) -> list[str]:
        return [name for name, video in self._database.items() if video["subset"] == _SUBSETS[split]]

    def has_split(self, split: str) -> bool:
        return bool(self._list_video_names(split))

    def videos(self, split: str) -> Videos:
        if not (names := self._list_video_names(split)):
            raise AVVPError(f"{self.root / ANNOTATION_FILE} lists no {split} video. {self.how_to_get}")
        events = self.events(split)
        labels = np.zeros((len(names), len(self.classes)), bool)
        labels[events.video, events.label] = True
        return Videos(names, labels)

    def events(self, split: str) -> Events:
        class_indices = {name: index for index, name in enumerate(self.classes)}
        records = [
            (video, class_indices[label], onset, offset)
            for video, name in enumerate(self._list_video_names(split))
            for _, label, onset, offset in self._database[name]["events"]
        ]
        video, label, onset, offset = np.array(records).reshape(-1, 4).T
        return Events(
            video.astype(np.int64), label.astype(np.int64), onset, offset, np.ones((len(records), 2), bool)
        )

    def training_events(self) -> Events:
        """Return the training videos' event times, which only a fully supervised model requires."""
        return self.events("train")

    def describe_features(self) -> str | None:
        return super().describe_features() or (None if self.feature_set == "standard" else self.feature_set)

    def features(self) -> dict[str, FeatureFiles]:
        if feature_root := self.feature_root:
            return feature_root.get_streams(self.grid, feature_root.resolve_modalities())
        if self.feature_set == "uwav":
            return get_uwav_feature_files(self.root, None)
        pool = pool_to_length if self.grid == GRIDS["second"] else None
        return {
            name: FeatureFiles(modality, self.root / "av_features", f"_{name}.npy", (None, width), pool)
            for name, (modality, width) in _STREAMS.items()
        }

    def durations(self, names: list[str]) -> np.ndarray:
        return np.array([self._database[name]["duration"] for name in names])

    def get_segment_counts(self, names: list[str], grid: Grid) -> np.ndarray:
        if grid == GRIDS["native"]:
            return _count_native_steps(self.durations(names))
        return super().get_segment_counts(names, grid)

    def get_truncated_lengths(self, name: str, row_counts: dict[str, int]) -> tuple[int, int]:
        """Cut to the shortest stream, as the authors' loader does, and to the annotated duration."""
        duration = self._database[name]["duration"]
        is_native = self.feature_set == "standard"
        max_row_count = int(_count_native_steps(np.array(duration))) if is_native else math.ceil(duration)
        row_count = min(max_row_count, *row_counts.values())
        if not is_native or self.grid == GRIDS["native"]:
            return row_count, row_count
        covered_seconds = duration if row_count == max_row_count else (row_count - 1) * _HOP + _WINDOW
        return row_count, math.ceil(covered_seconds - 1e-6)

    def find_misalignment(self, name: str, steps: dict[str, int]) -> str | None:
        if self.feature_set == "uwav":
            return super().find_misalignment(
                name, steps | {"annotated": math.ceil(self._database[name]["duration"])}
            )
        steps = {stream: count for stream, count in steps.items() if stream in _STREAMS}
        if not steps:
            return None
        seconds = self._database[name]["duration"]
        expected = int(_count_native_steps(np.array(seconds)))
        stream = max(steps, key=lambda stream: abs(steps[stream] - expected))
        # A stream that pads its last windows has three more steps than one that drops them.
        if self.get_min_length(max(steps[stream], expected)) - 3 <= min(steps[stream], expected):
            return None
        counts = ", ".join(f"{count} {stream_name} rows" for stream_name, count in steps.items())
        return (
            f"{name} has {counts}, but its {seconds:g} s should give about {expected}. The {stream} hop (the "
            f"time between rows) is likely {seconds / steps[stream]:.2f} s. Extract it with a hop of {_HOP} "
            "s."
        )
