"""Resumable, verified downloads of complete files.

gdown transfers the bytes from every host, since `hf_hub_download` discards a partial file when it fails.
"""

import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import gdown
from tenacity import retry, stop_after_attempt, wait_random_exponential

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import show_progress
from avvp_zoo.utils.hashing import compute_file_sha256

TIMEOUT_SECONDS = 60
RETRY_COUNT = 3
# A long transfer meets more dropped connections, while a dead network should be reported soon.
_BYTES_PER_EXTRA_RETRY = 500_000_000
_RANGE_ERROR = "did not honor the requested byte range"  # gdown has no exception class for it.
WEB_PAGE_ERROR = "a web page instead of the file, which hosts send when a download quota is exceeded"

retry_with_backoff = retry(
    stop=stop_after_attempt(1 + RETRY_COUNT), wait=wait_random_exponential(2, max=30), reraise=True
)


class TransferError(AVVPError):
    """The cause of a failed download, as a clause. The caller adds the file name and the fix."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int | None = None
    sha256: str | None = None
    cookies_file: str | None = None
    may_ignore_ranges: bool = False  # If so, the download restarts when the host ignores a range request.


@contextmanager
def wrap_network_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The clients' HTTP libraries have no common base class.
        raise TransferError(textwrap.shorten(str(error), 400).rstrip(".") or repr(error)) from error


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html"))


def _find_partial_downloads(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name}*.gdown.part"))


def remove_partial_downloads(path: Path) -> None:
    for partial_path in _find_partial_downloads(path):
        partial_path.unlink()


def count_received_bytes(path: Path) -> int:
    """Return the size of the interrupted download of `path`, or 0 if there is none."""
    return sum(partial_path.stat().st_size for partial_path in _find_partial_downloads(path))


def fetch_file_size(remote: RemoteFile) -> int | None:
    """Return the size in bytes. Google Drive sends it only with the body, so start a download and abort."""

    class SizeReceivedError(Exception):
        pass

    size = None

    def abort_download(received_bytes: int, total_bytes: int | None) -> None:
        nonlocal size
        size = total_bytes
        raise SizeReceivedError

    with tempfile.TemporaryDirectory() as temporary_dir, wrap_network_errors(), suppress(SizeReceivedError):
        _run_gdown(remote, Path(temporary_dir, "probe"), abort_download, RETRY_COUNT)
    return size


def download_file(remote: RemoteFile, path: Path) -> None:
    """Download `remote` to `path`, resuming an interrupted download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if remote.size and count_received_bytes(path) >= remote.size:
        remove_partial_downloads(path)  # Hosts reject a range that starts at EOF, so it could never resume.
    size = remote.size or 0
    reported_bytes = count_received_bytes(path)
    with show_progress(f"Downloading {path.name}", size - reported_bytes) as advance, wrap_network_errors():

        def report_progress(received_bytes: int, total_bytes: int | None) -> None:
            nonlocal reported_bytes
            advance(received_bytes - reported_bytes if size else 0)
            reported_bytes = received_bytes

        retry_count = RETRY_COUNT + size // _BYTES_PER_EXTRA_RETRY
        try:
            _run_gdown(remote, path, report_progress, retry_count)
        except gdown.DownloadError as error:
            if not (remote.may_ignore_ranges and _RANGE_ERROR in str(error)):
                raise
            remove_partial_downloads(path)
            _run_gdown(remote, path, report_progress, retry_count)
    if is_web_page(path):
        path.unlink()
        raise TransferError(f"the host sent {WEB_PAGE_ERROR}")
    if remote.sha256 and (actual_sha256 := compute_file_sha256(path)) != remote.sha256:
        path.unlink()
        raise TransferError(
            f"the download has the SHA-256 checksum {actual_sha256}, expected {remote.sha256}"
        )


def _run_gdown(
    remote: RemoteFile, path: Path, on_progress: Callable[[int, int | None], None], retry_count: int
) -> None:
    gdown.download(
        remote.url,
        str(path),
        quiet=True,
        use_cookies=remote.cookies_file is not None,
        cookies_file=remote.cookies_file,
        resume=True,
        progress=on_progress,
        timeout=TIMEOUT_SECONDS,
        retries=retry_count,
    )
