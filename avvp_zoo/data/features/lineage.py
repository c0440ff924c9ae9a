"""Serialising a lineage to arrays, and to the file beside pseudo labels or a table of noise ratios."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from avvp_zoo.data.features.identity import Identities
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import Lineage
from avvp_zoo.utils.reading import check_format_version
from avvp_zoo.utils.writing import atomic_write

FORMAT_VERSION = 2  # Version 1 never has `modality_labels`.
_SPLITS = ("train", "val")
_CHOICES = ("epoch", "thresholds")


def to_arrays(lineage: Lineage) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {"timed": np.array(sorted(lineage.timed), np.int64)}
    arrays["validation_chose"] = np.isin(_CHOICES, list(lineage.validation_chose))
    if lineage.modality_labels:  # Otherwise it is omitted, which keeps the checksums of older lineages.
        arrays["modality_labels"] = np.array(True)
    if lineage.changed_code:
        arrays["changed_code"] = np.array(True)
    for split, videos in lineage.seen.items():
        arrays |= {f"{split}_names": videos.names, f"{split}_sketches": videos.sketches}
    return arrays


def from_arrays(arrays: Mapping[str, Any]) -> Lineage:
    splits = [split for split in _SPLITS if f"{split}_names" in arrays]
    videos_by_split = {
        split: Identities(arrays[f"{split}_names"], arrays[f"{split}_sketches"]) for split in splits
    }
    choices = frozenset(
        choice for choice, is_chosen in zip(_CHOICES, arrays["validation_chose"]) if is_chosen
    )
    return Lineage(
        videos_by_split,
        frozenset(arrays["timed"].tolist()),
        choices,
        "modality_labels" in arrays,
        "changed_code" in arrays,
    )


def _get_lineage_path(target: Path) -> Path:
    return target / "lineage.npz" if target.is_dir() else target.with_suffix(".lineage.npz")


def write_lineage(target: Path, lineage: Lineage) -> None:
    """Store the lineage of `target`, which is a directory of pseudo labels or a file."""
    with atomic_write(_get_lineage_path(target)) as file:
        np.savez_compressed(file, format_version=FORMAT_VERSION, **to_arrays(lineage))  # type: ignore[arg-type]


def read_lineage(target: Path) -> Lineage:
    """Return the lineage of `target`. It is empty for labels or a file that another tool wrote."""
    path = _get_lineage_path(target)
    if not path.exists():
        return Lineage()
    try:
        with np.load(path) as arrays:
            check_format_version(path, int(arrays["format_version"]), FORMAT_VERSION)
            return from_arrays(arrays)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise AVVPError(
            f"{path}, which records the videos that {target} was learned from, is damaged ({error}). Make "
            f"{target} again."
        ) from error
