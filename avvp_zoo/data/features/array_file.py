"""Opening a `.npy` file."""

import errno
import math
import os
import threading
from tokenize import TokenError

import numpy as np

# NumPy parses headers with `ast`, which is not thread-safe in some releases (python/cpython#106905).
_HEADER_PARSER_LOCK = threading.Lock()
_HEADER_ERRORS = (ValueError, EOFError, TypeError, SyntaxError, TokenError, OverflowError)
_RESOURCE_ERRNOS = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class BadFileError(Exception):
    """An invalid input file. The message is a clause that follows the file name."""


def map_array(path: str) -> np.ndarray:
    try:
        with _HEADER_PARSER_LOCK:
            return np.lib.format.open_memmap(path, "r")
    except FileNotFoundError:
        raise BadFileError("is missing") from None
    except OSError as error:
        if error.errno in _RESOURCE_ERRNOS:
            raise
        raise BadFileError(f"cannot be read ({error.strerror})") from None
    except _HEADER_ERRORS as error:
        raise BadFileError(f"is truncated, or not a plain .npy array ({error})") from None


def squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` as (T, D) if removing axes of size 1 makes it so, and otherwise unchanged."""
    sizes = tuple(size for size in shape if size != 1)
    if len(shape) <= 2 or len(sizes) > 2:
        return shape
    return sizes if len(sizes) == 2 else (shape[0], math.prod(shape[1:]))


def get_file_signature(path: str) -> tuple[int, int, int]:
    try:
        file_stat = os.stat(path)  # noqa: PTH116  Path objects would double the time for large sets.
    except OSError:
        return 0, 0, 0
    # A copy can preserve a file's size and mtime, but not its ctime.
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
