"""Comparing the durations of a video's streams with each other, and with its annotated duration."""

from collections.abc import Mapping

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.utils.console import logger


def find_duration_problems(
    dataset: Dataset, feature_root: FeatureRoot, names: list[str], row_counts: Mapping[str, np.ndarray]
) -> list[str]:
    """Return a message for each video whose durations differ by more than `Dataset.get_min_length` allows.

    Args:
        row_counts: By stream, the (N,) number of rows in each file, with 0 for an unreadable one.
    """
    modalities = {stream: files.modality for stream, files in dataset.features().items()}
    counts = {
        modalities[stream]: rows.tolist() for stream, rows in row_counts.items() if stream in modalities
    }
    grids = {modality: feature_root.get_stream_grid(modality) for modality in counts}
    unit = max([1.0, *(grid.hop for grid in grids.values())])  # in seconds, of the tolerance
    problems = []
    for name, duration, *video_counts in zip(names, dataset.durations(names).tolist(), *counts.values()):
        if not video_counts or not all(video_counts):
            continue
        end_times = [grid.get_end_time(count) for grid, count in zip(grids.values(), video_counts)]
        times = [*end_times, duration] if duration < np.inf else end_times
        if dataset.get_min_length(max(times) / unit) <= min(times) / unit:
            continue
        lengths = [
            f"{count} {modality} rows cover {end_time:g} s"
            for modality, count, end_time in zip(counts, video_counts, end_times)
        ]
        lengths += [f"the video lasts {duration:g} s"] if duration < np.inf else []
        problems.append(
            f"{name} has features of different lengths ({', '.join(lengths)}); extract them again from the "
            "whole video, with the same hop as the other videos"
        )
    if problems and len(problems) <= dataset.published_faults * len(names):
        # A benchmark's videos come from the web, where a few have been shortened since their annotation.
        logger.warning(f"Continuing with {len(problems):,} video(s) of mismatched lengths: {problems[0]}.")
        return []
    return problems
