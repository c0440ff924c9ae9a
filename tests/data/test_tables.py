import os
from datetime import time
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.datasets.class_list import read_classes
from avvp_zoo.data.tables import read_events, read_table
from avvp_zoo.data.tables.noise_ratios import estimate_noise_ratios, read_noise_ratios, write_noise_ratios

CLASSES = ["Dog", "Baby_cry", "Chicken, rooster"]
CLEAN_TABLE = "filename\tonset\toffset\tevent_labels\n"
CLEAN_TABLE += "007\t0\t2.5\tDog\nNA\t1\t3\tBaby_cry\n1e5\t0\t1\tDog\n-abc\t0\t1\tDog\n"
FORMAT_VARIANTS = {
    "commas": CLEAN_TABLE.replace("\t", ","),
    "semicolons and decimal commas": CLEAN_TABLE.replace("\t", ";").replace(".", ","),
    "BOM and CRLF": "\ufeff" + CLEAN_TABLE.replace("\n", "\r\n"),
    "empty rows": CLEAN_TABLE.replace("\n", "\n\t\t\t\n\n"),
    "stray spaces": CLEAN_TABLE.replace("\t", " \t "),
    "letter case": CLEAN_TABLE.replace("filename", "FileName")
    .replace("event_labels", "Event Labels")
    .replace("Baby_cry", "baby cry"),
    "column order": "\n".join("\t".join(line.split("\t")[::-1]) for line in CLEAN_TABLE.splitlines()),
    "title row": "My events, 2026\n\n" + CLEAN_TABLE,
    "quoted": "\n".join(
        ",".join(f'"{cell}"' for cell in line.split("\t")) for line in CLEAN_TABLE.splitlines()
    ),
}


@pytest.mark.parametrize("text", [CLEAN_TABLE, *FORMAT_VARIANTS.values()], ids=["clean", *FORMAT_VARIANTS])
def test_read_events_accepts_format_variants(text):
    Path("events.csv").write_bytes(text.encode())
    names, events = read_events(Path("events.csv"), CLASSES, "audio")
    assert names == ["007", "NA", "1e5", "-abc"]
    assert (events.label.tolist(), events.offset.tolist()) == ([0, 1, 0, 0], [2.5, 3, 1, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((CLEAN_TABLE + "a,0,1,Dog").encode(), "line 6.*separator"),
        (CLEAN_TABLE.partition("\n")[2].encode(), "no header"),
        (CLEAN_TABLE.replace("2.5", "0:00:02:12").encode(), "line 2.*not a number"),
        (CLEAN_TABLE.replace("\t", ",").replace(".", ",").encode(), "line 2"),
    ],
)
def test_read_events_reports_cause_of_invalid_table(content, message):
    Path("events.csv").write_bytes(content)
    with pytest.raises(AVVPError, match=message):
        read_events(Path("events.csv"), CLASSES, "audio")


def test_videos_parses_label_lists(tmp_path):
    Path("classes.txt").write_bytes(b'\xef\xbb\xbfDog \r\n\r\nBaby_cry;\r\n"Chicken, rooster"\r\n')
    Path("train.csv").write_text(
        'filename,event_labels\na,Dog, Chicken, rooster\nb,"Baby_cry; Dog"\nc,\nd,Dog\nd,Baby_cry\n'
    )
    dataset = open_dataset("custom", tmp_path)
    assert dataset.classes == CLASSES
    assert dataset.videos("train").labels.tolist() == [[1, 0, 1], [1, 1, 0], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Dog\nCat\ndog", "also on line 1"),
        ("\n", "0 classes"),
        ("\n".join(map(str, range(1001))), "1,001 classes"),
    ],
)
def test_read_classes_rejects_invalid_lists(text, message):
    Path("classes.txt").write_text(text)
    with pytest.raises(AVVPError, match=message):
        read_classes(Path("classes.txt"))


def test_noise_ratios_are_estimated_and_round_trip():
    labels = np.array([[1], [1], [0], [0], [0], [0]], bool)
    prob = np.array([[0.9, 0.9], [0.9, 0.1], *[[0.05, 0.05]] * 4])[..., None]
    ratios = estimate_noise_ratios(prob, labels)
    assert ratios.tolist() == [[0], [0.5]]
    write_noise_ratios(Path("noise.tsv"), ratios, ["Dog"])
    assert read_noise_ratios(Path("noise.tsv"), ["Dog"]).tolist() == ratios.tolist()
    with pytest.raises(AVVPError, match="no row for Cat"):
        read_noise_ratios(Path("noise.tsv"), ["Dog", "Cat"])


def read_train_labels(content, classes="Dog\nRain\nCafé", name="train.csv"):
    Path("classes.txt").write_text(classes, encoding="utf-8")
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = open_dataset("custom", ".")
    videos = dataset.videos("train")
    return {
        name: [dataset.classes[label] for label in np.flatnonzero(row)]
        for name, row in zip(videos.names, videos.labels)
    }


NOTES_HEADER = "filename,event_labels,notes\n"
EXPECTED_LABELS = {"a": ["Dog"], "b": ["Dog", "Rain"], "c": []}


@pytest.mark.parametrize(
    "rows",
    [
        'a,Dog,"big one\nb,"Dog,Rain",\nc,,x',
        'a,Dog,"\nb,"Dog,Rain","\nc,,"',
        'a,Dog,5" nail\nb,"Dog,Rain",said "woof"\nc,,',
        'a,Dog,"two lines, with\ncommas, too"\nb,"Dog,Rain","one\n\nmore"\nc,,',
        'a,Dog,"open\nb,Dog;Rain,closed"\nc,,',
        'a,"Dog",Rain\nb,Dog,Rain,a note\nc,,',
        'a.mp4,Dog,Dog\nb.MOV,"Dog\nRain",\nc.npy,,',
    ],
)
def test_read_table_keeps_rows_after_quotes_in_notes(rows):
    assert read_train_labels(NOTES_HEADER + rows) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,Dog,Rain", "line 2: 'Rain' is a class, but stands in the column 'notes'"),
        ('a,Dog,\nb,",\nc,",\nd,Rain,', "line 3: a quotation mark"),
        ('a,Dog,\nb,","\n', "line 3: ',' names no class"),
        ('a,"Dog,Rain,\nb,Dog,', "line 2: a quotation mark"),
        ("a.mp4,Dog,\na.mov,Rain,", "share their feature files"),
    ],
)
def test_read_table_rejects_ambiguous_rows(rows, message):
    with pytest.raises(AVVPError, match=message):
        read_train_labels(NOTES_HEADER + rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_table_accepts_excel_encodings(encoding):
    assert read_train_labels("filename\tevent_labels\r\nété\tCafé\r\n".encode(encoding)) == {"été": ["Café"]}


def test_read_table_accepts_multiline_note_before_labels():
    assert read_train_labels('notes,filename,event_labels\n"one\ntwo",a,Dog\n,b,') == {"a": ["Dog"], "b": []}


def test_read_events_parses_timestamps():
    Path("events.csv").write_text(
        "filename,onset,offset,event_labels\na,0:05,00:00:05.5,Dog\na,75:00,1:15:01,Dog"
    )
    _, events = read_events(Path("events.csv"), CLASSES, "audio")
    assert (events.onset.tolist(), events.offset.tolist()) == ([5, 4500], [5.5, 4501])


def test_read_events_uses_displayed_workbook_values():
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "Instructions"
    sheet = workbook.create_sheet()
    rows = [
        ["Events"],
        ["Filename", "onset", "offset", "event_labels"],
        [7, time(0, 5), time(0, 0, 6), "Dog"],
    ]
    for row in [*rows, [8.0, 1, 2.5, None]]:
        sheet.append(row)
    sheet["A3"].number_format, sheet["B3"].number_format = "000", "h:mm"
    sheet.merge_cells("D3:D4")
    workbook.save("train.xlsx")
    names, events = read_events(Path("train.xlsx"), CLASSES, "audio")
    assert (names, events.onset.tolist(), events.offset.tolist()) == (["007", "8"], [5, 1], [6, 2.5])
    assert read_train_labels(None) == {"007": ["Dog"], "8": ["Dog"]}
    Path("train.csv").write_text("filename,event_labels\n007,Dog")
    os.utime("train.csv", (1, 1))
    with pytest.raises(AVVPError, match=r"train\.xlsx is newer"):
        read_train_labels(None)


@pytest.mark.parametrize(
    "first_line", ["", "class", "Class name", "Classes of my project", "Sounds:", "# 2026"]
)
def test_read_classes_skips_headers_and_comments(first_line):
    Path("classes.txt").write_text(f"{first_line}\nDog  # any breed\n// Cat\nC#\nTake #2")
    assert read_classes(Path("classes.txt")) == ["Dog", "C#", "Take #2"]


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ["Собака лает", "Дождь", "Проезжает машина"]),
        ("cp932", ["犬の鳴き声", "雨の音", "車が通る"]),
        ("cp1252", ["Café", "Chien", "Pluie"]),
        ("cp1252", ["Glöckchen", "Straße", "Gespräch"]),
        ("cp1252", ["Niño", "Canción", "Pájaro"]),
    ],
)
def test_read_table_detects_and_logs_legacy_encoding(encoding, labels, caplog):
    rows = [f"clip_{index}\t{label}\r\n" for index, label in enumerate(labels)]
    Path("table.csv").write_bytes("".join(["filename\tevent_labels\r\n", *rows]).encode(encoding))
    assert read_table(Path("table.csv"), ["filename", "event_labels"]).columns["event_labels"] == labels
    assert "is not Unicode, so it was read as" in caplog.text


def test_read_table_reports_line_of_invalid_utf8():
    Path("table.csv").write_bytes("filename\tevent_labels\na\tCafé\nb\tStraße\nc\t".encode() + b"\xe9\n")
    with pytest.raises(AVVPError, match="line 4: a character is not in UTF-8"):
        read_table(Path("table.csv"), ["filename", "event_labels"])
