"""Checking that a decoder's decisions for a video depend on neither padding nor the batch's other videos."""

from dataclasses import replace

import torch
from torch import Tensor

from avvp_zoo.checking.host import NUM_CLASSES, WINDOW, build_host_batch
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Prediction

_LENGTHS = (1, 2, 6, 11)
_TRIAL_COUNT = 12


def _decode_first_video(model: SingleBranchParser, prediction: Prediction, prob: Tensor) -> Tensor:
    """Return the first video's (2, T, C) decisions, with the probabilities of `prediction` replaced.

    An untrained head's probabilities are all near 0.5, where most decoders give one decision everywhere.

    Args:
        prob: (2, B, 1 + T, C) Each modality's video probabilities, and then its segment probabilities.
    """
    segment_prob = prob[:, :, 1:].clone()
    decisions = model.decoder(
        replace(
            prediction,
            segment_prob=segment_prob,
            segment_logit=segment_prob.logit(1e-6),
            modality_prob=prob[:, :, 0].clone(),
            video_prob=prob[:, :, 0].amax(0),
        )
    )
    assert isinstance(decisions, Tensor), (
        f"it returns {type(decisions).__name__}, expected a tensor; to return Intervals, inherit from "
        "IntervalDecoder"
    )
    assert decisions.shape == segment_prob.shape, (
        f"it returns the shape {tuple(decisions.shape)}, expected {tuple(segment_prob.shape)}"
    )
    assert decisions.dtype == torch.bool, f"it returns {decisions.dtype}, expected torch.bool"
    return decisions[:, 0]


def check_decoder(model: SingleBranchParser) -> None:
    """Raise an AssertionError unless each video gets the decisions that it gets alone and without padding."""
    for length in _LENGTHS:
        padded_length = WINDOW if model.decodes_padded_batches else length
        single = model(build_host_batch(model.spec, [length], length))
        batched = model(build_host_batch(model.spec, [length] * 3, padded_length))
        for trial in range(_TRIAL_COUNT):
            prob = torch.rand(2, 1, 1 + length, NUM_CLASSES)
            expected = _decode_first_video(model, single, prob)
            assert torch.equal(expected, _decode_first_video(model, single, prob)), (
                "two evaluations of one batch differ; a decoder must not use randomness"
            )
            # The padding and the other videos are all 0 in some trials, and all 1 in others.
            batch_prob = torch.full((2, 3, 1 + padded_length, NUM_CLASSES), float(trial % 2))
            batch_prob[:, :1, : 1 + length] = prob
            hint = ", and remove per_segment = True if it reads other segments" * (padded_length > length)
            assert torch.equal(expected, _decode_first_video(model, batched, batch_prob)[:, :length]), (
                f"padding or other videos change the decisions for a video of {length} segment(s); do not "
                f"mix the videos of a batch{hint}"
            )
