"""Tables of events: annotations and predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from avvp_zoo.data.tables.names import Lookup, normalize_name
from avvp_zoo.data.tables.table import Table, read_table
from avvp_zoo.data.tables.unused_columns import check_unused_columns
from avvp_zoo.data.tables.values import BOOLEAN_VALUES, parse_modality
from avvp_zoo.structures import Events

EVENT_COLUMNS = ("filename", "onset", "offset", "event_labels")
MODALITY_FLAGS = {"audio": (True, False), "visual": (False, True), "audio-visual": (True, True)}
MODALITY_WORDS = {"audio": "heard", "visual": "seen"}
TIME_COLUMNS = ("onset", "offset", "modality")
MAX_SECONDS = 100_000
# The accepted headers of each column, by descending priority. Case, spacing and units are ignored.
COLUMN_ALIASES = {
    "filename": (
        "filename", "file", "filepath", "path", "media file", "media file name", "begin file", "begin path",
        "video", "video name", "video file", "video path", "audio file", "audio filename", "sound files",
        "wav", "fname", "recording", "clip", "clip name", "name", "video id", "clip id", "ytid",
        "youtube id", "segment id", "audio path", "id",
    ),
    "event_labels": (
        "event labels", "event label", "labels", "label", "classes", "class", "class name", "events", "event",
        "event type", "behavior", "behaviour", "species", "common name", "annotation", "category", "tags",
        "tag", "action", "activity", "call type", "positive labels", "sound", "type",
    ),
    "onset": (
        "onset", "onset time", "start", "start time", "time start", "t start", "begin", "begin time", "from",
        "tmin", "start timestamp", "time", "timestamp",
    ),
    "offset": (
        "offset", "offset time", "end", "end time", "time end", "t end", "stop", "stop time", "finish",
        "to", "tmax", "end timestamp", "stop timestamp",
    ),
    "score": ("score", "confidence", "conf", "probability", "prob"),
    "present": ("present", "presence", "is present"),
}  # fmt: skip


def read_row_modality(table: Table, row: int) -> str:
    if (modality := parse_modality(cell := table.columns["modality"][row])) is None:
        raise table.make_error(row, f"unknown modality {cell!r}. Use {', '.join(MODALITY_FLAGS)}.")
    return modality


def clear_absent_rows(table: Table) -> Table:
    """Empty the labels and times of the rows whose column `present` is false. Their videos stay listed."""
    if "present" not in table.columns:
        return table
    flags = [BOOLEAN_VALUES.get(normalize_name(cell)) for cell in table.columns["present"]]
    for row, flag in enumerate(flags):
        if flag is None and table.columns["event_labels"][row]:
            raise table.make_error(
                row,
                f"the column {table.headers['present']!r} has {table.columns['present'][row]!r}, so it is "
                "unclear whether the event occurs. Write yes or no, or delete the row.",
            )
    cleared_columns = {
        name: ["" if flag is False else cell for cell, flag in zip(table.columns[name], flags)]
        for name in table.columns.keys()
        & {"event_labels", "onset", "offset", "duration", "file_offset", "status"}
    }
    return replace(table, columns=table.columns | cleared_columns)


def has_predict_header(table: Table) -> bool:
    """Return whether `table` has exactly the columns of the `events.tsv` that `avvp predict` writes."""
    headers = {*table.headers.values(), *table.unused_columns}
    return headers - {"model", "segment_seconds"} == {*EVENT_COLUMNS, "modality", "score"}


def _is_empty_event(table: Table, row: int) -> bool:
    return not any(table.columns[name][row] for name in ("onset", "offset", "event_labels"))


def read_prediction_table(path: Path, classes: Lookup | None = None, needs_modality: bool = False) -> Table:
    """Read a table of predicted events, and reject it if a column that is not read could change its score."""
    required = (*EVENT_COLUMNS, "modality") if needs_modality else EVENT_COLUMNS
    optional = [name for name in ("modality", "score", "model", "present") if name not in required]
    table = clear_absent_rows(read_table(path, required, optional, classes, COLUMN_ALIASES))
    check_unused_columns(table, is_truth=False)
    return table


def read_events(path: Path, classes: list[str], modality: str | None = None) -> tuple[list[str], Events]:
    """Return the videos and the events in a table. Unless `modality` is given, a column holds that."""
    if modality is None:
        return parse_events(read_prediction_table(path, Lookup(classes), needs_modality=True), classes)
    table = clear_absent_rows(read_table(path, EVENT_COLUMNS, ["present"], Lookup(classes), COLUMN_ALIASES))
    # A column that only repeats the table's own modality changes nothing.
    unused_columns = {
        header: cells
        for header, cells in table.unused_columns.items()
        if not set(map(parse_modality, set(cells) - {""})) <= {modality, "audio-visual"}
    }
    check_unused_columns(replace(table, unused_columns=unused_columns))
    return parse_events(table, classes, modality)


def parse_events(
    table: Table, classes: list[str], default_modality: str | None = None
) -> tuple[list[str], Events]:
    """Return the videos and the events in `table`. `default_modality` applies to rows that have none."""
    class_lookup = Lookup(classes)
    table = table.select([row for row in range(len(table.line_numbers)) if not _is_empty_event(table, row)])
    onset = table.parse_seconds("onset")
    offset = table.parse_seconds("offset")
    out_of_range = (np.minimum(onset, offset) < 0) | (np.maximum(onset, offset) > MAX_SECONDS)
    if out_of_range.any():
        row = int(out_of_range.argmax())
        span = f"{onset[row]:g} to {offset[row]:g}"
        raise table.make_error(row, f"{span} is out of range. Times are seconds, from 0 to {MAX_SECONDS:,}.")

    names: dict[str, int] = {}
    rows = []
    video = []
    label = []
    flags = []
    for row, name in enumerate(table.columns["filename"]):
        has_modality = "modality" in table.columns and table.columns["modality"][row]
        row_modality = (
            default_modality if default_modality and not has_modality else read_row_modality(table, row)
        )
        if not name or not (row_labels := table.parse_labels(row, class_lookup)):
            raise table.make_error(row, "the filename or the class is empty. Fill it in, or delete the row.")
        for index in row_labels:
            rows.append(row)
            video.append(names.setdefault(name, len(names)))
            label.append(index)
            flags.append(MODALITY_FLAGS[row_modality])
    score = table.parse_numbers("score")[rows] if "score" in table.columns else None
    indices = np.array([video, label], np.int64)
    modalities = np.array(flags, bool).reshape(-1, 2)
    return list(names), Events(indices[0], indices[1], onset[rows], offset[rows], modalities, score)
