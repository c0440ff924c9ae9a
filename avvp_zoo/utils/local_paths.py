"""Removing a machine's directories from values that are shared with others."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

_TEXT_KEYS = ("classes", "templates")  # A class name may start with a slash, as AudioSet's identifiers do.


def strip_directories(value: Any) -> Any:
    """Return `value` with each absolute path, at any depth, replaced by its last component."""
    if isinstance(value, Mapping):
        return {key: child if key in _TEXT_KEYS else strip_directories(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(strip_directories, value))
    # `PureWindowsPath` accepts both separators.
    if isinstance(value, str) and (path := PureWindowsPath(value)).root:
        return path.name or value
    return value


def matches_stored(stored: Any, actual: Any) -> bool:
    """Return whether `stored` equals `actual`, or is the form of `actual` that a published model holds."""
    return stored in (actual, strip_directories(actual))
