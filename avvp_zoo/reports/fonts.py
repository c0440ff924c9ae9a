"""Fonts for names in any script."""

import unicodedata
from contextlib import suppress
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import features

from avvp_zoo.utils.console import logger

_DEFAULT_FAMILY = "DejaVu Sans"


@cache
def _has_glyph(file: str, character: str) -> bool:
    return bool(_load_font(file).get_char_index(ord(character)))


@cache
def _load_font(file: str) -> FT2Font:
    return FT2Font(file)


@cache
def _list_system_fonts() -> list[font_manager.FontEntry]:
    """Return the regular-style system fonts, including any installed after Matplotlib built its cache."""
    manager = font_manager.fontManager
    files = set(font_manager.findSystemFonts())
    for file in files - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError, NotImplementedError):  # such as a font of bitmaps
            manager.addfont(file)
    regular = (
        font
        for font in manager.ttflist
        if font.fname in files and font.style == "normal" and font.weight == 400
    )
    return sorted(regular, key=lambda font: ("Sans" not in font.name, font.name))


@cache
def _find_font(character: str) -> font_manager.FontEntry | None:
    return next((font for font in _list_system_fonts() if _has_glyph(font.fname, character)), None)


def _needs_shaping(character: str) -> bool:
    """Return whether its script joins or reorders letters."""
    return unicodedata.bidirectional(character) in ("R", "AL") or unicodedata.category(character) == "Mc"


@cache
def _warn_unsupported_script() -> None:
    logger.warning(
        "The figures cannot draw some names properly, though the tables and pages do. Install a font such as "
        "Noto for their script. Scripts that join letters also need matplotlib 3.11 and the FriBiDi library."
    )


def _find_fallback_fonts(text: str) -> dict[str, font_manager.FontEntry]:
    """Return a font for each character that the default font lacks, and warn once if one has none."""
    default_font = font_manager.findfont(_DEFAULT_FAMILY)
    visible = {character for character in text if not character.isascii() and character.isprintable()}
    fonts = {
        character: _find_font(character) for character in visible if not _has_glyph(default_font, character)
    }
    if None in fonts.values():
        _warn_unsupported_script()
    return {character: font for character, font in fonts.items() if font is not None}


def find_font_families(text: str) -> list[str]:
    """Return the font families that together draw `text` in Matplotlib."""
    if matplotlib.__version_info__ < (3, 11) and any(map(_needs_shaping, text)):
        _warn_unsupported_script()
    return [_DEFAULT_FAMILY, *sorted({font.name for font in _find_fallback_fonts(text).values()})]


def uses_only_truetype(text: str) -> bool:
    """Return whether every font that draws `text` has TrueType outlines. Noto CJK, for one, has CFF ones."""
    tables = (_load_font(font.fname).get_sfnt_table("maxp") for font in _find_fallback_fonts(text).values())
    return all(table is not None and table["version"][0] == 1 for table in tables)  # CFF has version 0.5.


def find_font_files(text: str) -> list[str]:
    """Return the font file that draws each character of `text` in Pillow."""
    if not features.check("raqm") and any(map(_needs_shaping, text)):
        _warn_unsupported_script()
    fallback_fonts = _find_fallback_fonts(text)
    return [
        fallback_fonts[character].fname
        if character in fallback_fonts
        else font_manager.findfont(_DEFAULT_FAMILY)
        for character in text
    ]
