"""Files in the format that `torch.save` wrote before PyTorch 1.6."""

from pathlib import Path

import pytest
import torch

from avvp_zoo import AVVPError
from avvp_zoo.utils.safe_loading import load_tensors


def save_legacy(value):
    torch.save(value, "legacy.pt", _use_new_zipfile_serialization=False)
    return Path("legacy.pt")


def test_legacy_checkpoint_round_trips():
    matrix = torch.arange(12.0).view(3, 4)
    expected = {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "views": [matrix.T, matrix[1:, ::2]],
        "parameter": torch.nn.Parameter(torch.ones(2).half()),
        "mask": torch.tensor([True, False]),
        "empty": torch.zeros(0, 3),
        "epoch": 3,
    }
    torch.testing.assert_close(load_tensors(save_legacy(expected)), expected, atol=0, rtol=0)


def test_legacy_checkpoint_with_code_is_rejected():
    class CreatesFile:
        def __reduce__(self):
            return open, ("created", "w")

    with pytest.raises(AVVPError, match="could run code"):
        load_tensors(save_legacy({"value": CreatesFile()}))
    assert not Path("created").exists()


def test_truncated_legacy_checkpoint_is_rejected():
    path = save_legacy({"weight": torch.ones(100)})
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(AVVPError, match="truncated"):
        load_tensors(path)
