"""Sharding a list of videos across processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from avvp_zoo.utils.launchers import read_rank_info


@contextmanager
def init_shard(launcher: str | None) -> Iterator[tuple[int, int]]:
    """Select this process's GPU, and yield its rank and the world size."""
    if launcher in (None, "none"):
        yield 0, 1
        return
    rank, world_size, local_rank = read_rank_info(str(launcher))
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    # torchrun kills all ranks when one fails, so a rank with a damaged video must wait for the others.
    needs_barrier = torch.distributed.is_torchelastic_launched()
    if needs_barrier:
        torch.distributed.init_process_group("gloo", timeout=timedelta(weeks=1))
    yield rank, world_size
    if needs_barrier:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
