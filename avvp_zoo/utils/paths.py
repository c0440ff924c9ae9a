"""File names, relative links and the cache directory."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_cache_path

PathLike = str | os.PathLike[str]


def get_cache_dir(kind: str) -> Path:
    directory = Path(os.environ.get("AVVP_CACHE") or user_cache_path("avvp_zoo")) / kind
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def make_relative_url(target: Path, directory: Path) -> str:
    """Return a link from a file in `directory`, which stays valid when both are moved together."""
    return quote(Path(os.path.relpath(target.resolve(), directory.resolve())).as_posix())


def normalize_file_name(name: str) -> str:
    """Return a name as it is compared by file systems that ignore case and accent encoding."""
    return unicodedata.normalize("NFC", name).casefold()


def iter_numbered_names(name: str, separator: str = "-") -> Iterator[str]:
    """Yield `NAME`, `NAME-2`, `NAME-3` and so on."""
    return (name if number == 1 else f"{name}{separator}{number}" for number in count(1))


def find_unused_path(directory: Path, stem: str, suffix: str = "") -> Path:
    """Return the first of `STEM-1`, `STEM-2` and so on that the directory does not contain."""
    paths = (directory / f"{stem}-{number}{suffix}" for number in count(1))
    return next(path for path in paths if not path.exists())


def get_stat_signature(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
