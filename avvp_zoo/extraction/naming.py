"""Finding media files and assigning their output names. Importing this does not import torch."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from avvp_zoo.data.tables import AUDIO_SUFFIXES, MEDIA_SUFFIXES
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import compute_media_sha256
from avvp_zoo.utils.paths import PathLike, get_stat_signature, iter_numbered_names, normalize_file_name
from avvp_zoo.utils.reading import read_json

PREVIEWS_DIR_NAME = ".previews"  # the directory of the browser-compatible copies that `avvp predict` writes
CLIPS_DIR_NAME = "clips"  # the directory of its event clips
CLIP_MANIFEST_NAME = ".clips"  # the manifest in each video's clip directory


class NamedVideo(NamedTuple):
    """A recording that already has a name in an output directory."""

    path: Path  # at the time it was named
    size: int | None  # in bytes, if that was recorded
    checksum: str | None  # None means that of the file which is now at `path`
    compute_checksum: Callable[[Path], str] = compute_media_sha256
    stat_signature: list[int] | None = None  # A file that has it matches without being read.

    def get_checksum(self) -> str:
        return self.compute_checksum(self.path) if self.checksum is None else self.checksum

    def matches_file(self, path: Path) -> bool:
        """Return whether an existing file contains this recording."""
        stat_signature = get_stat_signature(path)
        if stat_signature == self.stat_signature:
            return True
        return self.size in (None, stat_signature[0]) and self.compute_checksum(path) == self.get_checksum()

    def is_at_stored_path(self) -> bool:
        return self.path.is_file() and self.matches_file(self.path)


def _scan_directory(directory: Path) -> list[Path]:
    media_paths = []
    skipped_paths = defaultdict[str, list[Path]](list)
    for path in sorted(directory.rglob("*")):
        is_media = path.suffix.lower() in MEDIA_SUFFIXES
        if any(component.startswith(".") for component in path.relative_to(directory).parts):
            # Files that start with ._ are macOS resource forks.
            if is_media and not path.name.startswith("._") and PREVIEWS_DIR_NAME not in path.parts:
                skipped_paths["hidden"].append(path)
        elif path.is_dir():
            if path.is_symlink():
                skipped_paths["linked directory"].append(path)
        elif (
            is_media
            and CLIPS_DIR_NAME in path.relative_to(directory).parts
            and (path.parent / CLIP_MANIFEST_NAME).exists()
        ):
            continue
        elif is_media:
            media_paths.append(path)
        else:
            skipped_paths[path.suffix.lower() or "with no extension"].append(path)
    # Skip audio exported beside its video, which ELAN needs to show a waveform.
    video_stems = {path.with_suffix("") for path in media_paths if path.suffix.lower() not in AUDIO_SUFFIXES}
    sidecar_paths = {
        path
        for path in media_paths
        if path.suffix.lower() in AUDIO_SUFFIXES and path.with_suffix("") in video_stems
    }
    if sidecar_paths:
        skipped_paths["audio file(s) beside a video of the same name"] = sorted(sidecar_paths)
        media_paths = [path for path in media_paths if path not in sidecar_paths]
    skipped_groups = [
        f"{len(paths):,} {kind} (such as {paths[0].name})" for kind, paths in skipped_paths.items()
    ]
    notice = (
        f"Skipped these files in {directory}: {format_truncated_list(skipped_groups, 12)}. To read one "
        "anyway, name it in the command."
    )
    if not media_paths:
        hint = notice if skipped_groups else "Check the path."
        raise AVVPError(f"{directory} contains no video or audio file. {hint}")
    if skipped_groups:
        logger.warning(notice)
    return media_paths


def _list_candidate_names(path: Path, depth: int) -> list[str]:
    """Return the stem, then the last `depth` path components, then each longer suffix of the path."""
    # Symbolic links keep their names, so the path is not resolved.
    components = [*Path(os.path.abspath(path)).parts[1:-1], path.stem]  # noqa: PTH100
    return ["/".join(components[-size:]) for size in (1, *range(depth, len(components) + 1))]


def _list_path_suffixes(path: Path) -> list[tuple[str, ...]]:
    """Return the suffixes of the path's components, from the longest to the empty one."""
    return [path.parts[start:] for start in range(len(path.parts) + 1)]


def _match_stored_names(files: Iterable[Path], stored_videos: Mapping[str, NamedVideo]) -> dict[Path, str]:
    """Return the stored name of each file whose content has one, even if it was moved, renamed or copied.

    Among files of equal content, the one whose path shares the longest suffix with the stored path matches.
    """
    resolved = {path.resolve(): path for path in files if path.is_file()}
    names_by_path = dict[Path, str]()
    for name, video in stored_videos.items():
        if video.path in resolved and video.matches_file(video.path):
            names_by_path.setdefault(resolved[video.path], name)

    # Only the files in a stored video's group are hashed. In a (size, file name) key, None matches any value.
    groups = defaultdict[tuple[int | None, str | None], list[Path]](list)
    for resolved_path, path in resolved.items():
        if path not in names_by_path:
            size = resolved_path.stat().st_size
            for key in ((size, None), (None, resolved_path.name), (size, resolved_path.name)):
                groups[key].append(resolved_path)

    @cache
    def build_index(
        group_key: tuple[int | None, str | None], compute_checksum: Callable[[Path], str]
    ) -> dict[tuple[str, ...], deque[Path]]:
        """Return a group's files by (checksum, *path suffix)."""
        index = defaultdict[tuple[str, ...], deque[Path]](deque)
        for resolved_path in groups.get(group_key, ()):
            checksum = compute_checksum(resolved_path)
            for suffix in _list_path_suffixes(resolved_path):
                index[checksum, *suffix].append(resolved[resolved_path])
        return index

    unmoved_names = set(names_by_path.values())
    for name, video in stored_videos.items():
        group_key = (video.size, None if video.size else video.path.name)
        if name in unmoved_names or group_key not in groups:
            continue
        if video.is_at_stored_path():  # A copy under another name is a separate video.
            group_key = (video.size, video.path.name)
        if not (index := build_index(group_key, video.compute_checksum)):
            continue
        checksum = video.get_checksum()
        for suffix in _list_path_suffixes(video.path):
            candidates = index.get((checksum, *suffix), deque())
            while candidates and candidates[0] in names_by_path:
                candidates.popleft()
            if candidates:
                names_by_path[candidates[0]] = name
                break
    return names_by_path


def _number_retired_name(name: str, retired_names: set[str]) -> str:
    """Return `name`, with a numeric suffix if it belonged to a recording that no longer exists."""
    return next(
        candidate
        for candidate in iter_numbered_names(name)
        if normalize_file_name(candidate) not in retired_names
    )


def _make_collision_error(first: Path, second: Path) -> AVVPError:
    return AVVPError(
        f"The outputs of {first} and {second} would get the same name. Rename one file, or leave it out."
    )


def _resolve_collisions(
    candidate_names: dict[Path, list[str]], reserved_names: Mapping[str, Path]
) -> dict[Path, str]:
    """Replace colliding names with longer candidates, until all names are unique."""
    owners = {normalize_file_name(name): path for name, path in reserved_names.items()}
    while True:
        paths_by_name = defaultdict[str, list[Path]](list)
        for path, names in candidate_names.items():
            paths_by_name[normalize_file_name(names[0])].append(path)
        is_resolved = True
        for key, paths in paths_by_name.items():
            colliding_paths = [*paths, *([owners[key]] if key in owners else [])]
            if len(colliding_paths) == 1:
                continue
            path_by_directory = dict[Path, Path]()
            for path in colliding_paths:
                if (other := path_by_directory.setdefault(path.parent.resolve(), path)) is not path:
                    raise _make_collision_error(other, path)
            if not (extendable_paths := [path for path in paths if len(candidate_names[path]) > 1]):
                raise _make_collision_error(*colliding_paths[:2])
            for path in extendable_paths:
                del candidate_names[path][0]
            is_resolved = False
        if is_resolved:
            return {path: names[0] for path, names in candidate_names.items()}


def list_input_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def find_videos(
    paths: PathLike | Iterable[PathLike], stored_videos: Mapping[str, NamedVideo] | None = None
) -> dict[Path, str]:
    """Return the files in `paths` and the media files below its directories, each with its output name.

    That is the file's stem or, where several share one, its relative path without the extension.

    Args:
        stored_videos: The recordings already named in the output directory. Their names stay reserved.
    """
    candidate_names: dict[Path, list[str]] = {}
    identities = set[tuple[Path, str]]()
    for input_path in list_input_paths(paths):
        for path in _scan_directory(input_path) if input_path.is_dir() else [input_path]:
            if (identity := (path.resolve(), normalize_file_name(path.stem))) not in identities:
                identities.add(identity)
                candidate_names[path] = _list_candidate_names(
                    path, max(len(path.relative_to(input_path).parts), 1)
                )
    stored_videos = stored_videos or {}
    names_by_path = _match_stored_names(candidate_names, stored_videos)
    reserved_names = {name: path for path, name in names_by_path.items()}
    new_candidates = {path: names for path, names in candidate_names.items() if path not in names_by_path}
    if new_candidates:
        reserved_names |= {
            name: video.path
            for name, video in stored_videos.items()
            if name not in reserved_names and video.is_at_stored_path()
        }
        retired_names = {normalize_file_name(name) for name in stored_videos.keys() - reserved_names.keys()}
        names_by_path |= _resolve_collisions(
            {
                path: [_number_retired_name(name, retired_names) for name in new_candidates[path]]
                for path in new_candidates
            },
            reserved_names,
        )
        if renamed := [
            f"{path} becomes {names_by_path[path]}"
            for path in new_candidates
            if normalize_file_name(new_candidates[path][0]) in retired_names
        ]:
            logger.warning(
                "The output directory already uses these files' names for other recordings, so they get "
                f"new names: {format_truncated_list(renamed)}."
            )
    return {path: names_by_path[path] for path in candidate_names}


def get_sources_dir(root: Path) -> Path:
    return root / "features" / "sources"


def read_extracted_videos(root: Path, skipped_names: Container[str] = ()) -> dict[str, NamedVideo]:
    """Return the source recordings of a data root's features, by name."""
    videos = {}
    directory = get_sources_dir(root)
    for path in sorted(directory.rglob("*.json")):
        if (name := path.relative_to(directory).as_posix().removesuffix(".json")) in skipped_names:
            continue
        with suppress(AVVPError, LookupError, TypeError):  # Extracting again fixes a damaged record.
            record = read_json(path)
            size = record["status"][0]
            videos[name] = NamedVideo(
                Path(record["video"]), size, str(record["sha256"]), stat_signature=record["status"]
            )
    return videos
