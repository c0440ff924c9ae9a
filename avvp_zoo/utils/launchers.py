"""What each launcher tells a process about its rank."""

import os
from typing import NamedTuple

from avvp_zoo.errors import AVVPError, suggest_name

_RANK_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


def read_rank_info(launcher: str) -> RankInfo:
    if launcher not in _RANK_VARIABLES:
        raise AVVPError(f"There is no launcher {launcher!r}. {suggest_name(launcher, _RANK_VARIABLES)}")
    rank, world_size, local_rank = (os.environ.get(name, "") for name in _RANK_VARIABLES[launcher])
    if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
        raise AVVPError(
            f"--launcher {launcher} was given, but that launcher did not start this process. Start it with "
            "tools/dist_train.sh or tools/torchrun.sh, srun or mpirun, or omit --launcher."
        )
    return RankInfo(int(rank), int(world_size), int(local_rank or rank))
