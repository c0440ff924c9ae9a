"""Joining a process group on GPUs, with CUDA and the collectives mocked."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch

from avvp_zoo.engine.runner import process


@pytest.mark.parametrize(("visible_gpu_count", "expected_device"), [(1, 0), (4, 3)])
def test_slurm_rank_selects_visible_gpu(monkeypatch, visible_gpu_count, expected_device):
    variables = {"SLURM_PROCID": "7", "SLURM_NTASKS": "8", "SLURM_LOCALID": "3", "MASTER_ADDR": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", set_device := Mock())
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group := Mock())
    process._init_process_group("slurm", {"port": 1234, "timeout": 60}, on_gpu=True)
    set_device.assert_called_once_with(expected_device)
    init_process_group.assert_called_once_with(
        backend="nccl", init_method="tcp://127.0.0.1:1234", rank=7, world_size=8, timeout=timedelta(minutes=1)
    )


def test_ranks_wait_on_store_without_second_group(monkeypatch):
    group = Mock(get_group_store=Mock(return_value=torch.distributed.HashStore()))
    monkeypatch.setattr(process, "_MAIN_PROCESS_TIMEOUT", timedelta(milliseconds=10))
    monkeypatch.setattr(torch.distributed, "new_group", Mock(side_effect=AssertionError))
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast := Mock())

    def run_as_rank(rank):
        dist = Mock(get_default_group=lambda: group, get_rank=lambda: rank, is_main_process=lambda: rank == 0)
        monkeypatch.setattr(process, "dist", dist)
        return process.run_on_main_process(lambda: "result")

    assert [run_as_rank(0), run_as_rank(1)] == ["result", None]
    with pytest.raises(torch.distributed.DistStoreError):  # Rank 0 has not finished a second call.
        run_as_rank(1)
    assert broadcast.call_count == 2
