"""Disk space checks."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from avvp_zoo.errors import AVVPError

_BLOCK_BYTES = 4096


def compute_disk_usage(file_sizes: Iterable[int]) -> int:
    """Return the bytes that files occupy. Rounding to blocks adds 20% to LLP's files of 20 kB."""
    return sum(size + -size % _BLOCK_BYTES for size in file_sizes)


def require_space(root: Path, required_bytes: int, operation: str) -> None:
    root = root.resolve()
    free_bytes = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
    if free_bytes < required_bytes:
        raise AVVPError(
            f"{operation} needs at least {decimal(required_bytes)} in {root}, but {decimal(free_bytes)} is "
            "free. Free some space, or point --data-root at a larger disk."
        )
