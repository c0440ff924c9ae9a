"""Reading labels from files or directories in any supported format."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from avvp_zoo.annotations import audacity, elan, label_studio, sheet
from avvp_zoo.annotations.annotation import Annotation, LabelledVideo, LabelOptions, expand_point_event
from avvp_zoo.annotations.exports import find_unedited_exports
from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.data.tables.activitynet import is_activitynet_file
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.inference.records import read_record
from avvp_zoo.inference.reviews import (
    REVIEWED_MANIFEST,
    REVIEWED_TABLE,
    Review,
    Scope,
    get_labelled_scope,
    read_reviews,
)
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.manifest import GeneratedFileManifest


def _read_file(path: Path, options: LabelOptions) -> tuple[list[LabelledVideo], str]:
    suffix = path.suffix.lower()
    if suffix == ".eaf":
        return elan.read_labels(path, options)
    if suffix == ".json" and not is_activitynet_file(path):
        return label_studio.read_labels(path, options)
    if suffix == ".txt" and audacity.is_label_track(path):
        return audacity.read_labels(path), ""
    return sheet.read_labels(path, options)


def _find_review_dir(source: Path) -> Path | None:
    """Return the directory whose reviews `source` stands for.

    An unedited `reviewed.tsv` stands for the reviews beside it, which also identify each video's content.
    """
    if source.is_dir():
        return source
    if source.name != REVIEWED_TABLE or not source.is_file():
        return None
    is_edited = GeneratedFileManifest(source.parent / REVIEWED_MANIFEST).is_user_edited(REVIEWED_TABLE)
    return None if is_edited or not read_reviews(source.parent) else source.parent


def _warn_about_incomplete_reviews(unchecked_scopes: dict[str, Scope]) -> None:
    if unchecked_scopes:
        unchecked = sorted({name for scope in unchecked_scopes.values() for name in chain(*scope)})
        logger.warning(
            f"The reviews of {format_truncated_list(list(unchecked_scopes))} are skipped, because they did "
            f"not check {format_truncated_list(unchecked)}. Predict these videos with every class and "
            "modality, and finish their reviews with `avvp review`."
        )


def _select_complete_rows(videos: list[LabelledVideo], labelled_scope: Scope) -> list[LabelledVideo]:
    """Return `videos` without those from a table of reviews that are incomplete for `labelled_scope`."""
    complete_videos = []
    unchecked_scopes = {}
    for video in videos:
        review = video.scope and Review(video.names[-1], "", "", [], True, *video.scope, prediction="")
        if not review or review.is_complete_for(*labelled_scope):
            complete_videos.append(video)
        else:
            unchecked_scopes[review.name] = review.find_unchecked(*labelled_scope)
    _warn_about_incomplete_reviews(unchecked_scopes)
    return complete_videos


def _select_complete_reviews(
    directory: Path, reviews: dict[str, Review], labelled_scope: Scope
) -> list[LabelledVideo]:
    """Return the labels of the `reviews` that are complete for their prediction and for `labelled_scope`."""
    videos = []
    unchecked_scopes = {}
    for name, review in reviews.items():
        scope = review.get_required_scope(read_record(directory, name), labelled_scope)
        if review.is_complete_for(*scope):
            annotations = [Annotation(event.label, event.modality, event[2:4]) for event in review.events]
            location = f"{directory}, review of {name}"
            videos.append(
                LabelledVideo(
                    [review.video, name],
                    location,
                    annotations,
                    review.content,
                    scope=scope,
                    segment_seconds=review.segment_seconds,
                )
            )
        elif review.reviewed:
            unchecked_scopes[name] = review.find_unchecked(*scope)
    _warn_about_incomplete_reviews(unchecked_scopes)
    if unreviewed_names := [name for name, review in reviews.items() if not review.reviewed]:
        logger.warning(
            f"The edits of {format_truncated_list(unreviewed_names)} are skipped, because they are not "
            "marked as reviewed. Tick Reviewed on their pages in `avvp review`."
        )
    return videos


def _find_label_files(directory: Path) -> list[Path]:
    paths = [path for path in sorted(directory.rglob("*")) if not path.name.startswith(".")]
    elan_paths = [path for path in paths if path.suffix.lower() == ".eaf"]
    text_paths = [path for path in paths if path.suffix.lower() == ".txt"]
    return elan_paths + [
        path for path in text_paths if "selection" in path.name.lower() or audacity.is_label_track(path)
    ]


def _read_label_files(source: Path, options: LabelOptions) -> list[LabelledVideo]:
    """Return the videos that the file or directory `source` labels, skipping unedited predictions."""
    paths = _find_label_files(source) if source.is_dir() else [source]
    if unedited_paths := find_unedited_exports(paths):
        logger.warning(
            "These files are skipped, because they are still the unedited predictions of `avvp predict`: "
            f"{format_truncated_list(sorted(unedited_paths))}. Correct and save them to use them as labels."
        )
    paths = [path for path in paths if path not in unedited_paths]
    if len({path.suffix.lower() for path in paths}) > 1:
        raise AVVPError(
            f"{source} holds both ELAN and Audacity files, so it is unclear which to use. List the files "
            "themselves after --labels."
        )
    results = [_read_file(path, options) for path in paths]
    for note in dict.fromkeys(note for _, note in results if note):
        logger.info(f"{source}: {note}")
    return [video for videos, _ in results for video in videos]


def _check_spans(video: LabelledVideo) -> None:
    for label, _, span in video.annotations:
        if span and not 0 <= span[0] < span[1] <= MAX_SECONDS:
            raise AVVPError(
                f"{video.source}: {label!r} goes from {span[0]:g} to {span[1]:g}. Give seconds, from 0 to "
                f"{MAX_SECONDS:,}, with each end after its start."
            )


def read_sources(
    sources: Sequence[Path], options: LabelOptions, required_classes: Sequence[str] = ()
) -> list[list[LabelledVideo]]:
    """Return the labelled videos of each source.

    A review is included only if it checked `required_classes`, and every class and modality that any source
    labels. Otherwise its video would become a false negative for the rest.
    """
    review_dirs = {source: directory for source in sources if (directory := _find_review_dir(source))}
    reviews = {source: read_reviews(directory) for source, directory in review_dirs.items()}
    videos = {
        source: [] if source in review_dirs and not source.is_dir() else _read_label_files(source, options)
        for source in sources
    }
    annotations = [annotation for video in chain(*videos.values()) for annotation in video.annotations]
    review_scope = get_labelled_scope(chain(*(by_name.values() for by_name in reviews.values())))
    # A label with no modality may be audio or visual.
    file_modalities = {annotation.modality for annotation in annotations}
    labelled_scope = Scope.from_labels(
        [*required_classes, *review_scope.classes, *(annotation.label for annotation in annotations)],
        MODALITIES
        if file_modalities - set(MODALITIES)
        else [*review_scope.modalities, *filter(None, file_modalities)],
    )
    for source, file_videos in videos.items():
        videos[source] = _select_complete_rows(file_videos, labelled_scope)
        if source in review_dirs:
            videos[source][:0] = _select_complete_reviews(
                review_dirs[source], reviews[source], labelled_scope
            )
        if not videos[source] and (file_videos or source in review_dirs):
            raise AVVPError(
                f"{source} holds no labels: it has no finished review of every class and modality, and no "
                "ELAN, Audacity or Raven file that a person wrote or edited. Review some videos with `avvp "
                "review`, or pass another source to --labels."
            )
    for video in chain(*videos.values()):
        seconds = options.segment_seconds or video.segment_seconds or 1.0
        video.annotations = [expand_point_event(annotation, seconds) for annotation in video.annotations]
        _check_spans(video)
    return [videos[source] for source in sources]
