"""Reserving video names in a feature set, so that concurrent commands extract in parallel without collisions.

A claim lists the names that a running command will write. It is valid while that command holds the claim's
lock, so a killed command reserves nothing. Every function here requires the lock of `directory` itself.
"""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

from avvp_zoo.utils.locking import DirectoryLockedError, lock_directory
from avvp_zoo.utils.reading import read_json
from avvp_zoo.utils.writing import write_text


def write_claim(directory: Path, paths_by_name: Mapping[str, Path], lifetime: ExitStack) -> None:
    """Reserve the names until `lifetime` is closed."""
    scope = f"claim-{uuid4().hex}"
    lifetime.enter_context(lock_directory(directory, scope))
    # The default ASCII escapes also encode a path that is not UTF-8.
    write_text(directory / f".{scope}.json", json.dumps(paths_by_name, default=str))


def delete_expired_claims(directory: Path) -> list[Path]:
    """Delete the claims whose lock is free, and return the files of the others."""
    claim_paths = []
    for lock_path in sorted(directory.glob(".claim-*.lock")):
        claim_path = lock_path.with_suffix(".json")
        try:
            with lock_directory(directory, lock_path.stem.removeprefix("."), blocking=False):
                claim_path.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)
        except DirectoryLockedError:
            claim_paths.append(claim_path)
    return [path for path in claim_paths if path.exists()]


def read_claims(directory: Path) -> dict[str, Path]:
    """Return the media file for which each name is reserved."""
    return {
        name: Path(path)
        for claim_path in delete_expired_claims(directory)
        for name, path in read_json(claim_path).items()
    }
