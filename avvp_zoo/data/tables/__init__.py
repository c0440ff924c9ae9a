"""Reading and writing text tables and workbooks, tolerant of manual editing."""

from avvp_zoo.data.tables.events import (
    EVENT_COLUMNS,
    MAX_SECONDS,
    MODALITY_FLAGS,
    MODALITY_WORDS,
    read_events,
)
from avvp_zoo.data.tables.names import (
    AUDIO_SUFFIXES,
    MEDIA_SUFFIXES,
    Lookup,
    VideoLookup,
    normalize_name,
    strip_extension,
)
from avvp_zoo.data.tables.table import Table, find_table, read_table
from avvp_zoo.data.tables.values import parse_modality
from avvp_zoo.data.tables.writing import write_table
