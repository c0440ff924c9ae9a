import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from avvp_zoo import AVVPError
from avvp_zoo.cli import main
from avvp_zoo.data.features.extractor_config import LLP_EXTRACTOR_CONFIG, write_extractor_config
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.time_grid import StreamGrid, read_stream_grid
from avvp_zoo.structures import Grid

STREAM_DIR = Path("root/features/audio")
FEATURES = np.arange(20, dtype=np.float32).reshape(5, 4)


def run_import(source, *options):
    return main(["import-features", str(source), "--out", "root", "--modality", "audio", *options])


def save_arrays(directory, **arrays):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for stem, array in arrays.items():
        np.save(Path(directory, f"{stem}.npy"), array)


def read_stream():
    return {path.stem: np.load(path).tolist() for path in STREAM_DIR.glob("*.npy")}


def read_files():
    return {path: path.read_bytes() for path in STREAM_DIR.rglob("*") if path.is_file()}


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


class MakesDirectory:
    def __reduce__(self):
        return Path.mkdir, (Path("executed"),)


WRITERS = {
    "batch_axis.npy": lambda path: np.save(path, FEATURES[None]),
    "spare_axes.npy": lambda path: np.save(path, FEATURES[:, None, :, None]),
    "feats.npz": lambda path: np.savez(path, feats=FEATURES, scores=-FEATURES),
    "tensor.pt": lambda path: torch.save(torch.tensor(FEATURES).bfloat16().requires_grad_(), path),
    "dict.pt": lambda path: torch.save({"x": FEATURES, "fps": 25}, path),
    "legacy.pt": lambda path: torch.save(torch.tensor(FEATURES), path, _use_new_zipfile_serialization=False),
    "dataset.h5": lambda path: save_hdf5(path, {"x": FEATURES}),
    "protocol2.pkl": lambda path: path.write_bytes(pickle.dumps(FEATURES.astype(">f8"), 2)),
    "protocol4.pkl": lambda path: path.write_bytes(pickle.dumps(np.asfortranarray(FEATURES), 4)),
    "protocol5.pkl": lambda path: path.write_bytes(pickle.dumps(np.asfortranarray(FEATURES), 5)),
}


def test_import_reads_every_format():
    Path("source").mkdir()
    for filename, write in WRITERS.items():
        write(Path("source", filename))
    assert run_import("source", "--hop", "16/32", "--first-center", "1") == 0
    assert read_stream() == {Path(filename).stem: FEATURES.tolist() for filename in WRITERS}
    assert read_stream_grid(STREAM_DIR) == StreamGrid(0.5, 1)


@pytest.mark.parametrize(
    "filename, write",
    [
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps(MakesDirectory()))),
        ("a.pt", lambda path: torch.save(MakesDirectory(), path)),
        ("a.npy", lambda path: np.save(path, np.array([[MakesDirectory()]]))),
        ("a.npz", lambda path: np.savez(path, feats=np.array([[MakesDirectory()]]))),
        ("a.npz", lambda path: np.savez(path, rgb=FEATURES, flow=FEATURES)),
        ("a.h5", lambda path: path.write_bytes(b"truncated")),
        ("a.npy", lambda path: np.save(path, FEATURES * np.nan)),
        ("a.npy", lambda path: np.save(path, FEATURES[0])),
    ],
)
def test_invalid_file_imports_nothing_and_runs_no_code(filename, write, capsys):
    save_arrays("source", valid=FEATURES)
    write(Path("source", filename))
    assert run_import("source") == 1
    assert filename in capsys.readouterr().err
    assert not Path("executed").exists()
    assert not Path("root").exists()


def test_vggish_files_get_their_name_and_hop():
    save_arrays("source", a_vggish=np.ones((3, 128)), short_vggish=np.ones((0, 128)))
    assert run_import("source") == 0
    assert read_stream().keys() == {"a"}
    assert read_stream_grid(STREAM_DIR) == StreamGrid(0.96, 0.48)


def test_i3d_timestamps_are_window_ends(capsys):
    timestamps = 2560 + 640 * np.arange(5)
    save_arrays("source", a_rgb=FEATURES, a_flow=-FEATURES, a_fps=25.0, a_timestamps_ms=timestamps)
    assert run_import("source") == 1
    assert "--pattern '{name}_rgb.npy'" in capsys.readouterr().err
    assert run_import("source", "--pattern", "{name}_rgb.npy") == 0
    assert read_stream() == {"a": FEATURES.tolist()}
    assert read_stream_grid(STREAM_DIR) == StreamGrid(0.64, 1.28)


def test_mixed_frame_rates_are_resampled_only_with_hop():
    for name, frame_rate in {"a": 4, "b": 10}.items():
        times = np.arange(2 * frame_rate) / frame_rate
        arrays = {f"{name}_clip": np.stack([times // 1, times], 1), f"{name}_timestamps_ms": 1000 * times}
        save_arrays("source", **arrays)
    assert run_import("source") == 1
    assert run_import("source", "--hop", "1") == 0
    np.testing.assert_allclose(read_stream()["a"], [[0, 0.375], [1, 1.375]])
    np.testing.assert_allclose(read_stream()["b"], [[0, 0.45], [1, 1.45]], rtol=1e-6)


def test_hdf5_groups_are_videos(capsys):
    Path("source").mkdir()
    arrays = {"rgb": FEATURES, "flow": -FEATURES, "fps": 25.0, "timestamps_ms": 500 * np.arange(1, 6)}
    groups = {f"._videos_{name}.mp4/{key}": array for name in "ab" for key, array in arrays.items()}
    save_hdf5("source/video_features_cpu.h5", groups)
    assert run_import("source", "--key", "flow") == 1
    assert "--pattern '._videos_{name}.mp4'" in capsys.readouterr().err
    assert run_import("source", "--key", "flow", "--pattern", "._videos_{name}.mp4") == 0
    assert read_stream() == dict.fromkeys("ab", (-FEATURES).tolist())
    assert read_stream_grid(STREAM_DIR) == StreamGrid(0.5, 0.25)


def test_entry_name_cannot_leave_stream_directory(capsys):
    torch.save({"../a": torch.ones(2, 2)}, "all.pt")
    assert run_import("all.pt") == 1
    assert "invalid name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arrays, options, message",
    [
        ({"b": FEATURES}, ["--hop", "2"], "one grid"),
        ({"b": FEATURES}, [], "Pass it as --hop"),
        ({"b": FEATURES[:, :3]}, ["--hop", "0.5"], "one feature width"),
        ({"a": -FEATURES}, ["--hop", "0.5"], "would replace"),
    ],
)
def test_stream_rejects_incompatible_features(arrays, options, message, capsys):
    save_arrays("first", a=FEATURES)
    save_arrays("second", **arrays)
    assert run_import("first", "--hop", "0.5") == 0
    files = read_files()
    assert run_import("second", *options) == 1
    assert message in capsys.readouterr().err
    assert read_files() == files


def test_import_rejects_extracted_root(capsys):
    save_arrays("source", a=FEATURES)
    write_extractor_config(Path("root"), LLP_EXTRACTOR_CONFIG, {})
    assert run_import("source") == 1
    assert "avvp extract" in capsys.readouterr().err
    assert not STREAM_DIR.exists()


@pytest.mark.parametrize("options", [[], ["--pattern", "v_{name}.npy"]])
@pytest.mark.parametrize("interrupted_call", range(7))
def test_in_place_import_survives_interruption_and_repetition(options, interrupted_call, monkeypatch):
    square = FEATURES[:4]
    save_arrays(STREAM_DIR, v_a=square.T, v_v_b=-square.T)
    arguments = [STREAM_DIR, "--time-axis", "1", "--hop", "2", *options]
    replace_path, call_indices = Path.replace, iter(range(100))

    def replace_or_interrupt(path, target):
        if next(call_indices) == interrupted_call:
            raise KeyboardInterrupt
        return replace_path(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        assert run_import(*arguments) == (130 if interrupted_call < 6 else 0)
    if interrupted_call == 3:
        with pytest.raises(AVVPError, match="only some of the files"):
            FeatureRoot("root").get_streams(Grid(), ["audio"])
    for _ in range(2):
        assert run_import(*arguments) == 0
        prefix = "" if options else "v_"
        assert read_stream() == {f"{prefix}a": square.tolist(), f"{prefix}v_b": (-square).tolist()}
        assert read_stream_grid(STREAM_DIR) == StreamGrid(2, 1)


def test_in_place_steps_keep_grid_and_other_files():
    save_arrays(STREAM_DIR, a_rgb=FEATURES.T, a_flow=FEATURES[:2, :2])
    assert run_import(STREAM_DIR, "--pattern", "{name}_rgb.npy", "--hop", "2") == 0
    assert run_import(STREAM_DIR, "--pattern", "{name}_rgb.npy", "--time-axis", "1") == 0
    assert read_stream() == {"a": FEATURES.tolist(), "a_flow": FEATURES[:2, :2].tolist()}
    assert read_stream_grid(STREAM_DIR) == StreamGrid(2, 1)


def test_assumed_hop_is_not_recorded():
    save_arrays("source", a=FEATURES)
    assert run_import("source") == 0
    assert run_import(STREAM_DIR) == 0
    assert read_stream_grid(STREAM_DIR) is None
    assert run_import(STREAM_DIR, "--hop", "1") == 0
    assert read_stream_grid(STREAM_DIR) == StreamGrid()


def test_numpy_import_does_not_import_torch():
    save_arrays("source", a=FEATURES)
    command = ["-m", "avvp_zoo", "import-features", "source", "--out", "root", "--modality", "audio"]
    process = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert " torch\n" not in process.stderr
