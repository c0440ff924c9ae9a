"""Exporting a model to an ONNX file, with a dynamic batch size and length."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avvp_zoo import __version__
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.slots import IntervalDecoder
from avvp_zoo.structures import MODALITIES, DataSpec, Intervals
from avvp_zoo.utils.local_paths import strip_directories
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import atomic_write

_PROBABILITY_OUTPUTS = ("segment_prob", "modality_prob", "video_prob")
_INTERVAL_OUTPUTS = tuple(f"interval_{name}" for name in Intervals._fields)
TOLERANCE = 1e-4
# These are (videos, segments). The traced sizes are ones that no other axis is likely to have.
_TRACED_SIZE = (3, 23)
_TRACED_PYRAMID_SIZE = (3, 1031)
# The exporter's optimizer takes quadratic time. ONNX Runtime optimizes a graph anyway when it loads it.
_MAX_OPTIMIZED_NODES = 3000
_CHECKED_SIZES = ((1, 1), (2, 10), (1, 37))


class _ParserWithDecoder(nn.Module):
    def __init__(self, model: SingleBranchParser) -> None:
        super().__init__()
        self.model = model

    def forward(self, audio: Sequence[Tensor], visual: Sequence[Tensor]) -> tuple[Tensor, ...]:
        prediction = self.model(audio, visual)
        decoded = self.model.decoder(prediction)
        decoder_outputs = decoded if isinstance(decoded, Intervals) else (decoded,)
        return prediction.segment_prob, prediction.modality_prob, prediction.video_prob, *decoder_outputs


def _sample_features(spec: DataSpec, video_count: int, segment_count: int) -> tuple[list[Tensor], ...]:
    """Return random streams for each modality, with the training mean and deviation if they are stored."""
    generator = np.random.default_rng(0)

    def sample_stream(name: str) -> Tensor:
        input_spec = spec.inputs[name]
        mean = 0 if input_spec.mean is None else input_spec.mean
        std = 1 if input_spec.std is None else input_spec.std
        return torch.tensor(
            generator.normal(mean, std, (video_count, segment_count, *input_spec.shape))
        ).float()

    return tuple([sample_stream(name) for name in spec.get_inputs(modality)] for modality in MODALITIES)


def _build_dynamic_shapes(features: Sequence[Sequence[Tensor]]) -> tuple[Any, ...]:
    """Return the `dynamic_shapes` of a model's inputs. The bound satisfies the guards of `torch.export`."""
    dynamic_axes = {
        axis: torch.export.Dim(name, max=10**6) for axis, name in enumerate(["videos", "segments"])
    }
    return tuple([dynamic_axes] * len(streams) for streams in features)


def _get_input_names(spec: DataSpec) -> list[str]:
    return [name for modality in MODALITIES for name in spec.get_inputs(modality)]


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Suppress the exporter's warnings and log messages."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def export_program(parser: SingleBranchParser) -> torch.export.ExportedProgram:
    model = _ParserWithDecoder(parser).eval()
    if not any("scales" in getattr(module, "provides", ()) for module in parser.modules()):
        features = _sample_features(parser.spec, *_TRACED_SIZE)
        return torch.export.export(
            model, features, dynamic_shapes=_build_dynamic_shapes(features), strict=False
        )
    # To infer strides, tracing assumes that each scale has several steps, and whether its length is even.
    # ONNX has no strides, so these guards are accepted here, and other lengths are checked numerically.
    features = _sample_features(parser.spec, *_TRACED_PYRAMID_SIZE)
    dynamic_axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    dynamic_shapes = tuple([dynamic_axes] * len(streams) for streams in features)
    return torch.export.export(model, features, dynamic_shapes=dynamic_shapes, strict=False)


def serialize_onnx_graph(
    exported: torch.export.ExportedProgram,
    spec: DataSpec,
    code_changes: Sequence[str] = (),
    decoder: Any = None,
) -> bytes:
    has_intervals = isinstance(decoder, IntervalDecoder)
    output_names = [*_PROBABILITY_OUTPUTS, *(_INTERVAL_OUTPUTS if has_intervals else ["decisions"])]
    shapes = _build_dynamic_shapes(exported.example_inputs[0])  # Here they only name the axes.
    names: dict[str, Any] = {"input_names": _get_input_names(spec), "output_names": output_names}
    optimize = len(exported.graph.nodes) <= _MAX_OPTIMIZED_NODES
    with _suppress_logging():
        program = torch.onnx.export(
            exported, (), dynamo=True, dynamic_shapes=shapes, verbose=False, optimize=optimize, **names
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These hold stack traces, with the paths of this machine.
    metadata = {
        "avvp_zoo": __version__,
        "classes": spec.classes,
        "feature_recipe": strip_directories(spec.recipe),
        "window": spec.window,
        "segment_seconds": spec.grid.seconds,
        "segment_start": spec.grid.start,
        "modalities": spec.modalities,
        "code_changes": code_changes,
    }
    if has_intervals:
        metadata["threshold"] = decoder.threshold
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()


@torch.no_grad()
def compute_max_difference(
    graph: bytes, parser: SingleBranchParser, sizes: Sequence[tuple[int, int]]
) -> float:
    """Return the largest difference between ONNX Runtime's and torch's probabilities, over `sizes`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # An error is raised too.
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    model = _ParserWithDecoder(parser)
    spec = parser.spec
    differences = []
    for size in sizes:
        audio, visual = _sample_features(spec, *size)
        feed = {name: stream.numpy() for name, stream in zip(_get_input_names(spec), [*audio, *visual])}
        for actual, expected in zip(session.run(_PROBABILITY_OUTPUTS, feed), model(audio, visual)):
            differences.append(np.abs(actual - expected.numpy()).max())
    return float(np.max(differences))


def export_onnx(checkpoint: PathLike, out: PathLike, allow_code_changes: bool = False) -> float:
    """Export a trained model to an ONNX file, and check it against PyTorch.

    This is `avvp export` in Python. The ONNX model takes one (videos, segments, D) input for each kind of
    features, with any number of videos and segments. Its outputs are `segment_prob`, `modality_prob` and
    `video_prob`, as in a `Prediction`, and the decoder's `decisions`. An interval decoder gives
    `interval_spans`, `interval_labels` and `interval_scores` instead, as in `Intervals`.

    Args:
        checkpoint: The model to export, in any form that `load_model` takes.
        out: The file to write. Its name must end in `.onnx`.
        allow_code_changes: Accept a user-defined module that was edited after training. The file's metadata
            lists it under `code_changes`.

    Returns:
        The largest difference between the probabilities of ONNX Runtime and PyTorch, on random features.

    Raises:
        AVVPError: If the model cannot be exported, or that difference is over 1e-4. No file is written then.
    """
    if Path(out).suffix != ".onnx":
        raise AVVPError(f"{out} does not end in .onnx. Name it {Path(out).stem}.onnx.")
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise AVVPError("Exporting needs onnxscript and onnxruntime. Run pip install '.[onnx]' in the clone.")
    loaded = Checkpoint.load(checkpoint, allow_code_changes)
    code_changes = loaded.check_module_code()
    spec = loaded.spec
    if any(len(stream.shape) > 2 for stream in spec.inputs.values()):
        raise AVVPError(f"{loaded.name} reads raw frames. Only a model that reads features can be exported.")
    parser = loaded.build()
    if parser.data_needs.pseudo_labels == "every split":
        raise AVVPError(
            f"{loaded.name} is an oracle model: it takes pseudo labels as input, which a new video does not "
            "have. Export a model that does not use OracleText."
        )

    hint = (
        "If the model has a user-defined module, it must not branch on a tensor's values or sizes; see "
        "docs/reference/sharing.md."
    )
    try:
        # Given the model itself, the ONNX exporter would fall back on tracing it at fixed sizes.
        graph = serialize_onnx_graph(export_program(parser), spec, code_changes, parser.decoder)
        difference = compute_max_difference(graph, parser, _CHECKED_SIZES)
    except Exception as error:  # Tracing runs user-defined modules, so it can raise anything.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise AVVPError(f"Cannot export {loaded.name}: {cause}\n{hint}") from error
    if not difference <= TOLERANCE:
        raise AVVPError(
            f"The ONNX model of {loaded.name} differs from PyTorch by {difference:.1g}, which is more than "
            f"{TOLERANCE:g}, so no file was written. {hint}"
        )
    with atomic_write(out) as file:
        file.write(graph)
    return difference
