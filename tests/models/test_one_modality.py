"""Models on audio-only and visual-only data."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from avvp_zoo import MODELS, check_part, list_configs, load_config
from avvp_zoo.checking.host import NUM_CLASSES, build_host_batch, build_host_spec
from avvp_zoo.checking.replay import check_replay
from avvp_zoo.errors import AVVPError
from avvp_zoo.models import Temporal
from avvp_zoo.models.attention.han import HANAttention
from avvp_zoo.models.building import build_model
from avvp_zoo.models.modalities import declares_one_modality
from avvp_zoo.models.slots import get_slot_name
from avvp_zoo.sharing.onnx_export import compute_max_difference, export_program, serialize_onnx_graph
from avvp_zoo.structures import MODALITIES, Clock

LENGTHS = [7, 3, 5]
REJECTING_MODULES = {
    "evipls_custom": "ModalityPairParser",
    "ma_custom": "RefinedVideoBCE",
    "mgn_custom": "TokenTransformer",
    "nrep_custom": "ModalityPairParser",
    "uwav_teacher_unav100": "AudioVisualTimeBCE",
}
SUPPORTED_CONFIGS = [
    name
    for name in list_configs()
    if name.endswith("_custom")
    and name not in (*REJECTING_MODULES, "zero_shot_custom", "cats_audio_custom", "cats_visual_custom")
]
RAW_SHAPES = {"audio": (8, 8), "visual": (2, 8, 8, 3)}


def build_small_model(name, modalities, **overrides):
    config = {**load_config(name).model, "width": 16, **overrides}
    torch.manual_seed(0)
    spec = build_host_spec(RAW_SHAPES if "fc2" in name else {}, [config], modalities)
    return build_model(config, spec), build_host_batch(spec, LENGTHS, max(LENGTHS))


@pytest.fixture
def register_module(monkeypatch):
    return lambda cls: monkeypatch.setitem(MODELS.module_dict, cls.__name__, cls)


@pytest.mark.parametrize("modality", MODALITIES)
@pytest.mark.parametrize("name", SUPPORTED_CONFIGS)
def test_method_trains_every_parameter_and_reports_only_its_modality(name, modality):
    model, batch = build_small_model(name, [modality])
    loss = sum(model(batch, clock=Clock(4, 1), mode="loss").values())
    loss.backward()
    assert loss.isfinite()
    assert [path for path, parameter in model.named_parameters() if parameter.grad is None] == []

    index = MODALITIES.index(modality)
    for result, length in zip(model.eval()(batch, mode="predict"), LENGTHS, strict=True):
        assert result.segment_prob.shape == result.decisions.shape == (length, 2, NUM_CLASSES)
        assert (result.segment_prob[:, index] > 0).all()
        assert not result.segment_prob[:, 1 - index].any() and not result.modality_prob[1 - index].any()


@pytest.mark.parametrize("modality", MODALITIES)
@pytest.mark.parametrize(("name", "module_name"), REJECTING_MODULES.items())
def test_method_that_needs_both_modalities_names_the_module(name, module_name, modality):
    with pytest.raises(
        AVVPError, match=f"only {modality} features, but {module_name} .* both modalities: it"
    ):
        build_small_model(name, [modality])


def test_every_built_in_module_declares_its_support():
    for name, cls in MODELS.module_dict.items():
        if cls.__module__.startswith("avvp_zoo.models") and get_slot_name(cls):
            assert declares_one_modality(cls) != bool(cls.needs_both_modalities), name


@pytest.mark.parametrize("modality", MODALITIES)
def test_one_modality_equals_that_modality_of_a_model_without_cross_modal_terms(modality):
    attention = {"type": "HANAttention", "cross_attention": False}
    full_model, batch = build_small_model("han_custom", MODALITIES, attention=attention)
    model, _ = build_small_model("han_custom", [modality])
    assert not model.load_state_dict(full_model.state_dict(), strict=False).missing_keys
    index = MODALITIES.index(modality)
    expected = full_model.eval()(batch)
    actual = model.eval()(batch)
    torch.testing.assert_close(actual.segment_prob[index], expected.segment_prob[index])
    torch.testing.assert_close(actual.video_prob, expected.modality_prob[index])

    weights = {m: float(m == modality) for m in MODALITIES}
    losses = {"modality": {"type": "ModalityBCE", **weights}, "times": {"type": "EventTimeBCE", **weights}}
    batch = replace(batch, timed=torch.ones(len(LENGTHS), dtype=torch.bool))
    terms = []
    for modalities in (MODALITIES, [modality]):
        model, _ = build_small_model("han_custom", modalities, attention=attention, losses=losses)
        model.load_state_dict(full_model.state_dict(), strict=False)
        terms.append(model.eval()(batch, mode="loss"))
    torch.testing.assert_close(*terms)


def test_label_of_the_absent_modality_is_not_learned():
    model, batch = build_small_model("han_custom", ["audio"])
    all_labels = torch.ones_like(batch.labels)
    modality_labels = torch.stack([batch.labels, all_labels])
    marked = replace(batch, labels=all_labels, modality_labels=modality_labels)
    torch.testing.assert_close(model.eval()(marked, mode="loss"), model(batch, mode="loss"))


def test_threshold_of_zero_reports_nothing_in_the_absent_modality():
    decoder = {"type": "JointGateDecoder", "segment_threshold": 0, "video_threshold": 0}
    model, batch = build_small_model("han_custom", ["visual"], decoder=decoder)
    decisions = model.eval()(batch, mode="predict")[0].decisions
    assert decisions[:, 1].all() and not decisions[:, 0].any()


def test_model_takes_only_the_features_of_its_modality():
    model, batch = build_small_model("han_custom", ["visual"])
    features = batch.inputs["visual"][0]
    expected = model.eval()(batch).segment_prob[:, :1]
    torch.testing.assert_close(model(visual=features[0]).segment_prob, expected)
    for arguments in [(features,), (features, features)]:
        with pytest.raises(AVVPError, match=r"only visual features. Call it as model\(visual="):
            model(*arguments)
    with pytest.raises(AVVPError, match="reads audio features, but the batch has none"):
        build_small_model("han_custom", MODALITIES)[0](batch)


def test_ablation_of_the_absent_modality_is_rejected():
    with pytest.raises(AVVPError, match="the data has only audio features"):
        build_small_model("cats_visual_custom", ["audio"])


def test_subclass_does_not_inherit_the_declaration(register_module):
    class DerivedAttention(HANAttention):
        pass

    register_module(DerivedAttention)
    with pytest.raises(AVVPError, match=r"DerivedAttention in model\.attention does not declare"):
        build_small_model("han_custom", ["audio"], attention={"type": "DerivedAttention"})


def test_check_part_tests_the_declaration(register_module):
    class ModalitySwap(Temporal):
        supports_one_modality = True

        def forward(self, streams, classify):
            return streams.replace(torch.stack([streams.visual, streams.audio]))

    register_module(ModalitySwap)
    with pytest.raises(
        AssertionError, match="supports_one_modality = True, but fails on data with only audio"
    ):
        check_part("ModalitySwap")


def test_training_step_is_safe_in_a_cuda_graph():
    check_replay(*build_small_model("tencats_custom", ["audio"]))


def test_onnx_graph_has_one_input_and_both_modalities_in_its_outputs():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, batch = build_small_model("han_custom", ["visual"])
    graph = serialize_onnx_graph(export_program(model.eval()), model.spec)
    assert compute_max_difference(graph, model, [(1, 1), (2, 9)]) < 1e-5
    feed = {"visual": batch.inputs["visual"][0].numpy()}
    segment_prob, decisions = onnxruntime.InferenceSession(graph).run(["segment_prob", "decisions"], feed)
    assert np.all(segment_prob[1] > 0) and not segment_prob[0].any() and not decisions[0].any()
