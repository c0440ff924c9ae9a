"""`.clips`, the manifest that distinguishes a video's generated clips from those that a user has edited."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.extraction.clip_writer import write_clips
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.naming import CLIP_MANIFEST_NAME
from avvp_zoo.utils.hashing import compute_file_sha256
from avvp_zoo.utils.media_container import MediaError
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 2


class Cut(NamedTuple):
    """The parameters that determine a clip."""

    start: float
    stop: float
    content: str  # the recording's `ParsedVideo.content`
    audio_track: int | None


# The versions that a clip's file may have, with their SHA-256. There are two while a clip is being replaced.
# A checksum is None until the clip is finished, and in format version 1.
ClipVersions = dict[Cut, str | None]


def _parse_versions(entry: list[Any], format_version: int) -> ClipVersions:
    rows = [[*entry, None]] if format_version == 1 else entry
    return {Cut(*cut): checksum for *cut, checksum in rows}


def read_clip_manifest(clip_dir: Path) -> dict[str, ClipVersions]:
    """Return the versions of the listed clips that still exist, by file name."""
    if not (path := clip_dir / CLIP_MANIFEST_NAME).exists():
        return {}
    stored = read_json(path)
    try:
        check_format_version(path, stored["format_version"], FORMAT_VERSION)
        return {
            clip.name: _parse_versions(stored["files"][clip.name], stored["format_version"])
            for clip in clip_dir.iterdir()
            if clip.name in stored["files"] and clip.is_file()
        }
    except (LookupError, TypeError, ValueError):
        raise MediaError(
            f"{path}, which lists a video's clips, is damaged. Move {clip_dir} elsewhere to have them cut "
            "again."
        ) from None


def write_clip_manifest(clip_dir: Path, clips: Mapping[str, ClipVersions]) -> None:
    """Write the manifest. Without clips, delete it, and `clip_dir` too if that is then empty."""
    path = clip_dir / CLIP_MANIFEST_NAME
    if clips:
        files = {
            name: [[*cut, checksum] for cut, checksum in versions.items()] for name, versions in clips.items()
        }
        write_json(path, {"format_version": FORMAT_VERSION, "files": files})
    elif path.exists():
        path.unlink()
        with suppress(OSError):
            clip_dir.rmdir()


def _compute_reference_checksums(video_path: Path, cuts: Collection[tuple[str, Cut]]) -> dict[Cut, str]:
    """Cut each (file suffix, cut) again in a temporary directory. The encoders are deterministic."""
    checksums: dict[Cut, str] = {}
    for audio_track in {cut.audio_track for _, cut in cuts}:
        with TemporaryDirectory() as directory:
            cuts_by_path = {
                Path(directory, f"{index}{suffix}"): cut
                for index, (suffix, cut) in enumerate(cuts)
                if cut.audio_track == audio_track
            }
            media = Media.probe(video_path, MAX_SECONDS, audio_track)
            write_clips(media, {path: (cut.start, cut.stop) for path, cut in cuts_by_path.items()})
            checksums |= {cut: compute_file_sha256(path) for path, cut in cuts_by_path.items()}
    return checksums


def find_unedited_clips(
    clip_dir: Path, clips: dict[str, ClipVersions], names: Iterable[str], video_path: Path
) -> dict[str, Cut]:
    """Return the cut of each clip in `names` that is unedited, and update its versions in `clips`."""
    checksums = {name: compute_file_sha256(clip_dir / name) for name in names}
    unverified_cuts = {
        (Path(name).suffix, cut)
        for name, checksum in checksums.items()
        if checksum not in clips[name].values()
        for cut, version_checksum in clips[name].items()
        if version_checksum is None
    }
    reference_checksums = _compute_reference_checksums(video_path, unverified_cuts)
    cuts = {}
    for name, checksum in checksums.items():
        clips[name] = {cut: stored or reference_checksums.get(cut) for cut, stored in clips[name].items()}
        if cut := next((cut for cut, stored in clips[name].items() if stored == checksum), None):
            clips[name] = {cut: checksum}
            cuts[name] = cut
    return cuts
