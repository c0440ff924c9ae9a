"""Weakly supervised audio-visual video parsing.

The public names load on first use, so that scoring and `avvp --help` never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Editors and type checkers read these, and do not run `__getattr__`.
    from avvp_zoo.annotations.data_root import init_data_root as init_data_root
    from avvp_zoo.benchmark.running import run_benchmark as run_benchmark
    from avvp_zoo.checking.modules import check_part as check_part
    from avvp_zoo.checkpoints.format import load_model as load_model
    from avvp_zoo.config import list_configs as list_configs
    from avvp_zoo.config import load_config as load_config
    from avvp_zoo.data import open_dataset as open_dataset
    from avvp_zoo.engine.config_runner import Runner as Runner
    from avvp_zoo.engine.profiling import profile_model as profile_model
    from avvp_zoo.engine.setup import create_model as create_model
    from avvp_zoo.engine.testing import test as test
    from avvp_zoo.engine.training import train as train
    from avvp_zoo.errors import AVVPError as AVVPError
    from avvp_zoo.evaluation.diagnosis import diagnose as diagnose
    from avvp_zoo.evaluation.scoring import score as score
    from avvp_zoo.inference.predictor import Predictor as Predictor
    from avvp_zoo.inference.search import search as search
    from avvp_zoo.inference.splits import open_split as open_split
    from avvp_zoo.inference.splits import predict_split as predict_split
    from avvp_zoo.metrics.fscore import f_scores as f_scores
    from avvp_zoo.registry import DATASETS as DATASETS
    from avvp_zoo.registry import EXTRACTORS as EXTRACTORS
    from avvp_zoo.registry import MODELS as MODELS
    from avvp_zoo.registry import STAGES as STAGES
    from avvp_zoo.sharing.onnx_export import export_onnx as export_onnx
    from avvp_zoo.sharing.publishing import publish as publish
    from avvp_zoo.tuning.running import run_tuning as run_tuning
    from avvp_zoo.utils.allocator import keep_freed_memory as keep_freed_memory

__version__ = "0.5.0"

_MODULE_BY_NAME = {
    "AVVPError": "errors",
    "DATASETS": "registry",
    "EXTRACTORS": "registry",
    "MODELS": "registry",
    "Predictor": "inference.predictor",
    "Runner": "engine.config_runner",
    "STAGES": "registry",
    "check_part": "checking.modules",
    "create_model": "engine.setup",
    "diagnose": "evaluation.diagnosis",
    "export_onnx": "sharing.onnx_export",
    "f_scores": "metrics.fscore",
    "init_data_root": "annotations.data_root",
    "keep_freed_memory": "utils.allocator",
    "list_configs": "config",
    "load_config": "config",
    "load_model": "checkpoints.format",
    "open_dataset": "data",
    "open_split": "inference.splits",
    "predict_split": "inference.splits",
    "profile_model": "engine.profiling",
    "publish": "sharing.publishing",
    "run_benchmark": "benchmark.running",
    "run_tuning": "tuning.running",
    "score": "evaluation.scoring",
    "search": "inference.search",
    "test": "engine.testing",
    "train": "engine.training",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
