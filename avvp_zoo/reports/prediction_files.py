"""Rendering predictions as files. docs/reference/prediction.md gives their formats."""

from collections.abc import Collection, Sequence
from pathlib import Path

from avvp_zoo.annotations.exports import check_formats, export_predictions
from avvp_zoo.extraction.naming import PREVIEWS_DIR_NAME
from avvp_zoo.inference.records import check_output_paths, get_output_paths, write_record
from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.inference.reviews import Scope, get_labelled_scope, read_reviews
from avvp_zoo.reports.prediction_timeline import draw_timeline
from avvp_zoo.review.pages import find_index_path, find_previews, render_index, render_page
from avvp_zoo.review.preview import is_browser_playable, write_preview
from avvp_zoo.review.store import update_table
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.media_container import MediaError
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import write_text


def _ensure_preview(video: ParsedVideo, output_dir: Path, audio_track: int | None) -> None:
    preview = (
        output_dir
        / PREVIEWS_DIR_NAME
        / f"{hash_values(video.name)}-{hash_values(video.id, audio_track)}.webm"
    )
    try:
        if not preview.exists() and not is_browser_playable(video.path):
            stale_previews = list(find_previews(video, output_dir))
            write_preview(video.path, preview, audio_track)
            for stale_preview in stale_previews:
                stale_preview.unlink()
    except MediaError as error:
        logger.warning(f"The page of {video.name} may be unable to play the video: {error}")


def _write_video_files(
    video: ParsedVideo,
    output_dir: Path,
    index_path: Path | None,
    audio_track: int | None,
    labelled_scope: Scope | None = None,
) -> None:
    check_output_paths(video.path, video.name, output_dir)
    _, image_path, page_path = get_output_paths(video.name, output_dir)
    # The page is written last, so its presence marks the video as finished.
    page_path.unlink(missing_ok=True)
    write_record(video, output_dir)
    draw_timeline(image_path, video)
    _ensure_preview(video, output_dir, audio_track)
    write_text(page_path, render_page(video, output_dir, index_path, labelled_scope=labelled_scope))


def save_video(
    video: ParsedVideo, folder: PathLike, index: Path | None = None, audio_track: int | None = None
) -> None:
    """Write NAME.json, NAME.png and NAME.html into `folder`. The page links to the index page `index`."""
    _write_video_files(video, Path(folder), index, audio_track)


class PredictionRenderer:
    """The `Renderer` of `avvp predict`: pages, timeline images, `events.tsv` and the export `formats`."""

    index_path: Path

    def __init__(self, output_dir: PathLike, formats: Sequence[str] = ()) -> None:
        check_formats(formats)
        self.output_dir = Path(output_dir)
        self.formats = formats

    def begin_batch(self, names: Collection[str]) -> None:
        self.index_path = find_index_path(self.output_dir, names)
        self._labelled_scope = get_labelled_scope(read_reviews(self.output_dir, skip_damaged=True).values())

    def write_video(self, video: ParsedVideo, audio_track: int | None) -> None:
        _write_video_files(video, self.output_dir, self.index_path, audio_track, self._labelled_scope)

    def write_summary(self, videos: Sequence[ParsedVideo], deleted_videos: Sequence[ParsedVideo]) -> None:
        export_predictions(videos, self.output_dir, self.formats)
        reviews = read_reviews(self.output_dir, skip_damaged=True)
        indexed_videos = [*videos, *(video for video in deleted_videos if video.name in reviews)]
        write_text(self.index_path, render_index(self.output_dir, indexed_videos))
        if reviews:  # A new class or modality makes a review incomplete.
            update_table(self.output_dir)
