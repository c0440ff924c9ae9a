"""The review of one predicted video, stored as `reviews/NAME.json`, and the rule for when it is complete."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from avvp_zoo.data.tables import normalize_name
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import Event, ParsedVideo, get_stream_modalities
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.paths import find_unused_path, get_stat_signature
from avvp_zoo.utils.reading import check_format_version
from avvp_zoo.utils.writing import atomic_write, write_json

FORMAT_VERSION = 2  # Version 1 has no `unconfirmed` or `segment_seconds`.
REVIEWS_DIR = "reviews"
REVIEWED_TABLE = "reviewed.tsv"
REVIEWED_MANIFEST = ".reviewed.json"

# Every saved edit compares the classes of all reviews.
_fold_cached = lru_cache(maxsize=1 << 12)(normalize_name)


class Scope(NamedTuple):
    """The classes and modalities that a review must check, or has not checked."""

    classes: list[str]
    modalities: list[str]

    @classmethod
    def from_labels(cls, classes: Iterable[str], modalities: Iterable[str]) -> Self:
        """Build a scope without duplicates, keeping the first spelling of each class."""
        spellings: dict[str, str] = {}
        for name in classes:
            spellings.setdefault(_fold_cached(name), name)
        unique_modalities = set(modalities)
        return cls(list(spellings.values()), [name for name in MODALITIES if name in unique_modalities])


@dataclass(frozen=True)
class Review:
    """A user's corrections to one prediction. The field names are the keys of the stored file.

    Attributes:
        name: The video's name in the prediction directory.
        video: The path of the media file when the review was saved.
        content: The media file's checksum, as in `ParsedVideo`.
        events: The audio and visual events. Those that the user added or edited have no confidence.
        reviewed: Whether the user confirmed that `events` is exhaustive for `classes` and `modalities`.
        classes: The classes that were checked.
        modalities: The modalities that were checked.
        prediction: The `hash_prediction` of the prediction that the review started from.
        revision: The number of times that the review was saved.
        editor: The ID of the browser tab that saved it last.
        unconfirmed: The classes and modalities that were added to an existing review, until it is marked as
            reviewed again.
        segment_seconds: The length of the shortest segments on which the events were edited.
    """

    name: str
    video: str
    content: str
    events: list[Event]
    reviewed: bool
    classes: list[str]
    modalities: list[str]
    prediction: str
    revision: int = 1
    editor: str = ""
    unconfirmed: Scope = field(default_factory=lambda: Scope([], []))
    segment_seconds: float = 1.0

    @classmethod
    def from_events(cls, video: ParsedVideo, events: list[Event], reviewed: bool, scope: Scope) -> Self:
        """Build a review that checked `scope`, and the classes and modalities of its `events`."""
        scope = Scope.from_labels(
            [*scope.classes, *(event.label for event in events)],
            [*scope.modalities, *(event.modality for event in events)],
        )
        return cls(
            video.name,
            str(video.path),
            video.content,
            events,
            reviewed,
            *scope,
            hash_prediction(video),
            segment_seconds=video.segment_seconds,
        )

    def find_unchecked(self, classes: Sequence[str], modalities: Sequence[str]) -> Scope:
        """Return the subset of `classes` and `modalities` that this review did not check."""
        checked_classes = set(map(_fold_cached, self.classes))
        return Scope(
            [name for name in classes if _fold_cached(name) not in checked_classes],
            [modality for modality in modalities if modality not in self.modalities],
        )

    def is_complete_for(self, classes: Sequence[str], modalities: Sequence[str]) -> bool:
        """Return whether the absence of an event is a true negative in all `classes` and `modalities`."""
        return self.reviewed and not any(self.find_unchecked(classes, modalities))

    def get_required_scope(self, video: ParsedVideo | None, labelled_scope: Scope) -> Scope:
        """Like the function `get_required_scope`, but `video` is None if the prediction was deleted."""
        if video is None:
            return Scope(labelled_scope.classes, self.modalities)
        return get_required_scope(video, labelled_scope)


def get_labelled_scope(reviews: Iterable[Review]) -> Scope:
    """Return the classes and modalities that have an event in any review that is marked as reviewed."""
    events = [event for review in reviews if review.reviewed for event in review.events]
    return Scope.from_labels(sorted({event.label for event in events}), {event.modality for event in events})


def get_required_scope(video: ParsedVideo, labelled_scope: Scope) -> Scope:
    """Return what a review of `video` must check: the scope of its prediction, and `labelled_scope`.

    A modality of `labelled_scope` is not required if the media file has no such stream.
    """
    return Scope.from_labels(
        [*video.classes, *labelled_scope.classes],
        [*video.modalities, *(set(labelled_scope.modalities) & set(get_stream_modalities(video)))],
    )


def hash_prediction(video: ParsedVideo) -> str:
    return hash_values([event[:4] for event in video.unimodal_events])


def get_review_path(directory: Path, name: str) -> Path:
    return directory.absolute() / REVIEWS_DIR / f"{name}.json"


def write_review(directory: Path, review: Review) -> None:
    events = [event._asdict() for event in review.events]
    stored = {"format_version": FORMAT_VERSION, **vars(review), "events": events}
    write_json(
        get_review_path(directory, review.name), stored | {"unconfirmed": review.unconfirmed._asdict()}
    )


def back_up_review(directory: Path, name: str) -> Path:
    """Copy a review file, valid or not, to an unused name beside it, and return that path."""
    path = get_review_path(directory, name)
    backup_path = find_unused_path(path.parent, path.stem, ".json.bak")
    with atomic_write(backup_path) as file:
        file.write(path.read_bytes())
    return backup_path


def _check_field_types(review: Review) -> None:
    """Raise a TypeError or ValueError if a stored value would fail later, where its file is not known."""
    name_lists = [review.classes, review.modalities, *review.unconfirmed]
    if not all(isinstance(names, list) for names in name_lists):
        raise TypeError("classes and modalities must be lists")
    if not isinstance(review.reviewed, bool) or not isinstance(review.revision, int):
        raise TypeError("reviewed must be a boolean, and revision an integer")
    if not 0 < review.segment_seconds < math.inf:
        raise ValueError(f"segment_seconds must be > 0, got {review.segment_seconds}")
    texts = [review.name, review.video, review.content, review.prediction, review.editor]
    "".join(chain(texts, *name_lists, (event.label for event in review.events))).encode()
    for event in review.events:
        is_valid_span = 0 <= event.onset < event.offset < math.inf
        if event.modality not in MODALITIES or not is_valid_span or not math.isfinite(event.confidence or 0):
            raise ValueError(f"{event} has an invalid modality, time or confidence")


@lru_cache(maxsize=1 << 15)
def _parse_review(path: Path, stat_signature: tuple[int, ...]) -> Review:
    stored = json.loads(path.read_bytes())
    check_format_version(path, stored.pop("format_version"), FORMAT_VERSION)
    stored["events"] = [Event(**event) for event in stored["events"]]
    if "unconfirmed" in stored:
        stored["unconfirmed"] = Scope(**stored["unconfirmed"])
    review = Review(**stored)
    _check_field_types(review)
    return review


def _load_review(path: Path) -> Review:
    try:
        return _parse_review(path, tuple(get_stat_signature(path)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise AVVPError(
            f"{path} is not a valid review file ({type(error).__name__}: {error}). Restore it from a backup, "
            "or review that video again."
        ) from error


def read_review(directory: Path, name: str) -> Review | None:
    path = get_review_path(directory, name)
    return _load_review(path) if path.exists() else None


def scan_reviews(directory: Path) -> tuple[dict[str, Review], dict[str, AVVPError]]:
    """Return the valid reviews in a prediction directory and the errors of the others, by video name."""
    reviews_dir = directory.absolute() / REVIEWS_DIR
    reviews = {}
    errors = {}
    for path in sorted(reviews_dir.rglob("*.json")):
        if path.name.startswith("._"):
            continue
        try:
            review = _load_review(path)
        except AVVPError as error:
            errors[path.relative_to(reviews_dir).as_posix().removesuffix(".json")] = error
            continue
        # A file synchronisation tool may leave a conflict copy of a review under another file name.
        if path.stem == review.name.rpartition("/")[2]:
            reviews[review.name] = review
    return reviews, errors


def read_reviews(directory: Path, *, skip_damaged: bool = False) -> dict[str, Review]:
    """Return the reviews in a prediction directory, by video name. A damaged file raises unless skipped."""
    reviews, errors = scan_reviews(directory)
    if errors and not skip_damaged:
        raise next(iter(errors.values()))
    return reviews
