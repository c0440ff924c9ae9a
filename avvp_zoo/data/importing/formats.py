"""Opening other tools' feature files without running code."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.features.array_file import BadFileError, map_array
from avvp_zoo.errors import AVVPError, summarize_error

HDF5_SUFFIXES = (".h5", ".hdf5")
TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".npy", ".npz", ".pkl", *TORCH_SUFFIXES, *HDF5_SUFFIXES)


class _PickledCall:
    """The arguments and state of a NumPy constructor, which is never called."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    """Builds only plain data, with a `_PickledCall` in place of each array and dtype."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it receives, so callables are disposable lambdas.
        if (module, name) == ("_codecs", "encode"):  # bytes, in protocol 2
            return lambda text, _: text.encode("latin1")
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return lambda *arguments: _PickledCall(*arguments)
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")


def _build_arrays(value: Any) -> Any:
    match value:
        case dict():
            return {key: _build_arrays(item) for key, item in value.items()}
        case _PickledCall(state=(_, shape, dtype, is_fortran, data)):
            order: Any = "F" if is_fortran else "C"
        case _PickledCall(arguments=(data, dtype, shape, order)):  # protocol 5
            pass
        case _:
            return value
    # `frombuffer` rejects the object dtype.
    return np.frombuffer(data, dtype.state[1] + dtype.arguments[0]).reshape(shape, order=order)


def _load_torch_arrays(path: Path) -> Any:
    import torch

    from avvp_zoo.utils.safe_loading import load_torch_file

    def convert_tensors(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_tensors(item) for key, item in value.items()}
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return value

    return convert_tensors(load_torch_file(path, allow_numpy=True))


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Raise `BadFileError` for any error that a file's content causes."""
    try:
        yield
    except (AVVPError, BadFileError, ImportError, MemoryError):
        raise
    except pickle.UnpicklingError:
        raise BadFileError(
            "is corrupt or holds more than arrays, so loading it could run code; save the array as .npy"
        ) from None
    except Exception as error:  # A corrupt file raises many exception types.
        raise BadFileError(f"cannot be read ({summarize_error(error)}); copy or export it again") from None


@contextmanager
def open_feature_file(path: Path) -> Iterator[Any]:
    """Yield an array, or a possibly nested mapping of arrays. Use it inside `translate_read_errors`."""
    suffix = path.suffix.lower()
    if suffix in HDF5_SUFFIXES:
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            yield file
    elif suffix == ".npz":
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            yield archive
    elif suffix == ".pkl":
        with path.open("rb") as file:
            yield _build_arrays(_ArrayUnpickler(file).load())
    elif suffix in TORCH_SUFFIXES:
        yield _load_torch_arrays(path)
    else:
        yield np.array(map_array(str(path)))  # Windows cannot rename a file that is mapped.


def select_array(content: Any, key: str | None) -> tuple[np.ndarray, str | None]:
    """Return one video's features, and their key if `content` is a mapping."""
    if not isinstance(content, Mapping):
        if not hasattr(content, "shape"):
            raise BadFileError(f"holds a {type(content).__name__}, not an array")
        return np.asarray(content), None
    if key is None and "feats" in content:  # ActionFormer and OpenTAD
        key = "feats"
    if key is None:
        keys = [name for name in content if name not in ("fps", "timestamps_ms")]
        if len(keys) > 1:
            keys = [name for name in keys if len(getattr(content[name], "shape", ())) > 1]
        key = keys[0] if len(keys) == 1 else None
    if key is None or key not in content:
        raise BadFileError(f"has the keys {list(content)[:8]}; choose the features with --key")
    return select_array(content[key], None)[0], key
