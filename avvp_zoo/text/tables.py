"""Files of text embeddings: a prompt table has one row per prompt, and a class table one per class."""

import zipfile
from pathlib import Path

import numpy as np

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.writing import atomic_write


def read_prompt_table(path: Path) -> dict[str, np.ndarray]:
    """Return a table's embeddings by prompt, or an empty dict if `path` does not exist."""
    if not path.exists():
        return {}
    try:
        with np.load(path, allow_pickle=False) as table:
            prompts = table["prompts"].tolist()
            embeddings = table["embeddings"].astype(np.float32)
        if embeddings.ndim != 2 or len(prompts) != len(embeddings) or not np.isfinite(embeddings).all():
            raise ValueError("it needs one finite row of embeddings for each prompt")
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise AVVPError(f"Cannot read the prompt table {path}: {error}. Replace or delete it.") from error
    return dict(zip(prompts, embeddings))


def write_prompt_table(path: Path, table: dict[str, np.ndarray]) -> None:
    with atomic_write(path) as file:
        np.savez(file, prompts=list(table), embeddings=np.stack(list(table.values())))


def read_class_table(path: Path, class_count: int, width: int | None = None) -> np.ndarray:
    """Return (C + 1, E) from an array, or from torch's dict of vectors. The last row, "no event", is zero."""
    from avvp_zoo.utils.safe_loading import load_tensors  # It imports torch, which scoring must not.

    if not path.is_file():
        raise AVVPError(
            f"{path} is missing. Download it with `avvp prepare DATASET --config CONFIG`, or point "
            "--data-root at a directory that contains it."
        )
    try:
        if path.suffix == ".npy":
            table = np.load(path).astype(np.float32)
        else:
            table = np.asarray([np.ravel(row) for row in load_tensors(path, True).values()], np.float32)
    except (ValueError, EOFError) as error:
        raise AVVPError(f"{path} is not a table of numbers. Download it again.") from error
    if table.ndim != 2 or len(table) != class_count or width not in (None, table.shape[1]):
        raise AVVPError(
            f"{path} has the shape {table.shape}, but needs one row for each class: ({class_count}, "
            f"{width or 'any width'}). Replace it."
        )
    return np.concatenate([table, np.zeros_like(table[:1])])
