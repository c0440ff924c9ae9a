"""JoMoLD's noise ratios: their estimate and their table."""

from pathlib import Path

import numpy as np

from avvp_zoo.data.tables import Lookup, read_table, write_table
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import MODALITIES


def estimate_noise_ratios(
    modality_prob: np.ndarray, labels: np.ndarray, thresholds: tuple[float, float] = (0.6, 1.8)
) -> np.ndarray:
    """Return (2, C) from a unimodal model's (N, 2, C) probabilities on the training split.

    A labelled video is noisy in a modality if its probability, times its smoothed label, is below
    that modality's threshold times the class's mean probability over all videos.
    """
    smoothed_labels = np.array([1.0, 0.95])[:, None]
    below_threshold = modality_prob * smoothed_labels < np.array(thresholds)[:, None] * modality_prob.mean(0)
    return (below_threshold & labels[:, None]).sum(0) / np.maximum(labels.sum(0), 1)


def write_noise_ratios(path: Path, ratios: np.ndarray, classes: list[str]) -> None:
    rows = [(name, f"{audio:.6f}", f"{visual:.6f}") for name, (audio, visual) in zip(classes, ratios.T)]
    write_table(path, ["class", *MODALITIES], rows)


def read_noise_ratios(path: Path, classes: list[str]) -> np.ndarray:
    table = read_table(path, ["class", *MODALITIES])
    lookup = Lookup(classes)
    ratios = np.full((2, len(classes)), np.nan)
    for row, values in enumerate(zip(*(table.parse_numbers(modality) for modality in MODALITIES))):
        if not all(0 <= value <= 1 for value in values):
            raise table.make_error(row, "a noise ratio must lie between 0 and 1.")
        ratios[:, table.parse_labels(row, lookup, "class")] = np.array(values)[:, None]
    if missing := [name for name, ratio in zip(classes, ratios[0]) if np.isnan(ratio)]:
        raise AVVPError(f"{path} has no row for {format_truncated_list(missing)}. Add one for every class.")
    return ratios
