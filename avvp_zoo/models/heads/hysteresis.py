"""The head of zero-shot parsing."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.layers import to_modality_pair, to_modality_tensor
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Head
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction, Streams

_PADDING_EVIDENCE = 20.0  # a magnitude that a minimum or maximum over a window never selects
_MAX_RISE = 2.0
_MIN_HINT_RANGE = 0.01
# Without these limits, a rise from very low evidence would make an event of evidence that is still low.
_MAX_PEAK_BONUS = 1.5
_MAX_CONTINUATION_BONUS = 0.5


def _unfold_windows(x: Tensor, reach: int, padding_value: float = 0) -> Tensor:
    """(..., T, C) → (..., T, C, 2 · reach + 1), the sliding window around each segment."""
    return F.pad(x, (0, 0, reach, reach), value=padding_value).unfold(-2, 2 * reach + 1, 1)


def compute_window_min(evidence: Tensor, mask: Tensor, reach: int) -> Tensor:
    return _unfold_windows(torch.where(mask, evidence, _PADDING_EVIDENCE), reach, _PADDING_EVIDENCE).amin(-1)


def _compute_context_max(evidence: Tensor, mask: Tensor, reach: int) -> Tensor:
    """Return the maximum from 2 to `reach` segments away, or the evidence itself if there is no such segment.

    A short event may extend into the adjacent segments, so they are not its context.
    """
    padded = F.pad(
        torch.where(mask, evidence, -_PADDING_EVIDENCE), (0, 0, reach, reach), value=-_PADDING_EVIDENCE
    )
    side_max = padded.unfold(-2, reach - 1, 1).amax(-1)
    context_max = torch.maximum(side_max[..., : -(reach + 2), :], side_max[..., reach + 2 :, :])
    return torch.where(context_max > -_PADDING_EVIDENCE, context_max, evidence)


@MODELS.register_module()
class HysteresisHead(Head):
    """The head of our zero-shot parsing, which turns the extra `class_evidence` into probabilities.

    An event needs a peak of evidence above the threshold `bar`, and continues while the evidence is within
    `slack` of it.

        rise(b) = evidence − b − min_rise, kept between 0 and 2
        bonus = contrast · rise(the minimum evidence within `reach`)
            + isolation · rise(the maximum evidence from 2 to `reach` segments away)
        m = evidence + min(bonus, 1.5) − bar
        peak = the largest max(m − brief, the mean of m over three segments) within `reach`
        p = σ(2 · min(peak, evidence + min(bonus, 0.5) − bar + slack))

    So one strong segment is an event, and so are three weaker ones. An event that stands out from its
    surroundings needs less evidence, the more so if it is short. In a segment where a class is detected
    visually, its audio peak score gains `hint`. A gap of one segment is then filled, and a video's
    probability is the maximum over its segments. There are no weights, and each class is processed alone. All
    windows count segments, whatever their length in seconds.

    It reads two more extras if the encoder provides them. With `unrestricted_evidence`, a class that is
    reported only for audio also gains `hint`. With `chance_evidence`, p is at most σ(2 · (evidence − that)),
    and `hint_range` ends at that level.

    Args:
        bar: The (audio, visual) evidence thresholds that a peak must exceed.
        contrast: The (audio, visual) weights of the rise over the minimum. Evidence that changes over time
            is less likely to be a misclassified background.
        brief: The additional evidence that an isolated segment needs.
        slack: The distance below `bar` at which an event may still continue.
        hint: The audio evidence that is added where the class is detected visually. At 0 the modalities are
            independent.
        reach: The number of segments on each side in which to look for a peak. It is not the whole video, so
            that a long one gets no more false events a minute.
        isolation: The (audio, visual) weights of the rise over the maximum, which only a short, isolated
            event has.
        min_rise: The (audio, visual) parts of a rise that are ignored, since a background's evidence also
            fluctuates.
        hint_range: The distance below the visual `bar` over which `hint` falls linearly to 0.
        data_modalities: The modalities that the data has.
    """

    needs = ("class_evidence",)
    supports_one_modality = True

    def __init__(
        self,
        bar: Sequence[float] = (-3.4, -2.35),
        contrast: Sequence[float] = (0.2, 0.75),
        brief: float = 0.3,
        slack: float = 1.5,
        hint: float = 1.25,
        reach: int = 6,
        isolation: Sequence[float] = (0.75, 0.0),
        min_rise: Sequence[float] = (1.75, 1.25),
        hint_range: float = 1.0,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        if min(brief, slack, hint, reach) < 0:
            raise ValueError(f"brief, slack, hint and reach must be >= 0, got {(brief, slack, hint, reach)}")
        if not hint_range > 0:
            raise ValueError(f"hint_range must be > 0, got {hint_range!r}")
        self.bar = select_modalities(to_modality_pair("bar", bar), data_modalities)
        self.contrast = select_modalities(to_modality_pair("contrast", contrast), data_modalities)
        self.brief = brief
        self.slack = slack
        self.hint = hint
        self.reach = reach
        self.isolation = select_modalities(to_modality_pair("isolation", isolation), data_modalities)
        self.min_rise = select_modalities(to_modality_pair("min_rise", min_rise), data_modalities)
        self.hint_range = hint_range

    def _compute_bonus(self, evidence: Tensor, mask: Tensor) -> Tensor:
        def compute_rise(baseline: Tensor) -> Tensor:
            return (evidence - baseline - to_modality_tensor(self.min_rise, evidence)).clamp(0.0, _MAX_RISE)

        window_min = compute_window_min(evidence, mask, self.reach)
        bonus = to_modality_tensor(self.contrast, evidence) * compute_rise(window_min)
        if self.reach < 2:
            return bonus
        context_max = _compute_context_max(evidence, mask, self.reach)
        return bonus + to_modality_tensor(self.isolation, evidence) * compute_rise(context_max)

    def compute_peak_score(self, margin: Tensor, mask: Tensor) -> Tensor:
        segment_count = _unfold_windows(mask.float(), 1).sum(-1).clamp(min=1)
        window_mean = _unfold_windows(margin * mask, 1).sum(-1) / segment_count
        return torch.where(mask, torch.maximum(margin - self.brief, window_mean), -_PADDING_EVIDENCE)

    def _score_evidence(self, evidence: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        margin = evidence - to_modality_tensor(self.bar, evidence)
        bonus = self._compute_bonus(evidence, mask)
        score = self.compute_peak_score(margin + bonus.clamp(max=_MAX_PEAK_BONUS), mask)
        return score, margin + bonus.clamp(max=_MAX_CONTINUATION_BONUS)

    def compute_scores(self, streams: Streams, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each segment's score as a peak, and the margin by which it continues an event."""
        evidence = streams.extras["class_evidence"]
        score, margin = self._score_evidence(evidence, mask)
        # For a class with many descendants, the level of chance is within `slack` and `hint_range` of `bar`.
        chance = streams.extras.get("chance_evidence", torch.full_like(evidence, -_PADDING_EVIDENCE))
        margin = torch.minimum(margin, evidence - chance - self.slack)
        if len(score) > 1:
            hint_score, _ = self._score_evidence(streams.extras.get("unrestricted_evidence", evidence), mask)
            hint_range = (self.bar[1] - chance[1]).clamp(min=_MIN_HINT_RANGE).clamp(max=self.hint_range)
            hint = self.hint * (1 + hint_score[1] / hint_range).clamp(0.0, 1.0)
            score = torch.stack([score[0] + hint, score[1]])
        return score, margin

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        mask = rearrange(streams.mask, "b t -> b t 1")
        score, margin = self.compute_scores(streams, mask)
        peak = _unfold_windows(score, self.reach, -_PADDING_EVIDENCE).amax(-1)
        prob = mask * (2 * torch.minimum(peak, margin + self.slack)).sigmoid()

        previous_prob, _, next_prob = _unfold_windows(prob, 1).unbind(-1)
        prob = torch.maximum(prob, torch.minimum(previous_prob, next_prob))
        modality_prob = prob.amax(2)
        return Prediction(prob, modality_prob, modality_prob.amax(0))
