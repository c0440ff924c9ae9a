"""What differs between machines and between releases of our libraries."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from tiny_data import QUICK_TRAINING_ARGS

import avvp_zoo
from avvp_zoo.data import loader
from avvp_zoo.models import kernels
from avvp_zoo.utils.devices import resolve_precision

REPOSITORY = Path(__file__).resolve().parents[1]


def test_locked_versions_satisfy_bounds_and_name_no_registry():
    text = (REPOSITORY / "requirements-tested.txt").read_text()
    assert "://" not in text
    assert not re.search(r"^-", text, re.MULTILINE)
    pins = re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE)
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["onnx"], *extras["docs"], *extras["dev"]]
    for requirement in (Requirement(line) for line in declared if not line.startswith("avvp_zoo[")):
        versions = [version for name, version in pins if name == requirement.name.lower()]
        assert versions, f"{requirement}: make lock"
        assert all(version in requirement.specifier for version in versions), f"{requirement}: make lock"


def test_missing_private_torch_functions_fall_back(monkeypatch):
    def raise_attribute_error(*args):
        raise AttributeError("_linear_pointwise")

    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    assert resolve_precision("auto", torch.device("cpu")) == "fp32"
    x = torch.randn(300, 300)
    for replacement in (raise_attribute_error, lambda x, weight, bias=None: x @ weight.T):
        monkeypatch.setattr(kernels, "_run_onednn_linear", replacement)
        monkeypatch.setattr(kernels, "_has_onednn", kernels.cache(kernels._has_onednn.__wrapped__))
        assert torch.equal(kernels.linear(x, x, x[0]), torch.nn.functional.linear(x, x, x[0]))


@pytest.mark.parametrize(("device", "is_blocking"), [("cuda", False), ("mps", True)])
def test_only_cuda_copies_are_non_blocking(device, is_blocking):
    class Spy:
        def to(self, device, non_blocking):
            return not non_blocking

    assert loader._to_device(Spy(), torch.device(device)) == is_blocking


def test_device_flag_is_validated(avvp, roots):
    data = ("--data-root", roots["Custom"], *QUICK_TRAINING_ARGS)
    assert " on cpu" in avvp("train", "han_custom", "--device", "cpu", "--work-dir", "run", *data).err
    avvp("test", "han_custom", "run/best.pth", "--device", "cuda:99", *data, fails="cuda:99 is not available")
    avvp("train", "han_custom", "--device", "gpu", *data, fails="gpu is not available")
    avvp("train", "han_custom", "--device", "cuda:0", "--launcher", "slurm", *data, fails="its own GPU")


def test_unencodable_output_is_escaped(avvp, roots):
    avvp("train", "han_custom", "--data-root", roots["Custom"], "--work-dir", "犬", *QUICK_TRAINING_ARGS)
    command = [sys.executable, "-m", "avvp_zoo", "benchmark", "犬", "--compare", "犬", "犬"]
    process = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u72ac - \u72ac: +0.0" in process.stdout, process.stderr


TRAIN_TWICE = """
import sys, avvp_zoo
options = {"data_root": sys.argv[1], "model.width": 8, "train_cfg.max_epochs": 1}
avvp_zoo.train("tencats_custom", options | {"custom_imports.imports": "hooked"})
assert "transformers" not in sys.modules
adafactor = {"_delete_": True, "type": "Adafactor", "lr": 1e-3, "relative_step": False}
avvp_zoo.train("han_custom", options | {"optim_wrapper.optimizer": adafactor})
assert "transformers" in sys.modules
"""


def test_training_imports_transformers_lazily(roots):
    Path("hooked.py").write_text("from mmengine.hooks import Hook")
    subprocess.run([sys.executable, "-c", TRAIN_TWICE, roots["Custom"]], check=True)


def test_training_and_testing_work_without_libgl(roots):
    Path("cv2.py").write_text('raise ImportError("libGL.so.1: cannot open shared object file")')
    Path("hooked.py").write_text("from mmengine.hooks import Hook")
    train = ["train", "han_custom", "--data-root", roots["Custom"], "--work-dir", "run", *QUICK_TRAINING_ARGS]
    for arguments in (train, ["test", "run", "--import", "hooked.py"]):
        # `-m` puts the current directory, and so the failing cv2, first on the path.
        subprocess.run([sys.executable, "-m", "avvp_zoo", *arguments], check=True)


TYPE_CHECKING_MODULE = """
from typing import TYPE_CHECKING
from avvp_zoo import MODELS
from avvp_zoo.models import Temporal

if TYPE_CHECKING:
    from avvp_zoo.structures import DataSpec, Streams

@MODELS.register_module()
class UnquotedAnnotations(Temporal):
    def __init__(self, spec: DataSpec):
        super().__init__()

    def forward(self, streams: Streams, classify) -> Streams:
        return streams
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_module_with_unquoted_type_checking_annotations_trains(avvp, roots):
    Path("unquoted.py").write_text(TYPE_CHECKING_MODULE)
    options = [
        "--data-root",
        roots["Custom"],
        "--import",
        "unquoted.py",
        "--work-dir",
        "run",
        *QUICK_TRAINING_ARGS,
    ]
    avvp("train", "han_custom", *options, "model.temporal.type=UnquotedAnnotations")
    avvp_zoo.check_part("UnquotedAnnotations")
    assert type(avvp_zoo.load_model("run").branch.temporal).__name__ == "UnquotedAnnotations"
