"""Parsing single cells: numbers, timestamps, booleans, modalities and splits."""

import math
import re

from avvp_zoo.data.tables.names import normalize_name

# These spellings are compared after `normalize_name`.
NULL_VALUES = ("", "na", "n/a", "nan", "none", "null", "-", "#n/a")
BOOLEAN_VALUES = {
    **dict.fromkeys(["yes", "y", "true", "1", "1.0", "x", "present", "pos", "positive"], True),
    **dict.fromkeys(["no", "n", "false", "0", "0.0", "not present", "absent", "neg", "negative"], False),
}
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_MODALITY_NAMES = {
    **dict.fromkeys(["audio", "heard"], "audio"),
    **dict.fromkeys(["visual", "seen"], "visual"),
    **dict.fromkeys(["audiovisual", "both", "heardandseen"], "audio-visual"),
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_TIMESTAMP = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")


def parse_modality(text: str) -> str | None:
    return _MODALITY_NAMES.get(re.sub(r"[ -]", "", normalize_name(text)))


def parse_number(text: str) -> float | None:
    """Return a finite number with a decimal point or comma, or None."""
    if _NUMBER.fullmatch(text) and math.isfinite(value := float(text.replace(",", "."))):
        return value
    return None


def parse_timestamp(text: str) -> float | None:
    """Return `[h:]mm:ss` in seconds, or None."""
    if not (match := _TIMESTAMP.fullmatch(text)):
        return None
    hours, minutes, seconds = (float(component.replace(",", ".")) for component in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds
