"""Audacity's label tracks: a start, an end and a text on each line. The file is named after its video."""

import re
from pathlib import Path

from avvp_zoo.annotations.annotation import (
    Annotation,
    LabelledVideo,
    format_caption,
    guess_video_names,
    parse_caption,
)
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.utils.reading import read_text

_LINE_PATTERN = re.compile(r"(\d+(?:[.,]\d*)?)\t(\d+(?:[.,]\d*)?)(?:\t(.*))?")


def render_labels(video: ParsedVideo) -> str:
    return "".join(
        f"{event.onset:.6f}\t{event.offset:.6f}\t{format_caption(event)}\n" for event in video.unimodal_events
    )


def is_label_track(path: Path) -> bool:
    first_line = read_text(path).strip().partition("\n")[0].strip()
    return not first_line or bool(_LINE_PATTERN.fullmatch(first_line))


def read_labels(path: Path) -> list[LabelledVideo]:
    annotations = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip() or line.startswith("\\"):  # A backslash starts a label's range of frequencies.
            continue
        if not (match := _LINE_PATTERN.fullmatch(line.strip())) or not match[3]:
            raise AVVPError(
                f"{path}, line {line_number}: expected a start time, an end time and a class, separated by "
                "tabs. Give every label a text in Audacity, and export the labels again."
            )
        onset, offset = (float(time.replace(",", ".")) for time in match.group(1, 2))
        annotations.append(Annotation(*parse_caption(match[3]), (onset, offset)))
    return [LabelledVideo(guess_video_names(path), str(path), annotations)]
