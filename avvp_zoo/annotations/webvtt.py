"""WebVTT captions, which any player shows over the video."""

from html import escape

from avvp_zoo.annotations.annotation import format_caption
from avvp_zoo.inference.result import ParsedVideo


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def render_captions(video: ParsedVideo) -> str:
    cues = [
        f"\n{_format_timestamp(event.onset)} --> {_format_timestamp(event.offset)}\n"
        f"{escape(format_caption(event), quote=False)}\n"
        for event in video.unimodal_events
    ]
    return "".join(["WEBVTT\n", *cues])
