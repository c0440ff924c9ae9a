"""The exception for user errors, and helpers that format its messages."""

import difflib
from collections.abc import Iterable, Sequence

from avvp_zoo.utils.console import escape_unprintable, escape_unprintable_lines

_MIN_SIMILARITY = 0.65  # difflib's ratio; `Dgo` scores 0.67 against `Dog`
_MAX_LISTED_NAMES = 12


class AVVPError(Exception):
    """A problem that the user can fix, such as a wrong path or a misspelt setting.

    Commands print its message without a traceback, and exit with status 1.
    """

    def __str__(self) -> str:
        return escape_unprintable_lines(super().__str__())


def summarize_error(error: Exception) -> str:
    """Return the start of a library's error, or the name of its type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that offers a valid name close to `name`, or else lists the valid names."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    lowercase = name.lower()
    matches = difflib.get_close_matches(lowercase, by_lowercase, n=1, cutoff=_MIN_SIMILARITY)
    # An abbreviation, such as `epochs` for `max_epochs`, is close although its similarity may be low.
    matches += sorted((key for key in by_lowercase if len(lowercase) > 2 and lowercase in key), key=len)
    if matches:
        return f"Did you mean {by_lowercase[matches[0]]!r}?"
    if not by_lowercase:
        return "None is accepted here."
    return f"Valid names are {format_truncated_list(list(by_lowercase.values()), _MAX_LISTED_NAMES)}."


def format_truncated_list(items: Sequence[object], limit: int = 3) -> str:
    """Join the first `limit` items, and append the count of the others."""
    prefix = ", ".join(escape_unprintable(str(item)) for item in items[:limit])
    return prefix if len(items) <= limit else f"{prefix} and {len(items) - limit:,} more"
