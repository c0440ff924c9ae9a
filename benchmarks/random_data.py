"""Random features of realistic shapes, for timing only."""

import wave
from pathlib import Path

import numpy as np

from avvp_zoo import open_dataset
from avvp_zoo.data.datasets.tabular import TabularDataset
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.structures import SPLITS
from avvp_zoo.text.tables import write_prompt_table
from avvp_zoo.text.templates import (
    NO_EVENT,
    TEMTG_TEMPLATES,
    TENCATS_TEMPLATES,
    build_class_prompts,
)


def _write_dataset(
    dataset: TabularDataset, videos: dict[str, int], shapes: dict[Path, tuple[int, ...]], length: int
) -> Path:
    """Write annotations, prompts and one file for each video and directory."""
    dataset.root.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    events = []
    names = []
    for split, count in videos.items():
        rows = [
            (f"{split[:2]}{i:09}", rng.choice(dataset.classes, rng.integers(1, 4), replace=False))
            for i in range(count)
        ]
        write_table(
            dataset.root / dataset.split_files[split],
            ["filename", "event_labels"],
            [(n, ",".join(c)) for n, c in rows],
        )
        events += [
            (n, rng.integers(length // 2), length, c)
            for n, classes in rows
            for c in classes
            if split != "train"
        ]
        names += [name for name, _ in rows]
    for modality, file in dataset.event_files.items():
        write_table(dataset.root / file, EVENT_COLUMNS, events if modality == "audio" else events[::2])
        prompts = [
            p
            for t in (TENCATS_TEMPLATES, TEMTG_TEMPLATES)
            for p in build_class_prompts(t[modality], dataset.classes)
        ]
        table = {prompt: rng.standard_normal(512, np.float32) for prompt in [*prompts, NO_EVENT]}
        write_prompt_table(dataset.root / "prompts" / f"{modality}.npz", table)
    for directory, shape in shapes.items():
        directory.mkdir(parents=True)
        for name in names:
            np.save(directory / name, rng.random(shape, np.float32))
    return dataset.root


def write_llp(root: Path, with_features: bool = True) -> Path:
    versions = [open_dataset({"type": "LLP", "features": name}, root) for name in ("standard", "clip_clap")]
    streams = [
        files
        for llp in versions
        for files in [*llp.features().values(), *llp.get_default_label_files().values()]
    ]
    shapes = {
        files.folder: tuple(size or 0 for size in files.shape or ()) for files in streams if with_features
    }
    assert isinstance(versions[0], TabularDataset)
    return _write_dataset(versions[0], {"train": 1280, "val": 649, "test": 1200}, shapes, 10)


def _open_custom(root: Path) -> TabularDataset:
    root.mkdir(exist_ok=True)
    (root / "classes.txt").write_text("\n".join(f"class {index}" for index in range(25)))
    dataset = open_dataset("custom", root)
    assert isinstance(dataset, TabularDataset)
    return dataset


def _write_audio_only(root: Path, video_count: int, shapes: dict[Path, tuple[int, ...]]) -> None:
    dataset = _open_custom(root)
    _write_dataset(dataset, {"train": video_count - 8, "val": 4, "test": 4}, shapes, 10)
    (root / dataset.event_files["visual"]).unlink()


def write_unimported_features(root: Path, directory: Path, video_count: int) -> Path:
    """Write audio-only annotations to `root`, and a (10, 128) array for each video to `directory`."""
    _write_audio_only(root, video_count, {directory: (10, 128)})
    return directory


def write_recordings(root: Path, directory: Path, video_count: int) -> Path:
    """Write audio-only annotations to `root`, and ten seconds of noise for each video to `directory`."""
    _write_audio_only(root, video_count, {})
    directory.mkdir()
    rng = np.random.default_rng(0)
    dataset = _open_custom(root)
    for name in (name for split in SPLITS for name in dataset.videos(split).names):
        with wave.open(str(directory / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(rng.integers(-3000, 3000, 160_000, np.int16).tobytes())
    return directory


def write_custom(root: Path, videos: int, length: int) -> Path:
    shapes: dict[Path, tuple[int, ...]] = {
        root / "features/audio": (length, 512),
        root / "features/visual": (length, 768),
    }
    return _write_dataset(_open_custom(root), {"train": videos, "val": 4, "test": 4}, shapes, length)
