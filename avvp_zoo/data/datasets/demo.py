"""A small synthetic dataset, so that everything runs with no download."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.datasets.custom import Custom
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import MODALITIES
from avvp_zoo.text.templates import NO_EVENT, TEMTG_TEMPLATES, TENCATS_TEMPLATES, build_class_prompts

CLASSES = ["Bell", "Car", "Cat", "Dog", "Guitar", "Speech"]
_VIDEO_COUNTS = {"train": 480, "val": 60, "test": 60}
_WIDTHS = {"audio": 32, "visual": 48}
_NOTICE_FILE = "SYNTHETIC.txt"


def _sample_timeline(rng: np.random.Generator) -> np.ndarray:
    """Return (2, T, C): one or two classes, each in one modality, or in both at about the same time."""
    length = int(rng.integers(8, 13))
    timeline = np.zeros((2, length, len(CLASSES)), bool)
    for label in rng.choice(len(CLASSES), rng.integers(1, 3), replace=False):
        duration = rng.integers(4, length + 1)
        start = rng.integers(length - duration + 1)
        for modality in [[0, 1], [0], [1]][rng.choice(3, p=[0.8, 0.1, 0.1])]:
            start_delay, end_advance = rng.choice(2, 2, p=[0.7, 0.3])
            timeline[modality, start + start_delay : start + duration - end_advance, label] = True
    return timeline


def write_demo(
    root: Path, videos: dict[str, int] = _VIDEO_COUNTS, seed: int = 0, training_times: bool = False
) -> None:
    """Write the `custom` layout. A feature is the sum of its classes' directions, plus noise."""
    rng = np.random.default_rng(seed)
    directions = {
        modality: rng.standard_normal((len(CLASSES) + 1, width)) for modality, width in _WIDTHS.items()
    }
    events: dict[str, list[tuple[Any, ...]]] = {modality: [] for modality in MODALITIES}
    for directory in (
        "features/audio",
        "features/visual",
        "pseudo_labels/audio",
        "pseudo_labels/visual",
        "prompts",
    ):
        (root / directory).mkdir(parents=True)

    for split, count in videos.items():
        rows = []
        for name in (f"{split}_{index:03}" for index in range(count)):
            timeline = _sample_timeline(rng)
            labels = timeline.any((0, 1))
            rows.append((name, ",".join(np.array(CLASSES)[labels])))
            for modality, active in zip(MODALITIES, timeline):
                noise = rng.standard_normal((len(active), _WIDTHS[modality]))
                features = active @ directions[modality][:-1] + noise
                np.save(root / "features" / modality / f"{name}.npy", features.astype(np.float32))
                if split == "train":
                    pseudo_labels = (active ^ (rng.random(active.shape) < 0.15)) & labels
                    np.save(root / "pseudo_labels" / modality / f"{name}.npy", pseudo_labels)
                    if not training_times:
                        continue
                for label, column in zip(CLASSES, active.T):
                    if len(active_segments := np.flatnonzero(column)):
                        events[modality].append((name, active_segments[0], active_segments[-1] + 1, label))
        write_table(root / f"{split}.csv", ["filename", "event_labels"], rows)

    for modality, vectors in directions.items():
        write_table(root / f"eval_{modality}.csv", EVENT_COLUMNS, events[modality])
        prompts = [
            prompt
            for templates in (TENCATS_TEMPLATES, TEMTG_TEMPLATES)
            for prompt in build_class_prompts(templates[modality], CLASSES)
        ]
        table = np.concatenate([vectors[:-1], vectors]).astype(np.float32)
        np.savez(root / "prompts" / f"{modality}.npz", prompts=[*prompts, NO_EVENT], embeddings=table)
    (root / "classes.txt").write_text("\n".join(CLASSES) + "\n")
    (root / _NOTICE_FILE).write_text("Synthetic demo data. A score on it says nothing about real videos.\n")


@DATASETS.register_module()
class Demo(Custom):
    """A small synthetic dataset in the `custom` layout, for trying things out with no download.

    Its features are seeded random vectors, so its scores say nothing about real videos.

    Args:
        root: The data root. The data is written there on first use, so it must be new or empty then.
        noise_ratios: The path of a table from `avvp noise`, for the methods that denoise labels.
        segment_seconds: The length of a segment, by default 1 s.
        modality: `audio` or `visual`, to read only that modality's features.
        training_times: Whether the training videos get event times too, when the data is written.
    """

    synthetic = True

    def __init__(
        self,
        root: Path,
        noise_ratios: str | None = None,
        segment_seconds: float | None = None,
        modality: str | None = None,
        training_times: bool = False,
    ) -> None:
        super().__init__(root, noise_ratios, segment_seconds, modality)
        if (self.root / _NOTICE_FILE).exists():
            return
        self.root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.root.parent) as temporary_dir:
            write_demo(Path(temporary_dir, "demo"), training_times=training_times)
            try:
                Path(temporary_dir, "demo").rename(self.root)
            except OSError as error:
                # A run that started at the same time may have written it first.
                if not (self.root / _NOTICE_FILE).exists():
                    raise AVVPError(
                        f"{self.root} holds other files, so the demo data was not written there. "
                        "For your own data, use a *_custom config."
                    ) from error
