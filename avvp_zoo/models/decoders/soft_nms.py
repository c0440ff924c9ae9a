"""Decoding a head's proposals into scored intervals."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.conv_transformer import can_skip_padding
from avvp_zoo.models.kernels import is_exporting
from avvp_zoo.models.slots import IntervalDecoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import DataSpec, Intervals, Prediction, Proposals

_MIN_UNION = 1e-6


def apply_soft_nms(
    spans: Tensor, scores: Tensor, count: int, sigma: float, min_score: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best `count` intervals of Gaussian soft-NMS, which is applied to each class separately.

    Scores only decrease, so repeatedly taking the best interval of any class yields them in order. Each
    iteration then updates only one class's scores in each of the N rows.

    Args:
        spans: (N, C, P, 2) The onsets and offsets.
        scores: (N, C, P) The scores, with 0 for no candidate.

    Returns:
        The (N, count, 2) spans, (N, count) classes and (N, count) scores. An unused entry has the score 0.
    """
    first_rows = torch.arange(scores.shape[0], device=scores.device) * scores.shape[1]
    best_scores = scores.amax(-1)
    spans = spans.flatten(0, 1)
    scores = scores.flatten(0, 1).clone()
    selected = []
    for _ in range(count):
        labels = best_scores.argmax(1)
        rows = first_rows + labels
        class_scores = scores.index_select(0, rows)
        class_spans = spans.index_select(0, rows)
        score, point = class_scores.max(1, keepdim=True)
        span = class_spans.gather(1, point[..., None].expand(-1, 1, 2))
        selected.append((span, labels[:, None], score))
        if can_skip_padding(scores) and not score.any():
            break
        (onsets, offsets), (onset, offset) = class_spans.unbind(-1), span.unbind(-1)
        overlap = (offsets.minimum(offset) - onsets.maximum(onset)).clamp(min=0)
        iou = overlap / (offsets.maximum(offset) - onsets.minimum(onset)).clamp(min=_MIN_UNION)
        class_scores = (class_scores * (iou.square() / -sigma).exp()).scatter(1, point, 0.0)
        class_scores = class_scores * (class_scores >= min_score)
        scores.index_copy_(0, rows, class_scores)
        best_scores = best_scores.scatter(1, labels[:, None], class_scores.amax(1, keepdim=True))
    spans, labels, scores = (torch.cat(column, 1) for column in zip(*selected))
    padding = (0, count - len(selected))
    return F.pad(spans, (0, 0, *padding)), F.pad(labels, padding), F.pad(scores, padding)


@MODELS.register_module()
class SoftNMSDecoder(IntervalDecoder):
    """The UnAV detector's decoder: Gaussian soft-NMS (Bodla et al., ICCV 2017) on a head's proposals.

    It repeatedly takes the best interval, and multiplies the other scores of its class by exp(−IoU² / σ).
    The limits `top_k` and `max_intervals` apply to every `limit_segments` of a video's length, so a video of
    twice that length gets twice as many.

    Args:
        threshold: The score from which an interval is reported as an event. mAP ranks all intervals.
        min_overlap: The fraction of a segment that an event must reach into for it to be positive.
        sigma: The width of the Gaussian, σ.
        min_score: Intervals with a lower score are dropped, before and during soft-NMS.
        min_length: Intervals of at most this many segments are dropped.
        top_k: The number of candidates from each scale.
        max_intervals: The number of intervals that are returned.
        limit_segments: The number of segments to which those two limits apply.
        sliding_window: Whether to validate and test a video that is longer than the training sequences in
            overlapping windows of their length. The paper runs the model on the whole video.
        spec: The data's description. An exported graph has the limits of a video of `spec.window` segments.
    """

    needs = ("proposals",)
    accepts_padding = True
    supports_one_modality = True

    def __init__(
        self,
        threshold: float = 0.3,
        min_overlap: float = 0.5,
        sigma: float = 0.4,
        min_score: float = 0.001,
        min_length: float = 0.05,
        top_k: int = 2000,
        max_intervals: int = 100,
        limit_segments: int = 224,
        sliding_window: bool = False,
        spec: DataSpec | None = None,
    ) -> None:
        super().__init__(threshold, min_overlap)
        counts = {"top_k": top_k, "max_intervals": max_intervals, "limit_segments": limit_segments}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be an integer >= 1, got {count!r}")
        if not (sigma > 0 and 0 <= min_score < 1):
            raise ValueError(
                f"sigma must be > 0, and min_score >= 0 and < 1, got {sigma!r} and {min_score!r}"
            )
        self.sigma = sigma
        self.min_score = min_score
        self.min_length = min_length
        self.top_k = top_k
        self.max_intervals = max_intervals
        self.limit_segments = limit_segments
        self.sliding_window = sliding_window
        self.exported_length = spec.window if spec else limit_segments

    def _select_candidates(self, proposals: Proposals, factors: Tensor, max_factor: int) -> Tensor:
        """Return one scale's (K, B, T, C) scores, with 0 for all but each video's `factors * top_k` best."""
        prob = proposals.logit.sigmoid() * proposals.mask[..., None]
        scores = (prob * (prob > self.min_score)).flatten(2)
        count = max_factor * self.top_k
        if is_exporting() or scores.shape[-1] > self.top_k:
            scores = F.pad(scores, (0, count))  # `topk` needs at least that many.
            values, indices = scores.topk(count)
            is_within_limit = torch.arange(count, device=scores.device) < factors * self.top_k
            scores = torch.zeros_like(scores).scatter(-1, indices, values * is_within_limit)[..., :-count]
        return scores.reshape(prob.shape) * (proposals.distances.sum(-1) > self.min_length)

    def forward(self, prediction: Prediction) -> Intervals:  # type: ignore[override]
        scales = prediction.proposals
        mask = scales[0].mask
        max_factor = math.ceil(
            (self.exported_length if is_exporting() else mask.shape[1]) / self.limit_segments
        )
        factors = (mask.sum(1, keepdim=True) + self.limit_segments - 1) // self.limit_segments
        scores = torch.cat([self._select_candidates(scale, factors, max_factor) for scale in scales], 2)
        spans = torch.cat([scale.spans for scale in scales], 2)
        count = max_factor * self.max_intervals
        by_class = (tensor.transpose(2, 3).flatten(0, 1) for tensor in (spans, scores))
        selected = apply_soft_nms(next(by_class), next(by_class), count, self.sigma, self.min_score)
        spans, labels, scores = (tensor.unflatten(0, (len(scores), -1)) for tensor in selected)
        is_within_limit = torch.arange(count, device=scores.device) < factors * self.max_intervals
        return Intervals(spans, labels, scores * is_within_limit)
