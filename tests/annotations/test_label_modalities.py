"""The targets of each modality, for every mix of timed, untimed, marked and unmarked rows."""

from pathlib import Path

import numpy as np
import pytest

import avvp_zoo
from avvp_zoo.data.datasets.segment_labels import read_segment_labels

HEADER = "filename,event_labels,onset,offset,modality"
UNKNOWN = [False, False]
# The `onset,offset,modality` cells of one video's rows, and its (audio, visual) labels.
CASES = {
    "1,3,|5,7,heard": [True, True],
    "1,3,": [True, True],
    "1,3,|,,heard": [True, True],
    "1,3,|,,": [True, True],
    "1,3,heard": [True, False],
    "1,3,heard|,,heard": [True, False],
    "1,3,heard|,,seen": [True, True],
    "1,3,heard|,,": UNKNOWN,
    ",,seen": [False, True],
    ",,seen|,,": UNKNOWN,
    ",,seen|,,heard|,,": [True, True],
    ",,": UNKNOWN,
}


def write_table(name, rows):
    Path(name).write_text("\n".join([HEADER, *(f"a,Dog,{row}" for row in rows.split("|")), "b,Dog,,,heard"]))


def init_root(rows):
    write_table("sheet.csv", rows)
    Path("videos").mkdir()
    for name in "ab":
        Path(f"videos/{name}.mp4").write_text(name)
    return avvp_zoo.init_data_root("videos", "root", "sheet.csv")


def write_root(rows):
    Path("root").mkdir()
    Path("root/classes.txt").write_text("Dog")
    write_table("root/train.csv", rows)


def read_training_segments():
    dataset = avvp_zoo.open_dataset("custom", "root")
    videos = dataset.videos("train")
    return read_segment_labels(dataset, videos.names, videos.labels, np.array([8, 8]))


@pytest.mark.parametrize("create_root", [init_root, write_root])
@pytest.mark.parametrize("rows", CASES)
def test_modality_labels_follow_every_row(create_root, rows):
    create_root(rows)
    videos = avvp_zoo.open_dataset("custom", "root").videos("train")
    assert videos.modality_labels[..., 0].tolist() == [CASES[rows], [True, False]]


@pytest.mark.parametrize("create_root", [init_root, write_root])
def test_event_without_modality_marks_both_modalities(create_root):
    create_root("1,3,|5,7,heard")
    audio, visual = read_training_segments().labels[:8, :, 0].T
    assert np.flatnonzero(audio).tolist() == [1, 2, 5, 6]
    assert np.flatnonzero(visual).tolist() == [1, 2]


def test_init_drops_times_that_omit_a_labelled_modality():
    assert "In a, only some labels have event times" in str(init_root("1,3,heard|,,seen"))
    assert read_training_segments() is None


def test_split_table_rejects_times_that_omit_a_labelled_modality():
    write_root("1,3,heard|,,seen")
    with pytest.raises(avvp_zoo.AVVPError, match=r"differ from their video-level labels: a \(Dog\)"):
        read_training_segments()


def test_split_table_without_modality_column_keeps_its_times():
    write_root(",,")
    Path("root/train.csv").write_text("filename,event_labels,onset,offset\na,Dog,1,3\nb,Dog,,\n")
    assert read_training_segments().labels.sum((0, 2)).tolist() == [2, 2]
