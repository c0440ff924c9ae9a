"""Finding and naming the videos in another tool's output."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.data.importing.formats import (
    HDF5_SUFFIXES,
    SUFFIXES,
    open_feature_file,
    select_array,
    translate_read_errors,
)
from avvp_zoo.errors import AVVPError, format_truncated_list

# video_features writes NAME_KEY.npy for each of these keys, or HDF5 groups named after the videos' paths.
_FEATURE_KEYS = ("vggish", "rgb", "flow", "r21d", "s3d", "resnet", "clip", "timm", "raft")
_SIDE_FILE = re.compile(r"(.+)_(?:fps|timestamps_ms)\.(?:npy|pkl)")
_MEDIA_SUFFIX = re.compile(r"\.(?:mp4|mkv|webm|avi|mov|wav|flac|mp3)$", re.IGNORECASE)


@dataclass(frozen=True)
class SourceVideo:
    name: str
    path: Path
    entry: str | None = None  # the video's key in `collection`
    collection: Any = None  # the open content of a file that holds many videos

    def __str__(self) -> str:
        return str(self.path) if self.entry is None else f"{self.path}[{self.entry}]"

    def read(self, key: str | None) -> tuple[np.ndarray, str | None, np.ndarray | None]:
        """Return the features, and their key and timestamps in milliseconds if the source has those."""
        with translate_read_errors(), ExitStack() as stack:
            if self.entry is None:
                content = stack.enter_context(open_feature_file(self.path))
            else:
                content = self.collection[self.entry]
            array, key = select_array(content, key)
            timestamps = content.get("timestamps_ms") if isinstance(content, Mapping) else None
            stem, file_key = split_feature_key(self.path.stem)
            if self.entry is None and file_key and key is None:
                key = file_key
                if (side_path := self.path.with_stem(f"{stem}_timestamps_ms")).exists():
                    timestamps = stack.enter_context(open_feature_file(side_path))
            return array, key, None if timestamps is None else np.asarray(timestamps, float)


def split_feature_key(stem: str) -> tuple[str, str | None]:
    """Split `NAME_vggish` into the name and the key, which is None unless video_features uses it."""
    name, _, key = stem.rpartition("_")
    return (name, key) if name and key in _FEATURE_KEYS else (stem, None)


def list_feature_files(directory: Path, excluded_dir: Path | None = None) -> list[str]:
    """Return the relative POSIX paths of the feature files, without hidden files and side files."""
    paths = []
    for parent, directory_names, filenames in directory.walk(follow_symlinks=True):
        directory_names[:] = [
            name for name in directory_names if name[0] != "." and (parent / name).resolve() != excluded_dir
        ]
        prefix = "" if parent == directory else f"{parent.relative_to(directory).as_posix()}/"
        paths += [prefix + name for name in filenames if name[0] != "." and name.lower().endswith(SUFFIXES)]
    stems = {path.rpartition(".")[0] for path in paths}
    names = stems | {split_feature_key(stem)[0] for stem in stems}
    return sorted(path for path in paths if not ((match := _SIDE_FILE.fullmatch(path)) and match[1] in names))


def _match_name(text: str, pattern: str) -> str | None:
    """Return the part of `text` that `{name}` stands for. A pattern without `/` applies in each directory."""
    directory, separator, text = ("", "", text) if "/" in pattern else text.rpartition("/")
    prefix, suffix = pattern.split("{name}")
    if len(text) > len(prefix) + len(suffix) and text.startswith(prefix) and text.endswith(suffix):
        return directory + separator + text[len(prefix) : len(text) - len(suffix)]
    return None


def _iter_entries(
    path: Path, pattern: str | None, key: str | None, lifetime: ExitStack
) -> Iterator[SourceVideo]:
    """Yield the videos of a file that may hold many. It stays open until `lifetime` is closed."""
    try:
        with translate_read_errors():
            content = lifetime.enter_context(open_feature_file(path))
            is_one_video = not isinstance(content, Mapping) or (key or "feats") in content
            entries = [] if is_one_video else [str(entry) for entry in content]
    except BadFileError as error:
        raise AVVPError(f"{path} {error}.") from None
    if is_one_video or entries in (["arr_0"], ["features"]):
        if name := _match_name(path.name, pattern) if pattern else path.stem:
            yield SourceVideo(name, path)
        return
    if len(entries) == 1 and sum(size > 1 for size in getattr(content.get(entries[0]), "shape", ())) > 2:
        raise AVVPError(
            f"{path} holds only {entries[0]!r}, which seems to stack many videos without their names. Save "
            "each video as NAME.npy, and import that directory."
        )
    if pattern is None and entries and (media_suffix := _MEDIA_SUFFIX.search(entries[0])):
        prefix = "".join(os.path.commonprefix(entries).rpartition("_")[:2])  # noqa: RUF071
        if prefix:
            raise AVVPError(
                f"The entries of {path}, such as {entries[0]!r}, seem to begin with the videos' directory. "
                f"Say which part is the name, as in --pattern '{prefix}{{name}}{media_suffix[0]}'."
            )
    for entry, stored_key in zip(entries, content):
        if name := _match_name(entry, pattern) if pattern else _MEDIA_SUFFIX.sub("", entry):
            yield SourceVideo(name, path, stored_key, content)


def _strip_feature_keys(videos: list[SourceVideo]) -> list[SourceVideo]:
    """Remove video_features' keys from the names, if every file has one."""
    splits = [split_feature_key(video.name) for video in videos]
    if not all(key for _, key in splits):
        return videos
    if len(keys := sorted({key for _, key in splits if key})) > 1:
        raise AVVPError(
            f"{videos[0].path.parent} holds several types of features ({', '.join(keys)}). Choose one, as in "
            f"--pattern '{{name}}_{keys[-1]}{videos[0].path.suffix}'."
        )
    return [replace(video, name=name) for video, (name, _) in zip(videos, splits)]


def _index_by_name(videos: list[SourceVideo]) -> dict[str, SourceVideo]:
    videos_by_name: dict[str, SourceVideo] = {}
    for video in videos:
        # An entry's key comes from the file, and must not leave the output directory.
        if any(part[:1] in ("", ".") for part in re.split(r"[/\\]", video.name)) or Path(video.name).drive:
            raise AVVPError(f"{video} gives the invalid name {video.name!r}. Select the name with --pattern.")
        if (other := videos_by_name.setdefault(video.name, video)) is not video:
            raise AVVPError(f"{other} and {video} are both named {video.name}. Choose one with --pattern.")
    return videos_by_name


def find_source_videos(
    source: Path,
    stream_dir: Path,
    pattern: str | None,
    key: str | None,
    renamed_names: Collection[str],
    lifetime: ExitStack,
) -> dict[str, SourceVideo]:
    """Return the videos in `source` by name. Both paths are resolved.

    Args:
        renamed_names: The videos in `stream_dir` that an earlier in-place import renamed with `pattern`.
    """
    is_in_place = source == stream_dir
    filenames = list_feature_files(source, stream_dir) if source.is_dir() else []
    videos = [] if source.is_dir() else list(_iter_entries(source, pattern, key, lifetime))
    output_videos = []  # those that are already stored under their name
    for filename in filenames:
        path, stem = source / filename, filename.rpartition(".")[0]
        if filename.endswith(HDF5_SUFFIXES) and path.name.startswith("video_features_"):
            videos += _iter_entries(path, pattern, key, lifetime)
        elif is_in_place and filename.endswith(".npy") and (pattern is None or stem in renamed_names):
            output_videos.append(SourceVideo(stem, path))
        elif name := (_match_name(filename, pattern) or _match_name(stem, pattern)) if pattern else stem:
            videos.append(SourceVideo(name, path))
    if pattern is None and not is_in_place:
        videos = _strip_feature_keys(videos)
    if not (videos or output_videos):
        raise AVVPError(
            f"Nothing in {source} matches --pattern {pattern!r}. Correct the pattern"
            + (f"; the files are {format_truncated_list(filenames)}." if filenames else ".")
            if pattern
            else f"{source} holds no features ({', '.join(SUFFIXES)}). Check the path."
        )
    return _index_by_name(output_videos) | _index_by_name(videos)
