"""ActivityNet-style JSON, in which most temporal datasets publish their annotations and results."""

from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.reading import read_json

_LAYOUT = '{"database": {VIDEO: {"annotations": [EVENT]}}} or {"results": {VIDEO: [EVENT]}}'
_EVENT_LAYOUT = '{"label": CLASS, "segment": [START, END]}'


def is_activitynet_file(path: Path) -> bool:
    """Return whether `path` holds a JSON object other than a single Label Studio task."""
    return (
        path.suffix.lower() == ".json"
        and isinstance(stored := read_json(path), dict)
        and ("data" not in stored)
    )


def _flatten_video(name: str, video: Any) -> list[dict[str, Any]]:
    events = video if isinstance(video, list) else video["annotations"]
    video_cells = {"filename": name}
    if isinstance(video, dict):
        video_cells |= {key: video[key] for key in ("subset", "split") if key in video}
    rows = []
    for event in events:
        onset, offset = event["segment"]
        cells = {key: value for key, value in event.items() if not isinstance(value, list | dict)}
        rows.append(cells | video_cells | {"label": event["label"], "onset": onset, "offset": offset})
        if isinstance(event["label"], list | dict):
            raise TypeError(f"a label of {name} is not a string")
    return rows or [video_cells]


def read_activitynet_rows(path: Path) -> list[list[str]]:
    """Return a header, and a row for each event and for each video that has none."""
    stored = read_json(path)
    try:
        videos = stored.get("database", stored.get("results", stored))
        rows = [row for name, video in videos.items() for row in _flatten_video(name, video)]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise AVVPError(
            f"{path} is not ActivityNet-style JSON ({error!r}). Write it as {_LAYOUT}, where EVENT is "
            f"{_EVENT_LAYOUT}, or save the events as a table."
        ) from error
    header = list(
        dict.fromkeys(["filename", "onset", "offset", "label", *(key for row in rows for key in row)])
    )
    return [header, *(["" if row.get(key) is None else str(row[key]) for key in header] for row in rows)]
