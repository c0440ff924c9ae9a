"""Spreadsheets of file names and labels, with or without times, including Raven, BORIS and ActivityNet."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from avvp_zoo.annotations.annotation import (
    CLIP_WINDOW_HINT,
    Annotation,
    LabelledVideo,
    LabelOptions,
    guess_video_names,
)
from avvp_zoo.annotations.label_cells import parse_label_cells
from avvp_zoo.annotations.scope_columns import SCOPE_COLUMNS, parse_scopes
from avvp_zoo.data.tables import EVENT_COLUMNS, Lookup, Table, normalize_name, read_table
from avvp_zoo.data.tables.events import (
    COLUMN_ALIASES,
    clear_absent_rows,
    has_predict_header,
    read_row_modality,
)
from avvp_zoo.data.tables.grid_column import GRID_COLUMN, parse_grid_column
from avvp_zoo.data.tables.table import MissingColumnError, split_header
from avvp_zoo.data.tables.unused_columns import describe_relevant_columns, find_relevant_columns
from avvp_zoo.data.tables.values import NULL_VALUES, SPLIT_NAMES
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.inference.records import read_record
from avvp_zoo.utils.console import logger

_ALIASES = {
    **{role: COLUMN_ALIASES[role] for role in ("event_labels", "filename", "onset", "offset", "present")},
    "duration": ("duration", "length", "delta time"),
    "modality": ("modality",),
    "split": ("split", "subset"),
    **{column: (column,) for column in SCOPE_COLUMNS},
    "path": ("path",),  # beside a filename, as in reviewed.tsv
    "status": ("status", "behavior type"),  # BORIS's START, STOP, POINT or STATE
    "file_offset": ("file offset",),  # Raven's onset within its file, where a table spans several
    "frequency": ("low freq hz",),  # implies an audio event
}
_ROLE_ALIASES = {
    "file": "filename",
    "label": "event_labels",
    "class": "event_labels",
    "start": "onset",
    "end": "offset",
}
_OPTION_NAMES = {"filename": "file", "onset": "start", "offset": "end"}
_COLUMN_HINT = (
    "To choose a column yourself, add --column ROLE=HEADER, where ROLE is file, label, start, end, duration, "
    "modality, present or split."
)
_DATE_PATTERN = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_BORIS_STATUSES = {"start", "stop", "point", "state"}
# Without YouTube IDs, it takes this many clips of this length to tell cuts from events.
_MIN_CLIP_COUNT = 10
_MIN_CLIP_SECONDS = 10
_MIN_EQUAL_LENGTH_FRACTION = 0.8
Span = tuple[float, float]


def _get_selected_headers(options: LabelOptions) -> dict[str, str]:
    """Return the header that the user chose for each role. It is empty for a role that is disabled."""
    headers = {
        _ROLE_ALIASES.get(role, role): header for role, header in options.columns.items() if role != "ignore"
    }
    if unknown_roles := [role for role in headers if role not in _ALIASES]:
        raise AVVPError(
            f"--column has no role {unknown_roles[0]!r}. "
            f"{suggest_name(unknown_roles[0], [*_ROLE_ALIASES, *_ALIASES, 'ignore'])}"
        )
    return headers


def _fits_role(role: str, cells: Sequence[str]) -> bool:
    """Return whether a column that was matched by its header also has the values of that role."""
    if role == "onset":  # A camera trap's sheet has each file's recording date, which is not an event time.
        return not any(map(_DATE_PATTERN.search, cells))
    if role not in ("status", "split"):
        return True
    values = set(map(normalize_name, set(cells)))
    return bool(values & (_BORIS_STATUSES if role == "status" else SPLIT_NAMES.keys()))


def _check_unused_columns(table: Table, selected_roles: Collection[str], ignore_option: str) -> None:
    ignored_headers = [header.strip() for header in ignore_option.split(",") if header.strip()]
    ignored_keys = [split_header(header) for header in (ignore_option, *ignored_headers)]
    for role, header in list(table.headers.items()):
        if role != "event_labels" and split_header(header) in ignored_keys:
            table.release_column(role)
    unused_columns = {
        header: cells
        for header, cells in table.unused_columns.items()
        if split_header(header) not in ignored_keys
    }
    # A corrected export of `avvp predict` keeps the scores of its decisions.
    exempt_roles = {*selected_roles, "score"} if has_predict_header(table) else selected_roles
    if not (columns := find_relevant_columns(replace(table, unused_columns=unused_columns), exempt_roles)):
        return
    remedies = [role.remedy for role in columns.values() if role.remedy]
    if any(role.name == "score" for role in columns.values()):
        remedies.append("Delete the rows that are not true labels.")
    if selections := [
        f"--column {shlex.quote(f'{_OPTION_NAMES.get(role.name, role.name)}={header}')}"
        for header, role in columns.items()
        if role.name in _ALIASES
    ]:
        unit_note = (
            " Times must be in seconds."
            if {"onset", "offset"} & {role.name for role in columns.values()}
            else ""
        )
        remedies.append(f"To use them, add {' '.join(selections)}.{unit_note}")
    ignore_argument = shlex.quote(
        f"ignore={','.join([*ignored_headers, *(header.replace(',', ' ') for header in columns)])}"
    )
    raise AVVPError(
        f"{describe_relevant_columns(table, columns)} {' '.join(remedies)} To ignore them, add --column "
        f"{ignore_argument}."
    )


def _read_sheet(path: Path, options: LabelOptions) -> Table:
    selected_headers = _get_selected_headers(options)
    required = list(dict.fromkeys([*filter(selected_headers.get, selected_headers), "event_labels"]))
    optional = [role for role in _ALIASES if role not in (*required, *selected_headers)]
    aliases = _ALIASES | {role: (header,) for role, header in selected_headers.items()}
    try:
        table = read_table(path, required, optional, None, aliases)
    except MissingColumnError as error:
        raise AVVPError(f"{error} {_COLUMN_HINT}") from error
    for role in optional:
        if role in table.columns and not _fits_role(role, table.columns[role]):
            table.release_column(role)
    _check_unused_columns(table, selected_headers, options.columns.get("ignore", ""))
    if not {"filename", "onset"} & table.columns.keys():
        headers = format_truncated_list([*table.headers.values(), *table.unused_columns], 20)
        raise AVVPError(f"{path} has no column of file names; its columns are {headers}. {_COLUMN_HINT}")
    for role in {"onset", "offset", "duration", "modality", "split"} & table.columns.keys():
        table.columns[role] = [
            "" if normalize_name(cell) in NULL_VALUES else cell for cell in table.columns[role]
        ]
    return clear_absent_rows(table)


def _parse_seconds(table: Table, role: str) -> np.ndarray:
    """Return a column of times, with NaN for an empty cell."""
    filled_rows = [row for row, cell in enumerate(table.columns.get(role, [])) if cell]
    seconds = np.full(len(table.line_numbers), np.nan)
    if filled_rows:
        seconds[filled_rows] = table.select(filled_rows).parse_seconds(role)
    return seconds


def _iter_spans(table: Table) -> Iterator[tuple[int, Span | None]]:
    """Yield each row that starts an event or labels a video, with its span."""
    onset = _parse_seconds(table, "onset")
    offset = _parse_seconds(table, "offset")
    if "offset" not in table.columns:
        offset = (
            onset + _parse_seconds(table, "duration")
            if {"onset", "duration"} <= table.columns.keys()
            else onset
        )
    if {"file_offset", "filename"} <= table.columns.keys():
        offset = offset - onset + _parse_seconds(table, "file_offset")
        onset = _parse_seconds(table, "file_offset")
    open_events = defaultdict[tuple[str, ...], list[int]](list)
    for row, status in enumerate(map(normalize_name, table.columns.get("status", [""] * len(onset)))):
        event_key = tuple(
            table.columns[role][row] for role in ("filename", "event_labels") if role in table.columns
        )
        if status == "start":
            open_events[event_key].append(row)
        elif status == "stop":
            if not open_events[event_key]:
                raise table.make_error(row, "this event stops, but never started. Add its START row.")
            start_row = open_events[event_key].pop(0)
            yield start_row, (float(onset[start_row]), float(onset[row]))
        elif status == "point" or np.isfinite([onset[row], offset[row]]).all():
            yield row, (float(onset[row]), float(onset[row] if status == "point" else offset[row]))
        elif np.isnan([onset[row], offset[row]]).all():
            yield row, None
        else:
            raise table.make_error(
                row,
                "the row has only one of its start and end times. Fill in the other; for an instant, give "
                "the same time twice.",
            )
    if unclosed_rows := [row for rows in open_events.values() for row in rows]:
        raise table.make_error(unclosed_rows[0], "this event starts, but never stops. Add its STOP row.")


def _reject_clip_windows(table: Table, spans: Mapping[int, Span | None]) -> None:
    """Raise if each video has one span of a common length, as in AudioSet's segment lists."""
    if "filename" not in table.columns:
        return
    windows = {(table.columns["filename"][row], span) for row, span in spans.items() if span}
    if not windows or len(windows) > len({name for name, _ in windows}):
        return
    length, count = Counter(round(offset - onset, 3) for _, (onset, offset) in windows).most_common(1)[0]
    has_youtube_ids = "".join(split_header(table.headers["filename"])) in ("ytid", "youtubeid")
    if (
        count >= _MIN_EQUAL_LENGTH_FRACTION * len(windows)
        and any(onset >= length for _, (onset, _) in windows)
        and (has_youtube_ids or (count >= _MIN_CLIP_COUNT and length >= _MIN_CLIP_SECONDS))
    ):
        raise AVVPError(
            f"{table.path} gives each video one span, typically of {length:g} s. {CLIP_WINDOW_HINT} If "
            f"they are event times, add --column {shlex.quote('start=' + table.headers['onset'])}."
        )


def _parse_labels(table: Table, timed_rows: Collection[int], classes: Sequence[str]) -> list[list[str]]:
    """Return each row's classes, and warn about the commas whose meaning was inferred."""
    cells = table.columns["event_labels"]
    if table.is_json:
        return [[cell] if cell else [] for cell in cells]
    labels, ambiguous_splits = parse_label_cells(cells, timed_rows, Lookup(classes))
    if comma_labels := sorted({label for row in labels for label in row if "," in label} - set(classes)):
        logger.warning(
            f"{table.path}: these labels contain a comma, and each is read as one class: "
            f"{format_truncated_list(list(map(repr, comma_labels)))}. To list two classes, separate them "
            "with a semicolon."
        )
    if ambiguous_splits:
        logger.warning(
            f"{table.path}: these labels only occur together, and each is read as two classes: "
            f"{format_truncated_list(list(map(repr, ambiguous_splits)))}. If one is a single class, list the "
            "classes in a file for --classes."
        )
    return labels


def _parse_splits(table: Table) -> dict[str, str]:
    """Return the split of each video that has one, by filename."""
    splits: dict[str, str] = {}
    for row, (name, cell) in enumerate(
        zip(table.columns.get("filename", []), table.columns.get("split", []))
    ):
        if not cell:
            continue
        if (split := SPLIT_NAMES.get(normalize_name(cell))) is None or splits.setdefault(
            name, split
        ) != split:
            cause = f"{name} is in both {splits[name]} and {split}" if split else f"unknown split {cell!r}"
            raise table.make_error(
                row, f"{cause}. Give each video one of train, val and test, or add --column split=."
            )
    return splits


def _warn_about_missing_scope(table: Table, labels: list[list[str]], classes: Sequence[str]) -> None:
    """Warn if a table of reviews with no scope supplies negatives for classes that it never names."""
    headers = {*table.headers.values(), *table.unused_columns}
    if not ({*EVENT_COLUMNS, "modality"} <= headers and headers & {"path", "reviewed"}):
        return
    lookup = Lookup(list({label for row_labels in labels for label in row_labels}))
    if unnamed_classes := [name for name in classes if lookup.find_index(name) is None]:
        logger.warning(
            f"{table.path} does not record which classes were checked, so its videos count as having no "
            f"{format_truncated_list(unnamed_classes)}. To use only complete reviews, give the prediction "
            "directory to --labels."
        )


def _get_candidate_names(table: Table, row: int) -> list[str]:
    if "filename" not in table.columns:
        return guess_video_names(table.path)
    name = table.columns["filename"][row]
    # Exported tables use the names of their prediction directory, which may differ from a data root's.
    record = read_record(table.path.parent, name)
    paths = [str(record.path)] if record else table.columns.get("path", [""] * (row + 1))[row : row + 1]
    return [*filter(None, paths), name]


def read_labels(path: Path, options: LabelOptions) -> tuple[list[LabelledVideo], str]:
    """Return the labelled videos, and a note on which columns were used."""
    table = _read_sheet(path, options)
    spans = dict(_iter_spans(table))
    if "onset" not in _get_selected_headers(options):
        _reject_clip_windows(table, spans)
    scopes = parse_scopes(table)
    classes = list(
        dict.fromkeys([*options.classes, *(name for scope in scopes.values() for name in scope.classes)])
    )
    labels = _parse_labels(table, {row for row, span in spans.items() if span}, classes)
    if not set(SCOPE_COLUMNS) <= table.columns.keys():
        _warn_about_missing_scope(table, labels, options.classes)
    splits = _parse_splits(table)
    segment_seconds = parse_grid_column(table) or (1.0 if scopes else None)
    videos: dict[str, LabelledVideo] = {}
    for row, span in spans.items():
        name = table.columns["filename"][row] if "filename" in table.columns else path.name
        if not name or (span and not table.columns["event_labels"][row]):
            raise table.make_error(row, "the filename or the class is empty. Fill it in, or delete the row.")
        modality = "audio" if "frequency" in table.columns else None
        if "modality" in table.columns and table.columns["modality"][row]:
            modality = read_row_modality(table, row)
        if name not in videos:
            videos[name] = LabelledVideo(
                _get_candidate_names(table, row),
                table.get_location(row),
                split=splits.get(name),
                scope=scopes.get(name),
                segment_seconds=segment_seconds,
            )
        videos[name].annotations += [Annotation(label, modality, span) for label in labels[row]]
    if "filename" not in table.columns and not videos:
        videos[path.name] = LabelledVideo(guess_video_names(path), str(path))
    used_columns = ", ".join(f"{header!r} as {role}" for role, header in table.headers.items())
    unused_headers = [repr(header) for header in table.unused_columns if header != GRID_COLUMN]
    unused_note = (
        f" Not used: {format_truncated_list(unused_headers, 20)}. {_COLUMN_HINT}" if unused_headers else ""
    )
    return list(videos.values()), f"Columns used: {used_columns}.{unused_note}"
