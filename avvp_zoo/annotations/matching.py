"""Matching the videos in label files to media files."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from avvp_zoo.annotations.annotation import Annotation, LabelledVideo, LabelOptions
from avvp_zoo.annotations.sources import read_sources
from avvp_zoo.data.tables import strip_extension
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import compute_sampled_checksum
from avvp_zoo.utils.paths import normalize_file_name


def _split_path(name: str) -> tuple[str, ...]:
    return tuple(
        component for component in re.split(r"[/\\]", normalize_file_name(name)) if component not in ("", ".")
    )


class VideoMatcher:
    """Finds a video by its content, by its name, or by the longest path suffix that a source gives.

    Args:
        paths: The media files, by video name.
        missing_names: The names of the videos whose files are no longer at their paths.
    """

    def __init__(self, paths: Mapping[str, Path], missing_names: Sequence[str] = ()) -> None:
        self.paths = paths
        self._missing_names = set(missing_names)
        self._by_name = {_split_path(name): name for name in paths}
        self._by_suffix = defaultdict[tuple[str, ...], list[str]](list)
        for name, path in paths.items():
            for components in {
                _split_path(str(path.absolute())),
                _split_path(strip_extension(str(path.absolute()))),
            }:
                for start in range(len(components)):
                    self._by_suffix[components[start:]].append(name)

    @cached_property
    def _by_content(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in (name for name in self.paths if name not in self._missing_names):
            names[compute_sampled_checksum(self.paths[name])].append(name)
        return names

    def _match_name(self, raw_name: str) -> list[str]:
        if _split_path(raw_name) in self._by_name:
            return [self._by_name[_split_path(raw_name)]]
        # An absolute path may be from another machine. A relative one must match fully: camB/1 is not camA/1.
        is_absolute = re.match(r"[/\\]|\w+:", raw_name)
        spellings = [_split_path(raw_name), _split_path(strip_extension(raw_name))]
        suffixes = (
            components[start:]
            for start in range(len(spellings[0]) if is_absolute else 1)
            for components in spellings
        )
        return next((self._by_suffix[suffix] for suffix in suffixes if suffix in self._by_suffix), [])

    def find_name(self, video: LabelledVideo) -> str | None:
        """Return the name of the media file that `video` refers to, or None if there is none."""
        matches = [self._match_name(raw_name) for raw_name in video.names]
        if video.content:  # A file with other content is another recording, whatever it is called.
            copies = self._by_content.get(video.content, [])
            allowed_names = set(copies) or self._missing_names
            matches = [*([name for name in names if name in allowed_names] for names in matches), copies]
        best_matches = min(filter(None, matches), key=len, default=[])
        if len(best_matches) > 1:
            raise AVVPError(
                f"{video.source}: {video.names[-1]!r} matches several videos: "
                f"{format_truncated_list(best_matches)}. Use one of these names."
            )
        return best_matches[0] if best_matches else None


def _match_videos(
    source: Path, videos: Sequence[LabelledVideo], matcher: VideoMatcher
) -> tuple[dict[str, list[Annotation]], dict[str, str]]:
    annotations = defaultdict[str, list[Annotation]](list)
    names = [matcher.find_name(video) for video in videos]
    assigned_pairs = set[tuple[str, str]]()
    for video, name in zip(videos, names):
        if name is not None and (video.source, name) not in assigned_pairs:
            assigned_pairs.add((video.source, name))
            annotations[name] += video.annotations
    matched_locations = {location for location, _ in assigned_pairs}
    unknown_names = [
        video.names[-1]
        for video, name in zip(videos, names)
        if name is None and video.source not in matched_locations
    ]
    if unknown_names:
        raise AVVPError(
            f"{source} names {len(unknown_names):,} video(s) that are not among the files that you gave: "
            f"{format_truncated_list(unknown_names)}. "
            f"{suggest_name(Path(unknown_names[0]).name, matcher.paths)} Add those videos to the command, or "
            "correct their names in the labels."
        )
    return annotations, {name: video.split for video, name in zip(videos, names) if name and video.split}


def read_labels(
    sources: Sequence[Path],
    matcher: VideoMatcher,
    options: LabelOptions,
    required_classes: Sequence[str] = (),
) -> tuple[dict[str, list[Annotation]], dict[str, str], float | None]:
    """Return the annotations and any assigned splits by video, and the shortest recorded segment length.

    A later source overrides an earlier one.

    Args:
        required_classes: The classes that a review must have checked, besides those that are labelled.
    """
    annotations = dict[str, list[Annotation]]()
    splits: dict[str, str] = {}
    conflicting_names = []
    videos_by_source = read_sources(sources, options, required_classes)
    for source, videos in zip(sources, videos_by_source):
        source_annotations, source_splits = _match_videos(source, videos, matcher)
        splits |= source_splits
        for name, video_annotations in source_annotations.items():
            if name in annotations and set(annotations[name]) != set(video_annotations):
                conflicting_names.append(name)
            annotations[name] = video_annotations
    if conflicting_names:
        logger.warning(
            f"The label files disagree about {format_truncated_list(conflicting_names)}. The file that comes "
            "last in --labels is used."
        )
    recorded_seconds = (video.segment_seconds for videos in videos_by_source for video in videos)
    return annotations, splits, min(filter(None, recorded_seconds), default=None)
