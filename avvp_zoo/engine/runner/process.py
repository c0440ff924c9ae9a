"""Process-level state: the device, the distributed process group, and global settings."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from mmengine import DefaultScope, MessageHub, MMLogger, dist
from mmengine.visualization import Visualizer

from avvp_zoo.config.settings import Settings
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.devices import choose_device, fork_random_state
from avvp_zoo.utils.launchers import read_rank_info

_MAIN_PROCESS_TIMEOUT = timedelta(days=7)


def _get_master_address(launcher: str) -> str:
    if "MASTER_ADDR" in os.environ:
        return os.environ["MASTER_ADDR"]
    if launcher != "slurm":
        raise AVVPError(
            f"--launcher {launcher} needs the environment variable MASTER_ADDR. Set it to the host name of "
            "the main process (rank 0)."
        )
    return subprocess.check_output(
        ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]], text=True
    ).split()[0]


def _init_process_group(launcher: str, dist_cfg: Mapping[str, Any], on_gpu: bool) -> None:
    """Replace MMEngine's `init_dist`, which selects GPU `local_rank` even if that GPU is not visible."""
    rank_info = read_rank_info(launcher)
    options = dict(dist_cfg)
    port = options.pop("port", os.environ.get("MASTER_PORT", 29500))
    options.pop("init_backend", None)
    if "init_method" not in options:
        is_torchrun = launcher == "pytorch"
        options["init_method"] = "env://" if is_torchrun else f"tcp://{_get_master_address(launcher)}:{port}"
    if options.get("timeout") is not None:
        options["timeout"] = timedelta(seconds=options["timeout"])
    options["backend"] = options.get("backend", "nccl") if on_gpu else "gloo"
    if on_gpu:
        # With `srun --gpus-per-task=1`, each task sees only its own GPU, as device 0.
        torch.cuda.set_device(rank_info.local_rank % torch.cuda.device_count())
    torch.distributed.init_process_group(rank=rank_info.rank, world_size=rank_info.world_size, **options)


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process only, and return its result in all processes.

    The call may take hours, and NCCL times out after ten minutes, so the other ranks wait on the rendezvous
    store. A second, gloo group would not connect machines whose host names resolve to loopback.
    """
    if not dist.is_distributed():
        return function()
    store = dist.get_default_group().get_group_store()
    call_count = store.add(f"avvp_zoo/call_count/{dist.get_rank()}", 1)
    key = f"avvp_zoo/finished_call/{call_count}"
    result: list[Any] = [None]
    if dist.is_main_process():
        result = [function()]
        store.set(key, "1")
    else:
        store.wait([key], _MAIN_PROCESS_TIMEOUT)
    torch.distributed.broadcast_object_list(result, src=0)
    return result[0]


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the global state that a run sets: RNG states, torch's flags and MMEngine's singletons."""
    cudnn = torch.backends.cudnn
    cudnn_flags = cudnn.benchmark, cudnn.deterministic
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    instances = {cls: cls._instance_dict.copy() for cls in (MMLogger, MessageHub, Visualizer, DefaultScope)}
    try:
        with fork_random_state():
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = cudnn_flags
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        for cls, saved_instances in instances.items():
            cls._instance_dict.clear()
            cls._instance_dict.update(saved_instances)


@contextmanager
def join_process_group(settings: Settings) -> Iterator[torch.device]:
    """Join the launcher's process group (NCCL on GPUs, gloo on CPUs), and yield the config's device."""
    device_name = settings.device
    launcher = settings.launcher
    if launcher != "none" and ":" in str(device_name):
        raise AVVPError(
            f"--device {device_name} cannot be used with --launcher, because each process takes its own GPU. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    owns_group = launcher != "none" and not dist.is_distributed()
    if owns_group:
        _init_process_group(
            launcher,
            settings.env_cfg.dist_cfg,
            on_gpu=device_name in (None, "cuda") and torch.cuda.is_available(),
        )
    device = choose_device(device_name)
    with ExitStack() as stack:
        if device.type == "cuda" and device.index is not None:
            stack.enter_context(torch.cuda.device(device))
        yield device
    if owns_group:
        dist.barrier()
        torch.distributed.destroy_process_group()
