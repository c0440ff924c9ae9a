"""Build Collage: 10 s videos that are cut together from real recordings and photos, with exact event times.

    python benchmarks/collage.py render OUT --sounds ESC-50-master --photos caltech-101
    avvp extract OUT/videos --out OUT --audio clap --visual clip:ViT-B-32
    python benchmarks/collage.py cue OUT OUT_WITH_CUE

The sounds are ESC-10 (K. Piczak, CC BY 3.0), as part of ESC-50 or in its own directorys. The photos are
Caltech-101 (Fei-Fei, Fergus and Perona). No recording or photo is in two splits.

This builds a set like the one in the model zoo, and not the same one: that was made from re-encoded sounds
and reduced photos, so expect its scores to differ a little.
"""

import argparse
import shutil
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.structures import MODALITIES, SPLITS
from avvp_zoo.utils.console import show_progress
from avvp_zoo.utils.writing import atomic_write, write_text

Activity = dict[tuple[str, str], np.ndarray]  # by modality and class, whether it is on in each second

# Each class's number in ESC-50, and its directory's number in ESC-10.
SOUNDS = {
    "Baby_cry": (20, 4),
    "Chainsaw": (41, 8),
    "Clock": (38, 5),
    "Dog": (0, 1),
    "Helicopter": (40, 7),
    "Rain": (10, 2),
    "Rooster": (1, 9),
    "Sea": (11, 3),
}
PHOTOS = {
    "Clock": "watch",
    "Dog": "dalmatian",
    "Helicopter": "helicopter",
    "Motorbike": "Motorbikes",
    "Rain": "umbrella",
    "Rooster": "rooster",
    "Sea": "ketch",
}
BACKGROUNDS = ("bonsai", "chair", "lamp", "pagoda", "sunflower")
CLASSES = sorted(SOUNDS.keys() | PHOTOS.keys())
FOLDS = {"train": "123", "val": "4", "test": "5"}
PHOTOS_PER_CLASS = 45
PHOTOS_PER_BACKGROUND = 15
SECONDS = 10
CLIP_SECONDS = 5
SAMPLE_RATE = 16_000
FRAME_RATE = 8
WIDTH = 320
HEIGHT = 240


def read_waveform(path: Path) -> np.ndarray:
    """Return a recording as (seconds, samples), with its peak at 1."""
    with av.open(path) as file:
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        frames = [chunk for frame in file.decode(audio=0) for chunk in resampler.resample(frame)]
    silence = np.zeros(CLIP_SECONDS * SAMPLE_RATE, np.float32)
    wave = np.concatenate([*(frame.to_ndarray()[0] for frame in frames), silence])[: len(silence)]
    return wave.reshape(CLIP_SECONDS, SAMPLE_RATE) / np.abs(wave).max()


def load_waveforms(directory: Path, label: str, split: str) -> list[np.ndarray]:
    """Both layouts begin a file's name with its fold, and ESC-50 ends it with the class's number."""
    in_esc50, in_esc10 = SOUNDS[label]
    folds = f"[{FOLDS[split]}]"
    paths = [*directory.rglob(f"{folds}-*-?-{in_esc50}.wav")] or [
        *directory.rglob(f"{in_esc10:03} - */{folds}-*.ogg")
    ]
    if not paths:
        raise AVVPError(
            f"{directory} has no {split} recording of {label}. Give the directory of ESC-50 or ESC-10."
        )
    return [read_waveform(path) for path in sorted(paths)]


def load_photos(directory: Path, category: str, split: str, count: int) -> list[Image.Image]:
    """Split a category's first photos into five folds, and return those of the split."""
    paths = sorted(directory.rglob(f"{category}/image_*.jpg"))[:count]
    if len(paths) < 5:
        raise AVVPError(
            f"{directory} has too few photos of {category}. Give Caltech-101's directory, with "
            "101_ObjectCategories.tar.gz unpacked in it."
        )
    chosen = [path for index, path in enumerate(paths) if str(index % 5 + 1) in FOLDS[split]]
    return [Image.open(path).convert("RGB") for path in chosen]


@dataclass(frozen=True)
class SourceMedia:
    """What one split's videos are cut from."""

    sounds: dict[str, list[np.ndarray]]
    photos: dict[str, list[Image.Image]]
    backgrounds: list[Image.Image]

    @classmethod
    def read(cls, sounds: Path, photos: Path, split: str) -> "SourceMedia":
        return cls(
            {label: load_waveforms(sounds, label, split) for label in SOUNDS},
            {label: load_photos(photos, name, split, PHOTOS_PER_CLASS) for label, name in PHOTOS.items()},
            [
                photo
                for name in BACKGROUNDS
                for photo in load_photos(photos, name, split, PHOTOS_PER_BACKGROUND)
            ],
        )


def compose_video(name: str, source: SourceMedia) -> tuple[np.ndarray, list[Image.Image], Activity]:
    """Return a video's waveform, its frame for each second, and its events. They depend only on its name."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def choose_item[Item](items: Sequence[Item]) -> Item:
        return items[int(rng.integers(len(items)))]

    wave = rng.normal(0, 0.003, (SECONDS, SAMPLE_RATE))
    background = ImageOps.fit(choose_item(source.backgrounds), (WIDTH, HEIGHT))
    scenes = [background.copy() for _ in range(SECONDS)]
    active = {}
    labels = rng.choice(CLASSES, rng.choice([1, 2], p=[0.4, 0.6]), replace=False).tolist()
    for side, label in zip(rng.permutation(2), labels):
        has_audio = label in SOUNDS
        has_visual = label in PHOTOS
        if has_audio and has_visual:
            has_audio, has_visual = choose_item([(True, True)] * 3 + [(True, False), (False, True)])
        if has_audio:
            clip = choose_item(source.sounds[label])
            start = int(rng.integers(SECONDS - CLIP_SECONDS + 1))
            wave[start : start + CLIP_SECONDS] += clip * rng.uniform(0.2, 0.45)
            loudness = clip.std(axis=1)
            is_audible = loudness > 0.15 * loudness.max()
            active["audio", label] = np.pad(is_audible, (start, SECONDS - CLIP_SECONDS - start))
        if has_visual:
            length = int(rng.integers(3, SECONDS + 1))
            start = int(rng.integers(SECONDS - length + 1))
            photo = ImageOps.contain(choose_item(source.photos[label]), (WIDTH // 2, HEIGHT))
            corner = (int(side) * WIDTH // 2, int(rng.integers(HEIGHT - photo.height + 1)))
            for scene in scenes[start : start + length]:
                scene.paste(photo, corner)
            active["visual", label] = np.pad(np.ones(length, bool), (start, SECONDS - start - length))
    return wave, scenes, active


def write_video(path: Path, wave: np.ndarray, scenes: list[Image.Image]) -> None:
    with atomic_write(path) as target, av.open(target, "w", "mp4") as file:
        video = file.add_stream("libx264", FRAME_RATE, options={"preset": "ultrafast", "crf": "26"})
        video.codec_context.width = WIDTH
        video.codec_context.height = HEIGHT
        audio = file.add_stream("aac", SAMPLE_RATE, layout="mono")
        for index in range(SECONDS * FRAME_RATE):
            margin = 6 + 6 * np.sin(index / 9)  # A slow zoom keeps any two seconds from being the same.
            box = (margin, margin, WIDTH - margin, HEIGHT - margin)
            frame = scenes[index // FRAME_RATE].resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, box)
            file.mux(video.encode(av.VideoFrame.from_image(frame)))
        samples = av.AudioFrame.from_ndarray(wave.reshape(1, -1).astype(np.float32), "fltp", "mono")
        samples.sample_rate = SAMPLE_RATE
        file.mux([*audio.encode(samples), *audio.encode(), *video.encode()])


def _require_empty(directory: Path) -> None:
    if directory.exists() and any(directory.iterdir()):
        raise AVVPError(f"{directory} is not empty. Choose a new directory.")


def render_dataset(
    out: Path, sounds: Path, photos: Path, counts: dict[str, int], training_times: bool = False
) -> None:
    """Write the `custom` layout. Training videos get event times only with `training_times`."""
    _require_empty(out)
    sources = {split: SourceMedia.read(sounds, photos, split) for split in counts}
    events: dict[str, list[tuple[object, ...]]] = {modality: [] for modality in MODALITIES}
    with show_progress("Rendering", sum(counts.values())) as advance:
        for split, count in counts.items():
            labels = []
            for name in (f"{split}_{index:04}" for index in range(count)):
                wave, scenes, active = compose_video(name, sources[split])
                write_video(out / "videos" / f"{name}.mp4", wave, scenes)
                labels.append((name, ",".join(sorted({label for _, label in active}))))
                for (modality, label), seconds in (
                    active.items() if split != "train" or training_times else ()
                ):
                    edges = np.flatnonzero(np.diff(seconds.astype(int), prepend=0, append=0))
                    events[modality] += [(name, *span, label) for span in edges.reshape(-1, 2)]
                advance(1)
            write_table(out / f"{split}.csv", ["filename", "event_labels"], labels)
    for modality, rows in events.items():
        write_table(out / f"eval_{modality}.csv", EVENT_COLUMNS, rows)
    write_text(out / "classes.txt", "\n".join(CLASSES) + "\n")


def add_scene_cue(root: Path, out: Path, seed: int) -> None:
    """Copy the set. For 70% of a video's labels, add a faint direction to all of its visual features."""
    _require_empty(out)
    dataset = open_dataset("custom", root)
    videos = [dataset.videos(split) for split in SPLITS]
    files = [Path("features/visual", f"{name}.npy") for split in videos for name in split.names]
    visual = np.stack([np.load(root / file) for file in files])
    labels = np.concatenate([split.labels for split in videos])

    rng = np.random.default_rng(seed)
    width = visual.shape[-1]
    strength = 0.3 * np.linalg.norm(visual.reshape(-1, width).std(0))
    cues = strength * rng.standard_normal((len(dataset.classes), width)) / width**0.5
    hinted = labels & (rng.random(labels.shape) < 0.7)
    visual += (hinted @ cues)[:, None]

    shutil.copytree(root, out, ignore=shutil.ignore_patterns("videos"), dirs_exist_ok=True)
    for file, features in zip(files, visual):
        np.save(out / file, features)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("render", help="write the videos and their tables").add_argument
    add("out", type=Path)
    add("--sounds", type=Path, required=True, metavar="DIR", help="ESC-50 or ESC-10, as published")
    add("--photos", type=Path, required=True, metavar="DIR", help="Caltech-101, as published")
    add("--train", type=int, default=800, metavar="N", help="training videos (default: 800)")
    add(
        "--eval", type=int, default=150, metavar="N", help="validation videos, and test videos (default: 150)"
    )
    add("--training-times", action="store_true", help="also write the training videos' event times")
    add = commands.add_parser("cue", help="copy the extracted set, with a scene cue").add_argument
    add("root", type=Path)
    add("out", type=Path)
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    try:
        if args.command == "render":
            counts = dict(zip(SPLITS, (args.train, args.eval, args.eval)))
            render_dataset(args.out, args.sounds, args.photos, counts, args.training_times)
        else:
            add_scene_cue(args.root, args.out, args.seed)
    except (AVVPError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
