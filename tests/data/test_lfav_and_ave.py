import json
import shutil

import h5py
import numpy as np
import pytest
from tiny_data import AVE_CLASSES, LFAV_LENGTHS, QUICK_TRAINING_ARGS, save_hdf5

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.structures import DataNeeds


def get_label_names(dataset, row):
    return {name for name, is_positive in zip(dataset.classes, row) if is_positive}


@pytest.fixture
def ave_root(roots, tmp_path):
    return shutil.copytree(roots["AVE"], tmp_path / "ave")


def test_lfav_annotations_match_reference_loader(roots):
    dataset = open_dataset("lfav", roots["LFAV"])
    videos = dataset.videos("test")
    assert get_label_names(dataset, videos.modality_labels[2, 0]) == set(dataset.classes[2::6])
    assert get_label_names(dataset, videos.labels[3]) == set(dataset.classes[3::6])
    assert videos.modality_labels[0, :, dataset.classes.index("car")].tolist() == [False, True]
    events = dataset.events("test")
    spans = {
        name: list(zip(events.onset[mask], events.offset[mask]))
        for name in ("speech", "car")
        if (mask := (events.video == 0) & (events.label == dataset.classes.index(name))).any()
    }
    assert spans == {"speech": [(4, 5)], "car": [(12, LFAV_LENGTHS[0])]}
    assert (
        open_dataset(dict(type="LFAV", modality_labels=False), roots["LFAV"]).videos("train").modality_labels
        is None
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("banjo", "bongo", "line 4: unknown class 'bongo'"),
        ("-tr00000002", "other", "has no row for -tr00000002"),
    ],
)
def test_lfav_rejects_invalid_table(roots, tmp_path, old, new, cause):
    path = shutil.copytree(roots["LFAV"] / "train", tmp_path / "train") / "train_visual_weakly.csv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(AVVPError, match=cause):
        open_dataset("lfav", tmp_path).videos("train")


def test_lfav_cuts_mismatched_streams_to_shortest(roots, tmp_path):
    root = shutil.copytree(roots["LFAV"], tmp_path / "lfav")
    path = root / "audio-feat-vggish-align/-tr00000002.npy"
    np.save(path, np.load(path)[:40])
    train = open_checked_splits(open_dataset("lfav", root), ["train"], DataNeeds())["train"]
    assert train.lengths.tolist() == [*LFAV_LENGTHS[:2], 40, *LFAV_LENGTHS[3:]]
    np.testing.assert_array_equal(
        train[2].visual[0], np.load(root / "visual-feat-res18-align" / path.name)[:40]
    )


def test_ave_maps_videos_to_feature_rows(roots):
    dataset = open_dataset("ave", roots["AVE"])
    train = open_checked_splits(dataset, ["train"], DataNeeds())["train"]
    assert dataset.classes == AVE_CLASSES
    assert train.names[:3] == ["-ave0000007", "-ave0000001", "-ave0000001_2"]
    locations = {"-ave0000007": ("", 7), "-ave0000001_2": ("", 1), "background_001": ("_noisy", 1)}
    for name, (suffix, row) in locations.items():
        with h5py.File(dataset.root / f"visual_feature{suffix}.h5") as file:
            np.testing.assert_allclose(train[name].visual, file["avadataset"][row].mean((1, 2)), atol=1e-6)
        assert train[name].labels == ([] if suffix else [AVE_CLASSES[row % 3]])


def test_ave_without_background_videos_needs_no_noisy_files(ave_root):
    for path in ave_root.glob("*_noisy.h5"):
        path.unlink()
    dataset = open_dataset(dict(type="AVE", background_videos=False), ave_root)
    assert len(open_checked_splits(dataset, ["train"], DataNeeds())["train"]) == 34


def test_ave_is_repacked_when_file_changes(ave_root):
    def read_audio():
        return open_checked_splits(open_dataset("ave", ave_root), ["test"], DataNeeds())["test"][0].audio

    before = read_audio()
    with h5py.File(ave_root / "audio_feature.h5", "r+") as file:
        file["avadataset"][11] *= -1
    assert (read_audio() == -before).all()


AUDIO_FILE = "audio_feature.h5"
AVE_CORRUPTIONS = {
    "missing": (AUDIO_FILE, lambda path: path.unlink(), "avvp prepare ave"),
    "truncated": (AUDIO_FILE, lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
    "other rows": (AUDIO_FILE, lambda path: save_hdf5(path, "avadataset", np.ones((39, 10, 128))), "list 40"),
    "other width": (
        AUDIO_FILE,
        lambda path: save_hdf5(path, "avadataset", np.ones((40, 10, 9))),
        "[11] has shape",
    ),
    "other split": ("test_order.h5", lambda path: save_hdf5(path, "order", [40]), "distinct rows"),
    "other table": ("Annotations.txt", lambda path: path.write_text("Bark,video,0,10"), "line 1"),
}


@pytest.mark.parametrize("case", AVE_CORRUPTIONS)
def test_ave_reports_invalid_file(ave_root, case):
    name, corrupt_file, cause = AVE_CORRUPTIONS[case]
    corrupt_file(ave_root / name)
    with pytest.raises(AVVPError) as exc_info:
        open_checked_splits(open_dataset("ave", ave_root), ["test"], DataNeeds())
    assert name in str(exc_info.value)
    assert cause in str(exc_info.value)


@pytest.mark.parametrize(
    ("name", "metric", "column"), [("lfav", "overall", "mAP/AV"), ("ave", "mean", "accuracy")]
)
def test_train_uses_dataset_scorer(avvp, roots, tmp_path, name, metric, column):
    root = ("--data-root", roots[name.upper()])
    assert column in avvp("train", f"han_{name}", *root, "--work-dir", "run", *QUICK_TRAINING_ARGS).out
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["protocol"]["selection_metric"] == metric
    assert json.loads(avvp("score", "run", "--dataset", name, *root, "--json").out) == results["test"]
