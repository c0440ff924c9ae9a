"""`avvp profile`: the parameters, FLOPs and latency of inference on one video."""

import statistics
import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avvp_zoo.checkpoints.format import load_model
from avvp_zoo.checkpoints.locations import BEST_FILENAME, WEIGHTS_FILENAME
from avvp_zoo.config import ConfigLike, list_configs, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.building import build_model, collect_model_prompts, get_data_needs
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.tracing import build_random_batch, count_inference_flops, count_inference_parameters
from avvp_zoo.registry import MODELS, get_registered_class
from avvp_zoo.structures import Batch, DataNeeds, DataSpec, InputSpec
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.text.encoders import ClassTable
from avvp_zoo.utils.costs import DEFAULT_SEGMENTS, check_segment_count
from avvp_zoo.utils.devices import choose_device, explain_out_of_memory, fork_random_state
from avvp_zoo.utils.paths import PathLike

_WARM_UP_CALLS = 3
_MIN_TIMED_CALLS = 10
_MIN_TIMED_SECONDS = 0.5


@dataclass(frozen=True)
class Profile:
    """The cost of inference on one video, from its features to its decisions.

    Attributes:
        parameters: The number of weights that the predictions depend on.
        flops: The floating-point operations as PyTorch's `FlopCounterMode` counts them. A multiply-add counts
            as 2, so this is twice the MACs that many papers report.
        latency_ms: The median wall time in milliseconds, or None if it was not measured.
        segments: The video's number of segments.
        device: The device of the latency, with a GPU's name.
        precision: The precision of the latency.
        threads: PyTorch's number of CPU threads.
    """

    parameters: int
    flops: int
    latency_ms: float | None
    segments: int
    device: str
    precision: str
    threads: int


def _get_declared_inputs(dataset: Dataset, average_frames: bool) -> dict[str, InputSpec] | None:
    """Return the inputs as the loader would provide them, or None unless the dataset declares them all."""
    inputs = dataset.get_declared_inputs()
    if dataset.feature_root or inputs.keys() != dataset.features().keys():
        return None
    for name, files in dataset.features().items():
        shape = inputs[name].shape
        if files.to_segments and files.shape and all(files.shape):  # It may group rows into frames.
            stored = np.zeros(np.array(files.shape), np.float32)
            shape = files.to_segments(stored, DEFAULT_SEGMENTS).shape[1:]
        inputs[name] = replace(
            inputs[name], shape=shape[-1:] if average_frames and len(shape) == 2 else shape
        )
    return inputs


def _mock_prompts(
    settings: Settings, dataset: Dataset, classes: list[str], inputs: Mapping[str, InputSpec]
) -> dict[str, np.ndarray]:
    """Return prompt embeddings of the right shapes, without loading a text encoder."""
    # An encoder of unknown width is assumed to match its modality's first stream.
    feature_widths = {spec.modality: spec.width for spec in reversed(list(inputs.values()))}
    space = TextSpace.from_dataset(settings.text_encoders, dataset)
    embeddings = {}
    for name, prompt_set in collect_model_prompts(settings.model, classes, dataset.modalities).items():
        encoder = getattr(settings.text_encoders, prompt_set.modality)
        width = feature_widths[prompt_set.modality]
        is_table = issubclass(get_registered_class(MODELS, encoder), ClassTable)
        if is_table and prompt_set.one_for_each_class and not (dataset.root / encoder["file"]).exists():
            embeddings[name] = np.ones((len(classes) + 1, encoder.get("width") or width), np.float32)
        else:
            embeddings[name] = space.build_request(prompt_set).mock_embeddings(width)
    return embeddings


def _build_untrained_model(settings: Settings) -> SingleBranchParser:
    """Build a config's model without its stages, its labels or its text encoders."""
    dataset = open_dataset(StageGraph.from_settings(settings).unbound_settings.dataset, settings.data_root)
    needs = DataNeeds(average_frames=get_data_needs(settings.model).average_frames)
    inputs = _get_declared_inputs(dataset, needs.average_frames)
    window = DEFAULT_SEGMENTS
    if inputs is None:
        train = open_checked_splits(dataset, ["train"], needs, settings.skip_missing)["train"]
        inputs = train.get_input_specs()
        window = int(train.lengths.clip(max=settings.train_dataloader.crop_segments).max())
    if dataset.published_class_count and not dataset.root.exists():
        classes = [f"class {index}" for index in range(dataset.published_class_count)]
    else:
        classes = dataset.classes
    prompts = _mock_prompts(settings, dataset, classes, inputs)
    spec = DataSpec(classes, inputs, prompts, None, dataset.get_extractor_config(), window, grid=dataset.grid)
    return build_model(settings.model, spec)


def _is_checkpoint(source: object) -> bool:
    if not isinstance(source, str | Path):
        return False
    path = Path(source)
    if path.is_dir():  # A directory may have the same name as a config.
        return str(source) not in list_configs() or (path / BEST_FILENAME).exists()
    return str(source).startswith("hf:") or path.suffix in (".pth", ".pt") or path.name == WEIGHTS_FILENAME


def _load_or_build_model(
    source: ConfigLike | SingleBranchParser, options: Mapping[str, Any], allow_code_changes: bool
) -> SingleBranchParser:
    if not isinstance(source, SingleBranchParser) and not _is_checkpoint(source):
        return _build_untrained_model(load_settings(source, options))
    if keys := [key for key in options if key.partition(".")[0] in ("model", "dataset", "text_encoders")]:
        raise AVVPError(
            f"{keys[0]} cannot be changed in a checkpoint or a built model. Profile its config instead."
        )
    if isinstance(source, SingleBranchParser):
        return deepcopy(source)  # The caller's keeps its device and its mode.
    return load_model(str(source), allow_code_changes)


@torch.no_grad()
def _measure_latency_ms(model: SingleBranchParser, batch: Batch) -> float:
    for _ in range(_WARM_UP_CALLS):
        model(batch, mode="predict")
    durations: list[float] = []
    while len(durations) < _MIN_TIMED_CALLS or sum(durations) < _MIN_TIMED_SECONDS:
        start = time.perf_counter()
        model(batch, mode="predict")  # It returns NumPy arrays, so it waits for a GPU.
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def profile_model(
    source: ConfigLike | SingleBranchParser,
    data_root: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    segments: int = DEFAULT_SEGMENTS,
    device: str | None = None,
    latency: bool = True,
    allow_code_changes: bool = False,
) -> Profile:
    """Measure the cost of inference on one video of random features, as `avvp profile` does.

    Nothing is trained. Feature extraction is not included, and neither are weights that only training uses.

    Args:
        source: A config in any form that `train` takes, a checkpoint in any form that `load_model` takes, or
            a model.
        data_root: The dataset's directory, which overrides the config's. It is read only for the classes and
            feature shapes that the dataset does not declare.
        options: Overrides of a config by dotted key, as in `{"model.width": 128}`.
        segments: The video's number of segments.
        device: The device on which latency is measured. By default it is a GPU if there is one.
        latency: Whether to measure the latency, which takes at least half a second.
        allow_code_changes: Accept a user-defined module that was edited after the checkpoint was trained.

    Returns:
        The costs, and the conditions under which they were measured.
    """
    check_segment_count(segments)
    options = {**(options or {}), **({"data_root": str(data_root)} if data_root else {})}
    timed_device = choose_device(device or options.get("device"))
    allow_code_changes = allow_code_changes or bool(options.get("allow_code_changes"))
    with fork_random_state(0), explain_out_of_memory("Profile fewer segments."):
        # Counting on the CPU makes the counts independent of the device.
        model = _load_or_build_model(source, options, allow_code_changes).cpu().eval()
        batch = build_random_batch(model, segments)
        parameter_count = count_inference_parameters(model, batch)
        flop_count = count_inference_flops(model, batch)
        latency_ms = _measure_latency_ms(model.to(timed_device), batch.to(timed_device)) if latency else None
    gpu_name = f" ({torch.cuda.get_device_name(timed_device)})" if timed_device.type == "cuda" else ""
    return Profile(
        parameter_count,
        flop_count,
        latency_ms,
        segments,
        device=f"{timed_device}{gpu_name}",
        precision="fp32",
        threads=torch.get_num_threads(),
    )
