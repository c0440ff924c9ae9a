"""Evidence that a stream has another hop than it records, or than 1 s if it records none."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.data.layout.sample import MIN_AGREEMENT, MIN_VIDEOS, StreamSample

_VGGISH_HOP = 0.96
_VGGISH_WIDTH = 128
# Simple row rates, audio networks' hops, and steps of 4 to 64 frames at 25 and 30 frames per second. Of the
# hops that fit equally well, the first is chosen.
_COMMON_HOPS = (
    1, 0.5, 2, _VGGISH_HOP, *(1 / rate for rate in (4, 5, 8, 10, 25, 3, 30, 50, 100)), 1.5, 3, 4, 5, 0.48,
    *(frames / rate for frames in (4, 8, 16, 32, 64) for rate in (25, 30)),
)  # fmt: skip
_MAX_OFFSET_ROWS = 3  # that windows and padding explain
_MIN_ALIGNED_EVENTS = 8
_MIN_T_STATISTIC = 4.5
_MIN_TIE_BREAK_T_STATISTIC = 2
_MAX_HOP_INCREASE = 1.3
_MIN_CONTRAST_RATIO = 1.25
_MIN_VIDEOS_FOR_RANGE = 20
_MAX_VALUES_READ = 8_000_000


class HopEstimate(NamedTuple):
    hop: float
    evidence: str
    is_common: bool = True  # whether `hop` is in `_COMMON_HOPS`


def _fit_hop(row_counts: np.ndarray, seconds: np.ndarray) -> tuple[float, bool]:
    """Return the hop that gives these row counts, and whether it is a common one."""

    def compute_errors(hop: float) -> np.ndarray:
        expected = np.round(seconds / hop, 6)
        return np.abs(row_counts - row_counts.clip(np.floor(expected), np.ceil(expected)))

    # The quantile keeps a few damaged files from deciding the hop.
    hop = min(_COMMON_HOPS, key=lambda hop: np.quantile(compute_errors(hop), MIN_AGREEMENT))
    if np.median(compute_errors(hop)) <= max(1, 1 / hop):
        return hop, True
    return float(f"{np.median(seconds / row_counts):.4g}"), False


def estimate_hop_from_durations(
    sample: StreamSample, durations: dict[str, float], source: str
) -> HopEstimate | None:
    """Return the hop if the row counts are proportional to `durations` at another rate than expected."""
    stems = [stem for stem in sample.shapes if stem in durations]
    if len(stems) < MIN_VIDEOS:
        return None
    row_counts = np.array([sample.shapes[stem][0] for stem in stems])
    seconds = np.array([durations[stem] for stem in stems])
    covered = np.array([sample.get_duration(stem) for stem in stems])
    hop, is_common = _fit_hop(row_counts, seconds)
    errors = np.abs(row_counts * hop - seconds)
    if np.isclose(hop, sample.grid.hop, rtol=1e-3) or (
        np.mean(errors <= np.maximum(2 * max(hop, 1), 0.02 * seconds)) < MIN_AGREEMENT
    ):
        return None

    unit = max(sample.grid.hop, 1)
    excess = (covered - seconds) / unit
    pairs = zip(np.minimum(covered, seconds) / unit, np.maximum(covered, seconds) / unit)
    is_mismatched = np.mean([shorter < Dataset.get_min_length(longer) for shorter, longer in pairs]) > 0.5
    # Within the tolerance, a constant number of missing rows is the competing explanation.
    if np.ptp(seconds) > np.median(seconds) / 2:
        is_proportional = bool(np.std(row_counts * hop - seconds) < np.std(covered - seconds))
    else:
        is_proportional = is_common
    is_drifting = is_proportional and np.quantile(np.abs(excess), 0.75) > _MAX_OFFSET_ROWS
    min_excess = 1 if sample.shapes[stems[0]][-1] == _VGGISH_WIDTH else 2
    is_vggish = (
        sample.recorded_grid is None
        and sample.files.modality == "audio"
        and hop == _VGGISH_HOP
        and is_proportional
        and np.median(errors) < hop
        and np.quantile(excess, 0.75) >= min_excess
    )
    if not (is_mismatched or is_drifting or is_vggish):
        return None
    index = int(seconds.argmax())
    evidence = (
        f"{stems[index]} has {row_counts[index]} rows for {seconds[index]:g} s ({source}), and the other "
        "videos have the same ratio"
    )
    return HopEstimate(hop, evidence, is_common)


def _read_residuals(sample: StreamSample) -> dict[str, np.ndarray]:
    """Return the features of videos with events, minus each row's mean over the videos.

    That removes what depends only on the row index, such as a transformer's position embedding.
    """
    arrays: dict[str, np.ndarray] = {}
    row_shape, _ = Counter(shape[1:] for shape in sample.shapes.values()).most_common(1)[0]
    for stem in sample.spans:
        if sample.shapes[stem][1:] == row_shape and sum(map(np.size, arrays.values())) < _MAX_VALUES_READ:
            values = sample.read_values(stem)
            arrays[stem] = values - values.mean(0)
    if not arrays:
        return {}
    sums = np.zeros_like(max(arrays.values(), key=len))
    counts = np.zeros((len(sums), 1))
    for values in arrays.values():
        sums[: len(values)] += values
        counts[: len(values)] += 1
    row_means = sums / counts
    return {stem: values - row_means[: len(values)] for stem, values in arrays.items()}


def _compute_contrasts(sample: StreamSample, hops: Sequence[float]) -> np.ndarray:
    """Return (hops, events): how well each event's rows agree with those of its class in other videos.

    An event is represented by the standardized difference between its rows and its video's other rows. Only
    products across videos count, so noise and slowly changing features favor no hop.
    """
    differences, labels, videos = [], list[int](), list[int]()
    window_offset = sample.grid.first_center - sample.grid.hop / 2
    for video, (stem, values) in enumerate(_read_residuals(sample).items()):
        spans, row_count = sample.spans[stem], len(values)
        sums = np.concatenate([np.zeros_like(values[:1]), (values - values.mean(0)).cumsum(0)])
        times = np.array([(span.onset, span.offset) for span in spans]).T
        # An event has the rows whose centers it contains.
        edges = np.ceil((times[:, None] - window_offset) / np.array(hops)[:, None] - 0.5)
        starts = edges[0].clip(0, row_count - 1).astype(np.int64)
        stops = edges[1].clip(starts + 1, row_count).astype(np.int64)
        variances = (stops - starts) * (row_count - stops + starts).clip(1) / row_count
        differences.append((sums[stops] - sums[starts]) / np.sqrt(variances)[..., None])
        labels += [span.label for span in spans]
        videos += [video] * len(spans)
    if not differences:
        return np.zeros((len(hops), 0))
    is_peer = np.equal.outer(labels, labels) & np.not_equal.outer(videos, videos)
    stacked = np.concatenate(differences, 1)
    peer_means = (is_peer / is_peer.sum(1, keepdims=True).clip(1)) @ stacked
    return np.vecdot(stacked, peer_means)[:, is_peer.any(1)]


def _is_significant(values: np.ndarray, min_t_statistic: float = _MIN_T_STATISTIC) -> bool:
    return len(values) >= _MIN_ALIGNED_EVENTS and bool(
        values.mean() * len(values) ** 0.5 > min_t_statistic * values.std()
    )


def estimate_hop_from_events(sample: StreamSample) -> HopEstimate | None:
    """Return the hop at which the features change with the events, which may be the expected one.

    Return None if the events give no evidence for any hop.
    """
    offsets = sample.get_last_offsets()
    if len(offsets) < MIN_VIDEOS:
        return None
    expected_hop = sample.grid.hop
    # At a smaller hop than this, an event would end after its video's last row.
    min_hop = max(offset / (sample.shapes[stem][0] + 1) for stem, offset in offsets.items())
    # A much larger hop would leave the end of every video without events, unless they overrun it now.
    is_overrun = any(offset > sample.get_duration(stem) + expected_hop for stem, offset in offsets.items())
    max_hop = np.inf if is_overrun else _MAX_HOP_INCREASE * expected_hop
    # Imprecise annotations explain a drift of under one row as well as another hop does.
    last_offset = max(offsets.values())
    other_hops = (hop for hop in _COMMON_HOPS if abs(last_offset / hop - last_offset / expected_hop) >= 1)
    hops = [expected_hop, *(hop for hop in other_hops if min_hop <= hop <= max_hop)]
    contrasts = _compute_contrasts(sample, hops)
    best = int(contrasts.sum(1).argmax())
    if _is_significant(contrasts[best] - contrasts[0]) and (
        _is_significant(contrasts[best]) and contrasts[best].sum() > _MIN_CONTRAST_RATIO * contrasts[0].sum()
    ):
        hop = next(
            hop
            for hop, contrast in zip(hops, contrasts)
            if not _is_significant(contrasts[best] - contrast, _MIN_TIE_BREAK_T_STATISTIC)
        )
        return HopEstimate(hop, "the features change at the annotated event times only with that hop")
    return HopEstimate(expected_hop, "") if _is_significant(contrasts[0]) else None


def estimate_hop_from_event_range(sample: StreamSample) -> HopEstimate | None:
    """Return the hop if the event times reach exactly a simple fraction or multiple of the row counts."""
    offsets = sample.get_last_offsets()
    if sample.recorded_grid or len(offsets) < _MIN_VIDEOS_FOR_RANGE or len(set(offsets.values())) < 4:
        return None
    fraction = max(offset / sample.shapes[stem][0] for stem, offset in offsets.items())
    for hop in (*(1 / rate for rate in (2, 3, 4, 5, 8)), 2, 3, 4, 5):
        if 0.97 * hop <= fraction <= 1.001 * hop:
            evidence = f"the events of {len(offsets)} videos reach {fraction:.0%} of the row count in seconds"
            return HopEstimate(hop, evidence)
    return None
