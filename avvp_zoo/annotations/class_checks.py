"""Checking predicted classes against label files, which do not list the classes that never occur."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

from avvp_zoo.data.tables import Lookup, normalize_name
from avvp_zoo.data.tables.values import parse_number
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import logger

# Shorter names that differ in one letter are distinct words, as Cat and Car are.
_MIN_SUBSTITUTION_LENGTH = 5


def _is_misspelling(name: str, class_name: str) -> bool:
    """Return whether the names differ only in punctuation, in letter order, or by one letter."""
    first, second = (re.sub(r"\W", "", normalize_name(text)) for text in (name, class_name))
    if abs(len(first) - len(second)) > 1 or re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    match_count = sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks())
    allows_substitution = len(first) >= _MIN_SUBSTITUTION_LENGTH or sorted(first) == sorted(second)
    return len(first) + len(second) - 2 * match_count <= (2 if allows_substitution else 1)


def check_predicted_classes(
    path: Path, predicted_classes: Sequence[str], labelled_classes: Sequence[str], is_model_output: bool
) -> None:
    """Warn about predicted classes that no label has, and raise if they seem to be misspelt or indices.

    Args:
        is_model_output: Whether this toolbox wrote `path`, so that its classes are spelt as the model's are.
    """
    lookup = Lookup(labelled_classes)
    unknown_names = [name for name in predicted_classes if lookup.find_index(name) is None]
    if not unknown_names or not labelled_classes:
        return
    misspellings = [
        f"{name!r} for {class_name!r}"
        for name in unknown_names
        for class_name in labelled_classes
        if _is_misspelling(name, class_name)
    ]
    has_indices = any(parse_number(name) is not None for name in unknown_names) and all(
        parse_number(name) is None for name in labelled_classes
    )
    is_disjoint = len(unknown_names) == len(predicted_classes) > 1
    message = (
        f"{path} has {len(unknown_names):,} class(es) that the labels never use: "
        f"{format_truncated_list(list(map(repr, unknown_names)), 10)}."
    )
    if misspellings:
        message += f" Some may be misspelt: {format_truncated_list(misspellings)}."
    if not is_model_output and (misspellings or has_indices or is_disjoint):
        raise AVVPError(
            f"{message} Use the labels' class names, such as {format_truncated_list(labelled_classes)}. If "
            "the names are correct, list every class with --classes."
        )
    logger.warning(f"{message} Their events count as false positives.")
