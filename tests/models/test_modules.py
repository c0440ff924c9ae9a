from collections import deque
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from avvp_zoo import MODELS, AVVPError, check_part
from avvp_zoo.checking.host import build_host_batch, build_host_spec
from avvp_zoo.config import load_settings
from avvp_zoo.data.loader import Loader
from avvp_zoo.engine.setup import describe_data, open_data
from avvp_zoo.models import Loss, Temporal, Transform, kernels, layers
from avvp_zoo.models.building import build_model
from avvp_zoo.models.decoders import ModalityGateDecoder
from avvp_zoo.models.fusion import BiT
from avvp_zoo.models.losses.contrastive import temporal_nce
from avvp_zoo.models.multihead import MultiheadAttention
from avvp_zoo.models.slots import get_slot_name
from avvp_zoo.models.temporal import CATS, GatedFusion, MultiHopGAT, graph
from avvp_zoo.structures import Clock, Streams
from avvp_zoo.text.templates import TENCATS_TEMPLATES


def list_builtin_modules(slot=None):
    module_classes = {
        name: cls for name, cls in MODELS.module_dict.items() if cls.__module__.startswith("avvp_zoo")
    }
    return [
        name
        for name, cls in module_classes.items()
        if get_slot_name(cls) and slot in (None, get_slot_name(cls))
    ]


VARIANTS = [
    {"type": "HANAttention", "layers": 2, "heads": 4, "audio_first": True, "unimodal_share": 0.2},
    {"type": "HANAttention", "cross_attention": False},
    {"type": "CATS", "receiver": "earlier", "positive_decay": True},
    {"type": "MultiHopGAT", "bidirectional": False, "layers": 2, "dropout": 0.1},
    {"type": "BiT", "residual": False},
    {"type": "BiT", "reach": 1, "summary": False},
    {"type": "CATSVariant", "summary": False, "hops": "random", "gain": 20.0},
    {"type": "TokenTransformer", "hard": False, "layers": 1},
    {"type": "PosteriorHead", "coupling": 1.0},
    {"type": "AsymmetricLoss", "tokens": True, "peer_thresholds": (0.1, 0.1)},
]


@pytest.mark.parametrize("config", [*list_builtin_modules(), *VARIANTS], ids=str)
def test_builtin_module_passes_check_part(config):
    shapes = None
    if config in list_builtin_modules("text_source"):
        config = {"type": config, "templates": TENCATS_TEMPLATES}
    if config == "ConvEncoder":
        config = {
            "type": config,
            "audio": {"type": "AEnc", "channels": (4, 8)},
            "visual": {"type": "VEnc", "channels": (4, 8)},
        }
        shapes = {"audio": (8, 8), "visual": (4, 8, 8, 3)}
    if config == "CrossModalPyramid":
        config = {"type": config, "scales": 2}
    if config == "ConvTransformerEncoder":  # Some of the host's videos are longer than `positions`.
        config = {"type": config, "layers": 1, "positions": 8}
    if config == "TokenMapEncoder":
        shapes = {"audio": (16, 12)}
    check_part(config, shapes=shapes)


@MODELS.register_module(force=True)
class InvalidTemporal(Temporal):
    def __init__(self, defect):
        super().__init__()
        self.defect, self.gain = defect, nn.Parameter(torch.ones(()))

    def forward(self, streams, classify):
        x = streams.values if self.defect == "no gradient reaches gain" else self.gain * streams.values
        invalid_outputs = {
            "use the mask": x + x.mean(2, keepdim=True),
            "two evaluations": F.dropout(x),
            "the shape": x[..., 1:],
        }
        return streams.replace(invalid_outputs.get(self.defect, x))


@pytest.mark.parametrize(
    "defect", ["use the mask", "two evaluations", "the shape", "no gradient reaches gain"]
)
def test_check_part_rejects_invalid_module(defect):
    with pytest.raises(AssertionError, match=defect):
        check_part({"type": "InvalidTemporal", "defect": defect})


@MODELS.register_module(force=True)
class SmoothingDecoder(ModalityGateDecoder):
    """Its base class sets `per_segment`, which it must not inherit."""

    def __init__(self, num_classes, mixes_videos=False):
        super().__init__(num_classes)
        self.mixes_videos = mixes_videos

    def forward(self, prediction):
        prob = F.avg_pool2d(
            prediction.segment_prob, (3, 1), stride=1, padding=(1, 0), count_include_pad=False
        )
        return prob > (prob.mean((1, 2), keepdim=True) if self.mixes_videos else prob.mean(2, keepdim=True))


@pytest.mark.parametrize("config", ["han_custom", "nrep_custom", "tencats_llp_oracle"])
def test_decoder_output_is_independent_of_padding(config):
    model_config = load_settings(config, {"model.width": 16}).model | {
        "decoder": {"type": "SmoothingDecoder"}
    }
    torch.manual_seed(0)
    model = build_model(model_config, build_host_spec({})).eval()
    lengths = [9, 4, 12, 4, 7]
    results = model(build_host_batch(model.spec, lengths, 16), mode="predict")
    assert [result.name for result in results] == list(map(str, lengths))
    for length, result in zip(lengths, results):
        expected = model.decoder(model(build_host_batch(model.spec, [length], length)))
        assert expected.any()
        assert np.array_equal(result.decisions, expected[:, 0].transpose(0, 1))


def test_check_part_tests_decoder_independence(monkeypatch):
    check_part("SmoothingDecoder")
    with pytest.raises(AssertionError, match="do not mix the videos"):
        check_part({"type": "SmoothingDecoder", "mixes_videos": True})
    monkeypatch.setattr(SmoothingDecoder, "per_segment", True)
    with pytest.raises(AssertionError, match="remove per_segment = True"):
        check_part("SmoothingDecoder")


@MODELS.register_module(force=True)
class PositionGain(nn.Module):
    """A transform or a temporal module with one weight for each of `spec.window` segments."""

    def __init__(self, spec):
        super().__init__()
        self.register_buffer("gain", torch.linspace(1, 2, spec.window)[:, None])

    def forward(self, inputs, classify=None):
        gain = self.gain[: inputs.mask.shape[1]]
        if isinstance(inputs, Streams):
            return inputs.replace(inputs.values * gain)
        return replace(inputs, inputs={m: [x * gain for x in xs] for m, xs in inputs.inputs.items()})


def test_check_part_limits_only_training_to_spec_window():
    check_part("PositionGain", slot="transforms")
    with pytest.raises(AssertionError, match="a validation or test video may be longer"):
        check_part("PositionGain", slot="temporal")


@MODELS.register_module(force=True)
class ResizeBatch(Transform):
    replayable = True

    def __init__(self, factor, resizes_labels=True):
        super().__init__()
        self.factor, self.resizes_labels = factor, resizes_labels

    def forward(self, batch):
        def resize(tensor):
            return torch.cat([tensor, tensor])[: int(self.factor * len(tensor))]

        inputs = {modality: list(map(resize, streams)) for modality, streams in batch.inputs.items()}
        labels = resize(batch.labels) if self.resizes_labels else batch.labels
        return replace(batch, inputs=inputs, mask=resize(batch.mask), labels=labels)


@pytest.mark.parametrize("factor", [2, 0.5])
def test_check_part_accepts_transform_that_changes_batch_size(factor, monkeypatch):
    check_part({"type": "ResizeBatch", "factor": factor})
    with pytest.raises(AssertionError, match=r"shape \(4, 5\), expected"):
        check_part({"type": "ResizeBatch", "factor": factor, "resizes_labels": False})
    monkeypatch.setattr(ResizeBatch, "pseudo_labels", "training")
    with pytest.raises(AssertionError, match=r"shape \(4, 14, 5\), expected"):
        check_part({"type": "ResizeBatch", "factor": factor})


@MODELS.register_module(force=True)
class GraphUnsafeLoss(Loss):
    """Each `defect` is Python-side behaviour that a captured CUDA graph would not repeat."""

    replayable = True

    def __init__(self, defect, keyed=False):
        super().__init__()
        self.defect, self.keyed, self.rng, self.previous_loss = defect, keyed, np.random.default_rng(0), 0

    def replay_key(self, clock):
        return clock.epoch if self.keyed else None

    def forward(self, step):
        loss = step.prediction.video_prob.mean()
        if not self.training:
            return loss
        if self.defect == "retained":
            loss, self.previous_loss = loss + self.previous_loss, loss.detach()
        factors = {
            "numpy": lambda: np.random.beta(2, 2),
            "generator": self.rng.random,
            "epoch": lambda: min(1, step.clock.epoch / 20),
            "item": lambda: loss.item(),
            "branch": lambda: 2 if loss > 0.5 else 1,
            "host": lambda: torch.ones(1).to(loss.device)[0],
            "literal": lambda: loss.new_tensor(step.clock.epoch),
        }
        return loss * factors.get(self.defect, lambda: 1)()


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("numpy", "draws a random number on the host"),
        ("generator", "although replay_key is the same for both"),
        ("epoch", "0.05.*epoch=1.*0.1.*epoch=2"),
        ("item", r"makes the host \(the CPU\) read a value"),
        ("branch", r"makes the host \(the CPU\) read a value"),
        ("host", "on the host"),
        ("literal", "built from Python scalars"),
        ("retained", "retained from another step"),
    ],
)
def test_check_part_rejects_false_replayable_declaration(defect, message, monkeypatch):
    with pytest.raises(AssertionError, match=f"cannot run in a CUDA graph.*{message}"):
        check_part({"type": "GraphUnsafeLoss", "defect": defect})
    monkeypatch.setattr(GraphUnsafeLoss, "replayable", False)
    with (
        pytest.raises(AssertionError, match="resum") if defect in ("generator", "retained") else nullcontext()
    ):
        check_part({"type": "GraphUnsafeLoss", "defect": defect})


@MODELS.register_module(force=True)
class StatefulLoss(Loss):
    """A loss that keeps state across steps, of the kind that `state_kind` names."""

    shared_count = 0

    def __init__(self, state_kind):
        super().__init__()
        self.state_kind, self.count, self.queue, self.average, self.cache = (
            state_kind,
            0,
            deque(maxlen=8),
            None,
            {},
        )
        self.register_buffer("centre", torch.zeros(()), persistent=state_kind != "unsaved buffer")
        self.register_buffer("bank", torch.zeros(0))

    def forward(self, step):
        loss = step.prediction.video_prob.mean()
        if not self.training:
            return loss
        match self.state_kind:
            case "buffer" | "unsaved buffer":
                self.centre.lerp_(loss.detach(), 0.1)
            case "counter":  # It changes no loss until long after any check.
                self.count += 1
            case "queue":
                self.queue.append(loss.detach())
            case "copy of the head":
                self.average = self.average or [deepcopy(step.head.__self__.head)]
            case "growing buffer":
                self.bank = torch.cat([self.bank, loss.detach()[None]])
            case "class attribute":
                StatefulLoss.shared_count += 1
            case "cache":
                self.cache |= {"last": loss.detach(), len(step.labels): torch.eye(len(step.labels))}
        return loss * (1 + self.centre.clone() + self.shared_count + (self.count > 1000))


@pytest.mark.parametrize(
    ("state_kind", "message"),
    [
        ("buffer", None),
        ("cache", None),
        ("unsaved buffer", "would lose self.centre; .* register_buffer"),
        ("counter", "would lose self.count"),
        ("queue", "would lose self.queue"),
        ("copy of the head", "would lose self.average.0.classifier.weight"),
        ("growing buffer", "does not load.*bank"),
        ("class attribute", "a resumed run would differ"),
    ],
)
def test_check_part_rejects_state_outside_state_dict(state_kind, message, monkeypatch):
    monkeypatch.setattr(StatefulLoss, "shared_count", 0)
    with pytest.raises(AssertionError, match=message) if message else nullcontext():
        check_part({"type": "StatefulLoss", "state_kind": state_kind})


def test_replay_key_allows_epoch_dependent_weight():
    check_part({"type": "GraphUnsafeLoss", "defect": "epoch", "keyed": True})


@pytest.mark.parametrize("config", ["han_custom", "coleaf_custom"])
def test_slot_combinations_train_from_config(roots, config):
    base = load_settings(config, {"data_root": str(roots["Custom"]), "model.width": 16})
    data = open_data(base, ["train"])["train"]
    spec, batch = (
        describe_data(load_settings("tencats_custom"), data),
        next(iter(Loader(data, batch_size=4)))["batch"],
    )
    heads = [name for name in list_builtin_modules("head") if not MODELS.module_dict[name].needs]
    combinations = product(
        [None, *list_builtin_modules("fusion")], [None, *list_builtin_modules("temporal")], heads
    )
    # The detector's modules are slow, so each meets only the simplest module of the other slots, and itself.
    detector_modules = {"CrossModalPyramid", "ClassDependency", "ScaleAverage", "BoundaryHead"}
    for names in combinations:
        if detector_modules & set(names) and not set(names) <= {*detector_modules, None, "MMILHead"}:
            continue
        slots = {slot: name and {"type": name} for slot, name in zip(("fusion", "temporal", "head"), names)}
        text = {"type": "PredictedText", "templates": TENCATS_TEMPLATES}
        model = build_model({**base.model, **slots, "text_source": text}, spec)
        with torch.autocast("cpu", torch.bfloat16):
            terms = model(batch, clock=Clock(4, 1), mode="loss")
        assert {term.dtype for term in terms.values()} == {torch.float32}, names
        sum(terms.values()).backward()
        assert all(p.grad.isfinite().all() for p in model.branch.encoder.parameters()), names
        assert len(model.eval()(batch, mode="predict")) == 4


def make_streams(lengths, width=16):
    torch.manual_seed(0)
    return Streams(
        torch.randn(2, len(lengths), max(lengths), width),
        torch.arange(max(lengths)) < torch.tensor(lengths)[:, None],
    )


def classify(streams):
    return streams.values[..., :5].detach().sigmoid()


@pytest.mark.parametrize(
    "build_block",
    [
        lambda: CATS(16, 5),
        lambda: CATS(16, 5, receiver="earlier"),
        lambda: MultiHopGAT(16, bidirectional=False),
        lambda: MultiHopGAT(16),
    ],
)
def test_dense_graph_layers_equal_torch_geometric(build_block, monkeypatch):
    streams, block, results = make_streams([12, 5, 1]), build_block().eval(), []
    for max_length in (128, 0):
        monkeypatch.setattr(graph, "MAX_DENSE_GRAPH_LENGTH", max_length)
        out = block(streams, classify).values[:, streams.mask]
        results.append([out, *torch.autograd.grad(out.square().sum(), list(block.parameters()))])
    assert type(block.convs[0]).__module__.startswith("torch_geometric")
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_cats_builds_expected_edges():
    cats = CATS(16, 2, max_hop=3, top_k=1).eval()
    cats.hop_preference.data, cats.decay.data = torch.tensor([[0.0, 2, 0], [2, 0, 0]]), torch.tensor([0.5, 0])
    prob = torch.tensor([[[1.0, 0], [0, 1], [1, 0]]])
    edges, weights = cats.build_graph(
        *cats.compute_preference_and_decay(prob), torch.ones(1, 3, dtype=torch.bool)
    ).edges
    hop_prob = torch.tensor([2.0, 0, 0]).softmax(0)[0].item()
    expected = {(0, 0): 1, (0, 2): hop_prob / torch.e, (1, 1): 1, (1, 2): hop_prob, (2, 2): 1}
    assert dict(zip(map(tuple, edges.T.tolist()), weights.flatten().tolist())) == pytest.approx(expected)


def test_cats_hop_and_decay_weights_get_gradients_in_both_branches(roots):
    cfg = load_settings("tencats_custom", {"data_root": str(roots["Custom"]), "model.width": 16})
    data = open_data(cfg, ["train"])["train"]
    model = build_model(cfg.model, describe_data(cfg, data))
    sum(model(next(iter(Loader(data, batch_size=8)))["batch"], mode="loss").values()).backward()
    for cats in (model.branch.temporal, model.reference.temporal):
        assert cats.hop_preference.grad.abs().min() > 0
        assert cats.decay.grad.abs().min() > 0


def test_bit_without_residual_discards_segment_features():
    streams = make_streams([6])
    same_text = streams.replace(torch.ones_like(streams.values))
    without_residual, with_residual = (
        BiT(16, residual=residual).eval()(streams, same_text).values for residual in (False, True)
    )
    assert without_residual.std(2).max() < 1e-6
    assert with_residual.std(2).mean() > 0.5


def test_gated_fusion_leaves_excluded_modality_unchanged():
    attended = make_streams([6])
    out = GatedFusion(16, modalities=["audio"])(attended, attended.replace(attended.values + 1))
    assert torch.equal(out.visual, attended.visual)
    assert (out.audio > attended.audio).all()


@pytest.mark.parametrize(
    ("heads", "lengths", "max_length"),
    [(1, [3, 2], 1024), (1, [40, 9], 1024), (4, [40, 9], 1024), (4, [40, 9], 8), (1, [40, 9], 8)],
)
def test_multihead_attention_matches_torch(heads, lengths, max_length, monkeypatch):
    monkeypatch.setattr(layers, "MAX_UNBLOCKED_LENGTH", max_length)
    streams, attention = make_streams(lengths), MultiheadAttention(16, heads, 0.0)
    for parameter in attention.parameters():
        nn.init.normal_(parameter, std=0.3)
    x, other = (features.transpose(0, 1) for features in streams.values)
    expected, _ = nn.MultiheadAttention.forward(attention, x, other, other, key_padding_mask=~streams.mask)
    actual = attention.attend_to_other_modality(streams.values, streams.mask)[0]
    torch.testing.assert_close(actual, expected.transpose(0, 1), atol=1e-4, rtol=1e-4)


def test_blockwise_attention_matches_full_and_saves_no_square_matrix(monkeypatch):
    monkeypatch.setattr(layers, "_BLOCK_VALUES", 2000)
    saved_shapes = []

    def record_shape(tensor):
        saved_shapes.append(tensor.shape[-2:])
        return tensor

    streams, attention, results = make_streams([70, 31]), MultiheadAttention(16, 2, 1e-9), []
    for max_length in (70, 8):
        monkeypatch.setattr(layers, "MAX_UNBLOCKED_LENGTH", max_length)
        saved_shapes.clear()
        with torch.autograd.graph.saved_tensors_hooks(record_shape, lambda x: x):
            audio, visual = attention.attend_to_other_modality(streams.values, streams.mask)
            loss = temporal_nce(audio, visual, streams.mask, 0.2, 0.1)[streams.mask].sum()
        results.append([loss, *torch.autograd.grad(loss, list(attention.parameters()))])
        assert ((70, 70) in saved_shapes) == (max_length == 70)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_prefix_token_attention_matches_self_attention():
    streams, attention = make_streams([40, 9]), MultiheadAttention(16, 1, 0.0)
    tokens, mask = torch.randn(1, 3, 16, requires_grad=True), F.pad(streams.mask, (3, 0), value=True)
    joined = layers.prepend_tokens(tokens, streams.audio)
    outputs = (
        attention.attend_with_prefix_tokens(tokens, streams.audio, mask),
        attention(joined, joined, mask),
    )
    results = [
        [out, *torch.autograd.grad(out.square().sum(), [tokens, *attention.parameters()])] for out in outputs
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fast_function", "torch_function", "shapes"),
    [(kernels.linear, F.linear, [(4, 50, 200), (150, 200), (150,)]), (kernels.elu, F.elu, [(999,)])],
)
def test_cpu_kernels_match_torch(fast_function, torch_function, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    upstream = torch.randn_like(torch_function(*inputs))
    results = [
        [f(*inputs), *torch.autograd.grad(f(*inputs), inputs, upstream)]
        for f in (fast_function, torch_function)
    ]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def test_dropout_matches_rate_and_follows_seed():
    def apply_dropout(seed):
        torch.manual_seed(seed)
        return kernels.dropout(torch.ones(1001, 999), 0.1, training=True)

    assert (apply_dropout(0) == 0).float().mean().item() == pytest.approx(0.1, abs=2e-3)
    assert apply_dropout(0).mean().item() == pytest.approx(1, abs=2e-3)
    assert torch.equal(apply_dropout(0), apply_dropout(0))
    assert not torch.equal(apply_dropout(0), apply_dropout(1))


def test_build_model_rejects_module_in_wrong_slot(roots):
    cfg = load_settings("han_custom", {"data_root": str(roots["Custom"]), "model.temporal.type": "MMILHead"})
    with pytest.raises(AVVPError, match=r"belongs in model\.head"):
        build_model(cfg.model, describe_data(cfg, open_data(cfg, ["train"])["train"]))


@pytest.mark.parametrize(("attention", "head"), [("MMPyramid", "MMILHead"), ("HANAttention", "LEAPHead")])
def test_leap_modules_combine_with_han_modules(attention, head):
    check_part(head, beside={"attention": {"type": attention}})
