"""The video pages and their index. They are read-only as files, and editable when served."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader

from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.naming import PREVIEWS_DIR_NAME
from avvp_zoo.inference.records import read_record, read_records, was_deleted
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.inference.reviews import (
    Review,
    Scope,
    get_labelled_scope,
    get_required_scope,
    hash_prediction,
    read_review,
    read_reviews,
    scan_reviews,
)
from avvp_zoo.structures import count_segments
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.paths import iter_numbered_names, make_relative_url
from avvp_zoo.utils.writing import write_text

# Each page's scripts share one scope, in this order.
SCRIPTS = {
    "video": ["shared.js", "recovery.js", "saving.js", "edits.js", "timeline.js", "form.js", "controls.js"],
    "index": ["shared.js", "recovery.js", "thumbnails.js", "index.js"],
}
# The start of `page.html.jinja`, which distinguishes a generated index from a user's file.
_INDEX_PREFIX = (
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="generator" content="avvp_zoo index">\n'
)
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "web"), autoescape=True, trim_blocks=True, auto_reload=False
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}


@cache
def read_asset(name: str) -> str:
    return files(__package__).joinpath("web", name).read_text("utf-8")


def render_document(
    title: str, body: str, scripts: Sequence[str] = (), data: Any = None, is_index: bool = False
) -> str:
    """Return an HTML page. `body` is trusted markup, while `title` and the scripts' `data` are escaped."""
    return _TEMPLATES.get_template("page.html.jinja").render(
        title=title, body=body, scripts=list(map(read_asset, scripts)), data=data, is_index=is_index
    )


def find_previews(video: ParsedVideo, directory: Path) -> list[Path]:
    """Return the browser-playable transcodes of `video`."""
    return list((directory / PREVIEWS_DIR_NAME).glob(f"{hash_values(video.name)}-*.webm"))


def get_playable_path(video: ParsedVideo, directory: Path) -> Path:
    return [*find_previews(video, directory), video.path][0]


def find_index_path(directory: Path, new_names: Iterable[str] = ()) -> Path:
    """Return the path of `index.html`, or a numbered name if a video or a user's file has that name."""
    reserved_stems = {name.casefold() for name in new_names}
    for stem in iter_numbered_names("index"):
        path = directory / f"{stem}.html"
        file_prefix = _INDEX_PREFIX
        with suppress(FileNotFoundError), path.open("rb") as file:
            file_prefix = file.read(len(_INDEX_PREFIX))
        if file_prefix == _INDEX_PREFIX and stem not in reserved_stems and not read_record(directory, stem):
            break
    return path


def _apply_review(
    video: ParsedVideo, review: Review | None, labelled_scope: Scope
) -> tuple[list[Event], str]:
    """Return the reviewed events plus the predicted ones in any unchecked scope, and the review state."""
    if review is None:
        return video.unimodal_events, "new"
    scope = get_required_scope(video, labelled_scope)
    classes, modalities = review.find_unchecked(*scope)
    unchecked_events = [
        event for event in video.unimodal_events if event.label in classes or event.modality in modalities
    ]
    state = "reviewed" if review.is_complete_for(*scope) else "incomplete" if review.reviewed else "edited"
    return review.events + unchecked_events, state


def _find_unconfirmed_scope(review: Review | None, required_scope: Scope) -> Scope:
    """Return the classes and modalities that became required after `review` began, until it is ticked."""
    if review is None:
        return Scope([], [])
    classes, modalities = review.find_unchecked(*required_scope)
    return Scope.from_labels(
        [*review.unconfirmed.classes, *classes], [*review.unconfirmed.modalities, *modalities]
    )


def render_page(
    video: ParsedVideo,
    directory: Path,
    index_path: Path | None = None,
    served: bool = False,
    labelled_scope: Scope | None = None,
) -> str:
    """Return a video's page. Pass `labelled_scope` to avoid reading all reviews for each of many pages."""
    page_dir = (directory / f"{video.name}.html").parent
    root_url = "../" * video.name.count("/") or "./"
    review = review_error = None
    try:
        review = read_review(directory, video.name)
    except AVVPError as error:
        review_error = str(error)
    needs_all_reviews = served or (review and not labelled_scope)
    all_reviews = read_reviews(directory, skip_damaged=True).values() if needs_all_reviews else []
    labelled_scope = labelled_scope or get_labelled_scope(all_reviews)
    scope = get_required_scope(video, labelled_scope)
    events, state = _apply_review(video, review, labelled_scope)
    data = {
        "name": video.name,
        "id": video.id,
        "served": served,
        "source": f"{root_url}media?name={quote(video.name)}"
        if served
        else make_relative_url(get_playable_path(video, directory), page_dir),
        "index": root_url if served else index_path and make_relative_url(index_path, page_dir),
        "seconds": video.seconds,
        "segments": count_segments(video.seconds, video.segment_seconds),
        "segmentSeconds": video.segment_seconds,
        "classes": scope.classes,
        "addedClasses": sorted({event.label for review in all_reviews for event in review.events}),
        "modalities": scope.modalities,
        "predicted": video.unimodal_events,
        "prediction": hash_prediction(video),
        "events": events,
        "state": state,
        "review": review
        and {key: getattr(review, key) for key in ("revision", "prediction", "classes", "modalities")},
        "reviewError": review_error if served else None,
        "unconfirmed": _find_unconfirmed_scope(review, scope),
        "notes": video.notes,
    }
    return render_document(video.title, read_asset("video.html"), SCRIPTS["video"], data)


def render_index(directory: Path, videos: Iterable[ParsedVideo] | None = None, served: bool = False) -> str:
    """Return the index of `videos`, by default those in `directory` that have a media file or a review."""
    reviews, review_errors = scan_reviews(directory)
    labelled_scope = get_labelled_scope(reviews.values())
    if videos is None:
        videos = [
            video
            for name, video in read_records(directory).items()
            if name in reviews or name in review_errors or not was_deleted(video)
        ]
    previews = {path.name.partition("-")[0]: path for path in (directory / PREVIEWS_DIR_NAME).glob("*.webm")}
    rows = []
    modalities = set[str]()
    for video in sorted(videos, key=lambda video: (video.certainty, video.name)):
        events, state = _apply_review(video, reviews.get(video.name), labelled_scope)
        modalities.update(video.modalities, (event.modality for event in events))
        playable_path = previews.get(hash_values(video.name), video.path)
        rows.append(
            {
                "name": video.name,
                "id": video.id,
                "file": "/".join(video.path.parts[-3:]),
                "page": quote(f"{video.name}.html"),
                "source": f"media?name={quote(video.name)}"
                if served
                else make_relative_url(playable_path, directory),
                "seconds": video.seconds,
                "certainty": video.certainty,
                "state": "damaged" if video.name in review_errors else state,
                "labels": sorted({event[:2] for event in events}),
            }
        )
    data = {"served": served, "videos": rows, "modalities": sorted(modalities)}
    return render_document(
        directory.resolve().name, read_asset("index.html"), SCRIPTS["index"], data, is_index=True
    )


def refresh_pages(directory: Path, videos: Iterable[ParsedVideo]) -> None:
    """Rewrite the pages of `videos` and the index, so that the static files show the current reviews."""
    index_path = find_index_path(directory)
    labelled_scope = get_labelled_scope(read_reviews(directory, skip_damaged=True).values())
    for video in videos:
        page = render_page(video, directory, index_path, labelled_scope=labelled_scope)
        write_text(directory / f"{video.name}.html", page)
    write_text(index_path, render_index(directory))
