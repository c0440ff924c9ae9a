"""The options of `PosteriorHead` and the decoder that `recommended_custom` uses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from avvp_zoo import check_part, open_dataset, open_split
from avvp_zoo.checking.host import build_host_spec
from avvp_zoo.config import load_settings
from avvp_zoo.inference.splits import predict_videos
from avvp_zoo.inference.windows import override_thresholds, parse_in_windows
from avvp_zoo.models.building import build_model
from avvp_zoo.models.decoders.threshold import RelativeDecoder
from avvp_zoo.models.heads import PosteriorHead
from avvp_zoo.stages.teachers import ModelTeacher
from avvp_zoo.structures import MODALITIES, Prediction, Streams

WIDTH, CLASS_COUNT = 8, 3


def run_head(streams, **options):
    torch.manual_seed(0)
    head = PosteriorHead(WIDTH, CLASS_COUNT, **options).eval().requires_grad_(False)
    return head, head(streams)


def make_streams(length):
    values = 10 * torch.randn(2, 1, length + 2, WIDTH, generator=torch.Generator().manual_seed(1))
    return Streams(values, torch.arange(length + 2)[None] < length)


def decode(segment_prob, video_prob, **options):
    """Return one video's decisions for (2, T, C) and (C,) probabilities."""
    segment_prob = torch.as_tensor(segment_prob)[:, None]
    prediction = Prediction(segment_prob, segment_prob.amax(2), torch.tensor([video_prob]))
    return RelativeDecoder(len(video_prob), **options)(prediction)[:, 0]


@pytest.mark.parametrize("length", [1, 2, 6])
def test_smoothing_is_moving_average_with_replicated_ends(length):
    streams = make_streams(length)
    prob = run_head(streams)[1].segment_prob
    actual = run_head(streams, smoothing=0.2)[1]
    for t in range(length):
        expected = 0.6 * prob[:, :, t] + 0.2 * (
            prob[:, :, max(t - 1, 0)] + prob[:, :, min(t + 1, length - 1)]
        )
        torch.testing.assert_close(actual.segment_prob[:, :, t], expected)
    assert actual.segment_logit is None


def test_gelu_and_pooling_temperature_match_equations():
    streams = make_streams(6)
    head, actual = run_head(streams, activation="gelu", pooling_temperature=2.0, dropout=0.5)
    for index, classifier in enumerate(head.classifiers):
        z = classifier(F.gelu(streams.values[index, 0, :6])) - 4
        torch.testing.assert_close(actual.modality_prob[index, 0], ((z / 2).softmax(0) * z).sum(0).sigmoid())
    assert not torch.equal(head.train()(streams).video_prob, actual.video_prob)


def test_segment_threshold_is_relative_to_class_peak_in_both_modalities():
    audio = [[0.2, 0.9], [0.12, 0.4], [0.05, 0.0]]
    visual = [[0.05, 0.1], [0.0, 0.2], [0.0, 0.5]]
    decisions = decode([audio, visual], [0.9, 0.9], segment_threshold=0.5)
    assert decisions.int().tolist() == [[[1, 1], [1, 0], [0, 0]], [[0, 0], [0, 0], [0, 1]]]


@pytest.mark.parametrize(
    ("video_prob", "expected"),
    [([0.9, 0.5, 0.4], [1, 1, 0]), ([0.2, 0.16, 0.12], [1, 1, 0]), ([0.1, 0.01, 0.0], [0, 0, 0])],
)
def test_class_must_pass_absolute_and_relative_thresholds(video_prob, expected):
    decisions = decode(torch.ones(2, 1, 3), video_prob, video_threshold=0.15, top_class_ratio=0.5)
    assert decisions[0, 0].int().tolist() == expected


def test_recommended_settings_keep_one_segment_events_and_gaps():
    model = load_settings("recommended_custom").model
    is_event = torch.tensor([0, 1, 0, 0, 1, 1, 1, 0, 1, 1]).bool()
    head = PosteriorHead(WIDTH, 1, smoothing=model["head"]["smoothing"])
    prob = head._smooth_probabilities(is_event.float().expand(2, 1, -1)[..., None], torch.ones(1, 10).bool())
    decisions = decode(prob[:, 0], [1.0], segment_threshold=model["decoder"]["segment_threshold"])
    assert torch.equal(decisions[0, :, 0], is_event)


def build_parser(spec, decoder):
    torch.manual_seed(0)
    modules = {"encoder": {"type": "LinearEncoder"}, "head": {"type": "PosteriorHead"}, "decoder": decoder}
    config = {"type": "SingleBranchParser", "width": WIDTH, "losses": {"video": {"type": "VideoBCE"}}}
    return build_model(config | modules, spec).eval()


def test_pseudo_labels_follow_relative_thresholds(roots):
    data = open_split(open_dataset({"type": "Custom"}, roots["Custom"]))
    spec = replace(build_host_spec({}), classes=data.dataset.classes, inputs=data.get_input_specs())

    def predict(**options):
        model = build_parser(spec, {"type": "RelativeDecoder", "segment_threshold": 0.8} | options)
        return model, predict_videos(model, data).decisions

    model, decisions = predict(video_threshold=0.01, top_class_ratio=0.9)
    _, ungated_decisions = predict(video_threshold=0, top_class_ratio=0)
    assert 0 < decisions.sum() < ungated_decisions.sum() < decisions.size
    teacher = ModelTeacher(model, spec.classes, None)
    for masked, expected in [(False, decisions), (True, ungated_decisions)]:
        for modality, scores in teacher.compute_decision_scores(data, masked).items():
            thresholds, _ = teacher.get_thresholds(modality, scores, None)
            assert np.array_equal(scores > thresholds, expected[:, MODALITIES.index(modality)])


def test_missing_stream_does_not_set_the_peak(monkeypatch):
    model = build_parser(build_host_spec({}), {"type": "RelativeDecoder"})
    segment_prob = torch.tensor([0.3, 0.9]).reshape(2, 1, 1, 1).repeat(1, 1, 2, len(model.spec.classes))
    prediction = Prediction(segment_prob, segment_prob.amax(2), segment_prob.amax((0, 2)))
    monkeypatch.setattr(model, "forward", lambda batch: prediction)
    assert not parse_in_windows(model, {}, 2, MODALITIES).decisions[:, 0].any()
    assert parse_in_windows(model, {}, 2, ["audio"]).decisions[:, 0].all()


def test_window_of_long_video_needs_higher_probability(monkeypatch):
    model = build_parser(build_host_spec({}), {"type": "RelativeDecoder"})
    video_prob = torch.tensor([[0.4, 0.3, 0, 0, 0]])
    segment_prob = video_prob.repeat(2, 1, model.spec.window, 1)
    monkeypatch.setattr(
        model, "forward", lambda _: Prediction(segment_prob, segment_prob.amax(2), video_prob)
    )
    for length, expected in [(model.spec.window, [0, 1]), (3 * model.spec.window, [0])]:
        decisions = parse_in_windows(model, {}, length, MODALITIES).decisions
        assert np.flatnonzero(decisions.any((0, 1))).tolist() == expected


def test_lower_predict_threshold_reports_weaker_classes():
    options = override_thresholds(load_settings("recommended_custom").model, 0.2)["decoder"]
    del options["type"]
    assert decode(torch.ones(2, 1, 3), [0.9, 0.3, 0.1], **options)[0, 0].tolist() == [True, True, False]


def test_recommended_head_passes_check_part():
    check_part(dict(load_settings("recommended_custom").model["head"]))


@pytest.mark.parametrize("options", [{"activation": "relu"}, {"pooling_temperature": 0}, {"smoothing": 0.5}])
def test_head_rejects_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PosteriorHead(WIDTH, CLASS_COUNT, **options)


def test_decoder_rejects_invalid_ratio():
    with pytest.raises(ValueError, match="top_class_ratio"):
        RelativeDecoder(CLASS_COUNT, top_class_ratio=1.5)
