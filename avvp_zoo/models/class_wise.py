"""Layers with separate weights for each class."""

import torch
from einops import einsum
from torch import Tensor, nn


class ClassWiseLinear(nn.Module):
    """yᶜ = Wᶜ xᶜ + bᶜ, initialised as `nn.Linear` is. (..., C, in_features) → (..., C, out_features)."""

    def __init__(self, num_classes: int, in_features: int, out_features: int) -> None:
        super().__init__()
        bound = in_features**-0.5
        self.weight = nn.Parameter(
            torch.empty(num_classes, out_features, in_features).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(num_classes, out_features).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        y = einsum(x, self.weight, "... c i, c o i -> ... c o")
        return y + self.bias.to(y.dtype)
