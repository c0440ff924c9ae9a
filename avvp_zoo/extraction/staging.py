"""Replacing a feature set's files after an extractor's code has changed.

The new features collect in a staging root, a hidden data root inside `features/`. The old ones are deleted
only once all have a replacement, and the two never mix. The functions that write require the directory lock.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    get_extractor_config_path,
    read_extractor_code_hash,
    read_extractor_config,
)
from avvp_zoo.utils.hashing import hash_values

_STAGING_PREFIX = ".staging-"


def get_staging_root(root: Path, extractor_config: ExtractorConfig | None, code_hash: str | None) -> Path:
    return root / "features" / f"{_STAGING_PREFIX}{hash_values(extractor_config, code_hash)}"


def commit_staging_root(root: Path, staging_root: Path, outdated_paths: Iterable[Path]) -> None:
    """Replace `outdated_paths` with the staged files. An interruption leaves gaps, but no mixture."""
    for path in outdated_paths:
        path.unlink(missing_ok=True)
    get_extractor_config_path(staging_root).replace(get_extractor_config_path(root))
    finish_commit(root)


def finish_commit(root: Path) -> None:
    """Move the files of the staging root whose extractor config has been moved to `root`, if there is one."""
    staging_root = get_staging_root(root, read_extractor_config(root)[0], read_extractor_code_hash(root))
    if not staging_root.is_dir() or get_extractor_config_path(staging_root).exists():
        return
    for staged_path in [*staging_root.rglob("*.npy"), *staging_root.rglob("*.json")]:
        if staged_path.is_file():
            path = root / staged_path.relative_to(staging_root)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged_path, path)
    shutil.rmtree(staging_root)


def delete_abandoned_staging_roots(root: Path, active_root: Path) -> None:
    """Delete what other versions of the code have staged. No other command may be extracting into `root`."""
    for staging_root in (root / "features").glob(f"{_STAGING_PREFIX}*"):
        if staging_root != active_root:
            shutil.rmtree(staging_root)
