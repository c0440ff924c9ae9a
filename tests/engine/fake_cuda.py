"""CUDA graphs emulated on the CPU: a capture lists the operator calls, and a replay repeats them."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from avvp_zoo.engine.runner import cuda_graphs


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.original_storages, self.is_invalidated = [], {}, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":  # the profiler's annotations
            return operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.nonzero.default:  # one of the operators that make the host wait
            self.is_invalidated = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            self.original_storages.setdefault(tensor.untyped_storage(), tensor.untyped_storage().clone())
        # Autograd may change a tensor's shape or data later, so the capture keeps views of its own.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self.calls.append((operator, *inputs, outputs))
        return result


class FakeCuda:
    """Replaces `torch.cuda`."""

    def __init__(self, graph_class):
        self.default_generators = [
            SimpleNamespace(clone_state=torch.get_rng_state, graphsafe_set_state=torch.set_rng_state)
        ]
        self.CUDAGraph = graph_class

    def Stream(self):
        return "capture stream"

    def current_stream(self):
        return SimpleNamespace(wait_stream=lambda other: None)

    def stream(self, stream):
        return nullcontext()

    def current_device(self):
        return 0

    def graph_pool_handle(self):
        return (0, 1)

    def synchronize(self):
        pass

    def empty_cache(self):
        pass


class IdleGraph:
    """Replays nothing, for tests that need thousands of steps."""

    def capture_begin(self, pool, capture_error_mode):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


class FakeGraph(IdleGraph):
    def capture_begin(self, pool, capture_error_mode):
        self.random_state = torch.get_rng_state()
        self.recorder = _Recorder().__enter__()

    def capture_end(self):
        """A real capture runs no kernel, so the effects of this one are undone."""
        self.recorder.__exit__(None, None, None)
        for storage, original in self.recorder.original_storages.items():
            storage.copy_(original)
        if self.recorder.is_invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        torch.set_rng_state(self.random_state)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.recorder.calls:
            for recorded, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs))):
                if torch.is_tensor(new) and recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)


def install(monkeypatch, graph_class=FakeGraph):
    cuda = FakeCuda(graph_class)
    private = SimpleNamespace(_cuda_endAllocateToPool=lambda device, pool: None)

    class TorchWithFakeCuda:
        def __getattr__(self, name):
            return {"cuda": cuda, "_C": private}.get(name) or getattr(torch, name)

    monkeypatch.setattr(cuda_graphs, "torch", TorchWithFakeCuda())
    monkeypatch.setattr(cuda_graphs, "supports_cuda_graphs", lambda device: True)
    # Modules then take the paths that they take on a GPU, with torch's own dropout.
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False), raising=False)
