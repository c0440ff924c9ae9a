"""Downloading and installing the files that a data root lacks."""

from collections.abc import Collection, Sequence
from pathlib import Path

from avvp_zoo.data.downloads import archives, planning, transfer
from avvp_zoo.data.downloads.catalogue import RELEASES, Annotation, Archive
from avvp_zoo.data.downloads.cookies import copy_google_cookies
from avvp_zoo.data.downloads.hosts import DriveSession
from avvp_zoo.data.downloads.inventory import Inventory, list_file_names
from avvp_zoo.data.downloads.planning import DOWNLOAD_DIR, DownloadTask
from avvp_zoo.data.downloads.remote_zip import open_remote_zip
from avvp_zoo.data.downloads.selection import select_files
from avvp_zoo.data.downloads.tasks import (
    ErrorCollector,
    announce_tasks,
    check_directories,
    fetch_task_file,
    lock_data_root,
)
from avvp_zoo.data.features.feature_stack import FeatureStack
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import atomic_write


def prepare_dataset(
    dataset_name: str,
    data_root: PathLike | None = None,
    *,
    features: Sequence[str] | None = None,
    configs: Sequence[PathLike] = (),
    source_dir: PathLike | None = None,
    cookies_file: PathLike | None = None,
    annotations_only: bool = False,
    confirm: bool = False,
) -> Path:
    """Complete the data root of `llp`, `unav100`, `lfav` or `ave`, and return it.

    Args:
        features: The feature sets. The default is those that `configs` read, or else all but `uwav`.
        source_dir: A directory of manually downloaded files. With it, the network is not used.
        cookies_file: Browser cookies in the Netscape format, to send to Google Drive.
        confirm: Whether to prompt for confirmation, if stdin is a terminal.
    """
    if dataset_name not in RELEASES:
        raise AVVPError(f"There is no download for {dataset_name!r}. {suggest_name(dataset_name, RELEASES)}")
    root, files = select_files(dataset_name, data_root, features, configs)
    files = {} if annotations_only else files
    source_dir = None if source_dir is None else Path(source_dir).expanduser()
    check_directories(root, source_dir)

    inventory = Inventory(dataset_name, root)
    errors = ErrorCollector()
    attempted_files = set[Annotation | Archive]()
    with copy_google_cookies(cookies_file) as cookies_copy:
        session = DriveSession(cookies_copy)
        # Existing features can be checked against the video IDs only once the annotations are installed.
        for _ in range(1 if inventory.has_annotations else 2):
            tasks = []
            for task in planning.list_tasks(inventory, files, source_dir):
                if task.file not in attempted_files:
                    attempted_files.add(task.file)
                    with errors.collect_errors(task):
                        located_task = planning.locate_file(task, source_dir, session)
                        tasks.append(planning.plan_installation(located_task, inventory, files))
            if tasks:
                announce_tasks(tasks, RELEASES[dataset_name].terms, root, confirm)
                _run_tasks(tasks, inventory, errors)
    errors.messages += list_manual_downloads(dataset_name, root, files)
    errors.raise_errors(dataset_name, root)
    if not annotations_only:
        _check_hdf5_rows(select_files(dataset_name, root, features, configs).files.values())
    return root


def _check_hdf5_rows(streams: Collection[object]) -> None:
    """Raise unless each HDF5 file has one row for every annotated video."""
    for stream in streams:
        if isinstance(stream, FeatureStack):
            for file_name in stream.stems_by_file:
                stream.check_row_count(file_name)


def list_manual_downloads(dataset_name: str, root: Path, patterns: Collection[str]) -> list[str]:
    """Return a message for each incomplete directory that `avvp prepare` cannot download."""
    inventory = Inventory(dataset_name, root)
    return [
        f"{root / pattern}: download by hand from {page_url}, with one file for each video"
        for pattern, page_url in RELEASES[dataset_name].manual_downloads.items()
        if pattern in patterns and not inventory.is_complete(pattern)
    ]


def _run_tasks(tasks: list[DownloadTask], inventory: Inventory, errors: ErrorCollector) -> None:
    with lock_data_root(inventory.root):
        for task in tasks:
            with errors.collect_errors(task):
                _run_task(task, inventory)
                transfer.remove_partial_downloads(inventory.root / DOWNLOAD_DIR / task.file.name)


def _run_task(task: DownloadTask, inventory: Inventory) -> None:
    """Download, verify and install one file."""
    file, root = task.file, inventory.root
    if isinstance(file, Archive) and task.remote and task.range_bytes is not None:
        with open_remote_zip(task.remote) as zip_file:
            members = archives.list_zip_members(zip_file)
            extraction = archives.plan_extraction(members, file, task.patterns, root, file.name)
            zip_file.plan_ranges(member.name for member in extraction.pending_members.values())
            _unpack_members(extraction, inventory)
        return

    fetch_task_file(task)
    if isinstance(file, Annotation):
        with atomic_write(root / file.path) as target:
            target.write(task.path.read_bytes())
    elif file.needs_unpacking:
        with archives.open_archive(task.path, file) as members:
            extraction = archives.plan_extraction(members, file, task.patterns, root, str(task.path))
            _unpack_members(extraction, inventory)
    else:
        archives.install_hdf5(task.path, file, root, task.keep_file)
    if not task.keep_file:
        task.path.unlink(missing_ok=True)
    elif task.path.parent == root / DOWNLOAD_DIR:
        logger.info(
            f"{task.path} was kept, because it also contains another feature set. Delete it if you will not "
            "need that."
        )


def _unpack_members(extraction: archives.Extraction, inventory: Inventory) -> None:
    extraction.write_files()
    if not inventory.has_annotations:  # Their download failed, so the next run checks the video IDs.
        return
    unavailable_files = {}
    for pattern in (pattern for pattern in extraction.file_names if "*" in pattern):
        required_files = inventory.list_required_files(pattern)
        unavailable_files[pattern] = sorted(required_files - extraction.file_names[pattern])
        missing_files = sorted(required_files - list_file_names(inventory.root, pattern))
        video_count = len(required_files)
        logger.info(f"Unpacked {pattern}: {video_count - len(missing_files):,} of {video_count:,} videos.")
        if missing_files:
            logger.warning(
                f"{extraction.source} lacks {format_truncated_list(missing_files)}. To train without these "
                "videos, add --skip-missing."
            )
    inventory.record_unavailable_files(unavailable_files)
