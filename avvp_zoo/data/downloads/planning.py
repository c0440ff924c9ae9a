"""Deciding which files to download, whether to read them in ranges, and how much disk space that needs."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from avvp_zoo.data.downloads import archives, transfer
from avvp_zoo.data.downloads.catalogue import RELEASES, Annotation, Archive
from avvp_zoo.data.downloads.hosts import DriveSession
from avvp_zoo.data.downloads.inventory import Inventory, has_annotation, list_file_names
from avvp_zoo.data.downloads.remote_zip import open_remote_zip
from avvp_zoo.data.downloads.selection import FilesByPattern
from avvp_zoo.data.downloads.space import compute_disk_usage

DOWNLOAD_DIR = "downloads"
# Above either limit, one request for the complete archive is the better choice.
_MAX_RANGE_FRACTION = 0.8
_MAX_RANGE_COUNT = 500
_NPY_HEADER_BYTES = 128
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class DownloadTask:
    file: Annotation | Archive
    path: Path  # of the local file, or its download target
    patterns: tuple[str, ...] = ()  # to unpack from an archive
    remote: transfer.RemoteFile | None = None  # None if the file is on disk
    size: int | None = None
    range_bytes: int | None = None  # set if only the required members are downloaded
    installed_bytes: int = 0  # disk usage of the files that it adds to the data root
    keep_file: bool = False  # whether `path` remains afterwards

    @property
    def download_bytes(self) -> int:
        if self.range_bytes is not None:
            return self.range_bytes
        return max((self.size or 0) - transfer.count_received_bytes(self.path), 0) if self.remote else 0


def find_local_file(name: str, root: Path, source_dir: Path | None) -> Path:
    """Return the file of that name in `source_dir`, or else its download target under `root`."""
    # Two levels reach into a clone of the authors' repository, or a copy of their Drive directory.
    paths = chain(*(source_dir.glob("*/" * depth + name) for depth in range(3))) if source_dir else ()
    return next((path for path in paths if path.is_file()), root / DOWNLOAD_DIR / name)


def list_tasks(inventory: Inventory, files: FilesByPattern, source_dir: Path | None) -> list[DownloadTask]:
    """Return a task for each missing annotation file, and then for each archive with missing members."""
    release, root = RELEASES[inventory.dataset_name], inventory.root
    annotations = [*release.annotations, *(file for file in release.optional_files if file.path in files)]
    tasks = [
        DownloadTask(file, find_local_file(file.name, root, source_dir), keep_file=source_dir is not None)
        for file in annotations
        if not has_annotation(root, file)
    ]
    for archive in release.archives:
        path = find_local_file(archive.name, root, source_dir)
        # The user's copy may contain more videos than the archive that the receipt describes.
        use_receipt = not (source_dir and path.exists())
        required = [pattern for pattern in archive.patterns if pattern in files]
        if incomplete := [pattern for pattern in required if not inventory.is_complete(pattern, use_receipt)]:
            # An archive is kept while it holds another feature set that has not been unpacked.
            keep_file = source_dir is not None or not all(
                pattern in required or list_file_names(root, pattern) for pattern in archive.patterns
            )
            patterns = incomplete if inventory.has_annotations else required
            tasks.append(DownloadTask(archive, path, tuple(patterns), keep_file=keep_file))
    return tasks


def locate_file(task: DownloadTask, source_dir: Path | None, session: DriveSession) -> DownloadTask:
    """Fill in `size` and, for a file that is not on disk, `remote`."""
    if task.path.exists():
        return replace(task, size=task.path.stat().st_size)
    if source_dir:
        raise transfer.TransferError(f"it is not in {source_dir}")
    remote = task.file.host.resolve_file(task.file.name, session)
    size = task.file.size if isinstance(task.file, Annotation) else remote.size
    remote = replace(
        remote, sha256=task.file.sha256 or remote.sha256, size=size or transfer.fetch_file_size(remote)
    )
    return replace(task, size=remote.size, remote=remote)


def plan_installation(task: DownloadTask, inventory: Inventory, files: FilesByPattern) -> DownloadTask:
    """Fill in `installed_bytes`, which is exact for a zip archive that can be listed, and `range_bytes`."""
    archive, root = task.file, inventory.root
    if isinstance(archive, Annotation) or not archive.needs_unpacking:
        return replace(task, installed_bytes=compute_disk_usage([task.size or 0]))
    if task.remote is None and archives.is_zip_archive(task.path):
        with archives.open_archive(task.path, archive) as members:
            extraction = archives.plan_extraction(members, archive, task.patterns, root, str(task.path))
            return replace(task, installed_bytes=extraction.required_bytes)
    if task.remote and archive.name.endswith(".zip"):
        # The complete download is the fallback, and reports any error that persists.
        with suppress(transfer.TransferError), open_remote_zip(task.remote) as zip_file:
            members = archives.list_zip_members(zip_file)
            extraction = archives.plan_extraction(members, archive, task.patterns, root, archive.name)
            ranges = zip_file.plan_ranges(member.name for member in extraction.pending_members.values())
            range_bytes = sum(end - start for start, end in ranges.items())
            use_ranges = (
                archive.sha256 is None  # A pinned checksum can only be verified on the complete file.
                and range_bytes <= _MAX_RANGE_FRACTION * task.download_bytes
                and len(ranges) <= _MAX_RANGE_COUNT
            )
            return replace(
                task,
                installed_bytes=extraction.required_bytes,
                range_bytes=range_bytes if use_ranges else None,
            )
    return replace(task, installed_bytes=_estimate_unpacked_bytes(task, archive, inventory, files))


def _estimate_unpacked_bytes(
    task: DownloadTask, archive: Archive, inventory: Inventory, files: FilesByPattern
) -> int:
    """Return a lower bound for an archive that cannot be listed yet, from its size and the feature shapes."""
    video_count = RELEASES[inventory.dataset_name].video_count
    missing_counts = {
        pattern: max(video_count - len(list_file_names(inventory.root, pattern)), 0)
        for pattern in task.patterns
    }
    bytes_from_shapes = 0
    for pattern, missing_count in missing_counts.items():
        if (stream := files[pattern]) and stream.shape:
            file_size = _NPY_HEADER_BYTES + _FLOAT32_BYTES * math.prod(size or 0 for size in stream.shape)
            bytes_from_shapes += missing_count * compute_disk_usage([file_size])
    # A completely unpacked archive is no smaller than it was packed.
    min_missing_count = min(missing_counts.get(pattern, 0) for pattern in archive.patterns)
    return max(bytes_from_shapes, (task.size or 0) * min_missing_count // video_count)


def compute_peak_disk_usage(tasks: Iterable[DownloadTask]) -> int:
    """Return the maximum additional disk usage in bytes while `tasks` run one after another."""
    usage = peak_usage = 0
    for task in tasks:
        stores_file = task.range_bytes is None
        file_bytes = compute_disk_usage([task.size or 0])
        is_moved = isinstance(task.file, Archive) and not task.file.needs_unpacking and not task.keep_file
        if stores_file and task.remote:
            usage += compute_disk_usage([task.download_bytes])
        if not is_moved:
            usage += task.installed_bytes
        peak_usage = max(peak_usage, usage)
        if stores_file and not is_moved and not task.keep_file:
            usage -= file_bytes
    return peak_usage
