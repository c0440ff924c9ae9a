"""Label Studio tasks, and a labelling interface for temporal regions in a video and its audio."""

import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from avvp_zoo.annotations.annotation import (
    Annotation,
    LabelledVideo,
    LabelOptions,
    guess_video_names,
    parse_caption,
    parse_track_modality,
)
from avvp_zoo.data.tables.grid_column import check_segment_seconds
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import Event, ParsedVideo
from avvp_zoo.utils.console import escape_unprintable
from avvp_zoo.utils.reading import read_json

_UPLOAD_PREFIX = re.compile(r"^/data/upload/\d+/[0-9a-f]{8}-")  # added to an uploaded file's name
_FRAME_RATE = LabelOptions().frame_rate
_REGION_TYPES = ("labels", "timelinelabels", "videorectangle")
_IGNORED_TYPES = ("choices", "relation", "textarea", "rating", "number")
_LOCAL_FILES_PREFIX = "/data/local-files/?d="


def _get_storage_dir(videos: Sequence[ParsedVideo]) -> Path:
    """Return the common parent of all videos. Label Studio requires it to be below its document root."""
    return Path(os.path.commonpath([video.path.resolve().parent for video in videos] or [Path.cwd()]))


def format_setup_instructions(videos: Sequence[ParsedVideo]) -> str:
    storage_dir = _get_storage_dir(videos)
    if len(storage_dir.parts) < 3:
        return (
            "To reach these videos, Label Studio would have to serve the whole disk. Move them into one "
            "directory, such as ~/videos, and run the command again."
        )
    return (
        "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(storage_dir.parent))}. In the project, "
        f"add a Local Files source storage at {storage_dir} without syncing it, and import the tasks."
    )


def render_interface(videos: Sequence[ParsedVideo]) -> str:
    """Return a labelling interface. Visual events use the video's timeline, and audio events a waveform."""
    view = Element("View")
    classes = dict.fromkeys(escape_unprintable(name) for video in videos for name in video.classes)
    modalities = {modality for video in videos for modality in video.modalities}
    controls = []
    if modalities != {"audio"}:
        SubElement(view, "Video", name="video", value="$video", sync="audio", frameRate=str(_FRAME_RATE))
        controls.append(("TimelineLabels", "seen", "video", "#b84f00"))
    if "audio" in modalities:
        SubElement(
            view, "Audio", {"name": "audio", "value": "$video"} | ({"sync": "video"} if controls else {})
        )
        controls.append(("Labels", "heard", "audio", "#0072b2"))
    for tag, control_name, target, colour in controls:
        SubElement(view, "Header", value=control_name.capitalize())
        labels = SubElement(view, tag, name=control_name, toName=target)
        for name in classes:
            SubElement(labels, "Label", value=name, background=colour)
    ElementTree.indent(view)
    return f"{ElementTree.tostring(view, 'unicode')}\n"


def _to_frame_range(onset: float, offset: float, frame_rate: float) -> dict[str, int]:
    """Return a span's frames. They are counted from 1, and a range includes its end."""
    start = round(onset * frame_rate) + 1
    return {"start": start, "end": max(start, math.ceil(offset * frame_rate - 1e-6))}


def _parse_frame_range(frames: dict[str, int], options: LabelOptions) -> tuple[float, float]:
    """Return a range's span. A frame that holds a segment boundary stands for that boundary."""
    onset = (frames["start"] - 1) / options.frame_rate
    offset = frames["end"] / options.frame_rate
    if not (step := options.segment_seconds):
        return onset, offset
    grid_onset, grid_offset = (round(round(time / step) * step, 9) for time in (onset, offset))
    grid_frames = _to_frame_range(grid_onset, grid_offset, options.frame_rate)
    if grid_onset == grid_offset:
        return onset, offset
    return (
        grid_onset if grid_frames["start"] == frames["start"] else onset,
        grid_offset if grid_frames["end"] == frames["end"] else offset,
    )


def _build_region(event: Event) -> dict[str, Any]:
    label = [escape_unprintable(event.label)]
    if event.modality == "audio":
        value = {"start": event.onset, "end": event.offset, "labels": label}
        return {"from_name": "heard", "to_name": "audio", "type": "labels", "value": value}
    value = {"ranges": [_to_frame_range(event.onset, event.offset, _FRAME_RATE)], "timelinelabels": label}
    return {"from_name": "seen", "to_name": "video", "type": "timelinelabels", "value": value}


def _build_task(video: ParsedVideo, document_root: Path) -> dict[str, Any]:
    events = enumerate(video.unimodal_events)
    result = [
        {"id": f"event{number}", **_build_region(event), "score": event.confidence}
        for number, event in events
    ]
    video_url = _LOCAL_FILES_PREFIX + quote(video.path.resolve().relative_to(document_root).as_posix())
    prediction = {"model_version": video.model.get("kind", "avvp_zoo"), "score": video.certainty}
    grid = {} if video.segment_seconds == 1 else {"segment_seconds": video.segment_seconds}
    return {
        "data": {"video": video_url, "filename": video.name, **grid},
        "predictions": [prediction | {"result": result}],
    }


def render_tasks(videos: Sequence[ParsedVideo]) -> str:
    document_root = _get_storage_dir(videos).parent
    return (
        json.dumps([_build_task(video, document_root) for video in videos], indent=1, ensure_ascii=False)
        + "\n"
    )


def _parse_spans(region: dict[str, Any], options: LabelOptions) -> list[tuple[float, float]]:
    value = region["value"]
    if region["type"] == "labels":
        return [(float(value["start"]), float(value["end"]))]
    if region["type"] == "timelinelabels":
        return [_parse_frame_range(frames, options) for frames in value["ranges"]]
    # A box lasts from each enabled keyframe to the next one, or to the video's end.
    keyframes = value["sequence"]
    ends = [*(keyframe["time"] for keyframe in keyframes[1:]), value.get("duration", keyframes[-1]["time"])]
    enabled_spans = [(keyframe["time"], end) for keyframe, end in zip(keyframes, ends) if keyframe["enabled"]]
    return enabled_spans or [(keyframes[0]["time"], keyframes[0]["time"])]


def _iter_annotations(
    result: list[dict[str, Any]], has_regions: bool, options: LabelOptions
) -> Iterator[Annotation]:
    """Yield the regions' annotations. Choices are labels only in a project that has no regions."""
    for region in result:
        region_type = region["type"]
        if region_type in _REGION_TYPES:
            default_modality = "visual" if region_type != "labels" else None
            labels = region["value"].get("timelinelabels") or region["value"]["labels"]
            for (label, modality), span in product(map(parse_caption, labels), _parse_spans(region, options)):
                yield Annotation(
                    label, modality or parse_track_modality(region["from_name"]) or default_modality, span
                )
        elif region_type == "choices" and not has_regions:
            for label, modality in map(parse_caption, region["value"]["choices"]):
                yield Annotation(label, modality or parse_track_modality(region["from_name"]))
        elif region_type not in _IGNORED_TYPES:
            raise ValueError(
                f"it has {region_type} results, and only {', '.join(_REGION_TYPES)} and choices are read"
            )


def _get_candidate_names(data: dict[str, Any]) -> list[str]:
    texts = [value for value in (data.get("filename"), *data.values()) if isinstance(value, str)]
    return [
        unquote(_UPLOAD_PREFIX.sub("", text).replace(_LOCAL_FILES_PREFIX, "/")) if "/data/" in text else text
        for text in texts
    ]


def read_labels(path: Path, options: LabelOptions) -> tuple[list[LabelledVideo], str]:
    """Return each task's latest annotation, and a note on the assumptions made."""
    stored = read_json(path)
    try:
        latest_results = {}
        for number, task in enumerate(stored if isinstance(stored, list) else [stored], 1):
            names = _get_candidate_names(task["data"])
            if (seconds := task["data"].get("segment_seconds")) is not None:
                check_segment_seconds(seconds, f"{path}, task {number}: segment_seconds")
            if versions := [
                version for version in task.get("annotations") or [] if not version.get("was_cancelled")
            ]:
                latest_results[number] = (
                    names,
                    seconds,
                    max(reversed(versions), key=lambda version: version.get("updated_at") or "")["result"],
                )
        region_types = {region["type"] for *_, result in latest_results.values() for region in result}
        has_regions = bool(region_types & set(_REGION_TYPES))
        videos = [
            LabelledVideo(
                names or guess_video_names(path),
                f"{path}, task {number}",
                [*_iter_annotations(result, has_regions, replace(options, segment_seconds=seconds))],
                segment_seconds=seconds,
            )
            for number, (names, seconds, result) in latest_results.items()
        ]
    except ValueError as error:
        raise AVVPError(f"Cannot read {path}: {error}.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise AVVPError(
            f"{path} is not a list of Label Studio's tasks. Export the project as JSON, not JSON-MIN. Other "
            "JSON labels must be in ActivityNet's layout (see docs/reference/labels.md)."
        ) from error
    if not videos:
        raise AVVPError(
            f"{path} has no submitted annotation, and a model's predictions do not count as labels. Submit "
            "some annotations in Label Studio, and export the project again."
        )
    notes = (
        ["The results of Choices tags are ignored, because the project also marks regions in time."]
        if has_regions and "choices" in region_types
        else []
    )
    if "timelinelabels" in region_types:
        notes.append(
            f"Frame numbers were converted to seconds at {options.frame_rate:g} frames a second. If your "
            "project's Video tag has another frameRate, give it with --frame-rate."
        )
    return videos, " ".join(notes)
