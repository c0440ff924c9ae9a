"""Events keep their times and modalities from prediction files through reviews and exports to scores."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from review.test_completeness import INIT_COMMAND, confirm_review, parse_page_data, write_predictions

import avvp_zoo
from avvp_zoo.annotations.annotation import LabelOptions
from avvp_zoo.annotations.exports import FORMATS, export_predictions
from avvp_zoo.annotations.sources import read_sources
from avvp_zoo.data.features.time_grid import StreamGrid, write_stream_grid
from avvp_zoo.inference.result import Event
from avvp_zoo.inference.reviews import read_review
from avvp_zoo.review.store import load_table

CUSTOM_ROOT = ("--dataset", "custom", "--data-root", "root")


def predict_dog(video, segment_seconds, onset, offset, modalities=("audio", "visual")):
    events = [Event("Dog", modality, onset, offset, 0.9) for modality in modalities]
    video = replace(video, events=events, segment_seconds=segment_seconds, modalities=modalities)
    write_predictions(video)
    return video


def read_scores(avvp, *arguments):
    return json.loads(avvp("score", *arguments, "--json").out)


@pytest.mark.parametrize(("seconds", "predicted", "reviewed"), [(0.5, (1, 2), (1.5, 2)), (2, (2, 6), (4, 6))])
def test_reviewed_event_is_scored_on_its_grid(avvp, videos, seconds, predicted, reviewed):
    video = predict_dog(videos[2], seconds, *predicted)
    page_data = parse_page_data(Path("out/c.html").read_text("utf-8"))
    assert (page_data["segments"], page_data["segmentSeconds"]) == (10 / seconds, seconds)
    confirm_review(video, *(Event("Dog", modality, *reviewed, None) for modality in video.modalities))
    shutil.copy("out/reviewed.tsv", "truth.tsv")
    shutil.copy("out/events.tsv", "predicted.tsv")
    summary = avvp(*INIT_COMMAND, "truth.tsv", "--val", 0, "--test", 1).out
    assert f"--segment-seconds {seconds}" in summary
    events = avvp_zoo.open_dataset("custom", "root").events("test")
    assert set(zip(events.onset, events.offset)) == {reviewed}

    # This table records no segment length, so it comes from the ground truth.
    Path("plain.csv").write_text(
        "filename,onset,offset,event_labels,modality\nc,{},{},Dog,audio-visual".format(*predicted)
    )
    for arguments in [
        ("out", "--labels", "out"),
        ("plain.csv", "--labels", "out"),
        ("plain.csv", "--labels", "truth.tsv"),
        ("predicted.tsv", *CUSTOM_ROOT),
        ("plain.csv", *CUSTOM_ROOT, "--segment-seconds", seconds),
    ]:
        output = avvp("score", *arguments, "--json")
        assert json.loads(output.out)["segment/A"] == pytest.approx(200 / 3)
        assert f"segments of {seconds} s" in output.err

    Path("out/reviews/c.json").unlink()
    load_table(Path("out"), Path("truth.tsv"))
    assert read_review(Path("out"), "c").segment_seconds == seconds


@pytest.mark.parametrize(("seconds", "span"), [(0.5, (3, 3.5)), (2, (2, 4))])
def test_point_event_covers_one_segment_of_data_root(avvp, videos, seconds, span):
    for modality in ("audio", "visual"):
        (stream_dir := Path("root/features", modality)).mkdir(parents=True)
        np.save(stream_dir / "c.npy", np.ones((round(10 / seconds), 3), np.float32))
        write_stream_grid(stream_dir, StreamGrid(seconds, seconds / 2))
    Path("labels.csv").write_text("file,start,end,label\nc,3.2,3.2,Dog")
    avvp(*INIT_COMMAND, "labels.csv", "--val", 0, "--test", 1)
    events = avvp_zoo.open_dataset("custom", "root").events("test")
    assert set(zip(events.onset, events.offset)) == {span}
    Path("plain.csv").write_text("filename,onset,offset,event_labels,modality\nc,3.5,4,Dog,audio-visual")
    assert read_scores(avvp, "plain.csv", *CUSTOM_ROOT)["mean"] == (100 if seconds == 2 else 0)


@pytest.mark.parametrize("seconds", [0.5, 0.96, 2])
def test_exports_keep_segment_boundaries(videos, seconds):
    span = (round(3 * seconds, 9), round(4 * seconds, 9))
    export_predictions([predict_dog(videos[2], seconds, *span)], Path("out"), FORMATS)
    tasks = json.loads(Path("out/label-studio.tasks.json").read_text("utf-8"))
    Path("tasks.json").write_text(json.dumps([task | {"annotations": task["predictions"]} for task in tasks]))
    copies = [Path(shutil.copy(f"out/{name}", name)) for name in ("c.eaf", "c.txt", "events.csv")]
    for (video,) in read_sources([*copies, Path("tasks.json")], LabelOptions()):
        assert sorted(video.annotations) == [("Dog", "audio", span), ("Dog", "visual", span)]
    assert f"00:00:{span[0]:06.3f} --> 00:00:{span[1]:06.3f}" in Path("out/c.vtt").read_text("utf-8")


def test_audio_prediction_has_no_visual_outputs(avvp, videos):
    video = predict_dog(videos[2], 1, 1, 3, ("audio",))
    export_predictions([video], Path("out"), FORMATS)
    for name, absent_text in [("counts.csv", "visual"), ("c.eaf", '"seen"'), ("label-studio.xml", "<Video")]:
        assert absent_text not in Path("out", name).read_text("utf-8")
    Path("truth.csv").write_text("file,start,end,label,modality\nc,1,2,Dog,audio\nc,5,7,Dog,visual")
    scores = read_scores(avvp, "out", "--labels", "truth.csv")
    assert scores == pytest.approx({"segment/A": 200 / 3, "event/A": 100, "mean": 250 / 3})
    summary = json.loads(avvp("errors", "out", "--labels", "truth.csv", "--json", "--out", "errors.html").out)
    assert summary["counts"] == {"wrong_class": 0, "boundary": 1, "false_event": 0, "missed_event": 0}
    assert "modality" not in Path("errors.html").read_text("utf-8")


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_invalid_segment_length_is_rejected(avvp, value):
    Path("truth.csv").write_text("file,start,end,label\nc,1,2,Dog")
    Path("events.csv").write_text(f"filename,onset,offset,event_labels,segment_seconds\nc,1,2,Dog,{value}")
    avvp("score", "events.csv", "--labels", "truth.csv", fails="column segment_seconds must be")
    avvp(
        "score", "truth.csv", "--labels", "truth.csv", f"--segment-seconds={value}", fails="must be a number"
    )
