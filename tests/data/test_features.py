import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_data import QUICK_TRAINING_ARGS, write_unav100
from torch.nn import functional as F

from avvp_zoo import AVVPError, create_model, open_dataset, predict_split, score
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features import packing
from avvp_zoo.data.features.resampling import pool_clap_token_map, pool_to_length
from avvp_zoo.data.loader import Loader, split_into_batches
from avvp_zoo.structures import DataNeeds


def open_train(root, dataset="custom", **needs):
    return open_checked_splits(open_dataset(dataset, root), ["train"], DataNeeds(**needs))["train"]


def test_store_is_repacked_only_when_sources_change(custom_root, monkeypatch):
    packs, pack = [], packing.Packer.pack
    monkeypatch.setattr(packing.Packer, "pack", lambda *args: packs.append(1) or pack(*args))
    with ThreadPoolExecutor(3) as pool:
        first, *_ = pool.map(open_train, [custom_root] * 3)
    assert len(packs) == 2
    assert isinstance(first.features["audio"].array, np.memmap)

    path = custom_root / "features/audio/train_000.npy"
    before, original = path.stat(), np.load(path)
    np.save(path, original + 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(open_train(custom_root).features["audio"].array[0], original[0] + 1)
    np.testing.assert_array_equal(first.features["audio"].array[0], original[0])
    assert len(packs) == 3


def test_parallel_packing_matches_serial(custom_root, tmp_path, monkeypatch):
    started, start = [], packing.ProcessWorker
    monkeypatch.setattr(packing, "ProcessWorker", lambda *args: started.append(1) or start(*args))
    monkeypatch.setattr(packing, "count_usable_cores", lambda: 3)
    monkeypatch.setattr(packing, "_BLOCK_FILES", 5)
    serial_store = open_train(custom_root).features["visual"]
    assert not started
    monkeypatch.setattr(packing, "_BLOCKS_PER_PROCESS", 1)
    parallel_store = open_train(shutil.copytree(custom_root, tmp_path / "copy")).features["visual"]
    assert len(started) == 3
    sources = sorted(custom_root.glob("features/visual/train_*"))
    np.testing.assert_array_equal(parallel_store.array, np.concatenate([np.load(path) for path in sources]))
    np.testing.assert_array_equal(
        [parallel_store.mean, parallel_store.std], [serial_store.mean, serial_store.std]
    )
    np.testing.assert_allclose(parallel_store.std, parallel_store.array.std(0), rtol=1e-4)
    os.truncate(sources[17], 150)
    with pytest.raises(AVVPError, match=r"train_017\.npy is truncated"):
        open_train(custom_root)


@pytest.mark.parametrize(
    "failure", [SystemError("AST constructor recursion depth mismatch"), OSError(errno.EMFILE, "Too many")]
)
def test_internal_error_is_not_attributed_to_file(custom_root, monkeypatch, failure):
    def fail(*args):
        raise failure

    monkeypatch.setattr(np.lib.format, "open_memmap", fail)
    with pytest.raises((type(failure), AVVPError)) as exc_info:
        open_train(custom_root)
    assert failure in (exc_info.value, exc_info.value.__cause__)
    assert ".npy" not in str(exc_info.value)


def test_store_is_repacked_if_outdated_file_is_locked(custom_root, monkeypatch):
    unlink = Path.unlink

    def unlink_unless_mapped(path, **options):
        if path.suffix == ".rows":
            raise PermissionError(errno.EACCES, "The file is in use")
        unlink(path, **options)

    before = open_train(custom_root).features["audio"].array[0]
    monkeypatch.setattr(Path, "unlink", unlink_unless_mapped)
    path = custom_root / "features/audio/train_000.npy"
    np.save(path, np.load(path) + 1)
    np.testing.assert_array_equal(open_train(custom_root).features["audio"].array[0], before + 1)


def test_store_is_repacked_if_cache_is_damaged(custom_root):
    array = open_train(custom_root).features["audio"].array
    expected, path = np.array(array), array.filename
    del array
    os.truncate(path, 100)
    np.testing.assert_array_equal(open_train(custom_root).features["audio"].array, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ">f4"])
def test_store_converts_float_dtypes(custom_root, dtype):
    path = custom_root / "features/audio/train_000.npy"
    original = np.load(path)
    np.save(path, np.asfortranarray(original.astype(dtype)))
    np.testing.assert_allclose(
        open_train(custom_root).features["audio"].array[: len(original)], original, atol=5e-3
    )


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


def test_train_reports_all_invalid_files(avvp, custom_root, tmp_path):
    audio, visual = custom_root / "features/audio", custom_root / "features/visual"
    (audio / "train_001.npy").unlink()
    os.truncate(visual / "val_002.npy", 200)
    np.save(audio / "train_000.npy", np.ones((len(np.load(audio / "train_000.npy")), 5)))
    np.save(visual / "test_003.npy", np.full((10, 48), np.nan))
    np.save(visual / "train_004.npy", np.array([[Exploit()]]))
    np.save(visual / "train_005.npy", np.ones((40, 48)))
    np.save(visual / "train_006.npy", np.ones((3601, 48)))
    np.save(visual / "train_007.npy", np.ones(48))
    expected = [
        "train_001.npy is missing",
        "val_002.npy is truncated",
        "train_000.npy has rows of shape (5,)",
        "test_003.npy holds NaN",
        "train_004.npy is truncated, or not a plain",
        "40 visual rows",
        "over the limit of 3,600",
        "train_007.npy has shape (48,)",
        "8 problem(s)",
    ]
    avvp("train", "han_custom", "--data-root", custom_root, fails=expected)
    assert not (tmp_path / "exploited").exists()
    assert not (tmp_path / "work_dirs").exists()


def test_check_reports_feature_and_annotation_problems(avvp, custom_root):
    assert "No problems" in avvp("check", "tencats_custom", "--data-root", custom_root).out
    audio = custom_root / "features/audio"
    (audio / "train_001.npy").unlink()
    np.save(audio / "train_002.npy", 255 * np.load(audio / "train_002.npy"))
    for directory in (audio, custom_root / "features/visual"):
        shutil.copy(directory / "train_003.npy", directory / "test_000.npy")
    with (custom_root / "val.csv").open("a") as file:
        file.write("train_004\tDog\n")
    with (custom_root / "eval_audio.csv").open("a") as file:
        file.write("val_001\t0\t50\tDog\n")
    expected = [
        "train_001.npy is missing",
        "train_002.npy is wrongly scaled",
        "train_003 (train) and test_000 (test)",
    ]
    expected += ["train_004 is in both the train and the val", "val_001 has an event up to 50 s"]
    avvp("check", "han_custom", "--data-root", custom_root, fails=expected)


def test_skip_missing_reports_scored_video_count(avvp, custom_root):
    (custom_root / "features/visual/test_002.npy").unlink()
    command = ("train", "han_custom", "--data-root", custom_root, *QUICK_TRAINING_ARGS)
    avvp(*command, fails="--skip-missing")
    assert "test: 6 of 7 videos" in avvp(*command, "--skip-missing").out


def test_missing_data_root_suggests_prepare(avvp):
    avvp("train", "tencats_llp", fails=["data/llp is missing", "CLAP/features", "avvp prepare llp"])


def test_packing_averages_frames_only_for_linear_encoder(roots):
    linear, nonlinear = (create_model(name, data_root=roots["LLP"]) for name in ("han_llp", "coleaf_llp"))
    assert (linear.spec.inputs["res152"].shape, nonlinear.spec.inputs["res152"].shape) == ((2048,), (8, 2048))
    batches = (
        Loader(open_train(roots["LLP"], "llp", average_frames=average_frames)).gather(np.arange(3))
        for average_frames in (True, False)
    )
    torch.testing.assert_close(*(linear(batch).segment_prob for batch in batches))


def test_resampling_matches_torch():
    features = torch.randn(64, 6)
    bands = F.interpolate(features.T.reshape(1, 6, 2, 32), (2, 1024), mode="bicubic").mean(2)
    np.testing.assert_allclose(
        pool_clap_token_map(features.numpy(), 10), F.adaptive_avg_pool1d(bands, 10)[0].T, atol=1e-5
    )
    for length in (7, 64, 100):
        np.testing.assert_allclose(
            pool_to_length(features.numpy(), length), F.adaptive_avg_pool1d(features.T, length).T, atol=1e-5
        )


def test_loader_pads_short_stream_with_last_row(custom_root):
    path = custom_root / "features/audio/train_000.npy"
    original = np.load(path)
    np.save(path, original[:-2])
    batch = Loader(open_train(custom_root)).gather(np.array([0]))
    assert batch.mask.sum() == len(original)
    np.testing.assert_array_equal(batch.inputs["audio"][0][0, -1], original[-3])


def test_wrong_hop_in_most_videos_is_rejected(tmp_path):
    root = write_unav100(tmp_path / "unav")
    for path in root.glob("av_features/_Train[123]_vggish.npy"):
        np.save(path, np.ones((32 if "Train2" in path.name else 12, 128)))
    with pytest.raises(
        AVVPError, match=r"_Train2 has 32 vggish rows, 112 rgb rows.*vggish hop .* is likely 1.15 s"
    ):
        open_train(root, "unav100")


@pytest.mark.parametrize(("grid", "cut_length", "full_length"), [("second", 11, 37), ("native", 32, 112)])
def test_unav100_cuts_mismatched_streams_to_shortest(avvp, tmp_path, grid, cut_length, full_length):
    root = write_unav100(tmp_path / "unav")
    dataset = open_dataset({"type": "UnAV100", "grid": grid}, root)
    original = open_checked_splits(dataset, ["train", "test"], DataNeeds())
    for path in root.glob("av_features/_[Tt][re]*2_vggish.npy"):
        np.save(path, np.load(path)[:32])
    splits = open_checked_splits(dataset, ["train", "test"], DataNeeds())
    assert (splits["train"].lengths[2], splits["test"].lengths[2]) == (cut_length, full_length)
    for split, data in splits.items():
        video = data[2]
        for stream, actual in zip(("vggish", "rgb", "flow"), (video.audio, *video.visual)):
            expected = pool_to_length(
                np.load(root / f"av_features/{video.name}_{stream}.npy")[:32], cut_length
            )
            np.testing.assert_array_equal(actual, expected[np.arange(len(actual)).clip(max=cut_length - 1)])
        np.testing.assert_array_equal(data[3].visual, original[split][3].visual)
    # The cache entry of the longer stream is shared with the original, and is unchanged.
    assert (original["test"][2].visual[0][-1] != splits["test"][2].visual[0][-1]).all()
    messages = avvp(
        "train", "han_unav100", "--data-root", root, *QUICK_TRAINING_ARGS, f"dataset.grid={grid}"
    ).err
    assert "train: the streams of 1 of 4 videos have mismatched lengths" in messages


@pytest.mark.parametrize(("grid", "lengths"), [("second", [600, 10]), ("native", [1873, 29])])
def test_long_video_is_predicted_and_scored_to_its_end(tmp_path, grid, lengths):
    root, options = (
        write_unav100(tmp_path / "unav", durations=(600, 10)),
        {"model.width": 16, "dataset.grid": grid},
    )
    dataset = open_dataset({"type": "UnAV100", "grid": grid}, root)
    model = create_model("tencats_unav100", data_root=root, options=options)
    predictions = predict_split(model, dataset)
    assert predictions.lengths.tolist() == lengths
    batch_results = model(
        Loader(open_checked_splits(dataset, ["test"], DataNeeds())["test"]).gather(np.arange(2)),
        mode="predict",
    )
    np.testing.assert_allclose(
        np.concatenate([result.segment_prob for result in batch_results]), predictions.segment_prob, atol=1e-5
    )

    # The only event of the long video, from 460 to 480 s, is predicted; that of the short video is not.
    decisions, times = np.zeros_like(predictions.decisions), dataset.grid.to_seconds(np.arange(sum(lengths)))
    decisions[(times >= 460) & (times < 480), :, 0] = True
    assert score(replace(predictions, decisions=decisions), dataset)["event/AV"] == 50


def test_loader_groups_similar_lengths_and_covers_all_videos(custom_root):
    lengths = np.array([10, 10, 10, 600, 9000])
    assert [list(batch) for batch in split_into_batches(np.arange(5), lengths, 128, 1000)] == [
        [0, 1, 2],
        [3],
        [4],
    ]
    data = open_train(custom_root)
    batches_by_rank = [
        [sample["batch"] for sample in Loader(data, batch_size=5, rank=rank, world_size=2)] for rank in (0, 1)
    ]
    assert len(batches_by_rank[0]) == len(batches_by_rank[1]) == 3
    assert {name for batches in batches_by_rank for batch in batches for name in batch.names} == set(
        data.names
    )
    assert all(np.ptp(batch.mask.sum(1).numpy()) <= 2 for batch in batches_by_rank[0])
