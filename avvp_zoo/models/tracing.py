"""Running a model on one synthetic video, to find the parameters and operations that its predictions use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Batch, InputSpec
from avvp_zoo.utils.devices import fork_random_state

# These copy a tensor's values to Python without calling an operator.
_EXPORTING_METHODS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


def _sample_features(spec: InputSpec, segments: int, generator: torch.Generator) -> Tensor:
    shape = (1, segments, *spec.shape)
    if len(spec.shape) > 2:  # Raw frames are bytes.
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    features = torch.randn(shape, generator=generator)
    if spec.mean is None or spec.std is None:
        return features
    return features * torch.tensor(spec.std).float() + torch.tensor(spec.mean).float()


def build_random_batch(model: SingleBranchParser, segments: int) -> Batch:
    """Return one video of seeded random features on the model's device, with all that prediction reads."""
    spec = model.spec
    generator = torch.Generator().manual_seed(0)
    inputs = {
        modality: [
            _sample_features(stream, segments, generator) for stream in spec.get_inputs(modality).values()
        ]
        for modality in spec.modalities
    }
    pseudo_labels = {
        modality: torch.rand(1, segments, len(spec.classes), generator=generator).round()
        for modality in spec.modalities
        if model.data_needs.pseudo_labels == "every split"
    }
    mask = torch.ones(1, segments, dtype=torch.bool)
    return Batch(["video"], inputs, mask, pseudo_labels=pseudo_labels).to(model.device)


def _iter_storages(values: Any) -> Iterator[object]:
    """Yield each tensor's storage. A view shares its base's, and a sparse tensor has none."""
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            yield leaf.untyped_storage() if leaf.layout == torch.strided else leaf


class _DependencyTracer(TorchDispatchMode):
    """Tracks which parameters each tensor is computed from.

    Gradients would not do, since they miss frozen weights and those behind a threshold.

    Attributes:
        exported: The indices of the parameters behind every value that was copied to Python or NumPy.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.exported: set[int] = set()
        self._sources = WeakIdKeyDictionary()
        for index, parameter in enumerate(parameters):
            self._add_sources(parameter, {index})

    def _get_sources(self, values: Any) -> set[int]:
        return set[int]().union(*(self._sources.get(storage, ()) for storage in _iter_storages(values)))

    def _add_sources(self, values: Any, sources: set[int]) -> None:
        for storage in _iter_storages(values):
            self._sources.setdefault(storage, set()).update(sources)

    def mark_exported(self, values: Any) -> None:
        self.exported |= self._get_sources(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if isinstance(output, int | float):  # as from `item()` or a condition
            self.mark_exported((args, kwargs))
        elif not (name.startswith("new_") or name.endswith("_like")):  # These read only a shape and a dtype.
            self._add_sources(output, self._get_sources((args, kwargs)))
        return output


class _ExportWatcher(TorchFunctionMode):
    def __init__(self, on_export: Callable[[Any], None]) -> None:
        super().__init__()
        self._on_export = on_export

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTING_METHODS:
            self._on_export(args[0])
        return func(*args, **kwargs or {})


@torch.no_grad()
def count_inference_parameters(model: SingleBranchParser, batch: Batch) -> int:
    """Return the size of the parameters that the results of `model`, in evaluation mode, depend on."""
    parameters = list(model.parameters())
    tracer = _DependencyTracer(parameters)
    # The results are NumPy arrays, so what they depend on is exported.
    with (
        fork_random_state(),
        torch.compiler.set_stance("force_eager"),
        tracer,
        _ExportWatcher(tracer.mark_exported),
    ):
        model(batch, mode="predict")
    return sum(parameters[index].numel() for index in tracer.exported)


@torch.no_grad()
def count_inference_flops(model: SingleBranchParser, batch: Batch) -> int:
    """Return `FlopCounterMode`'s count for predicting `batch`, with `model` in evaluation mode."""
    from torch.utils.flop_counter import FlopCounterMode  # It is slow to import.

    with ExitStack() as stack:
        # The counter has no formula for the fused CPU kernels of torch's attention and recurrent layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        counter = stack.enter_context(FlopCounterMode(display=False))
        model(batch, mode="predict")
    return counter.get_total_flops()
