"""Whether two models differ by more than their seeds and the choice of test videos explain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.scoring import Evaluation

MIN_SEED_COUNT = 3
_RESAMPLE_COUNT = 10_000
_JACKKNIFE_GROUPS = 10


class Difference(NamedTuple):
    gap: float
    interval: tuple[float, float] | None  # 95%; None with too few seeds

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


def _sample_seed_noise(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the gap's variation over seeds, from Welch's t distribution.

    Bootstrapping the few scores would underestimate their variance.
    """
    variances = np.array([scores.var(ddof=1) / len(scores) for scores in (first, second)])
    if variances.sum() < 1e-20:
        return np.zeros(_RESAMPLE_COUNT)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    return np.sqrt(variances.sum()) * rng.standard_t(degrees_of_freedom, _RESAMPLE_COUNT)


def _sample_video_noise(gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the gap's variation over test videos, by bootstrapping the per-video `gaps`."""
    blocks = [rng.choice(gaps, (100, len(gaps))).mean(1) for _ in range(_RESAMPLE_COUNT // 100)]
    return np.concatenate(blocks) - gaps.mean()


def _estimate_difference(
    first: np.ndarray, second: np.ndarray, sample_video_noise: Callable[[], np.ndarray]
) -> Difference:
    gap = float(first.mean() - second.mean())
    if min(len(first), len(second)) < MIN_SEED_COUNT:
        return Difference(gap, None)
    gaps = gap + sample_video_noise() + _sample_seed_noise(first, second, np.random.default_rng(1))
    low, high = np.percentile(gaps, [2.5, 97.5])
    return Difference(gap, (float(low), float(high)))


def compute_mean_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """Compare two (seeds, videos) tables of scores on the same videos."""
    gaps = first.mean(0) - second.mean(0)
    return _estimate_difference(
        first.mean(1), second.mean(1), lambda: _sample_video_noise(gaps, np.random.default_rng(0))
    )


def _compute_map_without_group(evaluation: Evaluation, key: str, group: int) -> float:
    assert evaluation.ranking_metrics is not None
    return evaluation.ranking_metrics(np.arange(len(evaluation.names)) % _JACKKNIFE_GROUPS != group)[key]


def _sample_map_noise(first: Sequence[Evaluation], second: Sequence[Evaluation], key: str) -> np.ndarray:
    """Sample an mAP gap's variation over test videos, from a jackknife over groups of videos."""
    groups = range(_JACKKNIFE_GROUPS)
    first_scores, second_scores = (
        np.mean(
            [
                [_compute_map_without_group(evaluation, key, group) for group in groups]
                for evaluation in evaluations
            ],
            0,
        )
        for evaluations in (first, second)
    )
    standard_error = np.sqrt((len(groups) - 1) * np.var(first_scores - second_scores))
    return standard_error * np.random.default_rng(0).standard_t(len(groups) - 1, _RESAMPLE_COUNT)


def compute_difference(
    first: Sequence[Evaluation], second: Sequence[Evaluation], key: str = "mean"
) -> Difference:
    """Return `first` − `second` in the metric `key`. Both hold one evaluation per seed."""
    if any(evaluation.names != first[0].names for evaluation in (*first, *second)):
        raise AVVPError(
            "These runs were scored on different videos, so they cannot be compared. Score them on the same "
            "split of one dataset."
        )
    if any(key not in evaluation.scores for evaluation in (*first, *second)):
        raise AVVPError(f"These runs have no score {key!r}. {suggest_name(key, first[0].scores)}")
    if key not in first[0].details.compute_per_video():
        first_scores, second_scores = (
            np.array([evaluation.scores[key] for evaluation in evaluations])
            for evaluations in (first, second)
        )
        return _estimate_difference(
            first_scores, second_scores, lambda: _sample_map_noise(first, second, key)
        )
    first_scores, second_scores = (
        np.array([evaluation.details.compute_per_video()[key] for evaluation in evaluations])
        for evaluations in (first, second)
    )
    return compute_mean_difference(first_scores, second_scores)
