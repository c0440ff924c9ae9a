"""The definition of AudioSet-20: its classes, clips, splits and segment labels."""

import csv
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.downloads.tfrecord import iter_sequence_examples

SEGMENT_SECONDS = 0.96  # VGGish's hop
_SEGMENT_COUNT = 10
_MIN_OVERLAP_SECONDS = 0.1
# AudioSet's name for each class.
CLASSES = {
    "Man_speaking": "Male speech, man speaking",
    "Woman_speaking": "Female speech, woman speaking",
    "Child_speaking": "Child speech, kid speaking",
    "Music": "Music",
    "Singing": "Singing",
    "Laughter": "Laughter",
    "Breathing": "Breathing",
    "Shout": "Shout",
    "Bird": "Bird",
    "Dog": "Dog",
    "Insect": "Insect",
    "Car": "Car",
    "Water": "Water",
    "Alarm": "Alarm",
    "Explosion": "Explosion",
    "Footsteps": "Walk, footsteps",
    "Power_tool": "Power tool",
    "Bell": "Bell",
    "Cough": "Cough",
    "Door": "Door",
}


class Clip(NamedTuple):
    name: str  # the YouTube ID
    features: np.ndarray  # (T, 128) float32
    labels: np.ndarray  # (T, C) bool

    @property
    def split(self) -> str:
        bucket = zlib.crc32(self.name.encode()) % 100
        return "train" if bucket < 60 else "val" if bucket < 75 else "test"


def _parse_segment_labels(event_table: str) -> dict[str, np.ndarray]:
    """Return (T, C) labels by YouTube ID, for the clips that have a positive segment."""
    class_indices = {audioset_name: index for index, audioset_name in enumerate(CLASSES.values())}
    edges = np.arange(_SEGMENT_COUNT + 1) * SEGMENT_SECONDS
    labels = defaultdict[str, np.ndarray](lambda: np.zeros((_SEGMENT_COUNT, len(CLASSES)), bool))
    for row in csv.DictReader(event_table.splitlines(), delimiter="\t"):
        if (class_index := class_indices.get(row["event_label"])) is not None:
            overlaps = np.minimum(edges[1:], float(row["offset"])) - np.maximum(
                edges[:-1], float(row["onset"])
            )
            name = row["filename"].removeprefix("Y").removesuffix(".wav")
            labels[name][:, class_index] |= overlaps > _MIN_OVERLAP_SECONDS
    return {name: clip_labels for name, clip_labels in labels.items() if clip_labels.any()}


def select_clips(event_table: str, shards: Iterable[bytes]) -> list[Clip]:
    """Return the clips that have a positive segment and ten feature rows, sorted by name.

    Args:
        event_table: AudioSet's strong labels, with `filename`, `onset`, `offset` and `event_label`.
        shards: The contents of the TFRecord files of AudioSet's VGGish features.
    """
    labels = _parse_segment_labels(event_table)
    clips = []
    for shard in shards:
        for example in iter_sequence_examples(shard):
            name, rows = example.context["video_id"][0].decode(), example.feature_lists["audio_embedding"]
            if name in labels and len(rows) == _SEGMENT_COUNT:
                quantized = np.stack([np.frombuffer(row, np.uint8) for row in rows])
                # AudioSet quantizes the range [-2, 2] to 8 bits.
                clips.append(Clip(name, quantized.astype(np.float32) * (4 / 255) - 2, labels[name]))
    return sorted(clips, key=lambda clip: clip.name)
