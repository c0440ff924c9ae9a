"""Changing many files of a stream as one step, which a later command completes if it is interrupted."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.reading import read_json
from avvp_zoo.utils.writing import write_text

_STAGING_DIRNAME = ".import"  # inside the stream's directory, which may be a link to another file system
_JOURNAL_FILENAME = "journal.json"
_SYNC_THREAD_COUNT = 32  # A file system merges concurrent flushes, and each takes milliseconds.


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


class Transaction:
    """Collects changes, and applies none before `commit`. The caller holds the lock of `features/`.

    All paths are relative to `stream_dir`.
    """

    def __init__(self, stream_dir: Path) -> None:
        self.stream_dir = stream_dir
        self.staging_dir = stream_dir / _STAGING_DIRNAME
        self._moves: list[tuple[str, str]] = []
        self._deletions: list[str] = []
        self.staging_dir.mkdir(parents=True)

    def write(self, path: str, data: bytes) -> None:
        staged_path = f"{_STAGING_DIRNAME}/{len(self._moves)}"
        (self.stream_dir / staged_path).write_bytes(data)
        self._moves.append((staged_path, path))

    def move_staged_file(self, filename: str) -> None:
        """Move a file that the caller has written in `staging_dir` to `stream_dir`."""
        self._moves.append((f"{_STAGING_DIRNAME}/{filename}", filename))

    def delete(self, path: str) -> None:
        self._deletions.append(path)

    def commit(self) -> None:
        with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
            list(executor.map(_sync_file, self.staging_dir.iterdir()))
        # The default ASCII escapes also encode a path that is not UTF-8.
        journal = json.dumps({"moves": self._moves, "deletions": self._deletions})
        write_text(self.staging_dir / _JOURNAL_FILENAME, journal)
        recover_transaction(self.stream_dir)


def _has_unfinished_commit(stream_dir: Path) -> bool:
    return (stream_dir / _STAGING_DIRNAME / _JOURNAL_FILENAME).exists()


def check_import_finished(stream_dir: Path) -> None:
    """Raise if the stream mixes files from before and after an import."""
    if _has_unfinished_commit(stream_dir):
        raise AVVPError(
            f"`avvp import-features` has changed only some of the files in {stream_dir}. Wait for that "
            "command or, if it was interrupted, run it again."
        )


def discard_uncommitted_files(stream_dir: Path) -> None:
    if (stream_dir / _STAGING_DIRNAME).exists() and not _has_unfinished_commit(stream_dir):
        shutil.rmtree(stream_dir / _STAGING_DIRNAME)


def recover_transaction(stream_dir: Path) -> None:
    """Apply the rest of a committed transaction, or discard an uncommitted one."""
    if _has_unfinished_commit(stream_dir):
        journal_path = stream_dir / _STAGING_DIRNAME / _JOURNAL_FILENAME
        journal = read_json(journal_path)
        for source, destination in journal["moves"]:
            if (stream_dir / source).exists():
                (stream_dir / destination).parent.mkdir(parents=True, exist_ok=True)
                (stream_dir / source).replace(stream_dir / destination)
        for path in journal["deletions"]:
            (stream_dir / path).unlink(missing_ok=True)
        journal_path.unlink()
    discard_uncommitted_files(stream_dir)
