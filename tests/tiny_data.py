"""Miniature datasets in each published layout, with random features."""

import json
import math

import h5py
import numpy as np
import torch

from avvp_zoo.data.datasets.demo import write_demo
from avvp_zoo.data.datasets.lfav import LFAV_CLASSES, STREAMS
from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.tables import EVENT_COLUMNS, write_table
from avvp_zoo.text.templates import NO_EVENT, TEMTG_TEMPLATES, TENCATS_TEMPLATES, build_class_prompts

LLP_SHAPES = {
    "feats/vggish": (10, 128),
    "feats/res152": (80, 2048),
    "feats/r2plus1d_18": (10, 512),
    "CLIP/features": (10, 768),
    "CLAP/features": (64, 768),
}
UWAV_WIDTHS = {"feats_CLAP": 512, "feats_CLIP": 768}
# Small enough for a test, and wide enough for every config's heads.
QUICK_TRAINING_ARGS = ("--cfg-options", "model.width=32", "train_cfg.max_epochs=1")


def save_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def write_uwav_features(root, lengths, classes):
    """Write UWAV's feature files for videos of these `lengths`."""
    rng = np.random.default_rng(1)
    for directory, width in UWAV_WIDTHS.items():
        save_array(
            root / directory / "event_feats/all_event_feats.npy",
            rng.standard_normal((classes, width)) / width**0.5,
        )
        for stem, length in lengths.items():
            save_array(
                root / directory / f"segment_feats/{stem}.npy",
                rng.standard_normal((length, width), np.float32),
            )


def add_llp_extras(root):
    """Add the files that only UWAV, LSLD and LEAP read."""
    rng, stems = np.random.default_rng(2), [path.stem for path in sorted((root / "feats/vggish").iterdir())]
    write_uwav_features(root, dict.fromkeys(stems, 10), 25)
    for stem in stems:
        save_array(root / f"LSLD/CLAP/{stem}.npy", rng.standard_normal((10, 512), np.float32))
        save_array(root / f"LSLD/CLIP/{stem}.npy", rng.standard_normal((80, 512), np.float32))
    glove = {row.name: torch.tensor(rng.standard_normal(300, np.float32)) for row in LLP_CLASSES}
    torch.save(glove, root / "llp_label_glove_embeddings.pt")
    return root


def add_unav100_extras(root):
    database = json.loads((root / "annotations/unav100_annotations.json").read_text())["database"]
    write_uwav_features(root, {name: math.ceil(video["duration"]) for name, video in database.items()}, 3)
    return root


def get_root_key(config_name):
    """Return the key of the fixture `roots` under which a built-in config's data is."""
    from avvp_zoo import load_config

    dataset_type = load_config(config_name).dataset.type
    if dataset_type == "Custom" and config_name.startswith("unav_"):
        return "timed"
    return "raw" if "fc2" in config_name else dataset_type


def write_custom(root, train=24, val=7, test=7, training_times=False):
    write_demo(root, {"train": train, "val": val, "test": test}, training_times=training_times)
    return root


def write_raw(root):
    """The `custom` layout with spectrograms and frames, as FC2 reads them."""
    rng = np.random.default_rng(0)
    for path in (write_custom(root, 12, 2, 2) / "features/audio").iterdir():
        length = len(np.load(path))
        np.save(path, rng.random((length, 16, 16), np.float32))
        np.save(
            root / "features/visual" / path.name,
            rng.integers(256, size=(length, 4, 16, 16, 3), dtype=np.uint8),
        )
    return root


def write_llp(root):
    rng, classes = np.random.default_rng(0), [row.name for row in LLP_CLASSES]
    events = []
    for split, file in {"tr": "AVVP_train.csv", "va": "AVVP_val_pd.csv", "te": "AVVP_test_pd.csv"}.items():
        rows = []
        for index in range(8 if split == "tr" else 3):
            stem, labels = f"-{split}{index:08}", rng.choice(classes[:4], 2, replace=False)
            rows.append((f"{stem}_20_30", ",".join(labels)))
            events += [(f"{stem}_20_30", index, 6 + index, label) for label in labels if split != "tr"]
            for directory, shape in LLP_SHAPES.items():
                save_array(root / directory / f"{stem}.npy", rng.standard_normal(shape, np.float32))
            for teacher in ("CLAP", "CLIP"):
                pseudo_labels = (rng.random((10, 25)) < 0.5) * np.isin(classes, labels)
                save_array(
                    root / teacher / "segment_pseudo_labels" / f"{stem}.npy", pseudo_labels.astype(np.int64)
                )
        write_table(root / file, ["filename", "event_labels"], rows)
    write_table(root / "AVVP_eval_audio.csv", EVENT_COLUMNS, events)
    write_table(root / "AVVP_eval_visual.csv", EVENT_COLUMNS, events[::2])
    return add_prompts(root, classes, rng)


def add_prompts(root, classes, rng):
    (root / "prompts").mkdir()
    for modality, width in {"audio": 512, "visual": 768}.items():
        prompts = [
            prompt
            for templates in (TENCATS_TEMPLATES, TEMTG_TEMPLATES)
            for prompt in build_class_prompts(templates[modality], classes)
        ]
        embeddings = rng.standard_normal((len(prompts) + 1, width), np.float32)
        np.savez(root / "prompts" / f"{modality}.npz", prompts=[*prompts, NO_EVENT], embeddings=embeddings)
    return root


def write_unav100(root, durations=(10, 17.4, 36.7, 12.2)):
    rng, database = np.random.default_rng(0), {}
    for subset in ("Train", "validation", "test"):
        for index, duration in enumerate(durations):
            name, steps = f"_{subset}{index}", int((duration - 0.96) / 0.32) + 1
            span = [round(duration * 23 / 30, 2), round(duration * 0.8, 2)]
            event = {"segment": span, "label": f"sound {index % 3}", "label_id": index % 3}
            database[name] = {"subset": subset, "duration": duration, "annotations": [event]}
            for stream, shape in {
                "rgb": (steps, 1024),
                "flow": (steps, 1024),
                "vggish": (steps - index % 3, 128),
            }.items():
                save_array(
                    root / "av_features" / f"{name}_{stream}.npy", rng.standard_normal(shape, np.float32)
                )
    (root / "annotations").mkdir()
    (root / "annotations/unav100_annotations.json").write_text(json.dumps({"database": database}))
    return root


LFAV_LENGTHS = (24, 31, 58, 40, 27, 36)


def write_lfav(root):
    """Every class occurs in each held-out split. The rows have each kind of error that LFAV's have."""
    rng = np.random.RandomState(0)
    for split, union in {"train": "weakly", "val": "weak_av", "test": "weak_av"}.items():
        names = [f"-{split[:2]}{index:08}" for index in range(len(LFAV_LENGTHS))]
        events = {"audio": [], "visual": []}
        for index, label in enumerate(LFAV_CLASSES):
            name, length = names[index % 6], LFAV_LENGTHS[index % 6]
            onset = rng.randint(length - 8)
            for rows in events.values():
                rows.append((name, onset + rng.randint(3), onset + 3 + rng.randint(length - onset), label))
        events["audio"] += [(names[0], 4, 4, "speech"), (names[0], 9, 2, "speech"), events["audio"][1]]
        events["visual"] += [(names[0], 12, 116117, "car"), (names[1], 300, 310, "alarm")]
        labels = {
            modality: [[row[3] for row in modality_events if row[0] == name] for name in names]
            for modality, modality_events in events.items()
        }
        union_labels = [audio + visual for audio, visual in zip(*labels.values())]
        labels["audio"][2] = [*(f" {label}" for label in labels["audio"][2]), "silent"]
        labels["visual"][3] += ["train", "toilet_flush"]
        for content, lists in {
            union: union_labels,
            **{f"{modality}_weakly": video_labels for modality, video_labels in labels.items()},
        }.items():
            rows = [(name, ",".join(dict.fromkeys(video_labels))) for name, video_labels in zip(names, lists)]
            write_table(root / split / f"{split}_{content}.csv", ["filename", "event_labels"], rows)
        for modality, rows in events.items() if split != "train" else ():
            write_table(root / split / f"{split}_{modality}.csv", EVENT_COLUMNS, rows)
        for _, directory, width in STREAMS.values():
            for name, length in zip(names, LFAV_LENGTHS):
                save_array(
                    root / directory / f"{name}.npy", rng.standard_normal((length, width)).astype(np.float32)
                )
    return add_prompts(root, LFAV_CLASSES, np.random.default_rng(0))


AVE_CLASSES = ["Church bell", "Male speech, man speaking", "Bark"]
AVE_ORDER = {"train": [7, 0, 1, 2, 3, 4], "val": [9, 5, 10], "test": [11, 6, 8]}


def save_hdf5(path, key, array):
    with h5py.File(path, "w") as file:
        file[key] = array


def write_ave(root):
    """Rows 0 and 1 are one video, and row 3's event is empty, as some of AVE's are."""
    rng = np.random.default_rng(0)
    root.mkdir()
    spans = [(0, 0) if row == 3 else (row % 4, 10 - row % 5) for row in range(40)]
    lines = [
        f"{AVE_CLASSES[row % 3]}&-ave{max(row, 1):07}&good&{onset}&{offset}\n"
        for row, (onset, offset) in enumerate(spans)
    ]
    (root / "Annotations.txt").write_text("".join(lines))
    for split, rows in AVE_ORDER.items():
        save_hdf5(root / f"{split}_order.h5", "order", [*rows, *(range(12, 40) if split == "train" else ())])
    save_hdf5(root / "labels_noisy.h5", "avadataset", np.eye(4)[[3, 3]])
    for suffix, videos in {"": len(lines), "_noisy": 2}.items():
        save_hdf5(root / f"audio_feature{suffix}.h5", "avadataset", rng.standard_normal((videos, 10, 128)))
        maps = rng.integers(-9, 10, (videos, 10, 7, 7, 512), np.int8)
        save_hdf5(root / f"visual_feature{suffix}.h5", "avadataset", maps)
    return add_prompts(root, AVE_CLASSES, rng)
