import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from extraction.clips import RAW_EXTRACTOR_ARGS, write_clip
from hypothesis import given
from hypothesis import strategies as st
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.annotations.splitting import choose_splits
from avvp_zoo.extraction.naming import find_videos
from avvp_zoo.utils.locking import lock_directory

CLASSES = ["Dog", "Rain", "Sea"]


def create_fake_videos(*names):
    for name in names:
        (path := Path("videos", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def write_sheet(text, name="sheet.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def read_splits(root):
    dataset = avvp_zoo.open_dataset("custom", root)
    return {split: dataset.videos(split) for split in ("train", "val", "test") if dataset.has_split(split)}


def read_video_labels(root):
    classes = np.array(avvp_zoo.open_dataset("custom", root).classes)
    return {
        name: set(classes[row])
        for videos in read_splits(root).values()
        for name, row in zip(videos.names, videos.labels)
    }


def test_init_normalizes_names_and_labels_in_sheet(avvp):
    create_fake_videos("a.mp4", "camA/IMG.MP4", "camB/IMG.MP4", "sub/quiet.mov", "unlabelled.mp4")
    sheet = "\ufeffMy labels\nFile;Labels\nA.MP4;dog, Rain.\ncamA\\IMG.MP4;Dog \ncamB/IMG;sea\n\nquiet;\n"
    output = avvp("init", "videos", "--labels", write_sheet(sheet), "--out", "root").out
    assert read_video_labels("root") == {
        "a": {"dog", "Rain"},
        "camA/IMG": {"dog"},
        "camB/IMG": {"sea"},
        "quiet": set(),
    }
    assert "1 video(s) are not named in the label files" in output
    assert "--no-validate" in output


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("IMG,Dog,,", "matches several videos: camA/IMG, camB/IMG"),
        ("camC/IMG,Dog,,", "not among the files"),
        ("a,Dog,5,2", "each end after its start"),
        ("a,Dog,5,", "line 2"),
        ("a,,1,2", "the class is empty"),
        ("a,Dgo,,", "Did you mean 'Dog'"),
    ],
)
def test_init_rejects_invalid_sheet_without_writing(avvp, rows, message):
    create_fake_videos("a.mp4", "camA/IMG.MP4", "camB/IMG.MP4")
    sheet = write_sheet(f"name,label,start,end\n{rows}\n")
    avvp("init", "videos", "--labels", sheet, "--classes", "Dog", "--out", "root", fails=message)
    assert not Path("root").exists()


def test_init_preserves_splits_and_user_edited_tables(avvp):
    create_fake_videos(*(f"{index}.mp4" for index in range(60)))

    def run_init(count, **expected):
        rows = "".join(f"{index},{CLASSES[index % 3]}\n" for index in range(count))
        return avvp(
            "init", "videos", "--labels", write_sheet(f"name,label\n{rows}"), "--out", "root", **expected
        )

    avvp("init", "videos", "--classes", "Dog,Cat", "--out", "root")
    assert not read_splits("root")["train"].labels.any()
    run_init(30)
    before = read_splits("root")
    run_init(60)
    for split, videos in read_splits("root").items():
        assert set(before[split].names) < set(videos.names)
        assert videos.labels.sum(0).tolist() == [14 if split == "train" else 3] * 3
    all_labels = read_video_labels("root")
    assert "earlier tables were backed up" in run_init(50).out
    assert read_video_labels("root/earlier-1") == all_labels
    avvp("init", "videos", "--out", "root", fails="without --labels would erase")
    write_sheet("filename\tevent_labels\n1\tSea\n", "root/val.csv")
    files = {path: path.read_bytes() for path in Path("root").glob("*.*")}
    run_init(45, fails="you wrote or edited: val.csv")
    assert files == {path: path.read_bytes() for path in Path("root").glob("*.*")}


def test_choose_splits_groups_by_directory_unless_unbalanced():
    labels = np.eye(3, dtype=bool)[np.arange(120) % 3]
    for directories, expected in (
        (np.arange(120) // 10, True),
        (np.arange(120) % 3, False),
        (np.arange(120) // 60, False),
    ):
        splits, is_grouped = choose_splits(labels, directories.tolist(), (0.15, 0.15), {})
        assert is_grouped == expected == (len(set(zip(directories, splits))) == len(set(directories)))
        assert all(labels[np.array(splits) == split].any(0).all() for split in ("train", "val", "test"))


@given(st.integers(40, 200), st.integers(1, 12), st.integers(0, 99))
def test_choose_splits_stratifies_and_trains_on_every_class(video_count, class_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.random((video_count, class_count)) < rng.random(class_count) ** 2 * 0.6
    splits = np.array(choose_splits(labels, [0] * video_count, (0.15, 0.15), {})[0])
    assert (labels[splits == "train"].any(0) == labels.any(0)).all()
    for split in ("val", "test"):
        assert abs((splits == split).mean() - 0.15) < 0.08
        assert np.abs(labels[splits == split].sum(0) - 0.15 * labels.sum(0)).max() <= 4


@pytest.mark.parametrize(
    ("timed_count", "uses_timed_scores"), [(0, False), (14, False), (30, True), (38, True)]
)
def test_init_root_trains_with_any_fraction_of_timed_videos(
    avvp, custom_root, timed_count, uses_timed_scores
):
    dataset, rows = avvp_zoo.open_dataset("custom", custom_root), ["filename\tlabels\tstart\tend\tmodality"]
    videos = [
        pair
        for split_videos in read_splits(custom_root).values()
        for pair in zip(split_videos.names, split_videos.labels)
    ]
    for index, (name, labels) in enumerate(videos):
        create_fake_videos(f"{name}.mp4")
        end = dataset.get_end_times([name])[0] + 0.1  # The file lasts a little longer than its features.
        times = f"1\t{end}\theard" if index < timed_count else "\t\t"
        rows += [f"{name}\t{label}\t{times}" for label in np.array(dataset.classes)[labels]]
    for table in custom_root.glob("*.csv"):
        table.unlink()
    avvp("init", "videos", "--labels", write_sheet("\n".join(rows)), "--out", custom_root)
    result = avvp(
        "train", "recommended_custom", "--data-root", custom_root, "--work-dir", "run", *QUICK_TRAINING_ARGS
    )
    results = json.loads(Path("run/results.json").read_text())
    timed_scores = [score for key, score in results["val"].items() if key.endswith("/A")]
    assert results["val"]["mean"] == (
        np.mean(timed_scores) if uses_timed_scores else results["val"]["video/F"]
    )
    assert uses_timed_scores == ("labels alone" not in result.out)
    assert ("segment/A" in results["val"]) == bool(timed_count)
    assert "segment/V" not in results["val"]
    assert ("video/F covers 6 videos" in result.out) == (0 < timed_count < 38)
    assert bool(results["protocol"]["timed_videos"]) == bool(timed_count)


def test_score_uses_video_labels_without_event_times(avvp, custom_root):
    for table in custom_root.glob("eval_*"):
        table.unlink()
    dataset = avvp_zoo.open_dataset("custom", custom_root)
    videos = dataset.videos("val")
    rows = [
        f"{videos.names[video_index]}\t0\t1\t{dataset.classes[class_index]}\tvisual"
        for video_index, class_index in np.argwhere(videos.labels)
        if video_index
    ]
    write_sheet("\n".join(["filename\tonset\toffset\tevent_labels\tmodality", *rows]), "found.tsv")
    assert avvp_zoo.score("found.tsv", dataset, split="val") == pytest.approx(
        {"video/F": 600 / 7, "mean": 600 / 7}
    )
    avvp(
        "errors",
        "found.tsv",
        "--dataset",
        "custom",
        "--data-root",
        custom_root,
        "--split",
        "val",
        fails="no event",
    )


def test_video_names_use_paths_only_on_collision_and_are_stable(avvp):
    write_clip(Path("videos/camA/IMG.MP4").absolute().with_suffix(".mp4"), 1)
    avvp("extract", "videos", "--out", "root", *RAW_EXTRACTOR_ARGS)
    write_clip(Path("videos/camB/IMG.mp4").absolute(), 2)
    write_clip(Path("videos/camB/other.mp4").absolute(), 3)
    assert list(find_videos("videos").values()) == ["camA/IMG", "camB/IMG", "other"]
    assert (
        "2 extracted, 1 already done" in avvp("extract", "videos", "--out", "root", *RAW_EXTRACTOR_ARGS).out
    )
    Path("videos").rename("moved")
    assert "0 extracted" in avvp("extract", "moved", "--out", "root", *RAW_EXTRACTOR_ARGS).out
    avvp(
        "init", "moved", "--labels", write_sheet("file,label\ncamA/IMG,a\ncamB/IMG.mp4,b\n"), "--out", "root"
    )
    assert read_video_labels("root") == {"IMG": {"a"}, "camB/IMG": {"b"}}
    assert [
        len(video.audio) for video in avvp_zoo.open_split(avvp_zoo.open_dataset("custom", "root"), "train")
    ] == [1, 2]


def test_init_warns_about_plural_class_names(avvp):
    create_fake_videos("a.mp4", "b.mp4")
    sheet = write_sheet("file,label\na,dog\nb,Dogs\n")
    assert "'dog' and 'Dogs'" in avvp("init", "videos", "--labels", sheet, "--out", "root").err


def test_init_keeps_splits_and_backs_up_dropped_times(avvp):
    create_fake_videos(*(f"{index}.mp4" for index in range(100)))
    sheet = write_sheet("name,label\n" + "".join(f"{index},{CLASSES[index % 3]}\n" for index in range(100)))

    def run_init(*arguments, **expected):
        output = avvp("init", "videos", "--out", "root", "--labels", sheet, *arguments, **expected).out
        return output, {split: videos.names for split, videos in read_splits("root").items()}

    _, first = run_init()
    for count in (5, 25):
        rows = "".join(f"{index},{CLASSES[index % 3]},1,3\n" for index in range(count))
        assert run_init(write_sheet(f"name,label,start,end\n{rows}", "times.csv"))[1] == first
    timed = avvp_zoo.open_dataset("custom", "root").get_timed_names("test")
    assert timed == [name for name in first["test"] if int(name) < 25]
    assert not Path("root/earlier-1").exists()
    assert "earlier tables were backed up" in run_init()[0]
    assert Path("root/earlier-1/eval_audio.csv").exists()
    run_init("--val", 0.3, fails="already has a split")


def test_extract_keeps_both_recordings_with_same_path(avvp):
    for seconds in (1, 2):
        write_clip(Path("card/IMG_0001.mp4").absolute(), seconds)
        avvp("extract", "card", "--out", "root", *RAW_EXTRACTOR_ARGS)
    assert [len(np.load(f"root/features/audio/{name}.npy")) for name in ("IMG_0001", "IMG_0001-2")] == [1, 2]
    avvp("init", "card", "--labels", write_sheet("file,label\nIMG_0001,a\nIMG_0001-2,b\n"), "--out", "root")
    assert read_video_labels("root") == {"IMG_0001": {"a"}, "IMG_0001-2": {"b"}}
    avvp(
        "init",
        "card",
        "--labels",
        write_sheet("file,label\nIMG_0001.mp4,a\n"),
        "--out",
        "root",
        fails="matches several videos",
    )
    Path("card/IMG_0001.mp4").rename("card/renamed.mp4")
    assert "0 extracted, 1 already done" in avvp("extract", "card", "--out", "root", *RAW_EXTRACTOR_ARGS).out


def test_init_waits_for_lock_and_keeps_concurrently_assigned_splits():
    create_fake_videos("a.mp4")
    sheet = write_sheet("file,label\na,Dog\n")
    avvp_zoo.init_data_root("videos", "other", sheet, val=0, test=1)
    with ThreadPoolExecutor(1) as executor:
        with lock_directory(Path("root"), "init"):
            future = executor.submit(avvp_zoo.init_data_root, "videos", "root", sheet)
            with pytest.raises(TimeoutError):
                future.result(timeout=0.2)
            for name in (".init.json", "classes.txt", "test.csv"):
                Path("other", name).rename(Path("root", name))
        assert future.result().splits == {"a": "test"}
