"""MMEngine's `compile` key, which runs the forward and backward passes through `torch.compile`."""

import inspect
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from avvp_zoo.config.settings import Settings
from avvp_zoo.errors import AVVPError, suggest_name, summarize_error
from avvp_zoo.structures import Batch, Clock

# Each batch shape and set of active losses is one compilation, and a process may train many configs.
_RECOMPILE_LIMIT = 64
_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def _get_options(settings: Settings) -> dict[str, Any]:
    return dict(settings.compile) if isinstance(settings.compile, Mapping) else {}


def validate_compile_options(settings: Settings) -> None:
    """Raise an `AVVPError` unless `torch.compile` accepts the config's `compile` options."""
    options = _get_options(settings)
    if not options:
        return
    valid_keys = list(inspect.signature(torch.compile).parameters)[1:]
    for key, value in options.items():
        if key not in valid_keys:
            raise AVVPError(f"The config has no key 'compile.{key}'. {suggest_name(key, valid_keys)}")
        if key in ("fullgraph", "dynamic", "disable") and not isinstance(value, bool | None):
            raise AVVPError(f"compile.{key} must be True or False, got {value!r}.")
        if key in ("backend", "mode") and not isinstance(value, str | None):
            raise AVVPError(f"compile.{key} must be a string, got {value!r}.")
    try:
        torch.compile(lambda: None, **options)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        cause = summarize_error(error).rstrip(".")
        raise AVVPError(f"torch.compile rejects compile={options!r}: {cause}. Fix that setting.") from error


def compiles_to_cuda_graphs(settings: Settings) -> bool:
    """Return whether the compiler captures CUDA graphs itself, which cannot be nested in ours."""
    options = _get_options(settings)
    return (
        options.get("mode") in _CUDA_GRAPH_MODES
        or options.get("backend") == "cudagraphs"
        or bool((options.get("options") or {}).get("triton.cudagraphs"))
    )


@contextmanager
def compile_loss(parser: Any, settings: Settings, has_varying_lengths: bool) -> Iterator[None]:
    """Replace `parser.loss` with its compiled version inside the context.

    MMEngine compiles all of `train_step`. That would break the graph at `backward`, and trace the optimizer,
    whose learning rate a CUDA graph replaces.

    Args:
        has_varying_lengths: Whether the training videos differ in length, which needs dynamic shapes.
    """
    from torch._dynamo.exc import TorchDynamoException  # Importing it takes a second.

    is_replayable = not parser.unreplayable_modules
    # By default torch decides from the shapes that it has seen, so a resumed run would use other kernels.
    defaults: dict[str, Any] = {"dynamic": has_varying_lengths or not is_replayable}
    compiled_loss = torch.compile(parser.loss, **defaults | _get_options(settings))
    first_clocks: dict[Hashable, Clock] = {}

    def compute_loss(batch: Batch, clock: Clock) -> dict[str, Tensor]:
        # Each new clock would be compiled again, and clocks with one replay key give the same step.
        if is_replayable:
            clock = first_clocks.setdefault(parser.replay_key(clock), clock)
        return compiled_loss(batch, clock)

    parser.loss = compute_loss
    try:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            yield
    except TorchDynamoException as error:
        cause = summarize_error(getattr(error, "inner_exception", error)).rstrip(".")
        raise AVVPError(f"torch.compile failed: {cause}. Set compile=False to train without it.") from error
    finally:
        del parser.loss
