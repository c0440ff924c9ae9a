"""The CPU path of `TokenMapEncoder` matches the plain equation."""

import numpy as np
import pytest
import torch

from avvp_zoo.data.features.resampling import window_clap_token_map
from avvp_zoo.models.encoders import token_map
from avvp_zoo.structures import InputSpec


@pytest.mark.parametrize("case", ["overlapping", "independent", "input gradient", "two maps", "one second"])
def test_blocked_path_matches_plain_equation(case, monkeypatch):
    torch.manual_seed(0)
    maps = np.random.default_rng(0).standard_normal((3, 64, 6), np.float32)
    x = torch.tensor(np.stack([window_clap_token_map(tokens, 10) for tokens in maps]))
    x, expected_step_count = {
        "overlapping": (x, 32),
        "independent": (torch.randn_like(x), 80),
        "input gradient": (x.clone().requires_grad_(), 80),
        "two maps": (torch.cat([x, x.flip(0)[:, :2]], 1), 41),
        "one second": (x[:, :1], 8),
    }[case]
    projection = token_map._TokenMapProjection([InputSpec("audio", (16, 6))], 5)
    projected_shapes = []
    projection.projections[0].register_forward_hook(lambda _, inputs, y: projected_shapes.append(y.shape))
    upstream = torch.randn(3, x.shape[1], 5)
    leaves = [*projection.parameters(), *([x] if x.requires_grad else [])]

    def run_projection():
        y = projection([x])
        with torch.no_grad():
            y_without_grad = projection([x])
        return y, y_without_grad, torch.autograd.grad(y, leaves, upstream)

    monkeypatch.setattr(token_map, "_BLOCK_COLUMNS", 16)  # Of 30 columns, so the last block is partial.
    actual = run_projection()
    assert projected_shapes[0][0] == expected_step_count
    monkeypatch.setattr(token_map, "is_tracing", lambda: True)
    torch.testing.assert_close(actual, run_projection(), atol=1e-5, rtol=1e-5)
