"""Detecting the unused columns of a label or event table that would change the result if they were read."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from avvp_zoo.data.tables.names import normalize_name
from avvp_zoo.data.tables.table import Table, split_header
from avvp_zoo.data.tables.values import (
    BOOLEAN_VALUES,
    NULL_VALUES,
    SPLIT_NAMES,
    parse_modality,
    parse_number,
    parse_timestamp,
)
from avvp_zoo.errors import AVVPError

LOW_SCORE_FRACTION = 0.5
_RANGE = re.compile(r"[\[(]?\d[\d:.]*\s*(-|–|to|,\s)\s*\d[\d:.]*[\])]?")
_REJECTION = re.compile(
    r"not[ -]?present|absent|neg|negative|reject(ed)?|false (positive|alarm)"
    r"|incorrect|invalid|deleted|excluded"
)

# Each pattern is searched for in a header's lower-case words.
_ONSET_HEADER = re.compile(r"\b(start|begin|onset)\w*|\b(time|timestamps?|sec|seconds?|frame)$")
_OFFSET_HEADER = re.compile(r"\b(end|stop|offset|finish|until)(s|time|frame|sec)?\b")
_METADATA_HEADER = re.compile(
    r"\b(duration|length|total|num|count|frames|size|width|height|rate|fps|freq\w*|lat|latitude|lon|longitude"
    r"|year|id|index|fold)\b"
)
_RANGE_HEADER = re.compile(r"\b(time|timestamp|segment|span|interval|range|when)s?\b")
_FILE_HEADER = re.compile(r"\b(id|file|filename|video|vid|clip|path|recording|url)\b")
_SCORE_HEADER = re.compile(r"\b(score|conf|confidence|prob|probability|likelihood|logit|certainty)s?\b|^p$")
_EXTRA_LABEL_HEADER = re.compile(
    r"^(secondary|second|other|additional|extra) (label|class|species|tag)|^(label|class|species|tag) ?\d$"
)
_INCLUSION_HEADER = re.compile(
    r"\b(presen(t|ce)|valid|correct|verified|reviewed|confirmed|accepted|approved|keep|included?|positive"
    r"|detected|occurs|exists|active|audible|visible|heard|seen|count)\b"
)
_EXCLUSION_HEADER = re.compile(
    r"\b(absent|negative|excluded?|ignored?|deleted?|reject(ed)?|discard(ed)?|skip|invalid|off ?screen)\b"
)


def get_score_scale(scores: Collection[float]) -> float:
    """Return 1 for probabilities, and the maximum for percentages or unbounded scores."""
    return max(1, max(scores, default=1))


def _parse_numbers(cells: Sequence[str]) -> list[float]:
    """Return the numbers or timestamps in `cells`, or an empty list if any cell holds something else."""
    values = [parse_number(cell) if ":" not in cell else parse_timestamp(cell) for cell in cells]
    return [] if None in values else [value for value in values if value is not None]


def _is_onset(header: str, cells: list[str]) -> bool:
    is_range = _RANGE_HEADER.search(header) and all(map(_RANGE.fullmatch, cells))
    is_time = _ONSET_HEADER.search(header) and not _METADATA_HEADER.match(header) and _parse_numbers(cells)
    return bool(is_range or is_time)


def _is_offset(header: str, cells: list[str]) -> bool:
    return bool(_OFFSET_HEADER.search(header) and _parse_numbers(cells))


def _is_filename(header: str, cells: list[str]) -> bool:
    return bool(_FILE_HEADER.search(header)) and not _parse_numbers(cells)


def _is_modality(header: str, cells: list[str]) -> bool:
    return "modalit" in header or (
        all(parse_modality(cell) or cell in ("video", "sound", "av") for cell in cells)
        and set(cells) != {"video"}  # a media type
    )


def _is_split(header: str, cells: list[str]) -> bool:
    return len(set(cells)) > 1 and set(cells) <= SPLIT_NAMES.keys()


def _is_row_filter(header: str, cells: list[str]) -> bool:
    flags = set(map(BOOLEAN_VALUES.get, cells))
    return bool(
        any(map(_REJECTION.fullmatch, cells))
        or (False in flags and _INCLUSION_HEADER.search(header))
        or (True in flags and _EXCLUSION_HEADER.search(header))
    )


def _is_score(header: str, cells: list[str]) -> bool:
    scores = _parse_numbers([cell.rstrip("% ") for cell in cells]) if _SCORE_HEADER.search(header) else []
    return bool(scores) and min(scores) < LOW_SCORE_FRACTION * get_score_scale(scores)


def _is_extra_label(header: str, cells: list[str]) -> bool:
    return bool(_EXTRA_LABEL_HEADER.search(header)) and set(cells) != {"[]"}


class ColumnRole(NamedTuple):
    name: str  # the column of `Table` that has this role
    matches: Callable[[str, list[str]], bool]  # takes a header and its distinct non-null cells, normalised
    description: str
    remedy: str = ""  # replaces the hint on how to select the column, if no reader has this role


_ROLES = (
    ColumnRole("offset", _is_offset, "holds end times"),
    ColumnRole("onset", _is_onset, "holds event times"),
    ColumnRole("filename", _is_filename, "names the videos"),
    ColumnRole("modality", _is_modality, "holds modalities"),
    ColumnRole("split", _is_split, "assigns the videos to splits"),
    ColumnRole("score", _is_score, "holds confidences, some of them low"),
    ColumnRole("filter", _is_row_filter, "marks rows that are not events", "Delete those rows."),
    ColumnRole("extra_labels", _is_extra_label, "holds more labels", "Move them into the label column."),
)


def _is_time_pair(first: list[str], second: list[str]) -> bool:
    """Return whether two columns hold intervals, whatever the language of their headers."""
    rows = [row for row in zip(first, second) if any(row)]
    onsets = _parse_numbers([onset for onset, _ in rows])
    offsets = _parse_numbers([offset for _, offset in rows])
    is_varied = len(set(onsets)) > 1 and len(set(offsets)) > 1
    return is_varied and all(0 <= onset < offset for onset, offset in zip(onsets, offsets))


def find_relevant_columns(table: Table, exempt_roles: Collection[str] = ()) -> dict[str, ColumnRole]:
    """Return the unused columns, by header, that seem to have a role that `table` has no column for."""
    filled_roles = {*table.columns, *exempt_roles}
    if {"onset", "duration"} <= table.columns.keys():
        filled_roles.add("offset")
    roles = [role for role in _ROLES if role.name not in filled_roles]
    relevant_columns = {}
    for header, raw_cells in table.unused_columns.items():
        cells = [cell for cell in map(normalize_name, set(raw_cells)) if cell not in NULL_VALUES]
        words = " ".join(split_header(header))
        if cells and (role := next((role for role in roles if role.matches(words, cells)), None)):
            relevant_columns[header] = role
    if not {"onset", "offset"} & filled_roles:
        for (first, first_cells), (second, second_cells) in pairwise(table.unused_columns.items()):
            is_metadata = _METADATA_HEADER.search(" ".join(split_header(f"{first} {second}")))
            if not relevant_columns and not is_metadata and _is_time_pair(first_cells, second_cells):
                relevant_columns = {second: _ROLES[0], first: _ROLES[1]}
    return {header: relevant_columns[header] for header in table.unused_columns if header in relevant_columns}


def describe_relevant_columns(table: Table, columns: dict[str, ColumnRole]) -> str:
    descriptions = ", and ".join(f"{header!r} {role.description}" for header, role in columns.items())
    return f"{table.path} has unused columns that could change the result: it looks as if {descriptions}."


def check_unused_columns(table: Table, exempt_roles: Collection[str] = (), is_truth: bool = True) -> None:
    """Raise if an unused column could change the result. This is for tables that --column does not reach."""
    if not (columns := find_relevant_columns(table, {"split", *exempt_roles})):
        return
    remedies = [
        "Delete the rows that are not true labels."
        if role.name == "score" and is_truth
        else role.remedy or f"To use {header!r}, rename it to {role.name}."
        for header, role in columns.items()
    ]
    raise AVVPError(
        f"{describe_relevant_columns(table, columns)} {' '.join(remedies)} To ignore a column, delete it."
    )
