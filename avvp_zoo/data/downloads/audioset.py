"""Downloading the sources of AudioSet-20, and writing it as a `custom` data root."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from avvp_zoo.data import open_dataset
from avvp_zoo.data.downloads import archives, planning, transfer
from avvp_zoo.data.downloads.audioset_clips import CLASSES, SEGMENT_SECONDS, Clip, select_clips
from avvp_zoo.data.downloads.catalogue import Annotation, Archive
from avvp_zoo.data.downloads.hosts import DriveSession, GitHubDirectory, GitHubSnapshot
from avvp_zoo.data.downloads.planning import DOWNLOAD_DIR, DownloadTask
from avvp_zoo.data.downloads.tasks import (
    ErrorCollector,
    announce_tasks,
    check_directories,
    fetch_task_file,
    lock_data_root,
)
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.time_grid import GRID_FILENAME, StreamGrid, read_stream_grid, write_stream_grid
from avvp_zoo.data.tables import EVENT_COLUMNS
from avvp_zoo.data.tables.writing import format_tsv
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import SPLITS
from avvp_zoo.utils.console import logger, show_progress
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import atomic_write, remove_partial_files

TERMS = (
    "AudioSet-20 is a subset of AudioSet's evaluation clips, with a split of its own. The VGGish features "
    "(Gemmeke et al., ICASSP 2017) and the event times (Hershey et al., ICASSP 2021) are by Google, under "
    "CC BY 4.0, and the class names are from its ontology, under CC BY-SA 4.0. They come from copies in "
    "jramcast/music-genre-classification-audioset (MIT) and cai525/Transformer4SED (no licence file). "
    "The videos remain their owners' property."
)
EVENT_TABLE = Annotation(
    GitHubDirectory(
        "cai525/Transformer4SED",
        "becbea2a265ed361e244d1c9ca5b1fce15620d7c",
        "meta/audioset_strong/hierarchical",
    ),
    "dropped_val.tsv",
    1_921_324,
    "5e70ce0078c4f818b32c7b3a3d16b49da1d3445d7e59ade7f43ca9747eb3c07b",
)
# One archive, because GitHub limits the rate of requests and the clips lie in 1,579 of its files.
_SNAPSHOT = GitHubSnapshot(
    "jramcast/music-genre-classification-audioset", "74631509d84101529609c325c410319fccb526e8"
)
_SHARD_PATTERN = "mgc/tests/data/eval/*.tfrecord"
FEATURE_ARCHIVE = Archive(_SNAPSHOT, _SNAPSHOT.file_name, (_SHARD_PATTERN,))
# Of the shards, concatenated in the order of their names. GitHub may compress the archive differently.
SHARDS_SHA256 = "60217e09bd7d7e198e8cdc4e1c5f1e3863dd39b99a007f28cc1dda3c478eb4de"
_APPROXIMATE_ARCHIVE_BYTES = 57_000_000  # GitHub may send no Content-Length.
_INSTALLED_BYTES = 18_000_000
_NOTICE_FILE = "SOURCES.txt"
_AUDIO_DIR = "features/audio"
_GRID = StreamGrid(SEGMENT_SECONDS, SEGMENT_SECONDS / 2)


def prepare_audioset20(
    data_root: PathLike,
    *,
    training_times: bool = False,
    source_dir: PathLike | None = None,
    confirm: bool = False,
) -> Path:
    """Complete a `custom` data root with AudioSet-20, and return it.

    Args:
        training_times: Whether to write the event times of the training split too.
        source_dir: A directory of manually downloaded files. With it, the network is not used.
        confirm: Whether to prompt for confirmation, if stdin is a terminal.
    """
    root = Path(data_root).expanduser()
    source_dir = None if source_dir is None else Path(source_dir).expanduser()
    check_directories(root, source_dir)
    descriptions = _format_descriptions(training_times)
    _reject_conflicts(root, descriptions)
    if _is_complete(root):
        return root

    errors = ErrorCollector()
    tasks = []
    for file in (EVENT_TABLE, FEATURE_ARCHIVE):
        path = planning.find_local_file(file.name, root, source_dir)
        task = DownloadTask(file, path, keep_file=True)
        with errors.collect_errors(task):
            tasks.append(planning.locate_file(task, source_dir, DriveSession()))
    errors.raise_errors("audioset20", root)
    table_task, archive_task = tasks
    archive_task = replace(
        archive_task, size=archive_task.size or _APPROXIMATE_ARCHIVE_BYTES, installed_bytes=_INSTALLED_BYTES
    )
    announce_tasks([table_task, archive_task], TERMS, root, confirm)
    with lock_data_root(root):
        for task in tasks:
            with errors.collect_errors(task):
                fetch_task_file(task)
        errors.raise_errors("audioset20", root)
        clips = select_clips(table_task.path.read_text(encoding="utf-8"), _read_shards(archive_task.path))
        # classes.txt is written last, since a root without it cannot be opened.
        _write_files(root, _format_features(clips) | _format_tables(clips, training_times) | descriptions)
        for task in tasks if source_dir is None else ():
            transfer.remove_partial_downloads(root / DOWNLOAD_DIR / task.file.name)
            task.path.unlink()
    counts = ", ".join(f"{sum(clip.split == split for clip in clips):,} {split}" for split in SPLITS)
    logger.info(f"Wrote {len(clips):,} clips ({counts}). {_describe_supervision(training_times)}")
    return root


def _describe_supervision(training_times: bool) -> str:
    if training_times:
        return "The training split has event times, so a model that reads them is not weakly supervised."
    return "The training split has video-level labels only."


def _format_descriptions(training_times: bool) -> dict[str, bytes]:
    """Return the files that do not depend on the downloads."""
    texts = {
        _NOTICE_FILE: f"{TERMS}\n{_describe_supervision(training_times)}\n",
        "classes.txt": "\n".join(CLASSES) + "\n",
    }
    return {name: text.encode() for name, text in texts.items()}


def _is_complete(root: Path) -> bool:
    names = [_NOTICE_FILE, "classes.txt", "eval_audio.csv", f"{_AUDIO_DIR}/{GRID_FILENAME}"]
    if not all((root / name).exists() for name in [*names, *(f"{split}.csv" for split in SPLITS)]):
        return False
    dataset = open_dataset("custom", root)
    video_names = {name for split in SPLITS for name in dataset.videos(split).names}
    return video_names <= set(FeatureRoot(root).list_file_stems())


def _read_shards(path: Path) -> list[bytes]:
    with archives.open_archive(path, FEATURE_ARCHIVE) as members:
        contents = {member.name: member.read_bytes() for member in members if _is_shard(member)}
    shards = [contents[name] for name in sorted(contents)]
    if hashlib.sha256(b"".join(shards)).hexdigest() != SHARDS_SHA256:
        raise AVVPError(
            f"The files {_SHARD_PATTERN} in {path} fail their SHA-256 checksum. "
            f"{archives.format_redownload_hint(FEATURE_ARCHIVE)}"
        )
    return shards


def _is_shard(member: archives.Member) -> bool:
    return member.is_regular and member.path.match(_SHARD_PATTERN)


def _format_features(clips: Sequence[Clip]) -> dict[str, bytes]:
    files = {}
    for clip in clips:
        np.save(buffer := io.BytesIO(), clip.features)
        files[f"{_AUDIO_DIR}/{clip.name}.npy"] = buffer.getvalue()
    return files


def _iter_event_rows(clip: Clip) -> Iterator[tuple[str, str, str, str]]:
    """Yield a row for each run of positive segments, with its times in seconds."""
    for class_name, is_positive in zip(CLASSES, clip.labels.T):
        times = np.flatnonzero(np.diff(is_positive, prepend=False, append=False)) * SEGMENT_SECONDS
        for onset, offset in times.reshape(-1, 2):
            yield clip.name, f"{onset:g}", f"{offset:g}", class_name


def _format_tables(clips: Sequence[Clip], training_times: bool) -> dict[str, bytes]:
    texts = {}
    for split in SPLITS:
        rows = [
            (clip.name, ",".join(compress(CLASSES, clip.labels.any(0))))
            for clip in clips
            if clip.split == split
        ]
        texts[f"{split}.csv"] = format_tsv(["filename", "event_labels"], rows)
    timed_clips = [clip for clip in clips if training_times or clip.split != "train"]
    event_rows = [row for clip in timed_clips for row in _iter_event_rows(clip)]
    texts["eval_audio.csv"] = format_tsv(EVENT_COLUMNS, event_rows)
    return {name: text.encode() for name, text in texts.items()}


def _reject_conflicts(root: Path, files: Mapping[str, bytes]) -> None:
    paths = {root / name: content for name, content in files.items()}
    conflicts = [path for path, content in paths.items() if path.exists() and path.read_bytes() != content]
    if read_stream_grid(root / _AUDIO_DIR) not in (None, _GRID):
        conflicts.append(root / _AUDIO_DIR / GRID_FILENAME)
    if conflicts:
        raise AVVPError(
            "These files differ from AudioSet-20's and were not replaced: "
            f"{format_truncated_list(conflicts)}. Choose another --data-root. Other data needs a separate "
            "root, and so does AudioSet-20 with and without --training-times."
        )


def _write_files(root: Path, files: Mapping[str, bytes]) -> None:
    """Write the time grid and then the missing `files` in order, unless an existing file differs."""
    _reject_conflicts(root, files)
    for directory in (root, root / _AUDIO_DIR):
        remove_partial_files(directory)
    write_stream_grid(root / _AUDIO_DIR, _GRID)
    missing_names = [name for name in files if not (root / name).exists()]
    with show_progress("Writing AudioSet-20", len(missing_names)) as advance:
        for name in missing_names:
            with atomic_write(root / name) as file:
                file.write(files[name])
            advance(1)
