import re
import shlex
import wave

import numpy as np
import pytest

from avvp_zoo import AVVPError, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.time_grid import read_stream_grid
from avvp_zoo.data.layout.diagnosis import check_feature_layout
from avvp_zoo.structures import MODALITIES, SPLITS, DataNeeds

CLASSES = ["Crow", "Gull", "Wren"]


def write_root(
    root, hops=(1, 1), seconds=(10,), widths=(16, 24), max_offset=None, has_times=True, signal=2, convert=None
):
    """Write 36 videos with one 4 s event each. `convert` maps (modality, array) to (suffix, array)."""
    rng = np.random.default_rng(0)
    directions = [signal * rng.normal(size=(len(CLASSES), width)) for width in widths]
    for modality, _ in zip(MODALITIES, hops):
        (root / "features" / modality).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    events = ["filename,onset,offset,event_labels"]
    for split in SPLITS:
        rows = ["filename,event_labels"]
        for index in range(12):
            name, label, duration = f"{split}{index}", index % 3, seconds[index % len(seconds)]
            onset = rng.integers((max_offset or duration) - 3)
            rows.append(f"{name},{CLASSES[label]}")
            events += [f"{name},{onset},{onset + 4},{CLASSES[label]}"] if split != "train" else []
            for modality, hop, direction in zip(MODALITIES, hops, directions):
                centers = (np.arange(int(duration / hop)) + 0.5) * hop
                array = rng.normal(size=(len(centers), direction.shape[1]))
                array[(onset <= centers) & (centers < onset + 4)] += direction[label]
                suffix, array = convert(modality, array) if convert else ("", array)
                np.save(root / "features" / modality / f"{name}{suffix}.npy", array)
        (root / f"{split}.csv").write_text("\n".join(rows))
    for modality, _ in zip(MODALITIES, hops if has_times else ()):
        (root / f"eval_{modality}.csv").write_text("\n".join(events))
    return root


def open_splits(root, **options):
    return open_checked_splits(open_dataset({"type": "Custom", **options}, root), SPLITS, DataNeeds(True))


def transpose(modality, array):
    return "", array.T


def transpose_audio(modality, array):
    return "", array.T if modality == "audio" else array


def for_both(flags):
    return dict.fromkeys(MODALITIES, flags)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"hops": (0.96, 1), "seconds": (150,)}, {"audio": "--hop 0.96"}),
        ({"hops": (0.96, 1), "seconds": (60,), "has_times": False}, {"audio": "--hop 0.96"}),
        ({"hops": (0.96, 1), "seconds": (20, 70, 130), "signal": 0}, {"audio": "--hop 0.96"}),
        ({"hops": (0.96, 0.96), "seconds": (150,)}, for_both("--hop 0.96")),
        ({"hops": (0.96,), "seconds": (150,)}, {"audio": "--hop 0.96"}),
        ({"hops": (0.96, 0.64), "seconds": (150,)}, {"audio": "--hop 0.96", "visual": "--hop 0.64"}),
        ({"hops": (0.5, 0.5)}, for_both("--hop 0.5")),
        ({"hops": (0.5, 0.5), "signal": 0}, for_both("--hop 0.5")),
        ({"hops": (2, 2), "seconds": (20,)}, for_both("--hop 2")),
        ({"hops": (1, 2), "seconds": (20,), "signal": 0}, {"visual": "--hop 2"}),
        ({"hops": (1, 0.25), "has_times": False}, {"visual": "--hop 0.25"}),
        ({"convert": transpose, "widths": (32, 32)}, for_both("--time-axis 1")),
        ({"convert": transpose, "widths": (32, 32), "has_times": False}, for_both("--time-axis 1")),
        ({"convert": transpose, "signal": 0}, for_both("--time-axis 1")),
        ({"convert": transpose, "seconds": (8, 20, 40)}, for_both("--time-axis 1")),
        ({"convert": transpose_audio, "signal": 0}, {"audio": "--time-axis 1"}),
        ({"convert": lambda _, array: ("", array.T[None])}, for_both("--time-axis 2")),
        ({"convert": lambda _, array: ("_a b", array)}, for_both("--pattern '{name}_a b.npy'")),
    ],
)
def test_printed_command_corrects_layout(avvp, tmp_path, options, expected):
    root = write_root(tmp_path / "it's a root", **options)
    with pytest.raises(AVVPError) as exc_info:
        open_splits(root)
    commands = [shlex.split(line) for line in re.findall(r"^ +avvp (.*)", str(exc_info.value), re.MULTILINE)]
    assert {command[5]: shlex.join(command[6:]) for command in commands} == expected
    for command in commands:
        avvp(*command)
    data = open_splits(root, segment_seconds=1)["test"]
    assert data.lengths[0] == options.get("seconds", (10,))[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seconds": (20,), "max_offset": 10},
        {"seconds": (32,), "max_offset": 10, "widths": (10, 10)},
        {"seconds": (40,), "max_offset": 15, "signal": 0},
        {
            "seconds": (100, 150, 300),
            "convert": lambda modality, array: ("", array[: len(array) - 4 * (modality == "visual")]),
            "max_offset": 90,
        },
        {
            "signal": 0,
            "convert": lambda _, array: ("", array + np.sin(np.arange(array.size)).reshape(array.shape) * 4),
        },
        {"convert": lambda _, array: ("", array[None])},
        {"convert": lambda _, array: ("", array[..., None])},
        {"convert": lambda _, array: ("", array[:, None, None])},
    ],
)
def test_correct_layout_is_accepted(tmp_path, options):
    data = open_splits(write_root(tmp_path / "root", **options))["test"]
    assert data[0].audio.shape == (options.get("seconds", (10,))[0], options.get("widths", (16,))[0])


def test_recorded_hop_overrides_event_range(avvp, tmp_path):
    root = write_root(tmp_path / "root", hops=(1,), seconds=(20,), max_offset=10, signal=0)
    avvp("check", "han_custom", "--data-root", root, fails="--hop 0.5")
    avvp("import-features", root / "features/audio", "--out", root, "--modality", "audio", "--hop", "1")
    assert read_stream_grid(root / "features/audio").hop == 1
    assert open_splits(root)["test"].lengths[0] == 20


def test_media_duration_gives_hop(tmp_path):
    root = write_root(tmp_path / "root", hops=(0.5, 0.5), has_times=False)
    (root / "videos").mkdir()
    for index in range(4):
        with wave.open(str(root / f"videos/train{index}.wav"), "wb") as file:
            file.setparams((1, 1, 8000, 0, "NONE", ""))
            file.writeframes(bytes(80_000))
    with pytest.raises(AVVPError, match=r"20 rows for 10 s \(the video's duration\)(.|\n)*--hop 0\.5"):
        open_splits(root)


def test_imprecise_onsets_in_short_videos_do_not_suggest_another_hop(custom_root):
    for path in custom_root.glob("eval_*.csv"):
        path.write_text(re.sub(r"(?m)^(\S+)\t\d+\t", r"\1\t0.5\t", path.read_text()))
        check_feature_layout(open_dataset("custom", custom_root), ["train", "val", "test"])
