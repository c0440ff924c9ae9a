"""The tables that `avvp init` writes, and the protection of existing ones."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from avvp_zoo.annotations.annotation import Annotation, is_timed
from avvp_zoo.data import Custom
from avvp_zoo.data.tables import EVENT_COLUMNS, MODALITY_FLAGS
from avvp_zoo.data.tables.writing import format_tsv
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.manifest import GeneratedFileManifest
from avvp_zoo.utils.paths import find_unused_path
from avvp_zoo.utils.reading import read_text

AnnotationsByVideo = Mapping[str, list[Annotation]]
TableTexts = dict[str, str | None]  # by file name; None for a table that is not needed


def _build_event_rows(annotations: AnnotationsByVideo, modality_index: int) -> list[tuple[str, ...]]:
    rows = (
        (name, f"{annotation.span[0]:.10g}", f"{annotation.span[1]:.10g}", annotation.label)
        for name, video_annotations in annotations.items()
        if is_timed(video_annotations)
        for annotation in video_annotations
        if annotation.span and MODALITY_FLAGS[annotation.modality or "audio-visual"][modality_index]
    )
    return list(dict.fromkeys(rows))


def _build_label_rows(
    name: str, video_annotations: list[Annotation], by_modality: bool
) -> list[dict[str, str]]:
    """Return a video's row or, where labels go by modality, one row for each of its modalities."""
    labels = defaultdict[str, set[str]](set)
    for annotation in video_annotations:
        modality = annotation.modality or ("audio-visual" if annotation.span else "")
        labels[modality if by_modality else ""].add(annotation.label)
    # Otherwise, videos with no events would dominate the timed subset of a partly timed dataset.
    timed = "yes" if video_annotations and is_timed(video_annotations) else "no"
    return [
        {
            "filename": name,
            "timed": timed,
            "modality": modality,
            "event_labels": ",".join(sorted(class_names)),
        }
        for modality, class_names in sorted(labels.items()) or [("", set())]
    ]


def has_modality_labels(annotations: AnnotationsByVideo) -> bool:
    """Return whether any label has a modality but no times, which makes the modalities training targets."""
    return any(
        annotation.modality and not annotation.span
        for video_annotations in annotations.values()
        for annotation in video_annotations
    )


def build_label_tables(annotations: AnnotationsByVideo, splits: Mapping[str, str]) -> TableTexts:
    """Return the split and event tables.

    The column `timed` is added if only some videos have event times, and the column `modality` if any
    video-level label has a modality.
    """
    events = [_build_event_rows(annotations, modality) for modality in (0, 1)]
    is_mixed = any(events) and not all(map(is_timed, annotations.values()))
    by_modality = has_modality_labels(annotations)
    columns = {"filename": True, "timed": is_mixed, "modality": by_modality, "event_labels": True}
    header = [column for column, is_needed in columns.items() if is_needed]
    tables: TableTexts = {}
    for split, file_name in Custom.split_files.items():
        names = [name for name in annotations if splits[name] == split]
        rows = [row for name in names for row in _build_label_rows(name, annotations[name], by_modality)]
        tables[file_name] = (
            format_tsv(header, [[row[key] for key in header] for row in rows]) if rows else None
        )
    for file_name, event_rows in zip(Custom.event_files.values(), events):
        tables[file_name] = format_tsv(EVENT_COLUMNS, event_rows) if any(events) else None
    return tables


def check_no_user_tables(manifest: GeneratedFileManifest, texts: TableTexts) -> None:
    """Raise if writing `texts` would replace or shadow a table that the user wrote, in any format."""
    alternative_names = [
        str(Path(name).with_suffix(suffix)) for name in texts for suffix in (".xlsx", ".tsv")
    ]
    user_files = [name for name in [*texts, *alternative_names] if manifest.is_user_edited(name)]
    if conflicting_files := [
        name for name in user_files if not manifest.has_content(name, texts.get(name) or "")
    ]:
        raise AVVPError(
            f"Nothing was written, because that would replace files in {manifest.directory} that you wrote "
            f"or edited: {format_truncated_list(conflicting_files)}. Move them away, or choose another --out."
        )


def _parse_labelled_rows(text: str) -> set[tuple[str, ...]]:
    """Return the rows that have a label, without the column `timed`."""
    header, *rows = (line.split("\t") for line in text.splitlines() or [""])
    return {
        tuple(cell for column, cell in zip(header, cells) if cell and column != "timed")
        for cells in rows
        if len(cells) > 1 and cells[-1]
    }


def back_up_changed_tables(root: Path, texts: TableTexts) -> list[str]:
    """Back up the tables if `texts` drops a label or an event, because its source may no longer exist."""
    existing_names = [name for name in texts if (root / name).exists()]
    removed_rows = [
        _parse_labelled_rows(read_text(root / name)) - _parse_labelled_rows(texts[name] or "")
        for name in existing_names
    ]
    if not (videos := sorted({row[0] for rows in removed_rows for row in rows})):
        return []
    backup_dir = find_unused_path(root, "earlier")
    backup_dir.mkdir()
    for name in existing_names:
        shutil.copy(root / name, backup_dir)
    return [
        f"The new labels remove or change earlier labels of {format_truncated_list(videos)}, so the earlier "
        f"tables were backed up in {backup_dir}."
    ]
