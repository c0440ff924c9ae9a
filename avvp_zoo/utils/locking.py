"""The lock that a command holds on its output directory, from choosing file names to the last write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger


class DirectoryLockedError(AVVPError):
    """Another process holds the lock, and the caller passed `blocking=False`."""


def _try_acquire(lock: FileLock, directory: Path, timeout: float) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=timeout)
        except FileNotFoundError:  # A holder that fails removes the directory, if it created it.
            if directory.exists():
                raise
    except Timeout:
        pass
    except OSError as error:
        raise AVVPError(
            f"Cannot write to {directory}: {error.strerror}. Choose a writable directory."
        ) from error
    return lock.is_locked


@contextmanager
def lock_directory(directory: Path, scope: str = "", *, blocking: bool = True) -> Iterator[None]:
    """Create `directory` and hold an exclusive, non-reentrant lock on it. A killed process releases it.

    Args:
        scope: Names the subset of files to lock. Different scopes of one directory do not block each other.
        blocking: Whether to wait for another holder, or to raise `DirectoryLockedError`.
    """
    lock = FileLock(directory / (f".{scope}.lock" if scope else ".lock"), thread_local=False)
    # The timeout keeps a short wait out of the log.
    if not _try_acquire(lock, directory, timeout=1 if blocking else 0):
        if not blocking:
            raise DirectoryLockedError(
                f"Another process is writing to {directory}. Wait for it, or choose another directory."
            )
        logger.info(f"Waiting for another process that is writing to {directory}.")
        while not _try_acquire(lock, directory, timeout=-1):
            pass
    try:
        yield
    finally:
        lock.release()
