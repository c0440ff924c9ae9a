"""Atomic file writes, and cleaning up after failed ones."""

import errno
import glob
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.paths import PathLike


def to_json_compatible(value: Any) -> Any:
    """Return `value` after a round trip through JSON."""
    return json.loads(json.dumps(value, default=str))


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is completely written."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name[:60]}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise AVVPError(
            f"Cannot write {path}: {error.strerror or error}. "
            f"{'Free some space or choose' if is_disk_full else 'Choose'} another directory; "
            "any previous version of the file is unchanged."
        ) from error
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, name: str = "") -> None:
    """Delete the partial files of a killed writer. The caller must be the only writer of those files."""
    for path in directory.glob(f".{glob.escape(name)}*.partial"):
        path.unlink(missing_ok=True)


def list_missing_directories(directory: Path) -> list[Path]:
    """Return the directories that creating `directory` would add, the innermost first."""
    return [path for path in (directory, *directory.parents) if not path.exists()]


def remove_unused_directories(directories: Sequence[Path]) -> None:
    """Undo the creation of `directories`, if the first contains only the lock file that the caller holds."""
    with suppress(OSError):  # A parent has other content, or Windows cannot delete the open lock file.
        if directories and len(entries := list(directories[0].iterdir())) == 1:
            entries[0].unlink()
            for directory in directories:
                directory.rmdir()


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: PathLike, data: object) -> None:
    write_text(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")
