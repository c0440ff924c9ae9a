"""The category-aware multi-scale temporal graph, from TEn-CATS (arXiv 2509.04086)."""

from collections.abc import Callable

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import (
    blend_by_gate,
    check_heads,
    disable_autocast,
    mean_over_time,
    sample_gumbel_noise,
)
from avvp_zoo.models.slots import Temporal
from avvp_zoo.models.temporal.graph import HopGraph, apply_transformer_conv, compute_edge_mask
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Streams
from avvp_zoo.utils.workarounds import import_geometric_nn

# A negative decay grows with the hop; this keeps the edge weight finite.
_MAX_EXPONENT = 10


@MODELS.register_module()
class CATS(Temporal):
    """TEn-CATS's category-aware temporal graph, which links a segment to later ones that its classes prefer.

    With segment probabilities P, and weights shared by the modalities:

        hₜ = Pₜ W_K;  sₜ = softmax((hₜ + Gumbel noise) / τ), keeping the k largest      Eq. 5, 6
        λₜ = Pₜ w_λ;  edge (t, t + l) weighs sₜ,ₗ · exp(−λₜ l), and a self-loop 1       Eq. 7, 8
        H ← H + TransformerConv(H), for each layer                                     Eq. 9, 10
        u = meanₜ H;  γ = σ(W [H ‖ u]);  out = W′(γ H + (1 − γ) u)                      Eq. 11

    There is no noise in evaluation. The extras are `hop_preference` (h / τ) and `hop_decay` (λ). The input
    and the output are both (2, B, T, d).

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        max_hop: The maximum hop in segments, K.
        top_k: The number of hops that each segment keeps, k.
        temperature: The temperature of the softmax over hops, τ.
        heads: The number of attention heads in each graph layer.
        layers: The number of graph layers.
        positive_decay: Whether to pass the decay λ through a softplus. The paper leaves its sign free.
        receiver: The end of an edge that is updated, `later` or `earlier`.
    """

    replayable = True
    supports_one_modality = True
    provides = ("hop_preference", "hop_decay")
    # W_K starts small, because a short schedule moves it little: the hops should be learned, not drawn.
    initial_preference = 1e-3
    initial_decay = 0.1

    def __init__(
        self,
        width: int,
        num_classes: int,
        max_hop: int = 9,
        top_k: int = 3,
        temperature: float = 1.0,
        heads: int = 4,
        layers: int = 2,
        positive_decay: bool = False,
        receiver: str = "later",
    ) -> None:
        super().__init__()
        check_heads(width, heads)
        if not 1 <= top_k <= max_hop or receiver not in ("later", "earlier"):
            raise ValueError(
                "top_k must lie between 1 and max_hop, and receiver must be 'later' or 'earlier', got "
                f"top_k={top_k!r}, max_hop={max_hop!r} and receiver={receiver!r}"
            )
        self.max_hop = max_hop
        self.top_k = top_k
        self.temperature = temperature
        self.positive_decay = positive_decay
        self.receiver = receiver
        self.hop_preference = nn.Parameter(self.initial_preference * torch.randn(num_classes, max_hop))
        self.decay = nn.Parameter(torch.full((num_classes,), self.initial_decay))
        conv = import_geometric_nn().TransformerConv
        self.convs = nn.ModuleList(conv(width, width // heads, heads, edge_dim=1) for _ in range(layers))
        self.create_gate(width)
        self.output = Linear(width, width)

    def create_gate(self, width: int) -> None:
        """Create W of Eq. 11 in two halves, so that u is projected once for each video."""
        self.gate_local = Linear(width, width)
        self.gate_global = Linear(width, width, bias=False)

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        modality_count = len(streams.values)
        h = rearrange(streams.values, "m b t d -> (m b) t d")
        mask = repeat(streams.mask, "b t -> (m b) t", m=modality_count)
        prob = rearrange(classify(streams), "m b t c -> (m b) t c")

        preference, decay = self.compute_preference_and_decay(prob)  # Eq. 5, 7
        graph = self.build_graph(preference, decay, mask)  # Eq. 6, 8
        for conv in self.convs:
            h = h + apply_transformer_conv(conv, h, graph)  # Eq. 9, 10
        h = self.output(self.blend_in_summary(h, mask))  # Eq. 11

        return streams.replace(
            h.unflatten(0, (modality_count, -1)),
            hop_preference=(preference / self.temperature).unflatten(0, (modality_count, -1)),
            hop_decay=decay.unflatten(0, (modality_count, -1)),
        )

    def compute_preference_and_decay(self, prob: Tensor) -> tuple[Tensor, Tensor]:
        """Return h (..., K) and λ (..., 1) for the probabilities (..., C)."""
        hop_weights, decay_weights = self.get_class_weights()
        with disable_autocast(prob):
            preference = prob @ hop_weights  # Eq. 5
            decay = prob @ rearrange(decay_weights, "c -> c 1")  # Eq. 7
        return preference, F.softplus(decay) if self.positive_decay else decay

    def build_graph(self, preference: Tensor, decay: Tensor, mask: Tensor) -> HopGraph:
        """Return the graph of N videos, from h (N, T, K), λ (N, T, 1) and the mask (N, T)."""
        if self.training:
            preference = preference + self.sample_noise(preference)
        hop_prob = (preference / self.temperature).softmax(-1)  # Eq. 6
        is_selected = torch.zeros_like(hop_prob, dtype=torch.bool).scatter_(
            -1, self.choose_hops(preference), True
        )

        hops = torch.arange(self.max_hop + 1, device=mask.device)  # Hop 0 is the self-loop.
        weight = hop_prob * (-decay * hops[1:]).clamp(max=_MAX_EXPONENT).exp()  # Eq. 8
        edge_mask = F.pad(is_selected, (1, 0), value=True) & compute_edge_mask(mask, hops)
        return HopGraph(
            hops, edge_mask, F.pad(weight, (1, 0), value=1.0), sends_along_hop=self.receiver == "later"
        )

    def blend_in_summary(self, h: Tensor, mask: Tensor) -> Tensor:
        u = rearrange(mean_over_time(h, mask), "n d -> n 1 d")
        gamma = (self.gate_local(h) + self.gate_global(u)).sigmoid()
        return blend_by_gate(gamma, h, u)

    def get_class_weights(self) -> tuple[Tensor, Tensor]:
        return self.hop_preference, self.decay

    def sample_noise(self, reference: Tensor) -> Tensor:
        return sample_gumbel_noise(reference)

    def choose_hops(self, preference: Tensor) -> Tensor:
        return preference.topk(self.top_k).indices

    def compute_class_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the (C, K) hop probabilities s and the (C,) decay λ of a one-hot segment of each class."""
        preference, decay = self.compute_preference_and_decay(
            torch.eye(len(self.decay), device=self.decay.device)
        )
        return (preference / self.temperature).softmax(-1), decay[:, 0]
