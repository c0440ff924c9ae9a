"""Exports are read by each format's own library, and read back as labels."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pympi
import pytest
import webvtt

from avvp_zoo.annotations.annotation import Annotation, LabelOptions
from avvp_zoo.annotations.exports import FORMATS, export_predictions
from avvp_zoo.annotations.matching import VideoMatcher, read_labels
from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.naming import find_videos
from avvp_zoo.inference.result import Event, ParsedVideo

SPECIAL_LABEL = '=Frying_(food) --> <b> & "犬"'
EVENTS = [
    Event("Dog", "audio", 0, 3, 0.9),
    Event(SPECIAL_LABEL, "audio", 1, 3661.5, 0.6),
    Event("Dog", "visual", 2, 4, 0.7),
    Event("Dog", "audio-visual", 2, 3, 0.7),
]
ANNOTATIONS = {Annotation(event.label, event.modality, event[2:4]) for event in EVENTS[:3]}
OUTPUT_DIR = Path("out")


@pytest.fixture
def videos():
    for camera in ("camA", "camB"):
        Path("in", camera).mkdir(parents=True)
        Path("in", camera, "é 1.mp4").write_text(camera)
    parsed_videos = [
        ParsedVideo(
            path, 4000.0, ["Dog", SPECIAL_LABEL], ("audio", "visual"), events, [], {"kind": "zero-shot"}, name
        )
        for (path, name), events in zip(find_videos("in").items(), (EVENTS, []))
    ]
    export_predictions(parsed_videos, OUTPUT_DIR, FORMATS)
    return parsed_videos


def read_annotations(*sources):
    matcher = VideoMatcher({name: path for path, name in find_videos("in").items()})
    return {
        name: set(annotations)
        for name, annotations in read_labels(list(map(Path, sources)), matcher, LabelOptions())[0].items()
    }


def test_export_escapes_labels_in_csv_and_webvtt(videos):
    with (OUTPUT_DIR / "events.csv").open(encoding="utf-8") as file:
        assert [row["event_labels"] for row in csv.DictReader(file)] == [
            "Dog",
            f"'{SPECIAL_LABEL}",
            "Dog",
            "Dog",
        ]
    cues = webvtt.read(str(OUTPUT_DIR / "camA/é 1.vtt"), encoding="utf-8")
    assert [(cue.start, cue.end) for cue in cues][1] == ("00:00:01.000", "01:01:01.500")
    assert cues[1].raw_text == '=Frying_(food) --&gt; &lt;b&gt; &amp; "犬" (heard)'
    assert cues[2].text == "Dog (seen)"


@pytest.mark.parametrize("pattern", ["*/*.eaf", "*/*.txt", "events.csv"])
def test_read_labels_skips_unedited_exports(videos, pattern):
    assert read_annotations(*OUTPUT_DIR.glob(pattern)) == {}
    for path in OUTPUT_DIR.glob(pattern):
        path.write_bytes(path.read_bytes() + b"\n")
    if pattern != "events.csv":
        assert read_annotations(*OUTPUT_DIR.glob(pattern)) == {"camA/é 1": ANNOTATIONS, "camB/é 1": set()}


def test_elan_export_does_not_percent_encode_paths(videos):
    (descriptor,) = pympi.Eaf(str(OUTPUT_DIR / "camA/é 1.eaf")).media_descriptors
    assert descriptor["MEDIA_URL"].endswith("/in/camA/é 1.mp4")
    assert "%" not in descriptor["RELATIVE_MEDIA_URL"]


def test_export_preserves_edited_elan_file(videos, caplog):
    document = pympi.Eaf(str(path := OUTPUT_DIR / "camA/é 1.eaf"))
    assert document.get_annotation_data_for_tier("Dog (seen)") == [(2000, 4000, "Dog")]
    document.remove_all_annotations_from_tier("Dog (heard)")
    document.add_annotation("seen", 500, 1500, "Cat")
    document.to_file(str(path))
    export_predictions([replace(video, events=EVENTS[:1]) for video in videos], OUTPUT_DIR, [])
    assert "were not overwritten, because you wrote or edited" in caplog.text
    assert read_annotations(path)["camA/é 1"] == ANNOTATIONS - {Annotation("Dog", "audio", (0, 3))} | {
        Annotation("Cat", "visual", (0.5, 1.5))
    }
    assert pympi.Eaf(str(OUTPUT_DIR / "camB/é 1.eaf")).get_annotation_data_for_tier("Dog (heard)")
    path.write_text("<ANNOTATION_DOCUMENT>")
    with pytest.raises(AVVPError, match="Correct it in ELAN"):
        read_annotations(path)


def test_audacity_reads_points_frequencies_and_decimal_commas(videos):
    (path := OUTPUT_DIR / "camA/é 1.txt").write_bytes(
        b"1,5\t2,5\tDog\r\n\\\t100.0\t900.0\r\n4.2\t4.2\tCat (seen)\r\n"
    )
    assert read_annotations(path) == {
        "camA/é 1": {Annotation("Dog", None, (1.5, 2.5)), Annotation("Cat", "visual", (4, 5))}
    }


def test_label_studio_reads_latest_annotation_and_ignores_predictions(videos):
    first, second = json.loads((OUTPUT_DIR / "label-studio.tasks.json").read_text(encoding="utf-8"))
    regions = first["predictions"][0]["result"]
    first["annotations"] = [
        {"updated_at": "2026-02", "result": regions[::2]},
        {"updated_at": "2026-01", "result": regions},
        {"updated_at": "2026-03", "result": [], "was_cancelled": True},
    ]
    del first["data"]["filename"]
    assert first["data"]["video"].startswith("/data/local-files/?d=in/camA/")
    Path("project.json").write_text(json.dumps([first, second]))
    assert read_annotations("project.json") == {
        "camA/é 1": {Annotation("Dog", "audio", (0, 3)), Annotation("Dog", "visual", (2, 4))}
    }
    Path("project.json").write_text(json.dumps([second]))
    with pytest.raises(AVVPError, match="has no submitted annotation"):
        read_annotations("project.json")


def test_label_studio_export_passes_sdk_validation(videos):
    sdk = pytest.importorskip(
        "label_studio_sdk.label_interface", reason="it needs the OpenCV build with libGL"
    )
    interface = sdk.LabelInterface((OUTPUT_DIR / "label-studio.xml").read_text(encoding="utf-8"))
    interface.validate()
    for task in json.loads((OUTPUT_DIR / "label-studio.tasks.json").read_text(encoding="utf-8")):
        assert interface.validate_task({"data": task["data"]})
        assert interface.validate_prediction(task["predictions"][0])
