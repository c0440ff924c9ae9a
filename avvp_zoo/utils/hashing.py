"""Checksums of values, arrays and files."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from avvp_zoo.utils.paths import get_stat_signature

_SAMPLE_BYTES = 1 << 16


def hash_values(*values: object) -> str:
    """Return a short, stable hash of JSON-compatible values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1 << 17)
def _hash_file_version(resolved_path: Path, stat_signature: tuple[int, ...]) -> str:
    return compute_file_sha256(resolved_path)


def compute_media_sha256(path: Path) -> str:
    """Return a media file's SHA-256. It is cached until the file's stat signature changes."""
    return _hash_file_version(path.resolve(), tuple(get_stat_signature(path)))


def compute_sampled_checksum(path: Path) -> str:
    """Return SIZE-CHECKSUM of a file's start, middle and end, a cheap identifier for a media file."""
    size = path.stat().st_size
    checksum = xxh3_64()
    with path.open("rb") as file:
        for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            checksum.update(file.read(_SAMPLE_BYTES))
    return f"{size}-{checksum.hexdigest()}"


def hash_arrays(*arrays: Any) -> str:
    checksum = xxh3_64()
    for array in arrays:
        checksum.update(array.tobytes())
    return checksum.hexdigest()


def hash_path_contents(path: Path, excluded_names: Collection[str] = ()) -> str:
    """Return a quick checksum of a file, or of the names and contents of the visible files in a directory."""
    checksum = xxh3_64()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(path).as_posix()
        if file == path or (file.is_file() and name not in excluded_names and not file.name.startswith(".")):
            with file.open("rb") as content:
                checksum.update(os.fsencode(name) + hashlib.file_digest(content, xxh3_64).digest())  # type: ignore[arg-type]
    return checksum.hexdigest()


def replace_paths_with_checksums(value: Any) -> Any:
    """Return a config value with the path of a file, or of a model's directory, replaced by its checksum."""
    if isinstance(value, Mapping):
        return {key: replace_paths_with_checksums(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_paths_with_checksums(item) for item in value]
    # Unlike Path's, these functions accept any string, such as a long prompt.
    if isinstance(value, str) and (os.path.isfile(value) or os.path.isfile(f"{value}/config.json")):  # noqa: PTH113
        return hash_path_contents(Path(value))
    return value
