"""The types that every label format is read into, and the parsing of modalities in captions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from avvp_zoo.data.tables import MODALITY_FLAGS, MODALITY_WORDS, normalize_name, parse_modality
from avvp_zoo.inference.result import Event
from avvp_zoo.inference.reviews import Scope
from avvp_zoo.utils.console import escape_unprintable

CLIP_WINDOW_HINT = (
    "The times look like cuts from a longer video, not like events. To use only the video-level labels, add "
    "--column start= --column end=."
)
_TRACK_SUFFIX = re.compile(
    r"([._ -]+(labels?|annot|annotations?|events?|tags|selections?|table(\.\d+)?|track|markers?|results?"
    r"|export(ed)?|audacity|birdnet|boris|elan|raven))+$",
    re.I,
)
_TRACK_MODALITY_ALIASES = {"sound": "audio", "sounds": "audio", "video": "visual"}


class Annotation(NamedTuple):
    label: str
    modality: str | None = None  # None if the source does not specify it
    span: tuple[float, float] | None = None  # None for a video-level label


@dataclass
class LabelledVideo:
    """One video as a source describes it. With no annotations, it has no events."""

    names: list[str]  # candidate names or paths, the most reliable first
    source: str  # the location in the source; of the media files that share one, some may be missing
    annotations: list[Annotation] = field(default_factory=list)
    content: str = ""  # the media file's `compute_sampled_checksum`, if the source stores it
    split: str | None = None  # if the source assigns one
    scope: Scope | None = None  # what a review checked; None for other sources
    segment_seconds: float | None = (
        None  # the segment length that it was labelled on, if the source records it
    )


@dataclass(frozen=True)
class LabelOptions:
    """The user's options for reading label files."""

    classes: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)  # each role's header, and those to `ignore`
    tiers: Sequence[str] = ()
    frame_rate: float = 24  # of Label Studio's Video tag, which its exports do not record
    segment_seconds: float | None = None  # the extent of a point event; 1 s if None


def expand_point_event(annotation: Annotation, segment_seconds: float) -> Annotation:
    """Give an event of zero duration the span of the segment that contains it."""
    if annotation.span is None or annotation.span[0] != annotation.span[1]:
        return annotation
    index = (annotation.span[0] / segment_seconds + 1e-9) // 1
    onset, offset = (round(boundary * segment_seconds, 9) for boundary in (index, index + 1))
    return annotation._replace(span=(onset, offset))


def guess_video_names(path: Path) -> list[str]:
    """Return the candidate video names for a label file such as `marsh_labels.txt`."""
    name = path.absolute().with_suffix("").as_posix()
    return list(dict.fromkeys([name, _TRACK_SUFFIX.sub("", name)]))


def is_timed(annotations: Sequence[Annotation]) -> bool:
    """Return whether every label has event times, in each modality that it names. True for no labels."""
    timed_pairs = {
        (annotation.label, modality_index)
        for annotation in annotations
        if annotation.span
        for modality_index in (0, 1)
        if MODALITY_FLAGS[annotation.modality or "audio-visual"][modality_index]
    }
    for label, modality, _ in annotations:
        has_times = [(label, modality_index) in timed_pairs for modality_index in (0, 1)]
        if not (all(compress(has_times, MODALITY_FLAGS[modality])) if modality else any(has_times)):
            return False
    return True


def format_caption(event: Event) -> str:
    return f"{escape_unprintable(event.label)} ({MODALITY_WORDS[event.modality]})"


def parse_caption(text: str) -> tuple[str, str | None]:
    """Return the class and the modality of text such as `Dog (heard)`."""
    if (match := re.fullmatch(r"(.*)\(([^()]*)\)", text.strip())) and (modality := parse_modality(match[2])):
        return match[1].strip(), modality
    return text.strip(), None


def parse_track_modality(name: str) -> str | None:
    """Return the modality in the name of a tier or a control, such as `audio` or `Seen events`."""
    words = [
        _TRACK_MODALITY_ALIASES.get(word, word) for word in (name, *re.findall(r"\w+", normalize_name(name)))
    ]
    return parse_caption(name)[1] or next(filter(None, map(parse_modality, words)), None)
