"""Detecting truncated files, in formats whose header declares a size or duration."""

import struct
from pathlib import Path
from typing import Any

# Other formats' durations may be estimated from the bit rate, or measured from the remaining data.
_EXACT_DURATION_FORMATS = ("mov", "matroska", "flv", "mxf", "flac", "rm", "caf")
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_UNKNOWN_SIZE = 0x7FFF_0000  # A writer that cannot seek back leaves 0, or a size above this.


def _read_declared_size(path: Path) -> int:
    """Return the header's size in bytes, or 0. FFmpeg does not detect truncation in these formats."""
    with path.open("rb") as file:
        header = file.read(4096)
    if header[:4] in (b"RIFF", b"FORM"):  # AVI and WAV; AIFF
        (size,) = struct.unpack("<I" if header[:4] == b"RIFF" else ">I", header[4:8])
        return size if size < _UNKNOWN_SIZE else 0
    if (start := header.find(_ASF_FILE_PROPERTIES_GUID)) >= 0:
        return int.from_bytes(header[start + 40 : start + 48], "little")
    return 0


def describe_truncation(path: Path) -> str | None:
    """Return the cause for an error message if `path` is smaller than its header declares, or else None."""
    declared_size = _read_declared_size(path)
    size = path.stat().st_size
    return f"it ends after {size:,} of {declared_size:,} bytes" if size < 0.99 * declared_size else None


def get_declared_duration(container: Any) -> float:
    """Return the header's duration in seconds if it is exact, or else 0."""
    format_name = container.format.name
    if format_name == "avi":  # Its size field covers only the first gigabyte.
        return max((float(stream.frames * stream.time_base) for stream in container.streams.video), default=0)
    if format_name.startswith(_EXACT_DURATION_FORMATS):
        return (container.duration or 0) / 1e6
    return 0
