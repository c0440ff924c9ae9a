"""Pyramids, proposals and interval decoders: the built-in ones, and `check_part` on user-defined ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from avvp_zoo import MODELS, AVVPError, check_part, load_config
from avvp_zoo.checking.host import NUM_CLASSES, build_host_batch, build_host_spec
from avvp_zoo.models import Head, IntervalDecoder, Temporal
from avvp_zoo.models.building import build_model
from avvp_zoo.models.decoders import SoftNMSDecoder
from avvp_zoo.models.decoders.soft_nms import apply_soft_nms
from avvp_zoo.models.heads import pool_proposals
from avvp_zoo.models.transforms import EventCrop
from avvp_zoo.structures import Clock, EventTimes, Intervals, Proposals, Streams


@MODELS.register_module(force=True)
class StridedPyramid(Temporal):
    provides = ("scales",)

    def __init__(self, defect=None):
        super().__init__()
        self.defect, self.gain = defect, nn.Parameter(torch.ones(()))

    def forward(self, streams, classify):
        x = streams.values
        coarse = {"use the mask": x.roll(-1, 2)[:, :, ::2], "the shape": x[:, :, ::3]}.get(
            self.defect, x[:, :, ::2]
        )
        return streams.replace_scales([x, self.gain * coarse])


@MODELS.register_module(force=True)
class LinearBoundaryHead(Head):
    provides = ("proposals",)

    def __init__(self, width, num_classes, defect=None):
        super().__init__()
        self.defect, self.linear = defect, nn.Linear(width, 3 * num_classes)

    def forward(self, streams, encoded=None):
        proposals = []
        for level, scale in enumerate(streams.scales):
            output = self.linear(scale.values).float().unflatten(-1, (-1, 3))
            distances = output[..., 1:] if self.defect == "negative distances" else output[..., 1:].exp()
            if self.defect == "use the mask":
                distances = distances.mean(2, keepdim=True).expand_as(distances)
            proposals.append(Proposals(output[..., 0], distances, scale.mask, 2**level))
        return pool_proposals(proposals, streams)


@MODELS.register_module(force=True)
class PeakDecoder(IntervalDecoder):
    """One interval around each class's most probable segment. It needs no proposals."""

    supports_one_modality = True

    def __init__(self, defect=None):
        super().__init__()
        self.defect = defect

    def forward(self, prediction):
        scores, peaks = prediction.segment_prob.max(2)
        spans = torch.stack([peaks + 0.25, peaks + 0.75], -1)
        labels = torch.arange(scores.shape[-1]).expand_as(peaks)
        invalid_outputs = {
            "expected Intervals": scores > 0.5,
            "does not end after it starts": Intervals(spans.flip(-1), labels, scores),
            "not class indices": Intervals(spans, labels + 1, scores),
            "do not mix the videos": Intervals(spans, labels, scores.mean(1, keepdim=True).expand_as(scores)),
        }
        return invalid_outputs.get(self.defect, Intervals(spans, labels, scores))


@pytest.mark.parametrize(
    ("module", "defects"),
    [
        ("StridedPyramid", ["use the mask", "the shape"]),
        ("LinearBoundaryHead", ["negative distances", "use the mask"]),
        (
            "PeakDecoder",
            [
                "expected Intervals",
                "does not end after it starts",
                "not class indices",
                "do not mix the videos",
            ],
        ),
    ],
)
def test_check_part_tests_user_defined_module(module, defects):
    check_part(module)
    for defect in defects:
        with pytest.raises(AssertionError, match=defect):
            check_part({"type": module, "defect": defect})


@pytest.mark.parametrize(
    ("cls", "attribute", "value", "message"),
    [
        (StridedPyramid, "provides", (), "add 'scales' to its `provides`"),
        (LinearBoundaryHead, "provides", (), "add 'proposals' to its `provides`"),
        (PeakDecoder, "accepts_padding", True, "remove accepts_padding = True"),
    ],
)
def test_check_part_rejects_wrong_declaration(cls, attribute, value, message, monkeypatch):
    monkeypatch.setattr(cls, attribute, value)
    with pytest.raises(AssertionError, match=message):
        check_part(cls.__name__)


def build_detector(**overrides):
    small = {"width": 8, "encoder": {"type": "LinearEncoder"}, "temporal": {"type": "StridedPyramid"}}
    return build_model({**load_config("unav_custom").model, **small, **overrides}, build_host_spec({}))


def test_invalid_combinations_name_the_fix():
    with pytest.raises(AVVPError, match=r"'proposals'.*Put BoundaryHead"):
        build_detector(head={"type": "MMILHead"})
    model = build_detector(head={"type": "BoundaryHead", "scales": 1})
    with pytest.raises(AVVPError, match=r"Set model\.head\.scales=2"):
        model(build_host_batch(model.spec, [4], 4))


def test_gate_and_modality_pair_keep_scales_and_proposals():
    model = build_detector(type="ModalityPairParser", gate={"type": "GatedFusion"})
    batch = build_host_batch(model.spec, [6], 6)
    assert [scale.logit.shape for scale in model(batch).proposals] == [(2, 1, n, NUM_CLASSES) for n in (6, 3)]


def test_losses_skip_labelled_videos_without_event_times():
    model = build_detector(transforms=None).eval()
    batch = replace(build_host_batch(model.spec, [6, 7], 7), labels=torch.ones(2, NUM_CLASSES))
    timed_only = replace(build_host_batch(model.spec, [6], 6), labels=torch.ones(1, NUM_CLASSES))
    assert batch.timed.tolist() == [True, False]
    torch.testing.assert_close(model.loss(batch, Clock()), model.loss(timed_only, Clock()))
    with_background = replace(batch, labels=batch.labels * batch.timed[:, None])
    assert model.loss(with_background, Clock())["loss_classes"] > model.loss(batch, Clock())["loss_classes"]


def test_segment_probability_comes_from_covering_proposals():
    mask = torch.ones(1, 8, dtype=torch.bool)
    fine = Proposals(torch.full((1, 1, 8, 1), -99.0), torch.zeros(1, 1, 8, 1, 2), mask)
    logit = torch.tensor([-99.0, 0.0]).view(1, 1, 2, 1)
    coarse = Proposals(logit, torch.tensor([2.2, 1.5]).expand(1, 1, 2, 1, 2), mask[:, ::4], 4)  # 2.3 to 6
    prob = pool_proposals([fine, coarse], Streams(torch.zeros(2, 1, 8, 1), mask)).segment_prob
    torch.testing.assert_close(prob[1, 0, :, 0], torch.tensor([0, 0, 0.5, 0.5, 0.5, 0.5, 0, 0]))


def test_soft_nms_decays_within_class_and_pads_with_zeros():
    spans = torch.tensor([[0.0, 4], [2, 4], [0, 4]]).expand(1, 2, 3, 2)
    scores = torch.tensor([[[0.9, 0.8, 0.002], [0.5, 0, 0]]])
    _, labels, kept_scores = apply_soft_nms(spans, scores, 5, 0.4, 0.001)
    assert labels[0, :3].tolist() == [0, 1, 0]
    np.testing.assert_allclose(kept_scores[0], [0.9, 0.5, 0.8 * np.exp(-0.25 / 0.4), 0, 0], rtol=1e-5)


def test_interval_limits_grow_with_each_videos_length():
    mask = torch.arange(12) < torch.tensor([[4], [12]])
    proposals = Proposals(torch.randn(1, 2, 12, 3), torch.full((1, 2, 12, 3, 2), 0.5), mask)
    prediction = pool_proposals([proposals], Streams(torch.zeros(1, 2, 12, 1), mask))
    for limit in ("top_k", "max_intervals"):
        intervals = SoftNMSDecoder(limit_segments=4, **{limit: 2})(prediction)
        assert (intervals.scores[0] > 0).sum(1).tolist() == [2, 6]


def test_crop_keeps_an_event_and_drops_the_other_labels():
    torch.manual_seed(0)
    spec, video_count = build_host_spec({}), 40
    spans = torch.tensor([[1.0, 3], [50, 52]]).expand(3, video_count, 2, 2)
    batch = replace(
        build_host_batch(spec, [60] * video_count, 60),
        inputs={"audio": [torch.arange(60.0).expand(video_count, 60)[..., None]]},
        labels=torch.ones(video_count, NUM_CLASSES),
        events=EventTimes(spans, torch.tensor([0, 1]).expand(3, video_count, 2)),
    )
    cropped = EventCrop(max_segments=10)(batch)
    is_kept = cropped.events.labels[0] >= 0
    assert cropped.mask.shape == (video_count, 10) and cropped.mask.all()
    assert (is_kept.sum(1) == 1).all() and is_kept.any(0).all()
    assert torch.equal(cropped.labels[:, :2].bool(), is_kept)
    starts = cropped.inputs["audio"][0][:, 0]
    torch.testing.assert_close(cropped.events.spans[0][is_kept], (spans[0][is_kept] - starts).clamp(0, 10))
    assert set(EventCrop()(batch).mask.sum(1).tolist()) == set(range(54, 61))
