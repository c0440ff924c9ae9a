"""One video's events as a PNG timeline.

`avvp predict` draws one for every video. Pillow does that in about a millisecond, and Matplotlib in forty.
"""

from functools import cache, lru_cache
from itertools import count, groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from avvp_zoo.data.tables import MODALITY_WORDS
from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.utils.console import escape_unprintable, truncate_name
from avvp_zoo.utils.writing import atomic_write

# Sizes are in pixels.
_WIDTH = 1100
_ROW_HEIGHT = 28
_MARGIN = 16
_TITLE_HEIGHT = 40
_AXIS_HEIGHT = 52
_FONT_SIZE = 16
_MAX_TICKS = 12
# The image is drawn in grey levels. The palette maps level 0, which no text uses, to blue.
_EVENT_LEVEL = 0
_TEXT_LEVEL = 30
_MUTED_TEXT_LEVEL = 128
_STRIPE_LEVEL = 243
_BACKGROUND_LEVEL = 255
_PALETTE = [0x00, 0x72, 0xB2, *(level for level in range(1, 256) for _ in "RGB")]


@cache
def _load_font(file: str | None) -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(_FONT_SIZE) if file is None else ImageFont.truetype(file, _FONT_SIZE)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


def _split_font_runs(text: str) -> list[tuple[ImageFont.FreeTypeFont, str]]:
    """Split `text` into runs that one font can draw. Pillow's default font covers ASCII."""
    if text.isascii():
        return [(_load_font(None), text)]
    from avvp_zoo.reports.fonts import find_font_files  # It imports Matplotlib, which takes half a second.

    pairs = groupby(zip(find_font_files(text), text), key=lambda pair: pair[0])
    return [(_load_font(file), "".join(character for _, character in run)) for file, run in pairs]


@lru_cache(maxsize=4096)
def _render_text_mask(text: str) -> Image.Image:
    """Return a text as a mask, one row high. Class names and ticks recur from video to video."""
    runs = _split_font_runs(text)
    widths = [font.getlength(run) for font, run in runs]
    mask = Image.new("L", (round(sum(widths)) + 2, _ROW_HEIGHT))
    left = 0.0
    for (font, run), width in zip(runs, widths):
        ImageDraw.Draw(mask).text((left, 0.7 * _ROW_HEIGHT), run, 255, font, anchor="ls")
        left += width
    return mask


def _draw_text(
    image: Image.Image, text: str, x: float, top: int, align: float, level: int = _TEXT_LEVEL
) -> None:
    """Draw a text. `align` is 0 to start it at x, 0.5 to centre it there, and 1 to end it there."""
    mask = _render_text_mask(text)
    image.paste(level, (round(x - align * mask.width), top), mask)


def _compute_ticks(seconds: float) -> range:
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, int(seconds) + 1, next(step for step in steps if seconds / step <= _MAX_TICKS))


def draw_timeline(path: Path, video: ParsedVideo) -> None:
    """Draw a row for each class and modality that has an event."""
    spans: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for event in sorted(
        video.unimodal_events, key=lambda event: (video.classes.index(event.label), event.modality)
    ):
        spans.setdefault((event.label, event.modality), []).append((event.onset, event.offset))
    names = [
        f"{truncate_name(escape_unprintable(label))} ({MODALITY_WORDS[modality]})"
        for label, modality in spans
    ]

    left = 2 * _MARGIN + max((_render_text_mask(name).width for name in names), default=0)
    right = _WIDTH - 2 * _MARGIN
    bottom = _TITLE_HEIGHT + max(len(names), 1) * _ROW_HEIGHT
    image = Image.new("L", (_WIDTH, bottom + _AXIS_HEIGHT), _BACKGROUND_LEVEL)
    draw = ImageDraw.Draw(image)

    def compute_x(second: float) -> float:
        return left + (right - left) * second / max(video.seconds, 1e-3)

    _draw_text(image, truncate_name(escape_unprintable(video.title), 80), left, 8, align=0)
    for row, (name, row_spans) in enumerate(zip(names, spans.values())):
        top = _TITLE_HEIGHT + row * _ROW_HEIGHT
        if row % 2 == 0:
            draw.rectangle((left, top, right, top + _ROW_HEIGHT - 1), _STRIPE_LEVEL)
        _draw_text(image, name, left - _MARGIN / 2, top, align=1)
        for onset, offset in row_spans:
            draw.rectangle(
                (compute_x(onset), top + 4, compute_x(offset), top + _ROW_HEIGHT - 5), _EVENT_LEVEL
            )
    if not names:
        _draw_text(image, "no events", (left + right) / 2, _TITLE_HEIGHT, align=0.5, level=_MUTED_TEXT_LEVEL)

    draw.line([(left, _TITLE_HEIGHT), (left, bottom), (right, bottom)], _TEXT_LEVEL)
    for tick in _compute_ticks(video.seconds):
        draw.line([(compute_x(tick), bottom), (compute_x(tick), bottom + 4)], _TEXT_LEVEL)
        _draw_text(image, str(tick), compute_x(tick), bottom + 2, align=0.5)
    _draw_text(image, "seconds", (left + right) / 2, bottom + 22, align=0.5)

    image.putpalette(_PALETTE)
    with atomic_write(path) as file:
        image.save(file, "png", compress_level=1)
