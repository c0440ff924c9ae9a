"""Matching class and video names, tolerant of case, spacing and file extensions."""

import unicodedata
from collections.abc import Sequence

_VIDEO_SUFFIXES = (
    ".mp4", ".mkv", ".webm", ".mov", ".m4v", ".qt", ".f4v", ".3gp", ".3g2", ".avi", ".divx", ".flv", ".wmv",
    ".asf", ".ogv", ".ogm", ".rm", ".rmvb", ".mpg", ".mpeg", ".mpe", ".vob", ".vro", ".mod", ".tod", ".ts",
    ".mts", ".m2ts", ".m2t", ".wtv", ".dv", ".dif", ".mxf", ".gxf", ".nut",
)  # fmt: skip
AUDIO_SUFFIXES = (
    ".wav", ".w64", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ac3", ".flac", ".ogg", ".oga", ".opus", ".mka",
    ".aiff", ".aif", ".wma", ".amr", ".caf", ".au",
)  # fmt: skip
MEDIA_SUFFIXES = (*_VIDEO_SUFFIXES, *AUDIO_SUFFIXES)


def normalize_name(text: str) -> str:
    """Return `text` with its case, spacing and Unicode form normalised."""
    return " ".join(
        unicodedata.normalize("NFKC", text).casefold().replace("_", " ").replace(",", " , ").split()
    )


def strip_extension(name: str) -> str:
    """Remove a media or `.npy` extension from a name. Any other ending, as in `take.2`, stays."""
    stem, dot, extension = name.rpartition(".")
    return stem if stem and dot + extension.lower() in (*MEDIA_SUFFIXES, ".npy") else name


class Lookup:
    """Finds a name's index by exact match, or else by a unique match after normalisation."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact = {name: index for index, name in enumerate(names)}
        self._normalized: dict[str, int | None] = {}

    def find_index(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        if not self._normalized:
            for valid_name, index in self._exact.items():
                self._normalized[normalize_name(valid_name)] = (
                    None if normalize_name(valid_name) in self._normalized else index
                )
        return self._normalized.get(normalize_name(name))


class VideoLookup(Lookup):
    """Also finds a video by its filename, with the extension."""

    def find_index(self, name: str) -> int | None:
        index = super().find_index(name)
        return super().find_index(strip_extension(name)) if index is None else index
