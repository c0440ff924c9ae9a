import runpy
import shutil
import wave
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from avvp_zoo import open_dataset

collage = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/collage.py"))


@pytest.fixture
def source_args():
    """Both source datasets in their published layouts. A recording's pitch identifies its fold."""
    Path("esc/audio").mkdir(parents=True)
    for number, _ in collage["SOUNDS"].values():
        for fold in (1, 4, 5):
            with wave.open(f"esc/audio/{fold}-100{number}-A-{number}.wav", "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                tone = np.sin(2 * np.pi * 400 * fold * np.arange(16_000) / 8000)
                file.writeframes((9000 * tone).astype("<i2").tobytes())
    for name in [*collage["PHOTOS"].values(), *collage["BACKGROUNDS"]]:
        (class_dir := Path("caltech/101_ObjectCategories", name)).mkdir(parents=True)
        for number in range(1, 6):
            Image.new("L", (30, 20), 0 if name in collage["BACKGROUNDS"] else 255).save(
                class_dir / f"image_{number:04}.jpg"
            )
    return ["--sounds", "esc", "--photos", "caltech", "--train", "1", "--eval", "2"]


def test_collage_annotations_match_rendered_audio_and_video(source_args):
    collage["main"](["render", "out", *source_args])
    dataset = open_dataset("custom", "out")
    events = dataset.events("test")
    assert events.modalities.any(0).all()
    assert not len(dataset.training_events())
    for video, name in enumerate(dataset.videos("test").names):
        expected = np.zeros((10, 2), bool)
        for row in np.flatnonzero(events.video == video):
            expected[int(events.onset[row]) : int(events.offset[row])] |= events.modalities[row]
        with av.open(f"out/videos/{name}.mp4") as file:
            waveform = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
        with av.open(f"out/videos/{name}.mp4") as file:
            frames = [frame.to_ndarray(format="gray") for frame in file.decode(video=0)][4::8]
        seconds = waveform[:160_000].reshape(10, -1)[:, 4000:12_000]
        assert (seconds.std(1) > 0.05).tolist() == expected[:, 0].tolist()
        assert [frame.max() > 128 for frame in frames] == expected[:, 1].tolist()
        pitches = 2 * np.abs(np.fft.rfft(seconds[expected[:, 0]])).argmax(1)
        assert set(pitches) <= {2000}

    Path("out/features/visual").mkdir(parents=True)
    features = np.random.default_rng(0).random((10, 8), np.float32)
    for path in Path("out/videos").iterdir():
        np.save(f"out/features/visual/{path.stem}", features)
    collage["main"](["cue", "out", "cued"])
    added = np.stack([np.load(path) - features for path in Path("cued/features/visual").iterdir()])
    assert added.any()
    assert np.ptp(added, axis=1).max() < 1e-6


def test_collage_writes_training_times_on_request(source_args):
    collage["main"](["render", "out", *source_args, "--eval", "1", "--training-times"])
    dataset = open_dataset("custom", "out")
    assert set(dataset.training_events().label) == set(np.flatnonzero(dataset.videos("train").labels))


def test_collage_reads_esc10_layout(source_args):
    Path("ESC-10/001 - Dog bark").mkdir(parents=True)
    shutil.copy("esc/audio/4-1000-A-0.wav", "ESC-10/001 - Dog bark/4-1000-A.ogg")
    np.testing.assert_array_equal(
        *(collage["load_waveforms"](Path(root), "Dog", "val") for root in ("ESC-10", "esc"))
    )
    with pytest.raises(SystemExit, match="no train recording of Baby_cry"):
        collage["main"](["render", "out", *source_args, "--sounds", "ESC-10"])
