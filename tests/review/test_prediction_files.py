"""A predicted video's table and timeline image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from review.sample_events import CLASSES, EVENTS

from avvp_zoo.annotations.exports import export_predictions
from avvp_zoo.data.tables import read_events
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.result import Event
from avvp_zoo.reports import fonts
from avvp_zoo.reports.prediction_files import save_video


def test_names_are_escaped_in_tables_and_terminal(videos):
    export_predictions(videos[:1], Path(), [])
    names, events = read_events(Path("events.tsv"), CLASSES)
    assert names == [videos[0].name]
    assert events.label.tolist() == [0, 1, 2]
    videos[0].events.append(Event("\x1b[2Jwipe\n", "audio", 0, 1, 1))
    assert "\x1b" not in str(videos[0])
    assert r"\x1b[2Jwipe\n" in str(videos[0])
    assert str(AVVPError("\x1b[2J\nis bad")) == "\\x1b[2J\nis bad"


def test_timeline_warns_once_about_missing_font(videos, caplog, recwarn):
    fonts._warn_unsupported_script.cache_clear()
    for name in ("Собака", "\U00013000", "\U00013001"):
        save_video(replace(videos[2], classes=[name], events=[Event(name, "audio", 0, 1, 1)]), "out")
        expected = name != "Собака" and not fonts._find_font(name)
        assert caplog.text.count("cannot draw") == expected
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_timeline_positions_match_event_times(videos):
    save_video(replace(videos[0], seconds=10.0, events=EVENTS[:2]), "out")
    blue = (np.array(Image.open(f"out/{videos[0].name}.png").convert("RGB")) == (0x00, 0x72, 0xB2)).all(-1)
    rows = np.flatnonzero(blue.any(1))
    dog, rain = (np.flatnonzero(blue[row]) for row in (rows[0], rows[-1]))
    pixels_per_second = np.ptp(dog) / 2
    assert (rain[[0, -1]] - dog[0]) / pixels_per_second == pytest.approx([4, 6], abs=0.05)
