import os
import socket
import sys
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# The Hub's HTTP client polls in 32-bit milliseconds, and raises OverflowError for a longer timeout.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > (max_timeout := 2**31 // 1000):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(max_timeout)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="run the GPU tests on emulated CUDA graphs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--emulate-gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["AVVP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def cached_built_in_configs():
    """The tests load the built-in configs thousands of times, and MMEngine copies each file to parse it."""
    from avvp_zoo.config import loading

    read_file, read_cached_file = loading._read_file, cache(loading._read_file)

    def read_config(path):
        is_built_in = path.is_relative_to(loading.CONFIG_DIR)
        return deepcopy(read_cached_file(path)) if is_built_in else read_file(path)

    with patch.object(loading, "_read_file", read_config):
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def environment():
    """The variables for commands in other processes: this Python's programs, a free port and no GPU."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {
        "PATH": path,
        "PORT": port,
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "golden").is_dir():
        pytest.skip("needs the real annotations and the authors' outputs, in ../shared")
    return SHARED


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture
def avvp(capsys):
    """Run a command in this process. It must succeed, or else fail with every `fails` text in its message."""
    from avvp_zoo.cli import main

    def run(*args, fails=None):
        capsys.readouterr()
        result = CommandResult(main([str(arg) for arg in args]), *capsys.readouterr())
        assert result.status == (0 if fails is None else 1), result.err
        for text in [fails] if isinstance(fails, str) else fails or []:
            assert text in result.err
        return result

    return run


@pytest.fixture
def custom_root(tmp_path):
    """A small synthetic dataset in the `custom` layout, which a test may edit."""
    from tiny_data import write_custom

    return write_custom(tmp_path / "custom")


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    """Read-only miniatures of every layout, by dataset type."""
    from tiny_data import (
        add_llp_extras,
        add_unav100_extras,
        write_ave,
        write_custom,
        write_lfav,
        write_llp,
        write_raw,
        write_unav100,
    )

    directory = tmp_path_factory.mktemp("roots")
    custom = write_custom(directory / "custom")
    return {
        "Custom": custom,
        "Demo": custom,
        "timed": write_custom(directory / "timed", 12, 4, 4, training_times=True),
        "raw": write_raw(directory / "raw"),
        "LLP": add_llp_extras(write_llp(directory / "llp")),
        "LFAV": write_lfav(directory / "lfav"),
        "AVE": write_ave(directory / "ave"),
        "UnAV100": add_unav100_extras(write_unav100(directory / "unav")),
    }


@pytest.fixture(scope="session")
def weights_dir(tmp_path_factory):
    from tiny_networks import save_networks

    return save_networks(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def tiny_weights(weights_dir, monkeypatch):
    """Random local copies of `clap`, `siglip`, `clip:Tiny`, `hf:tiny/whisper` and `hf:tiny/wav2vec2`."""
    monkeypatch.setenv("AVVP_WEIGHTS", str(weights_dir))
    return weights_dir
