"""ELAN's annotation format, EAF 3.0. A tier's annotations may not overlap, so each class has its own."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from avvp_zoo.annotations.annotation import (
    Annotation,
    LabelledVideo,
    LabelOptions,
    format_caption,
    guess_video_names,
    parse_caption,
    parse_track_modality,
)
from avvp_zoo.data.tables import AUDIO_SUFFIXES, MODALITY_WORDS, normalize_name, parse_modality
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.inference.result import ParsedVideo, get_stream_modalities
from avvp_zoo.utils.console import escape_unprintable
from avvp_zoo.utils.paths import make_relative_url

_DOCUMENT_ATTRIBUTES = {
    "AUTHOR": "",
    "DATE": "2000-01-01T00:00:00Z",  # fixed, so that the same events give the same file
    "FORMAT": "3.0",
    "VERSION": "3.0",
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_MIME_TYPES = {".mp4": "video/mp4", ".wav": "audio/x-wav"}


def render_document(video: ParsedVideo, output_dir: Path) -> str:
    """Return the video's events as an ELAN document that will be saved in `output_dir`."""
    document = Element("ANNOTATION_DOCUMENT", _DOCUMENT_ATTRIBUTES)
    path = video.path.resolve()
    has_video = "visual" in get_stream_modalities(video) and path.suffix.lower() not in AUDIO_SUFFIXES
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    SubElement(
        header,
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=unquote(path.as_uri()),  # ELAN takes a percent sign literally.
        MIME_TYPE=_MIME_TYPES.get(path.suffix.lower(), "video/*" if has_video else "audio/*"),
        RELATIVE_MEDIA_URL=f"./{unquote(make_relative_url(path, output_dir))}",
    )
    events = video.unimodal_events
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(events))
    boundaries = [
        (time, event_index, side)
        for event_index, event in enumerate(events)
        for side, time in enumerate(event[2:4])
    ]
    time_order = SubElement(document, "TIME_ORDER")
    slots = {}
    for slot_number, (time, event_index, side) in enumerate(sorted(boundaries), 1):
        slots[event_index, side] = f"ts{slot_number}"
        SubElement(
            time_order, "TIME_SLOT", TIME_SLOT_ID=f"ts{slot_number}", TIME_VALUE=str(round(1000 * time))
        )
    # Each modality also has an empty tier, for the events that the model missed.
    names = [
        *sorted({format_caption(event) for event in events}),
        *(MODALITY_WORDS[modality] for modality in video.modalities),
    ]
    tiers = {name: SubElement(document, "TIER", LINGUISTIC_TYPE_REF="event", TIER_ID=name) for name in names}
    for event_index, event in enumerate(events):
        annotation = SubElement(
            SubElement(tiers[format_caption(event)], "ANNOTATION"),
            "ALIGNABLE_ANNOTATION",
            ANNOTATION_ID=f"a{event_index + 1}",
            TIME_SLOT_REF1=slots[event_index, 0],
            TIME_SLOT_REF2=slots[event_index, 1],
        )
        SubElement(annotation, "ANNOTATION_VALUE").text = escape_unprintable(event.label)
    SubElement(document, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="event", TIME_ALIGNABLE="true")
    ElementTree.indent(document)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(document, "unicode")}\n'


def _is_event_tier(tier: Element) -> bool:
    """Return whether a tier's name, or every annotation's caption, shows that it holds events."""
    values = [element.text or "" for element in tier.iter("ANNOTATION_VALUE")]
    name = tier.get("TIER_ID", "")
    if not values:
        return normalize_name(name) == "default" or bool(parse_track_modality(name))
    return bool(parse_track_modality(name)) or all(
        normalize_name(value) in ("", normalize_name(name)) or parse_caption(value)[1] for value in values
    )


def _select_tiers(tiers: dict[str, Element], requested_names: Sequence[str]) -> list[str]:
    """Return the names of the tiers that hold classes, or raise a LookupError if that is ambiguous."""
    if requested_names:
        if not (
            selected_names := [
                name for name in tiers if normalize_name(name) in map(normalize_name, requested_names)
            ]
        ):
            raise LookupError(f"it has no tier {requested_names[0]!r}")
        return selected_names
    root_names = [name for name, tier in tiers.items() if not tier.get("PARENT_REF")]
    free_text_names = [name for name in root_names if not _is_event_tier(tiers[name])]
    annotated_names = [name for name in root_names if len(tiers[name])]
    if any(len(tiers[name]) for name in free_text_names) and len({*free_text_names, *annotated_names}) > 1:
        raise LookupError("several tiers could hold the classes")
    selected_names = []
    for name in root_names:
        children = [
            child_name for child_name, tier in tiers.items() if tier.get("PARENT_REF") == name and len(tier)
        ]
        has_only_times = not any(
            normalize_name(value.text or "") for value in tiers[name].iter("ANNOTATION_VALUE")
        )
        if has_only_times and len(children) > 1:
            raise LookupError("several tiers could hold the classes")
        selected_names += children if has_only_times and children else [name]
    return selected_names


def _resolve_spans(document: Element) -> dict[str | None, tuple[float, float]]:
    """Return each annotation's span in milliseconds. As in ELAN, unaligned boundaries are interpolated."""
    times = {
        slot.get("TIME_SLOT_ID"): float(value)
        for slot in document.iter("TIME_SLOT")
        if (value := slot.get("TIME_VALUE"))
    }
    spans: dict[str | None, tuple[float, float]] = {}
    for tier in document.iter("TIER"):
        slot_pairs = {
            annotation: [annotation.get(f"TIME_SLOT_REF{side}") for side in (1, 2)]
            for annotation in tier.iter("ALIGNABLE_ANNOTATION")
        }
        next_slots = {start: stop for start, stop in slot_pairs.values()}
        for start in [slot for slot in next_slots if slot in times]:
            chain = [start, next_slots[start]]
            while chain[-1] not in times and chain[-1] in next_slots and len(chain) <= len(next_slots):
                chain.append(next_slots[chain[-1]])
            if chain[-1] in times:
                times |= zip(chain, np.linspace(times[start], times[chain[-1]], len(chain)).tolist())
        spans |= {
            annotation.get("ANNOTATION_ID"): (times[start_slot], times[stop_slot])
            for annotation, (start_slot, stop_slot) in slot_pairs.items()
            if start_slot in times and stop_slot in times
        }
    parents = {
        annotation.get("ANNOTATION_ID"): annotation.get("ANNOTATION_REF")
        for annotation in document.iter("REF_ANNOTATION")
    }
    while inherited := {
        annotation_id: spans[parent]
        for annotation_id, parent in parents.items()
        if parent in spans and annotation_id not in spans
    }:
        spans |= inherited
    return spans


def _iter_annotations(
    tier: Element, spans: Mapping[str | None, tuple[float, float]], origin: float
) -> Iterator[Annotation]:
    name = tier.get("TIER_ID", "")
    for annotation in tier.iterfind("ANNOTATION/*"):
        label, modality = parse_caption(annotation.findtext("ANNOTATION_VALUE") or "")
        if not label and tier.get("PARENT_REF"):
            continue
        if not label and parse_modality(name):
            raise ValueError(f"an annotation on the tier {name!r} names no class")
        if (span := spans.get(annotation.get("ANNOTATION_ID"))) is None:
            raise ValueError(f"an annotation on the tier {name!r} is not aligned to a time")
        modality = modality or parse_track_modality(name) or parse_track_modality(tier.get("PARENT_REF", ""))
        onset, offset = ((origin + milliseconds) / 1000 for milliseconds in span)
        yield Annotation(label or parse_caption(name)[0], modality, (onset, offset))


def read_labels(path: Path, options: LabelOptions) -> tuple[list[LabelledVideo], str]:
    """Return the annotations of each linked media file, shifted by its offset, and a note on the tiers."""
    try:
        document = ElementTree.parse(path).getroot()
        if document.tag != "ANNOTATION_DOCUMENT":
            raise ValueError("it is not an ELAN document")
        tiers = {tier.get("TIER_ID", ""): tier for tier in document.iter("TIER")}
        selected_names = _select_tiers(tiers, options.tiers)
        spans = _resolve_spans(document)
        # A video precedes the audio file that was exported from it, which may have the same name.
        media = sorted(
            document.iter("MEDIA_DESCRIPTOR"), key=lambda element: "audio" in element.get("MIME_TYPE", "")
        )
        videos = []
        for descriptor in [element.attrib for element in media] or [{}]:
            annotations = [
                annotation
                for name in selected_names
                for annotation in _iter_annotations(
                    tiers[name], spans, float(descriptor.get("TIME_ORIGIN", 0))
                )
            ]
            media_url = descriptor.get("MEDIA_URL", "")
            names = [media_url, unquote(media_url), *(guess_video_names(path) if len(media) < 2 else [])]
            videos.append(LabelledVideo(list(filter(None, names)), str(path), annotations))
    except (ElementTree.ParseError, ValueError) as error:
        raise AVVPError(f"Cannot read {path}: {error}. Correct it in ELAN, and save it again.") from error
    except LookupError as error:
        raise AVVPError(
            f"{path}: {error}. Choose among {format_truncated_list(list(map(repr, tiers)), 30)} with "
            "--tier NAME."
        ) from error
    unused_names = [repr(name) for name, tier in tiers.items() if name not in selected_names and len(tier)]
    hint = (
        f"Tiers used: {format_truncated_list(list(map(repr, selected_names)), 30)}. Not used: "
        f"{format_truncated_list(unused_names, 30)}. To read other tiers, name them with --tier NAME."
    )
    return videos, hint if unused_names else ""
