"""`NAME.json`, the record of one video's prediction, and its sibling files. This does not import torch."""

import os
from functools import lru_cache
from pathlib import Path

from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.inference.reviews import REVIEWS_DIR
from avvp_zoo.migrations import fill_missing_prediction_fields
from avvp_zoo.utils.paths import get_stat_signature
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 2  # adds `segment_seconds`
_FIELD_KEYS = (
    "name", "notes", "classes", "model", "certainty", "id", "request", "content", "segment_seconds"
)  # fmt: skip


def write_record(video: ParsedVideo, directory: Path) -> None:
    record = {
        # Earlier releases can read a prediction on one-second segments.
        "format_version": 1 if video.segment_seconds == 1 else FORMAT_VERSION,
        "video": str(video.path.resolve()),
        "relative_video": Path(os.path.relpath(video.path.resolve(), directory.resolve())).as_posix(),
        "duration": video.seconds,
        "modalities": video.modalities,
        "events": [event._asdict() for event in video.events],
    }
    write_json(directory / f"{video.name}.json", record | {key: getattr(video, key) for key in _FIELD_KEYS})


@lru_cache(maxsize=1 << 15)
def _parse_record(record_path: Path, directory: Path, stat_signature: tuple[int, ...]) -> ParsedVideo | None:
    try:
        with record_path.open("rb") as file:  # An unrelated JSON file may be large.
            if b'"format_version"' not in file.read(256):
                return None
        stored = fill_missing_prediction_fields(read_json(record_path))
        path = Path(stored["video"])
        relocated_path = directory / stored.get("relative_video", path)
        video = ParsedVideo(
            relocated_path.resolve() if relocated_path.is_file() and not path.is_file() else path,
            stored["duration"],
            modalities=tuple(stored["modalities"]),
            events=[Event(**event) for event in stored["events"]],
            **{key: stored[key] for key in _FIELD_KEYS},
        )
    except (AVVPError, OSError, KeyError, TypeError):
        return None
    check_format_version(record_path, stored["format_version"], FORMAT_VERSION)
    return video


def read_record(directory: Path, name: str) -> ParsedVideo | None:
    """Return a video's prediction, or None if the file is missing, unrelated, or a subdirectory's record."""
    record_path = directory.absolute() / f"{name}.json"
    if not os.path.isfile(record_path):  # noqa: PTH113  Unlike Path.is_file, this accepts any string.
        return None
    video = _parse_record(record_path, directory.absolute(), tuple(get_stat_signature(record_path)))
    return video if video is not None and video.name == name else None


def read_records(directory: Path) -> dict[str, ParsedVideo]:
    """Return all predictions in `directory`, by video name."""
    names = sorted(
        path.relative_to(directory).as_posix().removesuffix(".json") for path in directory.rglob("*.json")
    )
    return {name: video for name in names if (video := read_record(directory, name))}


def was_deleted(video: ParsedVideo) -> bool:
    """Return whether the media file was deleted from its directory. A file on an unmounted disk was not."""
    return not video.path.exists() and video.path.parent.is_dir() and any(video.path.parent.iterdir())


def get_output_paths(name: str, directory: Path) -> list[Path]:
    """Return the paths of a video's record, timeline image and page."""
    return [directory / f"{name}.{suffix}" for suffix in ("json", "png", "html")]


def check_output_paths(media_path: Path, name: str, directory: Path) -> None:
    """Raise if saving would overwrite another recording's results, or files that were not generated."""
    if name.casefold().startswith(f"{REVIEWS_DIR}/"):
        raise AVVPError(
            f"The results of {media_path} would be written into {directory / REVIEWS_DIR}, which is reserved "
            f"for `avvp review`. Rename the video's directory, which is also called {REVIEWS_DIR}."
        )
    if not (existing_paths := [path for path in get_output_paths(name, directory) if path.exists()]):
        return
    stored = read_record(directory, name)
    if stored is None or (media_path.is_file() and not stored.is_in(media_path)):
        cause = (
            f"describes another recording, {stored.path}" if stored else "was not written by `avvp predict`"
        )
        raise AVVPError(
            f"{existing_paths[0]} {cause}. Choose another --out for {media_path}, or delete "
            f"{existing_paths[0].name}."
        )
