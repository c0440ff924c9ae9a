"""Saving reviews into a prediction directory, and keeping its `reviewed.tsv` and its pages current."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

from avvp_zoo.annotations.scope_columns import SCOPE_COLUMNS, format_scope_cells, parse_scopes
from avvp_zoo.data.tables import EVENT_COLUMNS, MODALITY_FLAGS, normalize_name, read_table
from avvp_zoo.data.tables.events import read_row_modality
from avvp_zoo.data.tables.grid_column import append_grid_column, parse_grid_column
from avvp_zoo.data.tables.writing import format_tsv
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.inference.records import read_record, read_records
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.inference.reviews import (
    REVIEWED_MANIFEST,
    REVIEWED_TABLE,
    REVIEWS_DIR,
    Review,
    Scope,
    back_up_review,
    get_labelled_scope,
    get_required_scope,
    scan_reviews,
    write_review,
)
from avvp_zoo.review.pages import refresh_pages
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.manifest import GeneratedFileManifest
from avvp_zoo.utils.paths import find_unused_path
from avvp_zoo.utils.writing import atomic_write, write_text

_LOCK_SCOPE = "reviews"  # not the scope of `avvp predict`, so that edits are saved during a long prediction
_LOADED_EDITS = ".loaded-edits"  # The IDs of the downloaded edits that `--load` has imported, one per line.


class StaleEditError(AVVPError):
    """The edit is based on an outdated revision of the review."""


def _write_table(directory: Path, reviews: Mapping[str, Review]) -> dict[str, Scope]:
    """Write the complete reviews, and return the unchecked scope of the others that are marked reviewed."""
    labelled_scope = get_labelled_scope(reviews.values())
    rows: list[list[str]] = []
    unchecked_scopes = {}
    for name, review in reviews.items():
        scope = review.get_required_scope(read_record(directory, name), labelled_scope)
        if review.is_complete_for(*scope):
            event_rows = [
                [f"{event.onset:.10g}", f"{event.offset:.10g}", event.label, event.modality]
                for event in review.events
            ]
            scope_cells = format_scope_cells(review, read_record(directory, name))
            rows += [[name, *cells, review.video, *scope_cells] for cells in event_rows or [[""] * 4]]
        elif review.reviewed:
            unchecked_scopes[name] = review.find_unchecked(*scope)
    manifest = GeneratedFileManifest(directory / REVIEWED_MANIFEST)
    header, *rows = append_grid_column(
        [[*EVENT_COLUMNS, "modality", "path", *SCOPE_COLUMNS], *rows],
        [reviews[row[0]].segment_seconds for row in rows],
    )
    text = format_tsv(header, rows)
    if not manifest.has_content(REVIEWED_TABLE, text):
        if manifest.is_user_edited(REVIEWED_TABLE):
            backup_path = find_unused_path(directory, "reviewed", ".tsv")
            (directory / REVIEWED_TABLE).rename(backup_path)
            logger.warning(
                f"You wrote or edited {REVIEWED_TABLE}, so it was renamed to {backup_path}. To import its "
                f"reviews, run `avvp review` with --load {backup_path}."
            )
        manifest.write({REVIEWED_TABLE: text})
    return unchecked_scopes


def _scan_reviews_for_update(directory: Path) -> tuple[dict[str, Review], dict[str, AVVPError]]:
    """Like `scan_reviews`, but back up `reviewed.tsv` if it holds the last copy of a damaged review."""
    reviews, errors = scan_reviews(directory)
    table_path = directory / REVIEWED_TABLE
    if errors and table_path.is_file():
        content = table_path.read_bytes()
        # The file name is the first cell of a row.
        row_prefixes = [format_tsv([name, ""], []).rstrip("\r\n").encode() for name in errors]
        if any(b"\n" + prefix in content for prefix in row_prefixes):
            backup_path = find_unused_path(directory, "reviewed", ".tsv")
            with atomic_write(backup_path) as file:
                file.write(content)
            logger.warning(
                f"{REVIEWED_TABLE} has the events of a damaged review file, so it was copied to "
                f"{backup_path}. To restore them, run `avvp review` with --load {backup_path}."
            )
    return reviews, errors


def update_table(directory: Path) -> None:
    """Rewrite `reviewed.tsv`, and warn about damaged reviews, and ticked ones that are incomplete."""
    with lock_directory(directory, _LOCK_SCOPE):
        reviews, errors = _scan_reviews_for_update(directory)
        unchecked_scopes = _write_table(directory, reviews)
    for error in errors.values():
        logger.warning(f"{error} Until then, {REVIEWED_TABLE} omits that video.")
    if unchecked_scopes:
        unchecked = sorted({name for scope in unchecked_scopes.values() for name in chain(*scope)})
        logger.warning(
            f"{len(unchecked_scopes):,} review(s) did not check {format_truncated_list(unchecked)}, so "
            f"{REVIEWED_TABLE} omits them. They are unchanged, and `avvp review` shows what is left to check."
        )


def _refresh_affected_pages(
    directory: Path, old_reviews: Mapping[str, Review], new_reviews: Sequence[Review]
) -> None:
    """Rewrite the pages of `new_reviews`, and of all reviewed videos if their required scope changed."""
    changed_reviews = {review.name: review for review in new_reviews}
    reviews = {**old_reviews, **changed_reviews}
    is_same_scope = get_labelled_scope(reviews.values()) == get_labelled_scope(old_reviews.values())
    videos = (read_record(directory, name) for name in (changed_reviews if is_same_scope else reviews))
    refresh_pages(directory, filter(None, videos))


def _validate_event(video: ParsedVideo, event: Event) -> Event:
    """Return `event` clipped to the video's duration, or raise a ValueError if it is invalid."""
    if not isinstance(event.label, str) or not event.label.strip() or event.modality not in MODALITIES:
        raise ValueError("an event needs a class, and its modality must be audio or visual")
    if not 0 <= event.onset < min(event.offset, video.seconds):
        raise ValueError(
            f"{event.label} from {event.onset} to {event.offset} s must start within the video {video.name}, "
            "and end after it starts"
        )
    confidence = None if event.confidence is None else float(event.confidence)
    return event._replace(offset=min(event.offset, video.seconds), confidence=confidence)


def _build_review(video: ParsedVideo, events: list[Event], reviewed: bool, edit: Mapping[str, Any]) -> Review:
    """Build a review with the scope that the page displayed, because the required scope may have grown."""
    scope = Scope(list(map(str, edit["classes"])), list(map(str, edit["modalities"])))
    unconfirmed = Scope([], []) if reviewed else Scope.from_labels(*edit.get("unconfirmed", ([], [])))
    review = Review.from_events(video, events, reviewed, scope)
    return replace(review, prediction=str(edit["prediction"]), unconfirmed=unconfirmed)


def save_edit(directory: Path, video: ParsedVideo, edit: Mapping[str, Any]) -> int:
    """Store the `edit` that a page sent, and return the review's new revision."""
    events = [_validate_event(video, Event(**event)) for event in edit["events"]]
    review = _build_review(video, events, edit["reviewed"] is True, edit)
    review = replace(review, editor=str(edit["editor"]))
    with lock_directory(directory, _LOCK_SCOPE):
        reviews, errors = _scan_reviews_for_update(directory)
        if (stored := reviews.get(video.name)) is not None:
            # A tab that missed the response to its last edit is not stale.
            if stored.revision != edit["revision"] and stored.editor != review.editor:
                raise StaleEditError(
                    "This video was edited elsewhere since this page was opened. Reload to see that version."
                )
            segment_seconds = min(stored.segment_seconds, review.segment_seconds)
            review = replace(review, revision=stored.revision + 1, segment_seconds=segment_seconds)
        elif video.name in errors:
            back_up_review(directory, video.name)
        write_review(directory, review)
        _write_table(directory, scan_reviews(directory)[0])
        with suppress(AVVPError):  # The static pages are derived files, which the next edit rewrites.
            _refresh_affected_pages(directory, reviews, [review])
    return review.revision


def _parse_table(path: Path, videos: Mapping[str, ParsedVideo]) -> dict[str, Review]:
    table = read_table(path, [*EVENT_COLUMNS, "modality"], ["reviewed", *SCOPE_COLUMNS])
    names = table.columns["filename"]
    if unknown_names := sorted(set(names) - videos.keys()):
        raise AVVPError(
            f"{path} names videos that have no prediction in this directory: "
            f"{format_truncated_list(unknown_names)}. {suggest_name(unknown_names[0], videos)} Correct the "
            "names, or predict those videos first."
        )
    events: dict[str, list[Event]] = {name: [] for name in names}
    timed_table = table.select(table.find_timed_rows())
    for row, (onset, offset) in enumerate(
        zip(timed_table.parse_seconds("onset").tolist(), timed_table.parse_seconds("offset").tolist())
    ):
        video = videos[timed_table.columns["filename"][row]]
        raw_label = timed_table.columns["event_labels"][row]
        label = next(
            (name for name in video.classes if normalize_name(name) == normalize_name(raw_label)), raw_label
        )
        for modality in compress(MODALITIES, MODALITY_FLAGS[read_row_modality(timed_table, row)]):
            try:
                events[video.name].append(_validate_event(video, Event(label, modality, onset, offset, None)))
            except ValueError as error:
                raise timed_table.make_error(row, f"{error}. Correct the row, or delete it.") from error
    for row, label in enumerate(table.columns["event_labels"]):
        if label and not table.columns["onset"][row]:
            raise table.make_error(
                row,
                "a reviewed event needs times. Fill in its onset and offset, or give the table to `avvp init "
                "--labels`, which accepts video-level labels.",
            )
    unreviewed_names = {name for name, cell in zip(names, table.columns.get("reviewed", [])) if cell == "no"}
    stored_scopes = parse_scopes(table)
    # A video with no stored scope counts as checked for every label in the table.
    all_events = list(chain(*events.values()))
    table_scope = Scope.from_labels(
        (event.label for event in all_events), (event.modality for event in all_events)
    )
    reviews = {
        name: Review.from_events(
            videos[name],
            video_events,
            name not in unreviewed_names,
            stored_scopes.get(name) or get_required_scope(videos[name], table_scope),
        )
        for name, video_events in events.items()
    }
    if table_seconds := parse_grid_column(table):
        return {
            name: replace(review, segment_seconds=min(review.segment_seconds, table_seconds))
            for name, review in reviews.items()
        }
    return reviews


def _parse_page_edits(
    path: Path, reviews: Mapping[str, Review], videos: Mapping[str, ParsedVideo]
) -> dict[str, Review]:
    """Return those of a table's `reviews` that a page failed to save, with their edit IDs as `editor`."""
    table = read_table(path, [*EVENT_COLUMNS, "modality"], ["confidence", "edit"])
    timed_table = table.select(table.find_timed_rows())
    key_columns = (timed_table.columns[name] for name in ("filename", "event_labels", "modality"))
    keys = zip(*key_columns, timed_table.parse_seconds("onset").tolist())
    confidences = {key: cell for key, cell in zip(keys, timed_table.columns.get("confidence", [])) if cell}
    edited_reviews = {}
    for row, (name, cell) in enumerate(zip(table.columns["filename"], table.columns.get("edit", []))):
        if not cell:
            continue
        try:
            edit = json.loads(cell)
            events = [
                event._replace(confidence=float(value))
                if (value := confidences.get((name, *event[:3])))
                else event
                for event in reviews[name].events
            ]
            review = _build_review(videos[name], events, reviews[name].reviewed, edit)
            edited_reviews[name] = replace(review, editor=str(edit["id"]))
        except (KeyError, TypeError, ValueError) as error:
            raise table.make_error(
                row, f"the edit or confidence column is invalid ({error!r}). Download the table again."
            ) from error
    return edited_reviews


def load_table(directory: Path, path: Path) -> None:
    """Import the reviews in the table at `path`, for the videos that have no valid review.

    An unsaved edit that was downloaded from a page also replaces an existing review, but only once, so that
    repeating the command does not revert later edits. Every replaced file is kept as a backup.
    """
    videos = read_records(directory)
    loaded_reviews = _parse_table(path, videos)
    page_edits = _parse_page_edits(path, loaded_reviews, videos)
    log_path = directory / REVIEWS_DIR / _LOADED_EDITS
    with lock_directory(directory, _LOCK_SCOPE):
        existing_reviews, errors = scan_reviews(directory)
        loaded_ids = log_path.read_text("utf-8").splitlines() if log_path.exists() else []
        new_edits = {name: review for name, review in page_edits.items() if review.editor not in loaded_ids}
        new_reviews = {
            name: review
            for name, review in (loaded_reviews | page_edits).items()
            if name in new_edits or name not in existing_reviews
        }
        for name, review in new_reviews.items():
            if name in existing_reviews or name in errors:
                logger.info(f"The previous review of {name} is kept as {back_up_review(directory, name)}.")
            revision = existing_reviews[name].revision + 1 if name in existing_reviews else 1
            write_review(directory, replace(review, revision=revision))
        if new_edits:
            write_text(log_path, "\n".join([*loaded_ids, *(review.editor for review in new_edits.values())]))
        _refresh_affected_pages(directory, existing_reviews, list(new_reviews.values()))
    logger.info(f"Loaded {len(new_reviews):,} review(s) from {path}.")
    if repeated_names := [name for name in page_edits if name not in new_reviews]:
        logger.info(
            f"The edit of {format_truncated_list(repeated_names)} was loaded before, so it is skipped."
        )
    if skipped_names := [name for name in loaded_reviews if name not in new_reviews | page_edits]:
        logger.warning(
            f"The table's rows for {format_truncated_list(skipped_names)} were not loaded, because those "
            f"videos already have a review. To load one, first delete its file in {directory / REVIEWS_DIR}."
        )
