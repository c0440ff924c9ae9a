"""The pages, `reviewed.tsv`, `init` and `score` agree on which reviews are complete."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from review.sample_events import CLASSES

import avvp_zoo
from avvp_zoo.inference.result import Event
from avvp_zoo.inference.reviews import Review, read_review
from avvp_zoo.reports.prediction_files import PredictionRenderer
from avvp_zoo.review.pages import render_page
from avvp_zoo.review.store import save_edit

OUTPUT_DIR = Path("out")
INIT_COMMAND = ("init", "in", "--out", "root", "--labels")
AUDIO_DOG = Event("Dog", "audio", 1, 3, 0.9)
VISUAL_DOG = Event("Dog", "visual", 1, 3, 0.9)


def write_predictions(*videos):
    renderer = PredictionRenderer(OUTPUT_DIR)
    renderer.begin_batch([video.name for video in videos])
    for video in videos:
        renderer.write_video(video, None)
    renderer.write_summary(videos, [])


def parse_page_data(html):
    return json.loads(re.search(r"data-page='([^']*)'", html)[1])


def confirm_review(video, *events):
    """Save what the video's page sends when the user ticks Reviewed."""
    data = parse_page_data(render_page(video, OUTPUT_DIR, served=True))
    edit = {key: data[key] for key in ("classes", "modalities", "prediction")}
    edit |= {
        "events": [event._asdict() for event in events],
        "reviewed": True,
        "revision": 0,
        "editor": "tab",
    }
    save_edit(OUTPUT_DIR, video, edit)


def assert_complete_names(expected):
    index_rows = parse_page_data((OUTPUT_DIR / "index.html").read_text("utf-8"))["videos"]
    assert {row["name"] for row in index_rows if row["state"] == "reviewed"} == expected
    pages = [parse_page_data((OUTPUT_DIR / f"{row['name']}.html").read_text("utf-8")) for row in index_rows]
    assert {page["name"] for page in pages if page["state"] == "reviewed"} == expected
    table_rows = (OUTPUT_DIR / "reviewed.tsv").read_text("utf-8").splitlines()[1:]
    assert {row.split("\t")[0] for row in table_rows} == expected
    if expected:
        assert set(avvp_zoo.init_data_root("in", "root", OUTPUT_DIR).splits) == expected
    else:
        with pytest.raises(avvp_zoo.AVVPError, match="has no finished review"):
            avvp_zoo.init_data_root("in", "root", OUTPUT_DIR)


def test_review_is_complete_only_for_checked_scope():
    review = Review("a", "a.mp4", "", [], True, ["Baby_cry"], ["visual"], "")
    assert review.is_complete_for(["baby cry"], ["visual"])
    assert not review.is_complete_for(["Baby_cry", "Rain"], ["visual"])
    assert not review.is_complete_for(["Baby_cry"], ["audio", "visual"])
    assert not replace(review, reviewed=False).is_complete_for([], [])


@pytest.mark.parametrize("source", ["out", "out/reviewed.tsv"])
def test_init_skips_review_that_did_not_check_requested_class(avvp, videos, source):
    dog_video = replace(videos[2], classes=["Dog"], events=[])
    write_predictions(dog_video)
    confirm_review(dog_video, AUDIO_DOG)
    confirm_review(videos[1], AUDIO_DOG)
    result = avvp(*INIT_COMMAND, source, "--classes", "Dog,Rain")
    assert "c are skipped, because they did not check Rain" in result.err
    assert avvp_zoo.open_dataset("custom", "root").videos("train").names == ["b"]
    assert set(avvp_zoo.init_data_root("in", "dog_root", source, classes="Dog").splits) == {"b", "c"}


def test_init_skips_review_that_did_not_check_class_of_another_source(avvp, videos):
    confirm_review(videos[2], AUDIO_DOG)
    Path("sheet.csv").write_text("file,label\nb,Cat\n")
    avvp(*INIT_COMMAND, "sheet.csv", "out", fails="has no finished review")


def test_init_ignores_generated_class_file_when_checking_reviews(avvp, videos):
    avvp("init", "in", "--out", "root")
    confirm_review(videos[2], AUDIO_DOG)
    assert avvp_zoo.init_data_root("in", "root", "out").classes == ["Dog"]


def test_newly_predicted_class_makes_reviews_incomplete_everywhere(videos):
    confirm_review(videos[0], AUDIO_DOG)
    confirm_review(videos[2], AUDIO_DOG)
    assert_complete_names({videos[0].name, "c"})
    updated_videos = [replace(video, classes=[*CLASSES, "Cat"]) for video in videos]
    write_predictions(*updated_videos)
    assert_complete_names(set())
    confirm_review(updated_videos[2], AUDIO_DOG)
    assert_complete_names({"c"})


def test_class_added_in_one_review_is_required_of_the_others(videos):
    confirm_review(videos[2], AUDIO_DOG)
    confirm_review(videos[0], AUDIO_DOG._replace(label="Cat"))
    assert_complete_names({videos[0].name})
    confirm_review(videos[2], AUDIO_DOG)
    assert_complete_names({videos[0].name, "c"})


def test_review_of_file_without_audio_stream_needs_no_audio_check(videos):
    mute_video = replace(videos[2], modalities=("visual",), events=[], notes=["The file has no sound."])
    write_predictions(*videos[:2], mute_video)
    confirm_review(mute_video, VISUAL_DOG)
    confirm_review(videos[0], AUDIO_DOG)
    assert_complete_names({videos[0].name, "c"})


@pytest.mark.parametrize("source", ["out", "out/reviewed.tsv"])
def test_score_takes_no_audio_truth_from_visual_only_review(avvp, videos, source):
    visual_video = replace(videos[2], modalities=("visual",), events=[VISUAL_DOG])
    write_predictions(visual_video)
    confirm_review(visual_video, VISUAL_DOG)
    rows = [f"{name},1,3,Dog,{modality}" for name in ("c", "cam/b") for modality in ("audio", "visual")]
    Path("events.csv").write_text("\n".join(["filename,onset,offset,event_labels,modality", *rows]))
    command = ("score", "events.csv", "--labels", source, "--json")
    assert json.loads(avvp(*command).out) == {"segment/V": 100, "event/V": 100, "mean": 100}

    confirm_review(videos[1], AUDIO_DOG, VISUAL_DOG)
    result = avvp(*command)
    assert json.loads(result.out)["segment/A"] == 100
    assert "c are skipped, because they did not check audio" in result.err


def test_read_review_opens_format_version_1():
    stored = {
        "format_version": 1,
        "name": "a",
        "video": "a.mp4",
        "content": "",
        "events": [{"label": "Dog", "modality": "audio", "onset": 1, "offset": 3, "confidence": 0.9}],
        "reviewed": True,
        "classes": ["Dog"],
        "modalities": ["audio"],
        "prediction": "0",
        "revision": 2,
        "editor": "tab",
    }
    Path("reviews").mkdir()
    Path("reviews/a.json").write_text(json.dumps(stored))
    assert read_review(Path(), "a") == Review(
        "a", "a.mp4", "", [AUDIO_DOG], True, ["Dog"], ["audio"], "0", 2, "tab"
    )
