"""The columns of `reviewed.tsv` that record which classes and modalities each review checked."""

import csv
import io
from collections.abc import Sequence

from avvp_zoo.data.tables import Table, parse_modality
from avvp_zoo.inference.result import ParsedVideo, get_stream_modalities
from avvp_zoo.inference.reviews import Review, Scope
from avvp_zoo.structures import MODALITIES

SCOPE_COLUMNS = ("checked_classes", "checked_modalities")


def _format_list(names: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(names)
    return text.getvalue().removesuffix("\r\n")


def _parse_list(cell: str) -> list[str]:
    rows = csv.reader(io.StringIO(cell), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def format_scope_cells(review: Review, video: ParsedVideo | None) -> list[str]:
    """Return the cells of `SCOPE_COLUMNS`. A modality whose stream the file lacks counts as checked."""
    streams = get_stream_modalities(video) if video else MODALITIES
    modalities = [name for name in MODALITIES if name in review.modalities or name not in streams]
    return [_format_list(review.classes), _format_list(modalities)]


def parse_scopes(table: Table) -> dict[str, Scope]:
    """Return the checked scope by filename, for the videos that have one on any of their rows."""
    if not {"filename", *SCOPE_COLUMNS} <= table.columns.keys():
        return {}
    scopes: dict[str, Scope] = {}
    rows = zip(*(table.columns[column] for column in ("filename", *SCOPE_COLUMNS)))
    for name, class_cell, modality_cell in dict.fromkeys(rows):
        if class_cell or modality_cell:
            modalities = set(map(parse_modality, _parse_list(modality_cell)))
            previous = scopes.get(name, Scope([], []))
            scopes[name] = Scope.from_labels(
                [*previous.classes, *_parse_list(class_cell)],
                MODALITIES
                if "audio-visual" in modalities
                else [*previous.modalities, *filter(None, modalities)],
            )
    return scopes
