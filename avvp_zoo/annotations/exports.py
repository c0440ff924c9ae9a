"""Exporting a directory's predictions in other tools' formats."""

from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

from avvp_zoo.annotations import audacity, elan, label_studio, webvtt
from avvp_zoo.data.tables.grid_column import append_grid_column
from avvp_zoo.data.tables.writing import format_csv, format_tsv
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.evaluation.export_manifest import EXPORT_MANIFEST_FILE, record_modalities
from avvp_zoo.inference.result import ParsedVideo, build_count_table, build_event_table
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.manifest import GeneratedFileManifest

FORMATS = ("csv", "counts", "vtt", "audacity", "elan", "label-studio")
_EVENTS_FILE = "events.tsv"


def check_formats(formats: Sequence[str]) -> None:
    if unknown_formats := [name for name in formats if name not in FORMATS]:
        raise AVVPError(
            f"There is no export format {unknown_formats[0]!r}. {suggest_name(unknown_formats[0], FORMATS)}"
        )


def _build_event_rows(videos: Sequence[ParsedVideo]) -> list[list[str]]:
    row_seconds = [video.segment_seconds for video in videos for _ in video.events]
    return append_grid_column(build_event_table(videos), row_seconds)


def _drop_empty_columns(table: list[list[str]]) -> list[list[str]]:
    """Remove the columns that are blank in every row, as those of a modality that no video has."""
    is_kept = [not cells or any(cells) for _, *cells in zip(*table)]
    return [list(compress(row, is_kept)) for row in table]


def _iter_rendered_files(
    videos: Sequence[ParsedVideo], directory: Path, format_name: str
) -> Iterator[tuple[str, str]]:
    if format_name == "csv":
        yield "events.csv", format_csv(_build_event_rows(videos))
    elif format_name == "counts":
        yield "counts.csv", format_csv(_drop_empty_columns(build_count_table(videos)))
    elif format_name == "label-studio":
        yield "label-studio.tasks.json", label_studio.render_tasks(videos)
        yield "label-studio.xml", label_studio.render_interface(videos)
    for video in videos:
        if format_name == "vtt":
            yield f"{video.name}.vtt", webvtt.render_captions(video)
        elif format_name == "audacity":
            yield f"{video.name}.txt", audacity.render_labels(video)
        elif format_name == "elan":
            yield f"{video.name}.eaf", elan.render_document(video, (directory / video.name).parent)


def export_predictions(videos: Sequence[ParsedVideo], directory: Path, formats: Sequence[str]) -> None:
    """Write `events.tsv`, `formats`, and the formats exported to `directory` before, so none becomes stale.

    Users correct exported files in place, so a modified file is not overwritten.
    """
    manifest = GeneratedFileManifest(directory / EXPORT_MANIFEST_FILE)
    manifest.notes["formats"] = list(dict.fromkeys([*manifest.notes.get("formats", []), *formats]))
    record_modalities(manifest, {modality for video in videos for modality in video.modalities})
    header, *rows = _build_event_rows(videos)
    texts = {_EVENTS_FILE: format_tsv(header, rows)}
    texts |= {
        name: text
        for format_name in manifest.notes["formats"]
        for name, text in _iter_rendered_files(videos, directory, format_name)
    }
    user_files = {
        name
        for name, text in texts.items()
        if manifest.is_user_edited(name) and not manifest.has_content(name, text)
    }
    if not manifest.has_written(_EVENTS_FILE):  # Earlier releases wrote it without a manifest.
        user_files.discard(_EVENTS_FILE)
    if user_files:
        logger.warning(
            f"These files in {directory} were not overwritten, because you wrote or edited them: "
            f"{format_truncated_list(sorted(user_files))}. Delete a file to have it exported again."
        )
    manifest.write({name: text for name, text in texts.items() if name not in user_files})
    if "label-studio" in formats and videos:
        logger.info(label_studio.format_setup_instructions(videos))


def find_unedited_exports(paths: Sequence[Path]) -> set[Path]:
    """Return the `paths` that are unmodified since `avvp predict` wrote them."""
    unedited_paths = set()
    for directory in {directory for path in paths for directory in path.absolute().parents}:
        if (directory / EXPORT_MANIFEST_FILE).is_file():
            manifest = GeneratedFileManifest(directory / EXPORT_MANIFEST_FILE)
            contained_paths = (
                path for path in paths if path.absolute().is_relative_to(directory) and path.is_file()
            )
            unedited_paths |= {
                path
                for path in contained_paths
                if not manifest.is_user_edited(path.absolute().relative_to(directory).as_posix())
            }
    return unedited_paths
