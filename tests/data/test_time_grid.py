import shutil

import numpy as np
import pytest
from tiny_data import save_array

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.data.features.time_grid import StreamGrid, TimeResampler, write_stream_grid
from avvp_zoo.data.loader import Loader
from avvp_zoo.structures import MODALITIES, SPLITS, DataNeeds, Grid


def open_train(root, pseudo_labels="none", **options):
    dataset = open_dataset({"type": "Custom", **options}, root)
    return open_checked_splits(dataset, ["train"], DataNeeds(pseudo_labels=pseudo_labels))["train"]


@pytest.mark.parametrize(
    ("source", "seconds", "reduction", "expected"),
    [
        (StreamGrid(0.5, 0.25), 1, "mean", [3, 12]),
        (StreamGrid(0.5, 0.25), 1, "max", [6, 15]),
        (StreamGrid(), 0.5, "mean", [0, 0, 6, 6, 9, 9, 15, 15]),
        (StreamGrid(), 3, "mean", [5, 15]),
        (StreamGrid(0.75, 0.375), 1, "mean", [1.5, 7.5, 13.5]),
        (StreamGrid(1, 2), 1, "mean", [0, 0, 3, 7.5, 12, 15]),
    ],
)
def test_resampler_weights_rows_by_overlap(source, seconds, reduction, expected):
    rows = np.array([[0], [6], [9], [15]], np.float32)
    np.testing.assert_allclose(TimeResampler(source, Grid(seconds), reduction).resample(rows)[:, 0], expected)


def test_features_and_pseudo_labels_follow_segment_seconds(custom_root):
    default, halved = (open_train(custom_root, "training", segment_seconds=value) for value in (None, 0.5))
    np.testing.assert_array_equal(halved.lengths, 2 * default.lengths)
    for actual, expected in zip(halved.get_stores(), default.get_stores(), strict=True):
        np.testing.assert_array_equal(actual.array, expected.array.repeat(2, 0))
    np.testing.assert_array_equal(halved.get_identities().sketches, default.get_identities().sketches)
    np.testing.assert_array_equal(halved.dataset.get_end_times(halved.names), default.lengths)
    with pytest.raises(AVVPError, match="over the limit of 3,600"):
        open_train(custom_root, segment_seconds=0.001)
    with pytest.raises(AVVPError, match="segment_seconds must be a number > 0, got 0"):
        open_train(custom_root, segment_seconds=0)


def test_default_grid_is_common_hop(custom_root):
    write_stream_grid(custom_root / "features/audio", StreamGrid(2, 1))
    assert open_dataset("custom", custom_root).grid == Grid()
    write_stream_grid(custom_root / "features/visual", StreamGrid(2, 1))
    assert open_dataset("custom", custom_root).grid == Grid(2)


@pytest.mark.parametrize(("present", "absent"), [MODALITIES, MODALITIES[::-1]])
def test_lost_modality_is_an_error_unless_intended(custom_root, present, absent):
    shutil.rmtree(custom_root / "features" / absent)
    with pytest.raises(AVVPError, match=rf"(?s){absent}/ is missing.*dataset.modality={present}"):
        open_train(custom_root)
    assert open_train(custom_root, modality=present).dataset.modalities == (present,)

    (custom_root / f"eval_{absent}.csv").unlink()
    data = open_train(custom_root, "training")
    batch = Loader(data, batch_size=2).gather(np.arange(2))
    assert (
        list(batch.inputs) == list(batch.pseudo_labels) == [data.dataset.get_single_modality()] == [present]
    )

    write_extractor_config(custom_root, {modality: [{"type": "Any"}] for modality in MODALITIES}, {})
    with pytest.raises(AVVPError, match=f"{absent}/ is missing"):
        open_train(custom_root)


@pytest.mark.parametrize("dataset_type", ["LLP", "UnAV100", "LFAV", "AVE"])
def test_features_dir_is_resampled_onto_benchmark_grid(roots, tmp_path, dataset_type):
    published = open_dataset(dataset_type, roots[dataset_type])
    names = [name for name in published.get_all_names() if not name.startswith("background")]
    durations = dict(zip(names, published.get_end_times(names).astype(int)))
    rng = np.random.default_rng(0)
    for name, seconds in durations.items():
        for modality, rate in {"audio": 2, "visual": 1}.items():
            if not name.endswith("_2"):  # AVE's second event of a video has no file of its own.
                array = rng.normal(size=(rate * seconds, 5))
                save_array(tmp_path / f"backbone/features/{modality}/{name}.npy", array)
    config = {"type": dataset_type, "features_dir": str(tmp_path / "backbone")}
    if dataset_type != "LFAV":  # Its annotations have no durations.
        with pytest.raises(AVVPError, match=r"--modality audio --hop 0\.5"):
            open_checked_splits(open_dataset(config, roots[dataset_type]), SPLITS, DataNeeds())
    write_stream_grid(tmp_path / "backbone/features/audio", StreamGrid(0.5, 0.25))

    dataset = open_dataset(config, roots[dataset_type])
    video = open_checked_splits(dataset, ["train", "test"], DataNeeds())["test"][0]
    rows = np.load(tmp_path / f"backbone/features/audio/{video.name}.npy")
    np.testing.assert_allclose(video.audio, rows.reshape(-1, 2, 5).mean(1), atol=1e-6)
    assert (published.describe_features(), dataset.describe_features()) == (None, "backbone")
