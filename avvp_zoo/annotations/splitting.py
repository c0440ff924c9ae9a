"""Stratified assignment of videos to the train, validation and test splits."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from avvp_zoo.structures import SPLITS

_CLASS_COVERAGE_FRACTION = 0.5  # With at least this train fraction, train first gets a video of every class.


def _build_strata(labels: np.ndarray) -> np.ndarray:
    """Return the columns to stratify on: each class, the videos with no class, and all videos."""
    return np.column_stack([labels, ~labels.any(1), np.ones(len(labels))]).astype(float)


def _assign_groups(
    groups: Sequence[list[int]], labels: np.ndarray, fractions: np.ndarray, fixed_splits: Mapping[int, int]
) -> np.ndarray:
    """Assign each group to the split with the largest deficit of its classes, the rarest classes first.

    This is iterative stratification (Sechidis, Tsoumakas and Vlahavas, 2011), for groups.
    """
    strata = _build_strata(labels)
    totals = strata.sum(0).clip(1)
    group_counts = np.array([strata[group].sum(0) for group in groups])
    weights = 1 / totals
    weights[-1] *= 2
    deficits = fractions[:, None] * totals
    splits = np.zeros(len(labels), int)
    is_in_train = np.zeros(labels.shape[1], bool)
    pinned_splits = [
        next((fixed_splits[video_index] for video_index in group if video_index in fixed_splits), None)
        for group in groups
    ]
    rarest_totals = np.where(group_counts > 0, totals, np.inf).min(1)
    shuffled = np.random.default_rng(0).permutation(len(groups)).tolist()
    for index in sorted(
        shuffled,
        key=lambda index: (pinned_splits[index] is None, -group_counts[index, -1], rarest_totals[index]),
    ):
        has_class = group_counts[index, :-2] > 0
        if (split := pinned_splits[index]) is None:
            # Normalised by the split's fraction, or train would take every group until it is nearly full.
            demand = (
                (deficits - group_counts[index] / 2) @ (weights * group_counts[index]) / fractions.clip(1e-9)
            )
            demand[fractions == 0] = -np.inf
            must_train = fractions[0] >= _CLASS_COVERAGE_FRACTION and (has_class & ~is_in_train).any()
            split = 0 if must_train else int(demand.argmax())
        is_in_train |= has_class & (split == 0)
        deficits[split] -= group_counts[index]
        splits[groups[index]] = split
    return splits


def _is_balanced(splits: np.ndarray, labels: np.ndarray, fractions: np.ndarray) -> bool:
    """Return whether every split has roughly its target size, and at least 2/3 of the common classes."""
    for split in np.flatnonzero(fractions):
        split_labels = labels[splits == split]
        is_common = labels.sum(0) * fractions[split] >= 2
        if not 0.4 <= len(split_labels) / len(labels) / fractions[split] <= 2.5:
            return False
        if is_common.any() and split_labels.any(0)[is_common].mean() < 2 / 3:
            return False
    return True


def choose_splits(
    labels: np.ndarray,
    directories: Sequence[Hashable],
    holdout_fractions: tuple[float, float],
    fixed_splits: Mapping[int, str],
) -> tuple[list[str], bool]:
    """Return each video's split, and whether every directory's videos are in one split.

    Args:
        labels: (N, C) bool.
        directories: The directory of each video.
        holdout_fractions: The validation and test fractions.
        fixed_splits: The splits that are already assigned, by video index.
    """
    pinned_splits = {video_index: SPLITS.index(split) for video_index, split in fixed_splits.items()}
    fractions = np.array([round(1 - sum(holdout_fractions), 9), *holdout_fractions])
    by_directory = defaultdict[Hashable, list[int]](list)
    for video_index, directory in enumerate(directories):
        by_directory[directory].append(video_index)
    splits = _assign_groups(list(by_directory.values()), labels, fractions, pinned_splits)
    is_grouped = _is_balanced(splits, labels, fractions) and all(
        splits[video_index] == split for video_index, split in pinned_splits.items()
    )
    if not is_grouped:
        splits = _assign_groups(
            [[video_index] for video_index in range(len(labels))], labels, fractions, pinned_splits
        )
    return [SPLITS[split] for split in splits], is_grouped and len(by_directory) > 1
