"""The head that goes with `SparseCoding`."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.models.layers import to_modality_pair, to_modality_tensor
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Head
from avvp_zoo.structures import MODALITIES, Prediction, Streams

_MIN_RATIO = 1e-4  # so that a class with no weight is unlikely, but not impossible


def _smooth_over_time(x: Tensor, mask: Tensor) -> Tensor:
    """Return (¼, ½, ¼) over time. A missing neighbour is replaced by the segment itself."""
    values, present = (F.pad(tensor, (0, 0, 1, 1)) for tensor in (x * mask, mask))
    neighbours = values[..., :-2, :] + values[..., 2:, :]
    missing_count = 2 - present[..., :-2, :] - present[..., 2:, :]
    return mask * (2 * x + neighbours + missing_count * x) / 4


def _compute_local_maximum(x: Tensor, reach: int) -> Tensor:
    return F.pad(x, (0, 0, reach, reach)).unfold(-2, 2 * reach + 1, 1).amax(-1)


def _fill_dips(prob: Tensor) -> Tensor:
    """Raise each segment to the lower of its two neighbours."""
    padded = F.pad(prob, (0, 0, 1, 1))
    return torch.maximum(prob, torch.minimum(padded[..., :-2, :], padded[..., 2:, :]))


class NearbyPeakHead(Head):
    """The zero-shot head that turns the extra `class_weights` of `SparseCoding` into probabilities.

    A class is on where its weight w exceeds a low threshold, near a peak that exceeds a high one.

        s = smooth(w);  peakₜ = the largest smooth(s) within `reach` of t
        r = min((w + s) / 2 / low, peak / high);  p = r² / (1 + r²)

    So p is ½ at the thresholds, and a dip of one segment is then filled. A video's probability is the
    maximum over its segments. The module has no weights.

    Args:
        low: The (audio, visual) thresholds on a segment's weight.
        high: The (audio, visual) thresholds on a nearby peak.
        reach: The number of segments on each side in which to look for a peak. It is not the whole video, so
            that a long one gets no more false events a minute.
        hint: The factor on the audio `high` where the visual peak exceeds the visual `high`. At 1 the
            modalities are independent.
        data_modalities: The modalities that the data has.
    """

    needs = ("class_weights",)
    supports_one_modality = True

    def __init__(
        self,
        low: Sequence[float] = (0.07, 0.03),
        high: Sequence[float] = (0.2, 0.055),
        reach: int = 3,
        hint: float = 0.3,
        data_modalities: tuple[str, ...] = MODALITIES,
    ) -> None:
        super().__init__()
        self.low = select_modalities(to_modality_pair("low", low), data_modalities)
        self.high = select_modalities(to_modality_pair("high", high), data_modalities)
        if min(*self.low, *self.high, hint) <= 0 or reach < 0:
            raise ValueError("low, high and hint must be above 0, and reach at least 0")
        self.reach = reach
        self.hint = hint

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        mask = rearrange(streams.mask, "b t -> b t 1").float()
        w = streams.extras["class_weights"]
        s = _smooth_over_time(w, mask)
        segment_ratio = (w + s) / 2 / to_modality_tensor(self.low, w)
        peak = _compute_local_maximum(_smooth_over_time(s, mask), self.reach) / to_modality_tensor(
            self.high, w
        )
        if len(peak) > 1:
            audio_peak, visual_peak = peak
            peak = torch.stack(
                [torch.where(visual_peak >= 1, audio_peak / self.hint, audio_peak), visual_peak]
            )
        r = torch.minimum(segment_ratio, peak).clamp(min=_MIN_RATIO)
        prob = _fill_dips(mask * r.square() / (1 + r.square()))
        modality_prob = prob.amax(2)
        return Prediction(prob, modality_prob, modality_prob.amax(0))
