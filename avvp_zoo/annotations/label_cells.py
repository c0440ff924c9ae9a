"""Splitting label cells into classes, where a comma may also be part of a class name."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from avvp_zoo.data.tables import Lookup, normalize_name
from avvp_zoo.data.tables.values import NULL_VALUES


class ParsedLabels(NamedTuple):
    labels: list[list[str]]  # by cell
    ambiguous_splits: list[str]  # the pairs that were read as two classes, but only ever occur together


def _split_on_commas(text: str, class_lookup: Lookup) -> list[str]:
    """Split `text` at commas, except within a class name in `class_lookup`."""
    pieces = text.split(",")
    for stop in range(len(pieces), 1, -1):
        if class_lookup.find_index(prefix := ",".join(pieces[:stop]).strip()) is not None:
            return [prefix, *_split_on_commas(",".join(pieces[stop:]), class_lookup)]
    return [pieces[0], *_split_on_commas(",".join(pieces[1:]), class_lookup)] if len(pieces) > 1 else pieces


def parse_label_cells(
    cells: Sequence[str], timed_rows: Collection[int], class_lookup: Lookup
) -> ParsedLabels:
    """Return each cell's classes.

    A lower-case piece after a comma and a space continues a name if it only ever follows the same piece, and:
    - the name is capitalised, as in AudioSet's `Chicken, rooster`, or its row has event times; or
    - the two pieces only occur together, and the table has such a pair of phrases, as in VGGSound's
      `donkey, ass braying`.
    """
    pieces_by_cell = {
        cell: [[cell]]
        if class_lookup.find_index(cell) is not None
        else [_split_on_commas(text, class_lookup) for text in re.split(r"[;\n]", cell)]
        for cell in dict.fromkeys(cells)
    }
    piece_lists = [pieces for cell in pieces_by_cell.values() for pieces in cell]
    predecessors = defaultdict[str, set[str]](set)
    successors = defaultdict[str, set[str]](set)
    for pieces in piece_lists:
        for previous_key, key in pairwise(["", *map(normalize_name, pieces), ""]):
            predecessors[key].add(previous_key)
            successors[previous_key].add(key)

    def may_continue(piece: str) -> bool:
        return (
            piece.startswith(" ")
            and piece.strip()[:1].islower()
            and len(predecessors[normalize_name(piece)]) == 1
            and class_lookup.find_index(piece.strip()) is None
        )

    inseparable_pairs = {
        (first, second)
        for pieces in piece_lists
        for first, second in pairwise(pieces)
        if may_continue(second) and len(successors[normalize_name(first)]) == 1
    }
    has_phrases = any(" " in piece.strip() for pair in inseparable_pairs for piece in pair)

    labels = []
    ambiguous_splits = set()
    for row, cell in enumerate(cells):
        names = []
        for pieces in pieces_by_cell[cell]:
            names.append(pieces[0].strip())
            for previous_piece, piece in pairwise(pieces):
                is_inseparable = (previous_piece, piece) in inseparable_pairs
                if may_continue(piece) and (
                    names[-1][:1].isupper() or row in timed_rows or (is_inseparable and has_phrases)
                ):
                    names[-1] += f",{piece}".rstrip()
                    continue
                names.append(piece.strip())
                if is_inseparable:
                    ambiguous_splits.add(f"{previous_piece},{piece}".strip())
        labels.append(
            [
                name if is_class else name.rstrip(".\0")
                for name in names
                if (is_class := class_lookup.find_index(name) is not None)
                or normalize_name(name.rstrip(".\0")) not in NULL_VALUES
            ]
        )
    return ParsedLabels(labels, sorted(ambiguous_splits))
