"""PyTorch's `FlopCounterMode` sees the products of the CPU fast paths."""

import numpy as np
import pytest
import torch
from models.test_configs import build_from_config
from torch.utils.flop_counter import FlopCounterMode

from avvp_zoo.data.loader import Loader
from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.structures import Clock


def count_flops(action):
    with FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


def test_linear_is_counted_in_forward_and_backward():
    layer = Linear(200, 150)
    x = torch.randn(200, 200, requires_grad=True)  # large enough for oneDNN
    product_flops = 2 * 200 * 200 * 150
    with torch.inference_mode():
        assert count_flops(lambda: layer(x.detach())) == product_flops
    assert count_flops(lambda: layer(x).sum().backward()) == 3 * product_flops
    uncounted_loss = layer(x).sum()
    assert count_flops(uncounted_loss.backward) == 2 * product_flops


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize("length", [25, 300])  # 25 queries are padded in bf16, and 300 take the fused kernel.
def test_attention_is_counted_at_any_length_and_precision(length, is_bf16):
    width = 16
    attention = MultiheadAttention(width, 2, 0.0)
    x = torch.randn(1, length, width)
    with torch.no_grad(), torch.autocast("cpu", enabled=is_bf16):
        flops = count_flops(lambda: attention(x, x, torch.ones(1, length, dtype=torch.bool)))
    assert flops == 8 * length * width**2 + 4 * length**2 * width


@pytest.mark.parametrize("name", ["tencats_custom", "mgn_custom"])
def test_models_run_under_counter(name, roots):
    """These have passes without gradients, and a parameter among the outputs, which its hooks reject."""
    _, data, model = build_from_config(name, roots["Custom"])
    batch = Loader(data, batch_size=2).gather(np.arange(2))
    training_flops = count_flops(lambda: sum(model.loss(batch, Clock(4)).values()).backward())
    with torch.inference_mode():
        assert 0 < count_flops(lambda: model.eval()(batch)) < training_flops
