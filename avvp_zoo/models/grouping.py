"""The grouping block of MGN (Mo and Tian, NeurIPS 2022), after GroupViT."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear, is_exporting
from avvp_zoo.models.layers import MLP, sample_gumbel_noise
from avvp_zoo.models.multihead import MultiheadAttention

_MIXER_HIDDEN_WIDTH = 64


def initialise_as_vit(module: nn.Module) -> None:
    """Initialise every linear map with weights from N(0, 0.02²) and a zero bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.MultiheadAttention):
            for name, parameter in layer.named_parameters(recurse=False):
                if name.endswith("bias"):
                    nn.init.zeros_(parameter)
                else:
                    nn.init.normal_(parameter, std=0.02)


class Group(nn.Module):
    """Pools (B, T, d) values x onto (B, n, d) queries g.

        x ← LN(x);  q = LN(mix(LN(g))), an MLP across the queries
        q ← q + MHA(q, x);  q ← LN(q + MLP(LN(q)))
        A = softmax over the queries of (W_q q)(W_k x)ᵀ / √d;  Ā = A / (1 + Σ_keys A)
        z = q + Wₒ Ā W_v x;  out = z + MLP(LN(z))

    Args:
        width: d.
        heads: The number of attention heads.
        window_size: The number of queries that the MLP mixes. More queries are mixed in windows of this size.
        hard: Whether A is one-hot with a straight-through gradient. Training then adds Gumbel noise.
    """

    def __init__(self, width: int, heads: int, window_size: int, hard: bool = False) -> None:
        super().__init__()
        self.window_size = window_size
        self.hard = hard
        self.value_norm = nn.LayerNorm(width)
        self.query_norm = nn.LayerNorm(width)
        self.mixer = MLP([window_size, _MIXER_HIDDEN_WIDTH, window_size], F.gelu)
        self.mixed_norm = nn.LayerNorm(width)
        self.attention = MultiheadAttention(width, heads, 0.0)
        self.attended_norm = nn.LayerNorm(width)
        self.attended_mlp = MLP([width, 4 * width, width], F.gelu)
        self.ready_norm = nn.LayerNorm(width)
        self.to_query = Linear(width, width)
        self.to_key = Linear(width, width)
        self.to_value = Linear(width, width)
        self.output = Linear(width, width)
        self.output_norm = nn.LayerNorm(width)
        self.output_mlp = MLP([width, 4 * width, width], F.gelu)

    def _mix_queries(self, g: Tensor) -> Tensor:
        if is_exporting():
            return self._mix_queries_by_index(g)
        query_count = g.shape[1]
        padded = F.pad(g, (0, 0, 0, -query_count % self.window_size))
        windows = rearrange(padded, "b (window n) d -> b window d n", n=self.window_size)
        return rearrange(self.mixer(windows), "b window d n -> b (window n) d")[:, :query_count]

    def _mix_queries_by_index(self, g: Tensor) -> Tensor:
        """Return the same as `_mix_queries`. It is slower, but can be traced with a dynamic length."""
        query_count = g.shape[1]
        size = self.window_size
        # Tracing specialises an axis of size 1, so one extra window is added.
        starts = size * torch.arange(query_count // size + 2, device=g.device)
        window_indices = (starts[:, None] + torch.arange(size, device=g.device)).clamp(max=query_count)
        windows = F.pad(g, (0, 0, 0, 1)).mT[..., window_indices]  # (B, d, window, n)
        query_indices = torch.arange(query_count, device=g.device)
        return self.mixer(windows)[..., query_indices // size, query_indices % size].mT

    def _compute_assignment(self, logits: Tensor) -> Tensor:
        if not self.hard:
            return logits.softmax(1)
        if self.training:
            logits = logits + sample_gumbel_noise(logits)
        soft = logits.softmax(1)
        one_hot = torch.zeros_like(soft).scatter_(1, soft.argmax(1, keepdim=True), 1.0)
        return one_hot + soft - soft.detach()

    def forward(self, x: Tensor, mask: Tensor, g: Tensor, query_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, n, d) groups, and the (B, n, T) assignment A. The masks are (B, T) and (B, n)."""
        is_valid_query = rearrange(query_mask, "b n -> b n 1")
        x = self.value_norm(x)
        q = self.mixed_norm(self._mix_queries(self.query_norm(g) * is_valid_query))
        q = q + self.attention(q, x, mask)
        q = self.ready_norm(q + self.attended_mlp(self.attended_norm(q)))

        logits = (self.to_query(q) @ self.to_key(x).mT).float() / x.shape[-1] ** 0.5
        assignment = self._compute_assignment(logits.masked_fill(~is_valid_query, -torch.inf))
        assignment = assignment * rearrange(mask, "b t -> b 1 t")
        weights = assignment / (1 + assignment.sum(-1, keepdim=True))
        z = q + self.output(weights @ self.to_value(x))
        return z + self.output_mlp(self.output_norm(z)), assignment
