"""The qualitative figure: a video's frames and waveform above its true and predicted events."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from avvp_zoo.data.tables import MODALITY_FLAGS
from avvp_zoo.reports.figure import PAPER_WIDTH, TRUTH_COLOUR, format_label, measure_text_width, open_figure
from avvp_zoo.reports.media_overview import MediaOverview
from avvp_zoo.reports.timeline import TRUTH, Timeline
from avvp_zoo.structures import Events

# Paul Tol's light palette, which is colour-blind safe and keeps black text legible.
_CLASS_COLOURS = ["#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#BBCC33", "#AAAA00"]
_OTHER_COLOUR = "#BBBBBB"
_OTHER = -1  # the label of all the classes that get no colour
_FONT_SIZE = 7
_NAME_COLUMNS = 22  # characters in a line of a model's name
_MIN_PEAK = 0.01  # A quieter waveform is not amplified, so that silence looks flat.
# These are in inches.
_LANE_HEIGHT = 0.135
_SOURCE_GAP = 0.06
_WAVEFORM_HEIGHT = 0.36
_MAX_FRAME_HEIGHT = 1.1
_PANEL_GAP = 0.05
_TITLE_HEIGHT = 0.19
_AXIS_HEIGHT = 0.32
_LEGEND_ROW_HEIGHT = 0.15
_MARGIN = 0.1


class _Bar(NamedTuple):
    label: int
    onset: float
    offset: float


class _SourceRow(NamedTuple):
    """The events of the truth or of one model, in lanes within which no two classes overlap."""

    name: str
    lanes: list[list[_Bar]]
    is_truth: bool

    @property
    def height(self) -> float:
        return _LANE_HEIGHT * max(len(self.lanes), self.name.count("\n") + 1) + _SOURCE_GAP


def _list_bars(events: Events, modality: str, seconds: float) -> list[_Bar]:
    """Return the events of one modality, with a class's overlapping events merged."""
    is_shown = events.modalities[:, list(MODALITY_FLAGS[modality])].all(1)
    events = events.select(is_shown & (events.onset < events.offset.clip(max=seconds)))
    bars = list[_Bar]()
    for bar in sorted(map(_Bar, events.label.tolist(), events.onset, events.offset.clip(max=seconds))):
        if bars and bars[-1].label == bar.label and bar.onset <= bars[-1].offset:
            bars[-1] = bars[-1]._replace(offset=max(bars[-1].offset, bar.offset))
        else:
            bars.append(bar)
    return bars


def _rank_classes(bars_by_source: Sequence[tuple[str, list[_Bar]]]) -> list[int]:
    """Return the labels by descending true duration, and then by descending predicted duration."""
    durations = defaultdict[int, list[float]](lambda: [0.0, 0.0])
    for source, bars in bars_by_source:
        for bar in bars:
            durations[bar.label][source != TRUTH] += bar.offset - bar.onset
    return sorted(durations, key=durations.__getitem__, reverse=True)


def _pack_lanes(bars: list[_Bar], coloured_labels: Sequence[int]) -> list[list[_Bar]]:
    """Put each coloured class in the first lane where it fits, and all other classes in a last lane."""
    lanes = list[list[_Bar]]()
    for label in coloured_labels:
        if not (class_bars := [bar for bar in bars if bar.label == label]):
            continue
        for lane in lanes:
            if not any(a.onset < b.offset and b.onset < a.offset for a in lane for b in class_bars):
                lane += class_bars
                break
        else:
            lanes.append(class_bars)
    other_bars = [bar._replace(label=_OTHER) for bar in bars if bar.label not in coloured_labels]
    return [*lanes, other_bars] if other_bars else lanes


def _wrap_name(source: str) -> str:
    name = "Ground truth" if source == TRUTH else format_label(source, 4 * _NAME_COLUMNS)
    return textwrap.fill(name, _NAME_COLUMNS)


def _draw_frames(axes: Axes, media: MediaOverview, seconds: float, width: float, height: float) -> None:
    interval = seconds / media.frame_count
    for index, frame in enumerate(media.frames):
        frame_height, frame_width = frame.shape[:2]
        scale = min(0.98 * width / media.frame_count / frame_width, height / frame_height)  # inches a pixel
        half_width = scale * frame_width / width * seconds / 2
        half_height = scale * frame_height / height / 2
        centre = (index + 0.5) * interval
        extent = (centre - half_width, centre + half_width, -half_height, half_height)
        # Without interpolation, a PDF or an SVG keeps the frame's pixels.
        axes.imshow(frame, extent=extent, aspect="auto", interpolation="none")
    axes.set_ylim(-0.5, 0.5)
    axes.set_yticks([0], ["Frames"])


def _draw_waveform(axes: Axes, envelope: np.ndarray, seconds: float, end_time: float) -> None:
    times = (np.arange(envelope.shape[1]) + 0.5) * seconds / envelope.shape[1]
    lower, upper = envelope[:, times < end_time]
    axes.fill_between(times[times < end_time], lower, upper, color=TRUTH_COLOUR, linewidth=0.3)
    limit = 1.05 * max(np.abs(envelope).max(), _MIN_PEAK)
    axes.set_ylim(-limit, limit)
    axes.set_yticks([0], ["Waveform"])


def _draw_events(
    axes: Axes,
    rows: Sequence[_SourceRow],
    names: Mapping[int, str],
    colours: Mapping[int, str],
    inches_per_second: float,
) -> None:
    """Draw the rows from the top down. A bar holds its class's name if that fits."""
    edges = np.cumsum([0, *(row.height for row in rows)])
    name_widths = {label: measure_text_width(name, _FONT_SIZE - 1) for label, name in names.items()}
    for row, top, bottom in zip(rows, edges, edges[1:]):
        if row.is_truth:
            axes.axhspan(top, bottom, color="#F0F0F0", linewidth=0, zorder=0)
        axes.axhline(top, color="#999999", linewidth=0.4)
        first_y = (top + bottom - (len(row.lanes) - 1) * _LANE_HEIGHT) / 2
        for index, lane in enumerate(row.lanes):
            y = first_y + index * _LANE_HEIGHT
            axes.broken_barh(
                [(bar.onset, bar.offset - bar.onset) for bar in lane],
                (y - 0.45 * _LANE_HEIGHT, 0.9 * _LANE_HEIGHT),
                facecolors=[colours[bar.label] for bar in lane],
                linewidth=0,
            )
            for label, onset, offset in lane:
                if label != _OTHER and name_widths[label] + 0.02 < (offset - onset) * inches_per_second:
                    x = (onset + offset) / 2
                    axes.text(x, y, names[label], size=_FONT_SIZE - 1, ha="center", va="center_baseline")
    axes.set_ylim(edges[-1], 0)
    axes.set_yticks((edges[:-1] + edges[1:]) / 2, [row.name for row in rows])
    axes.spines["bottom"].set(visible=True, color="#999999", linewidth=0.4)
    axes.grid(axis="x", color="#DDDDDD", linewidth=0.4)
    axes.set_axisbelow(True)


def draw_qualitative_figure(
    path: Path,
    timeline: Timeline,
    classes: list[str],
    modalities: Sequence[str],
    media: MediaOverview | None,
    note: str = "",
) -> Path:
    """Draw a panel for each of `modalities`, which may include `audio-visual`, below the media."""
    seconds = timeline.seconds
    bars = {
        modality: [(name, _list_bars(events, modality, seconds)) for name, events in timeline.sources.items()]
        for modality in modalities
    }
    labels = _rank_classes([pair for pairs in bars.values() for pair in pairs])
    colours = dict(zip(labels, _CLASS_COLOURS))
    names = {label: format_label(classes[label], 28) for label in colours}
    panels = {
        modality: [
            _SourceRow(_wrap_name(source), _pack_lanes(source_bars, list(colours)), source == TRUTH)
            for source, source_bars in pairs
        ]
        for modality, pairs in bars.items()
    }
    if other_count := len(labels) - len(colours):
        colours[_OTHER] = _OTHER_COLOUR
        names[_OTHER] = f"{other_count} other class{'es' * (other_count > 1)}"

    # The layout is computed in inches, so that frames keep their aspect ratio and lanes their height.
    row_names = [_wrap_name(source) for source in timeline.sources]
    left = _MARGIN + max(measure_text_width(name, _FONT_SIZE) for name in row_names)
    width = PAPER_WIDTH - left - _MARGIN
    heights = {}
    if media and media.frames:
        aspect = max(frame.shape[0] / frame.shape[1] for frame in media.frames)
        heights["frames"] = min(0.98 * width / media.frame_count * aspect, _MAX_FRAME_HEIGHT)
    if media and media.envelope is not None:
        heights["waveform"] = _WAVEFORM_HEIGHT
    heights |= {modality: sum(row.height for row in rows) for modality, rows in panels.items()}
    gaps = {key: _TITLE_HEIGHT if key in panels else _PANEL_GAP for key in heights}
    entry_width = 0.45 + max((measure_text_width(name, _FONT_SIZE) for name in names.values()), default=0)
    legend_columns = max(1, int(PAPER_WIDTH / entry_width))
    legend_height = _LEGEND_ROW_HEIGHT * -(-len(names) // legend_columns)
    height = sum(heights.values()) + sum(gaps.values()) + _AXIS_HEIGHT + legend_height + _PANEL_GAP

    with open_figure(path, PAPER_WIDTH, height, _FONT_SIZE) as fig:
        fig.set_layout_engine("none")
        bottom = height
        for key, panel_height in heights.items():
            bottom -= gaps[key] + panel_height
            axes = fig.add_axes(
                (left / PAPER_WIDTH, bottom / height, width / PAPER_WIDTH, panel_height / height)
            )
            axes.spines[:].set_visible(False)
            axes.tick_params(length=0, labelbottom=False)
            axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True))
            if key in panels:
                axes.set_title(
                    f"{key.capitalize()} events", loc="left", size=_FONT_SIZE, weight="bold", pad=3
                )
                _draw_events(axes, panels[key], names, colours, width / seconds)
            elif media:
                if key == "frames":
                    _draw_frames(axes, media, seconds, width, panel_height)
                elif media.envelope is not None:
                    _draw_waveform(axes, media.envelope, seconds, media.seconds)
                if media.seconds < 0.85 * seconds:
                    axes.text(
                        (media.seconds + seconds) / 2, 0, "no media", ha="center", va="center", c="gray"
                    )
            axes.set_xlim(0, seconds)
        axes.tick_params(axis="x", length=2, color="#999999", labelbottom=True)
        axes.set_xlabel(f"Time (s){f'. {note}' if note else ''}", labelpad=2)
        if names:
            handles = [Patch(color=colour) for colour in colours.values()]
            legend_options = {"ncols": legend_columns, "frameon": False, "borderaxespad": 0}
            fig.legend(handles, list(names.values()), loc="lower center", handlelength=1.2, **legend_options)
    return path
