"""Checking the outputs of pyramids, of heads that regress boundaries, and of interval decoders."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from avvp_zoo.checking.host import NUM_CLASSES, WINDOW, build_host_batch
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import MODALITIES, Intervals, Prediction, Proposals, Streams

type ExpectedShapes = list[tuple[Tensor, tuple[int, ...]]]

_LENGTHS = (1, 6, 11)


def get_scale_shapes(streams: Streams, finest_shape: tuple[int, ...]) -> ExpectedShapes:
    """Return (tensor, expected shape) pairs for each scale, given the finest one's (M, B, T, d)."""
    modality_count, video_count, length, width = finest_shape
    shapes: ExpectedShapes = []
    for level, scale in enumerate(streams.scales):
        step_count = len(range(0, length, 2**level))
        shapes.append((scale.values, (modality_count, video_count, step_count, width)))
        shapes.append((scale.mask, (video_count, step_count)))
    return shapes


def get_proposal_shapes(proposals: Sequence[Proposals], segment_shape: tuple[int, ...]) -> ExpectedShapes:
    """Return (tensor, expected shape) pairs for each scale, given the (M, B, T, C) of `segment_prob`."""
    modality_count, video_count, length, class_count = segment_shape
    shapes: ExpectedShapes = []
    for scale in proposals:
        assert scale.logit.dtype == scale.distances.dtype == torch.float32, "its proposals are not in fp32"
        assert not (scale.distances < 0).any(), "its proposals have negative distances"
        track_count = 1 if len(proposals[0].logit) == 1 else modality_count
        shape = (track_count, video_count, len(range(0, length, scale.stride)), class_count)
        shapes += [(scale.logit, shape), (scale.distances, (*shape, 2)), (scale.mask, shape[1:3])]
    return shapes


def get_proposal_outputs(proposals: Sequence[Proposals]) -> list[Tensor]:
    """Return the logits and the distances of the batch's first video, without its padding."""
    return [x[:, 0, scale.mask[0]] for scale in proposals for x in (scale.logit, scale.distances)]


def _randomise_prediction(prediction: Prediction, length: int) -> Prediction:
    """Return `prediction` with random values. The first video's real ones depend on `length` alone.

    An untrained head's outputs are nearly constant, so most decoders would find no interval in them.
    """

    def sample_like(reference: Tensor, real_count: int) -> Tensor:
        values = torch.rand_like(reference)
        real_values = values[:, 0, :real_count]
        real_values.copy_(torch.rand(real_values.shape, generator=torch.Generator().manual_seed(real_count)))
        return values

    proposals = []
    for scale in prediction.proposals:
        point_count = len(range(0, length, scale.stride))
        logit = sample_like(scale.logit, point_count).logit(1e-6)
        distances = 3 * scale.stride * sample_like(scale.distances, point_count)
        proposals.append(replace(scale, logit=logit, distances=distances))
    prob = sample_like(prediction.segment_prob, length)
    modality_prob = prob[:, :, :length].amax(2)
    return replace(
        prediction,
        segment_prob=prob,
        segment_logit=prob.logit(1e-6),
        modality_prob=modality_prob,
        video_prob=modality_prob.amax(0),
        proposals=tuple(proposals),
    )


def _decode_first_video(
    model: SingleBranchParser, prediction: Prediction, length: int
) -> list[tuple[float, ...]]:
    """Return the first video's intervals as sorted (track, class, onset, offset, score) rows."""
    intervals = model.decoder(_randomise_prediction(prediction, length))
    assert isinstance(intervals, Intervals), f"it returns {type(intervals).__name__}, expected Intervals"
    spans, labels, scores = intervals
    video_count = len(prediction.video_prob)
    is_valid = scores.ndim == 3 and len(scores) in (1, len(MODALITIES)) and scores.shape[1] == video_count
    assert is_valid and labels.shape == scores.shape and spans.shape == (*scores.shape, 2), (
        f"it returns the shapes {[tuple(x.shape) for x in intervals]}, expected (K, B, N, 2), (K, B, N) and "
        f"(K, B, N), with K = 1 or 2 and B = {video_count}"
    )
    assert labels.dtype == torch.int64, f"it returns labels of {labels.dtype}, expected torch.int64"
    assert ((scores >= 0) & (scores <= 1)).all(), "it returns scores outside 0 to 1"
    tracks, entries = scores[:, 0].nonzero().T
    spans, labels, scores = (x[tracks, 0, entries] for x in intervals)
    assert ((labels >= 0) & (labels < NUM_CLASSES)).all(), "it returns labels that are not class indices"
    assert spans.isfinite().all() and (spans[:, 1] > spans[:, 0]).all(), (
        "it returns an interval that does not end after it starts; give an unused entry the score 0"
    )
    return sorted(map(tuple, torch.column_stack([tracks, labels, spans, scores]).tolist()))


def check_interval_decoder(model: SingleBranchParser) -> None:
    """Raise an AssertionError unless each video gets the valid intervals that it gets alone and unpadded."""
    for length in _LENGTHS:
        other_length = WINDOW if model.decodes_padded_batches else length
        single = model(build_host_batch(model.spec, [length], length))
        batched = model(build_host_batch(model.spec, [length, other_length], other_length))
        expected = _decode_first_video(model, single, length)
        assert expected == _decode_first_video(model, single, length), (
            "two evaluations of one batch differ; a decoder must not use randomness"
        )
        actual = _decode_first_video(model, batched, length)
        hint = ", and remove accepts_padding = True if it reads padding" * (other_length > length)
        assert len(actual) == len(expected) and torch.tensor(actual).allclose(
            torch.tensor(expected), atol=1e-5
        ), (
            f"padding or other videos change the intervals of a video of {length} segment(s); do not mix the "
            f"videos of a batch{hint}"
        )
