"""Cutting each predicted event into a clip in `clips/NAME/`. A user-edited clip is never changed."""

import math
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.errors import format_truncated_list
from avvp_zoo.extraction.clip_writer import write_clips
from avvp_zoo.extraction.media import Media
from avvp_zoo.extraction.naming import CLIPS_DIR_NAME
from avvp_zoo.inference.clip_manifest import (
    ClipVersions,
    Cut,
    find_unedited_clips,
    read_clip_manifest,
    write_clip_manifest,
)
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import compute_file_sha256
from avvp_zoo.utils.media_container import MediaError
from avvp_zoo.utils.paths import PathLike, find_unused_path
from avvp_zoo.utils.writing import atomic_write, remove_partial_files

_ARCHIVE_DIR_NAME = "deleted_videos"


def _format_clip_stem(event: Event, segment_seconds: float) -> str:
    label = re.sub(r"\W+", "_", event.label).strip("_")[:50]
    if segment_seconds % 1 or event.onset % 1:  # Two events of a class may lie within the same seconds.
        return f"{event.onset:09.3f}-{event.offset:09.3f}_{label}_{event.modality}"
    return f"{event.onset:05.0f}-{math.ceil(event.offset):05}_{label}_{event.modality}"


def _warn_of_edited_clips(clip_dir: Path, names: Collection[str], consequence: str) -> None:
    if names:
        logger.warning(
            f"These clips in {clip_dir} differ from what `avvp predict` writes, so they count as edited and "
            f"are kept, although {consequence}: {format_truncated_list(sorted(names))}."
        )


def remove_partial_clips(output_dir: Path) -> None:
    """Delete the partial files of a killed command. The caller holds the lock of `output_dir`."""
    for directory in {path.parent for path in (output_dir / CLIPS_DIR_NAME).rglob(".*.partial")}:
        remove_partial_files(directory)


def _delete_stale_clips(video: ParsedVideo, clip_dir: Path, clips: dict[str, ClipVersions]) -> set[str]:
    """Delete the unedited clips that have no event, and return the names of the edited ones."""
    stems = {_format_clip_stem(event, video.segment_seconds) for event in video.events}
    stale_names = {name for name in clips if Path(name).stem not in stems}
    for name in find_unedited_clips(clip_dir, clips, stale_names, video.path):
        (clip_dir / name).unlink()
        del clips[name]
    return stale_names & clips.keys()


def delete_stale_clips(video: ParsedVideo, output_dir: Path) -> None:
    """Delete the unedited clips of the events that a new prediction no longer has."""
    clip_dir = output_dir / CLIPS_DIR_NAME / video.name
    if clips := read_clip_manifest(clip_dir):
        _delete_stale_clips(video, clip_dir, clips)
        write_clip_manifest(clip_dir, clips)


def archive_clips(video: ParsedVideo, output_dir: Path) -> None:
    """Move a deleted video's clips out of `clips/`. They cannot be cut again, so they are not deleted."""
    clip_dir = output_dir / CLIPS_DIR_NAME / video.name
    archive_dir = output_dir / _ARCHIVE_DIR_NAME / CLIPS_DIR_NAME / video.name
    clips = read_clip_manifest(clip_dir)
    moved_clips = {
        name: versions
        for name, versions in clips.items()
        if None in versions.values() or compute_file_sha256(clip_dir / name) in versions.values()
    }
    if not moved_clips:
        return
    archived_clips = read_clip_manifest(archive_dir)
    write_clip_manifest(archive_dir, moved_clips | archived_clips)
    for name in moved_clips:
        if (path := archive_dir / name).exists():
            path = find_unused_path(archive_dir, path.stem, path.suffix)
        shutil.move(clip_dir / name, path)
    write_clip_manifest(clip_dir, {name: clips[name] for name in clips if name not in moved_clips})
    logger.info(f"{video.path} no longer exists, so its clips were moved to {archive_dir}.")


def _write_cuts(media: Media, cuts: Mapping[Path, Cut]) -> None:
    # The audio, visual and audio-visual events of a class may share one span, which is encoded once.
    paths_by_cut = {cut: path for path, cut in cuts.items()}
    write_clips(media, {path: (cut.start, cut.stop) for cut, path in paths_by_cut.items()})
    for path in cuts.keys() - paths_by_cut.values():
        with paths_by_cut[cuts[path]].open("rb") as original, atomic_write(path) as copy:
            shutil.copyfileobj(original, copy)


def save_clips(
    video: ParsedVideo, output_dir: PathLike, padding: float = 1, audio_track: int | None = None
) -> list[Path]:
    """Cut the events that have no current clip, delete the stale clips, and return the paths of all clips."""
    clip_dir = Path(output_dir) / CLIPS_DIR_NAME / video.name
    media = Media.probe(video.path, MAX_SECONDS, audio_track)
    suffix = ".mp4" if "visual" in media.modalities else ".wav"
    cuts = {
        _format_clip_stem(event, video.segment_seconds) + suffix: Cut(
            max(event.onset - padding, 0),
            min(event.offset + padding, video.seconds),
            video.content,
            audio_track,
        )
        for event in video.events
    }
    clips = read_clip_manifest(clip_dir)
    if user_files := [name for name in cuts if name not in clips and (clip_dir / name).exists()]:
        raise MediaError(
            f"{clip_dir / user_files[0]} was not written by `avvp predict`, and a clip would overwrite it. "
            "Move or delete it."
        )
    _warn_of_edited_clips(clip_dir, _delete_stale_clips(video, clip_dir, clips), "their events are gone")
    outdated_names = {name for name in cuts.keys() & clips.keys() if list(clips[name]) != [cuts[name]]}
    current_cuts = find_unedited_clips(clip_dir, clips, outdated_names, video.path)
    edited_names = outdated_names - current_cuts.keys()
    _warn_of_edited_clips(clip_dir, edited_names, "their padding or audio track is outdated")
    pending_cuts = {
        name: cut for name, cut in cuts.items() if name not in clips or current_cuts.get(name, cut) != cut
    }

    # The manifest lists a clip before it is written, so that an interrupted command leaves no unknown file.
    for name, cut in pending_cuts.items():
        clips.setdefault(name, {})[cut] = None
    write_clip_manifest(clip_dir, clips)
    if pending_cuts:
        _write_cuts(media, {clip_dir / name: cut for name, cut in pending_cuts.items()})
        for name, cut in pending_cuts.items():
            clips[name] = {cut: compute_file_sha256(clip_dir / name)}
        write_clip_manifest(clip_dir, clips)
    return [clip_dir / name for name in cuts]
