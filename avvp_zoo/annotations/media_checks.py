"""Validating a video's annotations against its media file."""

from contextlib import suppress
from pathlib import Path

from avvp_zoo.annotations.annotation import CLIP_WINDOW_HINT, Annotation
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.media_container import (
    MediaError,
    allows_timestamp_jumps,
    get_main_video_stream,
    open_container,
)

_TOLERANCE_SECONDS = 1  # Users round an event's offset up, to a second or to a segment.


def fit_annotations_to_media(
    name: str, annotations: list[Annotation], path: Path, segment_seconds: float
) -> list[Annotation]:
    """Reject events past the file's end. In a file with one stream, events default to its modality."""
    if not any(annotation.span for annotation in annotations):
        return annotations
    with suppress(MediaError), open_container(path) as container:  # `avvp extract` reports a bad file.
        has_audio = bool(container.streams.audio)
        has_video = get_main_video_stream(container) is not None
        only_modality = None if has_audio == has_video else "audio" if has_audio else "visual"
        # The header of concatenated recordings does not give their total duration.
        duration = (
            container.duration / 1e6
            if container.duration and not allows_timestamp_jumps(container)
            else float("inf")
        )
        fitted_annotations = []
        for annotation in annotations:
            if annotation.span and (
                annotation.span[0] >= duration
                or annotation.span[1] > duration + max(_TOLERANCE_SECONDS, segment_seconds)
            ):
                is_clip_window = abs(annotation.span[1] - annotation.span[0] - duration) <= _TOLERANCE_SECONDS
                hint = "Correct the times. If they are milliseconds, add (ms) to their column headers."
                raise AVVPError(
                    f"The video {name} lasts {duration:.1f} s, but its event {annotation.label!r} goes from "
                    f"{annotation.span[0]:g} to {annotation.span[1]:g} s. "
                    f"{CLIP_WINDOW_HINT if is_clip_window else hint}"
                )
            span = annotation.span and (annotation.span[0], min(annotation.span[1], duration))
            fitted_annotations.append(
                Annotation(annotation.label, annotation.modality or only_modality, span)
            )
        return fitted_annotations
    return annotations
