"""Distinguishing the files that a command generated from those that a user wrote or edited."""

import hashlib
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.hashing import compute_file_sha256
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json, write_text

FORMAT_VERSION = 1


class GeneratedFileManifest:
    """Stores the checksums of the files that it writes, and `notes`, at `path`. Names are relative to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.directory = path.parent
        stored = read_json(path) if path.exists() else {"format_version": FORMAT_VERSION, "files": {}}
        if not isinstance(stored, dict) or not isinstance(stored.get("files"), dict):
            raise AVVPError(
                f"{path}, which lists the files that avvp_zoo wrote in that directory, is damaged. Delete it."
            )
        check_format_version(path, stored.get("format_version"), FORMAT_VERSION)
        self._checksums: dict[str, list[str]] = stored["files"]
        self.notes: dict[str, Any] = stored.get("notes", {})

    def is_user_edited(self, name: str) -> bool:
        path = self.directory / name
        return path.exists() and compute_file_sha256(path) not in self._checksums.get(name, ())

    def has_written(self, name: str) -> bool:
        return name in self._checksums

    def has_content(self, name: str, text: str) -> bool:
        return (self.directory / name).is_file() and (self.directory / name).read_bytes() == text.encode()

    def write(self, texts: dict[str, str | None]) -> None:
        """Write each text, or for None delete the file. The caller checks first that none is user-edited."""
        for name, text in texts.items():
            new = [] if text is None else [hashlib.sha256(text.encode()).hexdigest()]
            # Until it is replaced, the previous version also counts as generated.
            previous = (
                [compute_file_sha256(self.directory / name)] if (self.directory / name).exists() else []
            )
            self._checksums[name] = list(dict.fromkeys([*previous, *new]))
        write_json(
            self.path, {"format_version": FORMAT_VERSION, "files": self._checksums, "notes": self.notes}
        )
        for name, text in texts.items():
            if text is None:
                (self.directory / name).unlink(missing_ok=True)
            elif not self.has_content(name, text):
                write_text(self.directory / name, text)
