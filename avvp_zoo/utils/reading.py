"""Reading text and JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.paths import PathLike


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AVVPError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """Read a text file in any encoding, and log the detected encoding unless it is Unicode."""
    import chardet

    data = _read_bytes(path)
    detection = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)
    encoding = detection["encoding"]
    if encoding is None:
        raise AVVPError(f"{path} is not a text file. Save it as CSV in UTF-8.")
    if not data.isascii() and not encoding.lower().startswith("utf"):
        _reject_corrupt_utf8(path, data)
        logger.warning(
            f"{path} is not Unicode, so it was read as {encoding}. If that is wrong, save it as UTF-8."
        )
    return data.decode(encoding, "replace")


def _reject_corrupt_utf8(path: Path, data: bytes) -> None:
    """Reject UTF-8 with a few invalid bytes. Any other encoding would corrupt its valid characters."""
    text = data.decode("utf-8", "replace")
    invalid_count = text.count("\ufffd")
    if invalid_count and sum(not character.isascii() for character in text) >= 2 * invalid_count:
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise AVVPError(
            f"{path}, line {line}: a character is not in UTF-8, although the rest of the file is. Retype "
            "that character and save the file."
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read_bytes(path))
    except ValueError as error:
        raise AVVPError(f"{path} is not valid JSON ({error}). Restore it from its source.") from error


def check_format_version(path: PathLike, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version > max_version:
        raise AVVPError(
            f"{path} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade avvp_zoo."
        )
