"""The steps around every download: checking directories, confirming, locking, and reporting failures."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.prompt import Confirm

from avvp_zoo.data.downloads import planning, transfer
from avvp_zoo.data.downloads.catalogue import Annotation, Archive
from avvp_zoo.data.downloads.hosts import DriveDirectory, DriveFile
from avvp_zoo.data.downloads.planning import DOWNLOAD_DIR, DownloadTask
from avvp_zoo.data.downloads.space import require_space
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import compute_file_sha256
from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory


def check_directories(root: Path, source_dir: Path | None) -> None:
    if root.exists() and not root.is_dir():
        raise AVVPError(f"The data root {root} is a file. Point --data-root at a directory.")
    if source_dir and not source_dir.is_dir():
        raise AVVPError(
            f"{source_dir} is not a directory. Point --from at the directory with your downloads."
        )


class ErrorCollector:
    """Collects the errors of all tasks, so that one failed file does not block the others."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.failed_downloads: list[Annotation | Archive] = []

    @contextmanager
    def collect_errors(self, task: DownloadTask) -> Iterator[None]:
        try:
            yield
        except transfer.TransferError as error:
            self.messages.append(f"Cannot get {task.file.name}: {error}.")
            self.failed_downloads.append(task.file)
        except AVVPError as error:
            self.messages.append(str(error))

    def raise_errors(self, dataset_name: str, root: Path) -> None:
        lines = list(self.messages)
        names_by_url: dict[str, list[str]] = {}
        for file in self.failed_downloads:
            names_by_url.setdefault(file.host.page_url, []).append(file.name)
        if names_by_url:
            quoted_root = shlex.quote(str(root))
            lines += [
                "Nothing that was downloaded is lost. To resume, run the command again later (without "
                "--from). Or download these files by hand into one directory DIR:",
                *(f"  {', '.join(names)} from {page_url}" for page_url, names in names_by_url.items()),
                f"and add `--from DIR` to `avvp prepare {dataset_name} --data-root {quoted_root}`.",
            ]
        if any(isinstance(file.host, DriveFile | DriveDirectory) for file in self.failed_downloads):
            lines.append(
                "If Google Drive's quota is exceeded, you can also add `--cookies FILE` with the cookies of "
                "a signed-in browser (see docs/reference/downloads.md)."
            )
        if lines:
            raise AVVPError("\n".join(lines))


def announce_tasks(tasks: list[DownloadTask], terms: str, root: Path, confirm: bool) -> None:
    """Log the terms and the sizes, check the free space, and prompt for confirmation."""
    logger.info(f"{terms}\nTo be added to {root}:")
    for task in tasks:
        size = "size unknown" if task.size is None else decimal(task.size)
        if task.range_bytes is not None:
            size = f"{decimal(task.range_bytes)} of {size}"
        logger.info(
            f"  {task.file.name:31} {size:>20}  {task.file.host.page_url if task.remote else task.path}"
        )
    peak_bytes = planning.compute_peak_disk_usage(tasks)
    download_bytes = sum(task.download_bytes for task in tasks)
    logger.info(f"{decimal(download_bytes)} to download. Peak disk usage: {decimal(peak_bytes)}.")
    require_space(root, peak_bytes, "This dataset")
    if confirm and sys.stdin and sys.stdin.isatty() and not _ask_confirmation():
        raise AVVPError("Stopped at your request. None of these files was downloaded.")


def _ask_confirmation() -> bool:
    try:
        return Confirm.ask("Continue?", console=Console(stderr=True), default=True)
    except EOFError:
        return False


@contextmanager
def lock_data_root(root: Path) -> Iterator[None]:
    """Lock `root` against another `avvp prepare`, and afterwards remove its download directory if empty."""
    try:
        with lock_directory(root, "prepare", blocking=False):
            yield
            with suppress(OSError):  # It remains while it contains an archive.
                (root / DOWNLOAD_DIR).rmdir()
    except DirectoryLockedError as error:
        raise AVVPError(f"Another `avvp prepare` is writing to {root}. Wait for it to finish.") from error


def fetch_task_file(task: DownloadTask) -> None:
    """Download the file to `task.path` unless it is on disk, and verify any pinned checksum."""
    file = task.file
    if task.remote:
        transfer.download_file(task.remote, task.path)
    elif file.sha256 and compute_file_sha256(task.path) != file.sha256:
        cause = transfer.WEB_PAGE_ERROR if transfer.is_web_page(task.path) else "not the published file"
        raise AVVPError(
            f"{task.path} fails its SHA-256 checksum: it is {cause}. Delete it, and download the raw "
            f"file from {file.host.page_url}."
        )
