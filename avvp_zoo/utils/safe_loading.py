"""Reading torch files without running code."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.legacy_checkpoints import is_legacy_checkpoint, load_legacy_checkpoint


def _list_numpy_globals() -> list[Any]:
    """Return the globals that a pickled numeric array or scalar names, under NumPy 1 and 2."""
    constructors: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    aliases = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in constructors for core in ("core", "_core")
    ]
    return [*aliases, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd")]


def load_torch_file(path: Path, allow_numpy: bool = False) -> Any:
    """Return the stored object. Raise `pickle.UnpicklingError` unless it is only tensors and plain data."""
    allowed = _list_numpy_globals() if allow_numpy else []
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
        if is_legacy_checkpoint(path):
            return load_legacy_checkpoint(path)
        return torch.load(path, map_location="cpu", weights_only=True)


def load_tensors(path: Path, allow_numpy: bool = False) -> dict[str, Any]:
    if not path.is_file():
        raise AVVPError(f"{path} is not a file. Give the path of a checkpoint, such as best.pth.")
    try:
        stored = load_torch_file(path, allow_numpy)
    except pickle.UnpicklingError as error:
        raise AVVPError(
            f"{path} is rejected: it holds more than tensors and plain data, so loading it could run code. "
            "Use a checkpoint from `avvp train`, or from `avvp convert` for the authors' files."
        ) from error
    except (MemoryError, SystemError, PermissionError):  # Not caused by the file's content.
        raise
    except Exception as error:  # A corrupt archive raises many exception types.
        raise AVVPError(f"{path} is truncated or is not a checkpoint. Copy or download it again.") from error
    if not isinstance(stored, dict):
        raise AVVPError(f"{path} holds a {type(stored).__name__}, not a checkpoint. Check the path.")
    return stored
