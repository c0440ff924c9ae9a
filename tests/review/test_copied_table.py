"""A copy of `reviewed.tsv` records what each review checked."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

from review.test_completeness import AUDIO_DOG, INIT_COMMAND, VISUAL_DOG, confirm_review, write_predictions

import avvp_zoo
from avvp_zoo.inference.reviews import read_review
from avvp_zoo.review.store import load_table


def copy_table():
    return shutil.copy("out/reviewed.tsv", "copy.tsv")


def review_one_video(video, *events, **changes):
    video = replace(video, events=[], **changes)
    write_predictions(video)
    confirm_review(video, *events)


def test_init_skips_copied_review_that_did_not_check_class(avvp, videos):
    review_one_video(videos[2], AUDIO_DOG, classes=["Dog", 'Hen, "red"'])
    avvp(*INIT_COMMAND, copy_table(), "--classes", "Dog,Rain", fails="did not check Rain")
    assert avvp_zoo.init_data_root("in", "root", "copy.tsv", ["Dog", 'Hen, "red"']).splits == {"c": "train"}
    confirm_review(videos[1], AUDIO_DOG)
    assert set(avvp_zoo.init_data_root("in", "other", copy_table(), "Dog,Rain").splits) == {"b"}
    with Path("copy.tsv").open(encoding="utf-8", newline="") as file:
        assert [row["checked_modalities"] for row in csv.DictReader(file, delimiter="\t")] == [
            "audio,visual"
        ] * 2


def test_score_takes_no_audio_truth_from_copied_visual_review(avvp, videos):
    Path("events.csv").write_text(
        "filename,onset,offset,event_labels,modality\nc,1,3,Dog,audio\nb,1,3,Dog,audio"
    )
    review_one_video(videos[2], modalities=("visual",))
    for source in ("out", copy_table()):
        scores = json.loads(avvp("score", "events.csv", "--labels", source, "--json").out)
        assert scores == {"segment/V": 100, "event/V": 100, "mean": 100}
    for row in ("b,Dog,1,3,heard", "b,Dog,,,"):
        Path("sheet.csv").write_text(f"file,label,start,end,modality\n{row}\n")
        avvp("score", "events.csv", "--labels", "copy.tsv", "sheet.csv", fails="did not check audio")


def test_copied_review_of_mute_file_needs_no_audio_check(videos):
    review_one_video(videos[2], VISUAL_DOG, modalities=("visual",), notes=["The file has no sound."])
    confirm_review(videos[1], AUDIO_DOG)
    assert set(avvp_zoo.init_data_root("in", "root", copy_table()).splits) == {"b", "c"}


def test_load_table_keeps_checked_scope(videos):
    review_one_video(videos[2], AUDIO_DOG, classes=["Dog"])
    copy_table()
    shutil.rmtree("out/reviews")
    write_predictions(videos[2])
    load_table(Path("out"), Path("copy.tsv"))
    assert read_review(Path("out"), "c").classes == ["Dog"]


def test_init_reads_table_without_scope_columns(avvp, videos):
    Path("old.tsv").write_text(
        "filename\tonset\toffset\tevent_labels\tmodality\tpath\nc\t1\t3\tDog\taudio\t\n"
    )
    assert "count as having no Rain" in avvp(*INIT_COMMAND, "old.tsv", "--classes", "Dog,Rain").err
    assert avvp_zoo.open_dataset("custom", "root").videos("train").labels.tolist() == [[True, False]]
