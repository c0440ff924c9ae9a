"""Batch prediction: many media files into one output directory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from avvp_zoo.data.tables import MAX_SECONDS
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.extraction.batch_status import BatchStatus
from avvp_zoo.extraction.extract import extract_into
from avvp_zoo.extraction.naming import PREVIEWS_DIR_NAME, find_videos, list_input_paths
from avvp_zoo.inference.clips import archive_clips, delete_stale_clips, remove_partial_clips, save_clips
from avvp_zoo.inference.predictor import Predictor
from avvp_zoo.inference.records import check_output_paths, get_output_paths, read_records, was_deleted
from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.utils.console import logger, show_progress
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.threads import consume_in_background
from avvp_zoo.utils.writing import list_missing_directories, remove_partial_files, remove_unused_directories

_SAVE_QUEUE_SIZE = 32  # predictions that may wait for the disk while the next ones are computed


class Renderer(Protocol):
    """Writes the files of one output directory. `predict_files` calls it with that directory locked."""

    output_dir: Path

    def begin_batch(self, names: Collection[str]) -> None:
        """Prepare for a batch of videos with these `names`."""

    def write_video(self, video: ParsedVideo, audio_track: int | None) -> None:
        """Write the files that `get_output_paths` lists for `video`."""

    def write_summary(self, videos: Sequence[ParsedVideo], deleted_videos: Sequence[ParsedVideo]) -> None:
        """Write the files that cover the whole directory. `deleted_videos` have no media file any more."""


def _is_up_to_date(video: ParsedVideo | None, path: Path, predictor: Predictor, output_dir: Path) -> bool:
    if video is None or not path.is_file() or video.request != predictor.hash_request(path):
        return False
    return all(output_path.exists() for output_path in get_output_paths(video.name, output_dir))


def _find_deleted_videos(
    records: Mapping[str, ParsedVideo], input_paths: Sequence[Path]
) -> dict[str, ParsedVideo]:
    input_dirs = [path.resolve() for path in input_paths if path.is_dir()]
    return {
        name: video
        for name, video in records.items()
        if not video.path.exists() and (was_deleted(video) or any(map(video.path.is_relative_to, input_dirs)))
    }


def _write_summary(renderer: Renderer, input_paths: Sequence[Path]) -> None:
    records = read_records(renderer.output_dir)
    deleted_videos = _find_deleted_videos(records, input_paths)
    videos = [video for name, video in records.items() if name not in deleted_videos]
    renderer.write_summary(videos, list(deleted_videos.values()))
    if deleted_videos:
        logger.info(
            f"The video files of {format_truncated_list(sorted(deleted_videos))} no longer exist, so "
            "events.tsv omits them."
        )
    if len(model_names := sorted({video.model_name for video in videos})) > 1:
        logger.warning(
            f"{renderer.output_dir} holds predictions from another model or with other classes, so "
            f"events.tsv has a column that names each row's model: {format_truncated_list(model_names)}. "
            "Predict all the videos with one model, or give each model its own --out."
        )


def _claim_names(
    paths: Sequence[Path], records: Mapping[str, ParsedVideo], predictor: Predictor, lifetime: ExitStack
) -> dict[Path, str]:
    named_videos = {name: video.source_video for name, video in records.items()}
    if predictor.features is None:
        return find_videos(paths, named_videos)
    # A video has the same name in the feature set, so that reviews match its data root.
    return lifetime.enter_context(predictor.features.claim_names(paths, other_videos=named_videos))


def predict_files(
    predictor: Predictor,
    videos: PathLike | Iterable[PathLike],
    renderer: Renderer,
    on_result: Callable[[ParsedVideo], object] = print,
    *,
    clips: bool = False,
    padding: float = 1,
) -> BatchStatus:
    """Predict the videos that have no up-to-date result in `renderer.output_dir`, and write its summary.

    A file that fails does not stop the others. Another call for the same directory waits for this one.

    Args:
        videos: Media files, or directories to search for them.
        on_result: Called with each video's prediction, whether it is new or stored.
        clips: Whether to cut each event into a file, with `padding` seconds before and after it.

    Returns:
        The files that were predicted, skipped or failed.
    """
    if not padding >= 0:
        raise AVVPError(f"--padding must be >= 0 seconds, got {padding}.")
    input_paths = list_input_paths(videos)
    output_dir = renderer.output_dir
    features = predictor.features
    status = BatchStatus()

    def iter_predictions() -> Iterator[ParsedVideo]:
        for path, name in names.items():
            if path not in pending_names:
                on_result(records[name])
            elif path not in status.failed:
                with status.record_media_error(path):
                    video = predictor(path, name)
                    on_result(video)
                    yield video

    def save_prediction(video: ParsedVideo) -> None:
        with status.record_media_error(video.path):
            renderer.write_video(video, predictor.audio_track)
            records[video.name] = video
            status.done.append(video.path)
            delete_stale_clips(video, output_dir)

    created_dirs = list_missing_directories(output_dir)
    with lock_directory(output_dir, "predict"), ExitStack() as stack:
        stack.callback(remove_unused_directories, created_dirs)
        remove_partial_clips(output_dir)
        remove_partial_files(output_dir / PREVIEWS_DIR_NAME)
        records = read_records(output_dir)
        names = _claim_names(input_paths, records, predictor, stack)
        for path, name in names.items():
            check_output_paths(path, name, output_dir)
        renderer.begin_batch(names.values())
        pending_names = {
            path: name
            for path, name in names.items()
            if not _is_up_to_date(records.get(name), path, predictor, output_dir)
        }
        status.skipped = [path for path in names if path not in pending_names]
        try:
            if features:  # A finished video may have been predicted without saving its features.
                extraction = extract_into(features, names, predictor.runtime, max_seconds=MAX_SECONDS)
                status.failed = extraction.failed
            consume_in_background(iter_predictions(), save_prediction, _SAVE_QUEUE_SIZE)
        finally:  # After Ctrl-C, the summary still lists the finished videos.
            if records:
                _write_summary(renderer, input_paths)
        if clips:
            for video in _find_deleted_videos(records, input_paths).values():
                with status.record_media_error(video.path):
                    archive_clips(video, output_dir)
            with show_progress("Cutting clips", len(status.skipped) + len(status.done)) as advance:
                for path in (*status.skipped, *status.done):
                    with status.record_media_error(path):
                        video = replace(records[names[path]], path=path)
                        save_clips(video, output_dir, padding, predictor.audio_track)
                    advance(1)
    return status
