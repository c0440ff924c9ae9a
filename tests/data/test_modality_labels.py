"""Video-level labels with a modality."""

import numpy as np
import pytest
import torch
from tiny_data import write_custom

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.annotations.annotation import Annotation
from avvp_zoo.annotations.root_tables import build_label_tables
from avvp_zoo.config import load_settings
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.fingerprint import compute_input_checksums
from avvp_zoo.engine.setup import describe_data, open_data
from avvp_zoo.models.building import build_model
from avvp_zoo.models.losses.common import get_segment_targets
from avvp_zoo.structures import Clock

ROWS = "train_000,Heard,{0}\ntrain_000,seen,{1}\ntrain_000,both,{2}\ntrain_000,,{3}\ntrain_001,audio,\n"


@pytest.fixture
def root(tmp_path):
    root = write_custom(tmp_path / "custom", 2, 1, 1)
    classes = open_dataset("custom", root).classes
    (root / "train.csv").write_text("filename,modality,event_labels\n" + ROWS.format(*classes))
    return root


def open_training_split(root):
    settings = load_settings("han_custom", {"data_root": str(root), "model.width": 8})
    return settings, open_data(settings, ["train"])["train"]


def test_modality_labels_are_targets_and_other_labels_are_smoothed(root):
    settings, data = open_training_split(root)
    model = build_model(settings.model, describe_data(settings, data))
    steps = []
    model.objective.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0]))
    model(Loader(data, batch_size=2).gather(np.arange(2)), clock=Clock(), mode="loss")
    (step,) = steps
    assert step.labels[0].tolist() == [1, 1, 1, 1, 0, 0]
    torch.testing.assert_close(step.targets[:, 0], torch.tensor([[1, 0, 1, 1, 0, 0], [0, 1, 1, 0.95, 0, 0]]))
    assert not step.targets[:, 1].any()
    assert get_segment_targets(step)[:, 0, 0].tolist() == [[1, 0, 1, 1, 0, 0], [0, 1, 1, 1, 0, 0]]


def test_evaluation_batch_has_no_modality_labels(root):
    assert Loader(open_training_split(root)[1]).gather(np.arange(2)).modality_labels is None


def test_fingerprint_covers_modality_labels(root):
    before = compute_input_checksums({"train": open_training_split(root)[1]}, {})
    (root / "train.csv").write_text((root / "train.csv").read_text().replace("Heard", "seen"))
    assert compute_input_checksums({"train": open_training_split(root)[1]}, {}) != before


def test_videos_rejects_unknown_modality_with_line_number(root):
    (root / "train.csv").write_text((root / "train.csv").read_text().replace("seen", "smelt"))
    with pytest.raises(AVVPError, match="line 3: unknown modality 'smelt'"):
        open_dataset("custom", root).videos("train")


def test_event_modality_gives_no_modality_labels(root):
    rows = "train_000,0,2,audio,Dog\ntrain_001,,,,Dog\n"
    (root / "train.csv").write_text("filename,onset,offset,modality,event_labels\n" + rows)
    assert open_dataset("custom", root).videos("train").modality_labels is None


def test_init_preserves_modality_of_untimed_label(tmp_path):
    annotations = {
        "a": [Annotation("Dog", "audio"), Annotation("Cat", "audio-visual")],
        "b": [Annotation("Cat")],
        "c": [],
    }
    (tmp_path / "classes.txt").write_text("Cat\nDog\n")
    (tmp_path / "train.csv").write_text(
        build_label_tables(annotations, dict.fromkeys(annotations, "train"))["train.csv"]
    )
    videos = open_dataset("custom", tmp_path).videos("train")
    assert videos.labels.tolist() == [[1, 1], [1, 0], [0, 0]]
    assert videos.modality_labels.tolist() == [[[1, 1], [1, 0]], [[0, 0], [0, 0]], [[0, 0], [0, 0]]]
