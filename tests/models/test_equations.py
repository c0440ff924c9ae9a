"""Each equation of TEn-CATS's modules, and of our head, against a plain loop over one video."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from avvp_zoo.models.fusion import BiT
from avvp_zoo.models.heads import PosteriorHead
from avvp_zoo.models.temporal import CATS, GatedFusion
from avvp_zoo.structures import Streams

WIDTH, CLASSES, LENGTH = 8, 3, 6
MASK = torch.arange(LENGTH + 2)[None] < LENGTH  # Two segments are padding.


@pytest.fixture(autouse=True)
def seed_and_disable_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make_random_streams():
    return Streams(torch.randn(2, 1, LENGTH + 2, WIDTH), MASK)


def randomise_weights(module):
    """Replace the initial weights, some of which are tiny or 0 and so would hide terms."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.stack(list(expected)), atol=1e-4, rtol=1e-4)


def softmax(values):
    return [math.exp(value) / sum(math.exp(other) for other in values) for value in values]


def attend(layer, x, context):
    (w_q, w_k, w_v), (b_q, b_k, b_v) = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    weights = softmax([(w_q @ x + b_q) @ (w_k @ key_input + b_k) / WIDTH**0.5 for key_input in context])
    return layer.out_proj(
        sum(weight * (w_v @ key_input + b_v) for weight, key_input in zip(weights, context))
    )


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("modality", [0, 1])
def test_bit_matches_equations(residual, modality):
    bit, features, text = (
        randomise_weights(BiT(WIDTH, residual=residual)),
        make_random_streams(),
        make_random_streams(),
    )
    f, e = features.values[modality, 0, :LENGTH], text.values[modality, 0, :LENGTH]
    f_prime = [bit.feature_norm(f_t + attend(bit.feature_attention, f_t, e)) for f_t in f]  # Eq. 1
    e_prime = [bit.text_norm(e_t + attend(bit.text_attention, e_t, f)) for e_t in e]  # Eq. 2
    alpha = softmax([bit.pool.weight[0] @ f_t for f_t in f_prime])  # Eq. 3
    g = sum(weight * f_t for weight, f_t in zip(alpha, f_prime))  # Eq. 4
    first_layer = torch.cat([bit.from_text.weight, bit.from_summary.weight], 1)
    expected = [
        bit.output(F.relu(first_layer @ torch.cat([text_t, g]) + bit.from_text.bias)) + residual * feature_t
        for text_t, feature_t in zip(e_prime, f_prime)
    ]
    assert_close(bit(features, text).values[modality, 0, :LENGTH], expected)


def compute_reference_edges(cats, prob):
    """Return {(sender, receiver): weight}."""
    edges = {(t, t): 1.0 for t in range(LENGTH)}
    for t in range(LENGTH):
        h = (prob[t] @ cats.hop_preference).tolist()  # Eq. 5
        s = softmax([value / cats.temperature for value in h])  # Eq. 6
        decay = float(prob[t] @ cats.decay)  # Eq. 7
        decay = math.log1p(math.exp(decay)) if cats.positive_decay else decay
        for hop in sorted(range(1, len(s) + 1), key=lambda hop: -s[hop - 1])[: cats.top_k]:
            if t + hop < LENGTH:
                edge = (t, t + hop) if cats.receiver == "later" else (t + hop, t)
                edges[edge] = s[hop - 1] * math.exp(-decay * hop)  # Eq. 8
    return edges


def compute_graph_attention(conv, nodes, edges, receiver):
    heads = []
    for channels in torch.arange(WIDTH).chunk(conv.heads):
        incoming = [
            (nodes[j], weight * conv.lin_edge.weight[channels, 0])
            for (j, i), weight in edges.items()
            if i == receiver
        ]
        query = conv.lin_query(nodes[receiver])[channels]
        weights = softmax(
            [query @ (conv.lin_key(x)[channels] + edge) / len(channels) ** 0.5 for x, edge in incoming]
        )
        heads.append(
            sum(weight * (conv.lin_value(x)[channels] + edge) for weight, (x, edge) in zip(weights, incoming))
        )
    return torch.cat(heads) + conv.lin_skip(nodes[receiver])


@pytest.mark.parametrize("kwargs", [{}, {"receiver": "earlier", "positive_decay": True}])
@pytest.mark.parametrize("modality", [0, 1])
def test_cats_matches_equations(kwargs, modality):
    cats = randomise_weights(CATS(WIDTH, CLASSES, max_hop=4, top_k=2, temperature=0.5, heads=2, **kwargs))
    streams, prob = make_random_streams(), torch.rand(2, 1, LENGTH + 2, CLASSES)
    edges, h = compute_reference_edges(cats, prob[modality, 0]), list(streams.values[modality, 0, :LENGTH])
    for conv in cats.convs:
        h = [h[t] + compute_graph_attention(conv, h, edges, t) for t in range(LENGTH)]  # Eq. 9, 10
    u = sum(h) / LENGTH
    w_u = torch.cat([cats.gate_local.weight, cats.gate_global.weight], 1)
    gates = [torch.sigmoid(w_u @ torch.cat([h_t, u]) + cats.gate_local.bias) for h_t in h]
    expected = [cats.output(gate * h_t + (1 - gate) * u) for gate, h_t in zip(gates, h)]  # Eq. 11
    assert_close(cats(streams, lambda _: prob).values[modality, 0, :LENGTH], expected)


def test_cats_samples_hops_with_gumbel_noise_in_training():
    """With Gumbel noise, and no other, the largest preference wins as often as the softmax says."""
    cats = CATS(WIDTH, 1, max_hop=3, top_k=1, temperature=0.5).train()
    cats.hop_preference.copy_(torch.tensor([[1.5, 0.0, -1.5]]))
    cats.decay.zero_()
    graph = cats.build_graph(
        *cats.compute_preference_and_decay(torch.ones(40_000, 4, 1)), torch.ones(40_000, 4, dtype=torch.bool)
    )
    is_selected, hop_prob = graph.edge_mask[:, 0, 1:], graph.weight[:, 0, 1:]
    assert is_selected.float().mean(0).tolist() == pytest.approx(softmax([1.5, 0, -1.5]), abs=0.006)
    assert torch.equal(hop_prob.argmax(1), is_selected.float().argmax(1))
    # The difference of two Gumbel variables is logistic, with a deviation of π / √3.
    assert (hop_prob[:, 0] / hop_prob[:, 1]).log().std().item() == pytest.approx(
        math.pi / 3**0.5 / 0.5, rel=0.03
    )


def test_gated_fusion_matches_equations():
    fusion, han, cats = randomise_weights(GatedFusion(WIDTH)), make_random_streams(), make_random_streams()
    expected = []
    for f_han, f_cats in zip(han.values.flatten(0, 2), cats.values.flatten(0, 2)):
        gate = torch.sigmoid(fusion.gate.weight @ torch.cat([f_han, f_cats]) + fusion.gate.bias)  # Eq. 12
        expected.append(gate * f_han + (1 - gate) * f_cats)  # Eq. 13
    assert_close(fusion(han, cats).values.flatten(0, 2), expected)


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.mark.parametrize("label", range(CLASSES))
def test_posterior_head_matches_equations(label):
    head, streams = (
        randomise_weights(PosteriorHead(WIDTH, CLASSES, continuity=0.7, coupling=0.4)),
        make_random_streams(),
    )
    head.background.mul_(0.1)
    positions = [(m, t) for m in range(2) for t in range(LENGTH)]
    z = {(m, t): float(head.classifiers[m](F.elu(streams.values[m, 0, t]))[label]) - 4 for m, t in positions}
    b = [sigmoid(20 * head.background[m, 0, 0, label] - math.log(CLASSES)) for m in range(2)]
    logit = unary_logit = {(m, t): z[m, t] - math.log(b[m]) for m, t in positions}
    for _ in range(3):
        messages = {position: 2 * sigmoid(value) - 1 for position, value in logit.items()}
        neighbours = {(m, t): messages.get((m, t - 1), 0) + messages.get((m, t + 1), 0) for m, t in positions}
        logit = {
            (m, t): unary_logit[m, t] + 0.7 * neighbours[m, t] + 0.4 * messages[1 - m, t]
            for m, t in positions
        }
    modality_logits = [[z[m, t] for t in range(LENGTH)] for m in range(2)]
    pooled = [
        sum(weight * value for weight, value in zip(softmax(logits), logits)) for logits in modality_logits
    ]

    actual = head(streams)
    label_prob = [sigmoid(z[m, t]) + (1 - sigmoid(z[m, t])) * b[m] for m, t in positions]
    for values, expected in [
        (actual.segment_prob[:, 0, :LENGTH, label], [sigmoid(logit[position]) for position in positions]),
        (actual.extras["label_prob"][:, 0, :LENGTH, label], label_prob),
        (actual.modality_prob[:, 0, label], [sigmoid(value) for value in pooled]),
        (actual.video_prob[0, label], [sigmoid(math.log(sum(map(math.exp, pooled))))]),
    ]:
        assert values.flatten().tolist() == pytest.approx(expected, rel=1e-4)
