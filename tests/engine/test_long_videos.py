"""Training a detector on crops of long videos, and predicting in windows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from engine.test_detector import SMALL_MODEL, make_events

import avvp_zoo
from avvp_zoo import AVVPError, load_model
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import load_settings
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.loader import Loader
from avvp_zoo.inference.windows import parse_in_windows
from avvp_zoo.models.building import get_data_needs
from avvp_zoo.models.parsers.sliding_windows import iter_windows, join_window_intervals
from avvp_zoo.structures import MODALITIES, DataNeeds, Grid

LENGTHS = {"train": [300, 70, 7], "val": [100, 9], "test": [9]}
INDEX_SCALE = 512


@pytest.fixture(scope="module")
def long_root(tmp_path_factory):
    """The first feature encodes the segment's index. Dog spans 2 s to the middle, Cat the last 2 s."""
    root = tmp_path_factory.mktemp("long")
    (root / "classes.txt").write_text("Cat\nDog\n")
    event_rows = ["filename\tonset\toffset\tevent_labels"]
    for split, lengths in LENGTHS.items():
        names = [f"{split}_{length}" for length in lengths]
        label_rows = ["filename\tevent_labels", *(f"{name}\tCat,Dog" for name in names)]
        (root / f"{split}.csv").write_text("\n".join(label_rows))
        for name, length in zip(names, lengths):
            event_rows += [f"{name}\t2\t{length // 2}\tDog", f"{name}\t{length - 2}\t{length}\tCat"]
            for modality in MODALITIES:
                features = np.random.default_rng(list((name + modality).encode())).random((length, 4), "f4")
                features[:, 0] = np.arange(length) / INDEX_SCALE
                (root / "features" / modality).mkdir(parents=True, exist_ok=True)
                np.save(root / "features" / modality / f"{name}.npy", features)
    for modality in MODALITIES:
        (root / f"eval_{modality}.csv").write_text("\n".join(event_rows))
    return root


def open_timed_split(root, split="train"):
    model = avvp_zoo.load_config("unav_custom").model
    return open_checked_splits(avvp_zoo.open_dataset("custom", root), [split], get_data_needs(model))[split]


def test_default_epoch_covers_long_videos_with_matching_labels(long_root):
    options = vars(load_settings("unav_custom").train_dataloader)
    batches = [item["batch"] for item in Loader(open_timed_split(long_root), **options)]
    assert len(batches) >= 20
    covered_segments = set()
    for batch in batches:
        for index, name in enumerate(batch.names):
            video_length = int(name.removeprefix("train_"))
            segments = batch.inputs["audio"][0][index, batch.mask[index], 0] * INDEX_SCALE
            assert segments.diff().tolist() == [1] * (min(video_length, 64) - 1)
            covered_segments.update((name, segment) for segment in segments.tolist())
            expected = torch.stack(
                [segments >= video_length - 2, (segments >= 2) & (segments < video_length // 2)], 1
            )
            assert torch.equal(batch.segment_labels[0, index, : len(segments)].bool(), expected)
            assert torch.equal(batch.labels[index].bool(), expected.any(0))
            rasterized = torch.zeros_like(expected)
            for (onset, offset), label in zip(batch.events.spans[0, index], batch.events.labels[0, index]):
                if label >= 0:
                    assert 0 <= onset < offset <= len(segments)
                    rasterized[int(onset) : int(offset), label] = True
            assert torch.equal(rasterized, expected)
    assert len(covered_segments) == sum(LENGTHS["train"])


def test_processes_get_equal_step_counts(long_root):
    data = open_timed_split(long_root)
    loaders = [
        Loader(data, batch_size=3, crop_segments=32, min_steps=4, rank=rank, world_size=3)
        for rank in range(3)
    ]
    assert [len(loader) for loader in loaders] == [4, 4, 4]
    assert loaders[0].count_batches(0, 2) == 8


def test_crops_without_event_times_name_the_fix(long_root):
    data = open_checked_splits(avvp_zoo.open_dataset("custom", long_root), ["train"], DataNeeds())["train"]
    with pytest.raises(AVVPError, match=r"crop_segments is 32.*Set it to None"):
        Loader(data, batch_size=2, crop_segments=32)


def test_cropped_run_resumes_exactly_and_validates_as_it_predicts(long_root):
    options = SMALL_MODEL | {"data_root": str(long_root), "param_scheduler": None}
    avvp_zoo.train("unav_custom", options | {"work_dir": "whole", "train_cfg.max_epochs": 2})
    for epoch_count in (1, 2):
        resuming = {"work_dir": "resumed", "train_cfg.max_epochs": epoch_count, "resume": epoch_count > 1}
        avvp_zoo.train("unav_custom", options | resuming)
    actual, expected = (Checkpoint.load(f"{name}/epoch_2.pth").state_dict for name in ("resumed", "whole"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)

    model = load_model("whole")
    model.decoder.threshold = 0.001
    assert model.spec.window == 64
    data = open_timed_split(long_root, "val")
    for index, result in enumerate(model(Loader(data).gather(np.arange(2)), mode="predict")):
        features = {modality: [getattr(data[index], modality)] for modality in MODALITIES}
        parsed = parse_in_windows(model, features, data.lengths[index], MODALITIES)
        np.testing.assert_allclose(result.segment_prob, parsed.prob, atol=1e-5)
        assert parsed.decisions.any() and np.array_equal(result.decisions, parsed.decisions)


@pytest.mark.parametrize("grid", [Grid(), Grid(0.32, 0.16)])
def test_events_across_window_boundaries_appear_once(grid):
    expected = make_events(
        (0, 1.5, 60.25, 1, 0, 0.9),  # longer than a window
        (0, 11.5, 12.5, 0, 1, 0.8),  # across the first boundary, at 12
        (1, 9, 11.75, 1, 0, 0.7),
        (1, 12.25, 15, 1, 0, 0.6),
        (1, 63, 64, 0, 1, 0.5),
    )
    windows = list(iter_windows(64, 16))
    window_intervals = []
    for start, stop, _ in windows:
        onset, offset = (
            grid.to_seconds(times.clip(start, stop) - start) for times in (expected.onset, expected.offset)
        )
        window_intervals.append(replace(expected, onset=onset, offset=offset).select(offset > onset))
    joined = join_window_intervals(window_intervals, windows, grid)
    joined = joined.select(np.argsort(-joined.score))
    assert joined.score.tolist() == expected.score.tolist()
    np.testing.assert_allclose(joined.onset, grid.to_seconds(expected.onset))
    np.testing.assert_allclose(joined.offset, grid.to_seconds(expected.offset))


def test_joined_score_is_weighted_by_duration():
    window_intervals = [make_events((0, 6, 14, 1, 0, 0.9)), make_events((0, 0, 6, 1, 0, 0.5))]
    joined = join_window_intervals(window_intervals, list(iter_windows(24, 16)), Grid())
    assert np.column_stack([joined.onset, joined.offset, joined.score]).tolist() == [
        [6, 14, pytest.approx(0.8)]
    ]
