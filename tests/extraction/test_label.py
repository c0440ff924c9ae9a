import shutil

import numpy as np
import pytest

from avvp_zoo.data import open_dataset
from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.features.extractor_config import write_extractor_config
from avvp_zoo.data.tables import write_table
from avvp_zoo.text.tables import write_prompt_table
from avvp_zoo.text.valor import build_valor_prompts

EXTRACTOR_CONFIG = {"audio": [{"type": "HFAudio"}], "visual": [{"type": "OpenCLIP", "model": "Tiny"}]}


@pytest.fixture
def root(tmp_path):
    """A training split alone. Each video shows its class in seconds 1 and 2, and the other class in none."""
    root, rng = tmp_path / "set", np.random.default_rng(0)
    write_table(root / "train.csv", ["filename", "event_labels"], [(i, "ab"[i % 2]) for i in range(20)])
    (root / "classes.txt").write_text("a\nb\n")
    write_extractor_config(root, EXTRACTOR_CONFIG, {"audio": [3], "visual": [3]})
    write_prompt_table(
        root / "prompts/visual.npz", dict(zip(build_valor_prompts("visual", ["a", "b"]), np.eye(3)))
    )
    for modality in ("audio", "visual"):
        (root / "features" / modality).mkdir()
        for index in range(20):
            features = np.c_[rng.uniform(0.2, 0.21, (4, 2)), np.ones(4)]
            features[:, index % 2] = [0.1, 0.5, 0.5, 0.1]
            np.save(root / "features" / modality / f"{index}.npy", features)
    return root


def test_label_calibrates_thresholds_and_masks_classes(avvp, root):
    outcome = avvp("label", "valor_custom", "--data-root", root)
    assert "No audio pseudo labels" in outcome.err
    assert "kept in 50%" in outcome.out
    assert not (root / "pseudo_labels/audio").exists()
    for index in range(20):
        expected = np.outer([0, 1, 1, 0], np.arange(2) == index % 2)
        np.testing.assert_array_equal(np.load(root / f"pseudo_labels/visual/{index}.npy"), expected)
    options = ("--no-validate", "--cfg-options", "train_cfg.max_epochs=1", "model.width=16")
    avvp("train", "valor_custom", "--data-root", root, *options)


def test_label_requires_overwrite_for_existing_labels(avvp, root):
    command = ("label", "valor_custom", "--data-root", root, "--modality", "visual")
    avvp(*command)
    avvp(*command, "--threshold", -100, fails="--overwrite")
    assert np.load(root / "pseudo_labels/visual/0.npy").sum() == 2
    avvp(*command, "--threshold", -100, "--overwrite")
    assert np.load(root / "pseudo_labels/visual/0.npy").tolist() == [[1, 0]] * 4


def test_label_rejects_features_outside_text_space(avvp, root):
    avvp(
        "label",
        "valor_custom",
        "--data-root",
        root,
        "--modality",
        "audio",
        fails="has no matching text encoder",
    )
    write_prompt_table(
        root / "prompts/visual.npz", dict(zip(build_valor_prompts("visual", ["a", "b"]), np.eye(5)))
    )
    avvp("label", "valor_custom", "--data-root", root, fails=["3 wide", "5 wide"])
    assert not (root / "pseudo_labels").exists()


def test_label_llp_uses_valor_prompts_and_thresholds_on_train_split(avvp, roots, tmp_path):
    root = shutil.copytree(roots["LLP"], tmp_path / "llp")
    prompts = build_valor_prompts("visual", [llp_class.name for llp_class in LLP_CLASSES])
    assert prompts[14] == "A photo of a vaccum cleaner."
    assert prompts[0] == "A photo of people talking."
    write_prompt_table(root / "prompts/visual.npz", dict(zip(prompts, np.eye(768))))
    train, label_dir = open_dataset("llp", root).videos("train"), root / "CLIP/segment_pseudo_labels"
    features = np.zeros((10, 768))
    features[:, :4] = (np.arange(12, 22)[:, None] + 0.5) / 100
    features[:, -1] = np.sqrt(1 - np.square(features).sum(1))
    np.save(root / "CLIP/features" / f"{train.names[0][:11]}.npy", features)
    published = {path: path.read_bytes() for path in label_dir.iterdir()}

    command = ("label", "valor_plusplus_llp", "--data-root", root)
    avvp(*command, fails="--overwrite")
    assert "VALOR's thresholds" in avvp(*command, "--overwrite").out
    seconds_over_threshold = np.r_[2, 7, 4, 8, np.zeros(21)]
    labels = np.load(label_dir / f"{train.names[0][:11]}.npy")
    np.testing.assert_array_equal(labels.sum(0), seconds_over_threshold * train.labels[0])
    changed = {path.stem for path, data in published.items() if path.read_bytes() != data}
    assert changed == {name[:11] for name in train.names}
