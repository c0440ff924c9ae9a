"""The events predicted for one video, and their tables."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from avvp_zoo.data.tables import EVENT_COLUMNS, MODALITY_FLAGS
from avvp_zoo.extraction.naming import NamedVideo
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.console import escape_unprintable, format_columns
from avvp_zoo.utils.hashing import compute_sampled_checksum, hash_values

MISSING_STREAM_NOTE = "The file has no "  # the prefix of a note, which stored records also hold


class Event(NamedTuple):
    """One event in a video.

    Attributes:
        label: The name of its class.
        modality: `audio`, `visual` or `audio-visual`. An audio-visual event is the overlap of an audio and a
            visual event of one class, and those two are listed as well.
        onset: Its start, in seconds.
        offset: Its end, in seconds.
        confidence: The model's mean probability over the event, or a detector's score for it. It is `None`
            if a person made or changed the event.
    """

    label: str
    modality: str
    onset: float
    offset: float
    confidence: float | None


def count_time_decimals(segment_seconds: float) -> int:
    """Return how many decimals, from 1 to 3, show the boundaries of segments."""
    return next((count for count in (1, 2) if round(segment_seconds, count) == segment_seconds), 3)


def _sample_file(path: Path) -> list[object]:
    """Return the file size and the CRC of a block from the middle, from which `ParsedVideo.id` is hashed."""
    if not path.is_file():
        return []
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size // 2)
        return [size, zlib.crc32(file.read(1 << 16))]


@dataclass(frozen=True)
class ParsedVideo:
    """The events that a `Predictor` found in one file. Printing it shows them as a table.

    Attributes:
        path: The video or audio file.
        seconds: Its duration.
        classes: The candidate classes.
        modalities: The modalities that were predicted, out of `audio` and `visual`.
        events: The events, ordered by their start.
        notes: Notices about the file, such as that it has no audio stream.
        model: A description of the model and the extractors that made the prediction.
        name: The name that its output files take, by default the file's name without its extension.
        certainty: The lowest video-level confidence over all (modality, class) pairs, from 0 to 1.
            `avvp review` lists the least certain videos first.
        id: A hash of the name and a sample of the file.
        request: A hash of the file and the settings, which tells whether a saved prediction is current.
        content: A checksum of the file, by which it is recognised after it has been moved or renamed.
        segment_seconds: The length of the segments that were predicted.
    """

    path: Path
    seconds: float
    classes: list[str]
    modalities: tuple[str, ...]
    events: list[Event]
    notes: list[str]
    model: dict[str, Any]
    name: str = ""
    certainty: float = 1.0
    id: str = ""  # release 0.2.0 used it as the localStorage key of a video's corrections
    request: str = ""
    content: str = ""  # the file's `compute_sampled_checksum`, unless an earlier release predicted it
    segment_seconds: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.path.stem)
        if not self.id:
            object.__setattr__(self, "id", hash_values(self.name, _sample_file(self.path)))
            object.__setattr__(
                self, "content", compute_sampled_checksum(self.path) if self.path.is_file() else ""
            )

    def is_in(self, path: Path) -> bool:
        """Return whether a file holds the recording that was predicted."""
        return self.source_video.matches_file(path)

    @property
    def source_video(self) -> NamedVideo:
        if self.content:
            size = int(self.content.partition("-")[0])
            return NamedVideo(self.path, size or None, self.content, compute_sampled_checksum)
        return NamedVideo(self.path, None, self.id, lambda path: hash_values(self.name, _sample_file(path)))

    @property
    def title(self) -> str:
        return f"{self.name}{self.path.suffix}"

    @property
    def unimodal_events(self) -> list[Event]:
        """The audio events and the visual events, without the audio-visual ones that are their overlap."""
        return [event for event in self.events if event.modality in MODALITIES]

    @property
    def model_name(self) -> str:
        """A name that identifies the model, even among checkpoints with the same file name."""
        model_fields = [self.model.get(key) for key in ("kind", "checkpoint", "threshold", "fingerprint")]
        return f"{self.model.get('checkpoint', 'zero-shot')}-{hash_values(model_fields, self.classes)[:6]}"

    def __str__(self) -> str:
        decimals = count_time_decimals(self.segment_seconds)
        times = {time for event in self.events for time in (event.onset, event.offset)} - {self.seconds}
        if any(round(time, decimals) != time for time in times):  # A detector's lie inside segments.
            decimals = max(decimals, 2)
        rows = [
            [
                escape_unprintable(event.label),
                event.modality,
                f"{event.onset:.{decimals}f}",
                f"{event.offset:.{decimals}f}",
                f"{event.confidence:.2f}",
            ]
            for event in self.events
        ]
        table = format_columns([["event", "modality", "from", "to", "confidence"], *rows], text_columns=2)
        title = f"{escape_unprintable(self.title)} ({self.seconds:.1f} s)"
        return "\n".join([title, table if rows else "No events.", *(f"Note: {note}" for note in self.notes)])


def get_stream_modalities(video: ParsedVideo) -> tuple[str, ...]:
    """Return the modalities that the media file has, including any that `--modality` excluded."""
    lacks_stream = any(note.startswith(MISSING_STREAM_NOTE) for note in video.notes)
    return video.modalities if lacks_stream else MODALITIES


def build_count_table(videos: Sequence[ParsedVideo]) -> list[list[str]]:
    """Return a header, and a row for each video and class, with its events and their seconds by modality.

    A modality that was not parsed is left blank, which is not the same as no event.
    """
    rows = [
        [
            "filename",
            "class",
            *(f"{modality}_{unit}" for modality in MODALITY_FLAGS for unit in ("events", "seconds")),
        ]
    ]
    for video in videos:
        predicted_modalities = (
            MODALITY_FLAGS if len(video.modalities) == len(MODALITIES) else video.modalities
        )
        durations = defaultdict[tuple[str, str], list[float]](list)
        for event in video.events:
            durations[event.label, event.modality].append(event.offset - event.onset)
        for label in video.classes:
            row = [video.name, label]
            for modality in MODALITY_FLAGS:
                event_durations = durations[label, modality]
                row += (
                    [str(len(event_durations)), f"{round(sum(event_durations), 3):.10g}"]
                    if modality in predicted_modalities
                    else ["", ""]
                )
            rows.append(row)
    return rows


def build_event_table(videos: Sequence[ParsedVideo]) -> list[list[str]]:
    """Return a header, and a row for each event. With several models, a last column names each row's."""
    rows = [[*EVENT_COLUMNS, "modality", "score", "model"]]
    for video in videos:
        model = video.model_name
        for event in video.events:
            rows.append(
                [
                    video.name,
                    f"{event.onset:.10g}",
                    f"{event.offset:.10g}",
                    event.label,
                    event.modality,
                    str(event.confidence),
                    model,
                ]
            )
    is_mixed = len({video.model_name for video in videos}) > 1
    return rows if is_mixed else [row[:-1] for row in rows]
