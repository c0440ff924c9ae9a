"""The hops and decay that CATS learned for each class, the classes' true durations, and their table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.benchmark.run_evaluator import RunEvaluator
from avvp_zoo.checkpoints.format import load_model
from avvp_zoo.data import Dataset
from avvp_zoo.data.tables import Lookup
from avvp_zoo.data.tables.writing import format_csv
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.protocols import get_scored_modality, keep_modality
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.temporal import CATS
from avvp_zoo.registry import MODELS, get_registered_class, is_registered
from avvp_zoo.structures import Events
from avvp_zoo.utils.writing import write_text


@dataclass(frozen=True)
class ClassDurations:
    """The true events of C classes.

    Attributes:
        event_counts: (C,) The number of events.
        quartiles: (3, C) The quartiles of their durations in seconds, or NaN for a class without events.
    """

    event_counts: np.ndarray
    quartiles: np.ndarray


@dataclass(frozen=True)
class CATSStatistics:
    """What the S seeds of one model learned, for a segment that holds just one of the C classes.

    Attributes:
        hop_seconds: (K,) The length of each hop.
        hop_prob: (S, C, K) The softmax over the hops.
        is_selected: (S, C, K) Whether the hop is among the `top_k` that become edges.
        decay: (S, C) λ, per second.
    """

    hop_seconds: np.ndarray
    hop_prob: np.ndarray
    is_selected: np.ndarray
    decay: np.ndarray

    @property
    def mean_selected_hop(self) -> np.ndarray:
        """(S, C) The mean length of the selected hops, in seconds."""
        return self.is_selected @ self.hop_seconds / self.is_selected.sum(-1)


def has_cats(run: RunEvaluator) -> bool:
    return any(
        issubclass(get_registered_class(MODELS, block), CATS)
        for block in ensure_list(run.protocol["model"].get("temporal"))
        if is_registered(MODELS, block)
    )


def compute_class_durations(dataset: Dataset) -> ClassDurations:
    """Summarize the events of the validation and test splits, counting one for each scored modality."""
    splits = [split for split in ("val", "test") if dataset.has_split(split) and dataset.has_times(split)]
    events = Events.join([Events.create_empty(), *map(dataset.events, splits)])
    events = keep_modality(events.select(events.offset > events.onset), get_scored_modality(dataset))
    repeats = events.modalities.sum(1).clip(max=1 if dataset.audio_visual_only else 2)
    labels = events.label.repeat(repeats)
    seconds = (events.offset - events.onset).repeat(repeats)
    event_counts = np.bincount(labels, minlength=len(dataset.classes))
    quartiles = np.full((3, len(dataset.classes)), np.nan)
    for label in np.flatnonzero(event_counts):
        quartiles[:, label] = np.percentile(seconds[labels == label], [25, 50, 75])
    return ClassDurations(event_counts, quartiles)


@torch.no_grad()
def compute_cats_statistics(runs: Sequence[RunEvaluator], allow_code_changes: bool = False) -> CATSStatistics:
    """Read the first CATS block of each run's best checkpoint."""
    dataset = runs[0].dataset
    by_seed = []
    for run in runs:
        model = load_model(run.directory.best, allow_code_changes)
        cats = next(module for module in model.modules() if isinstance(module, CATS))
        hop_prob, decay = cats.compute_class_statistics()
        selected_hops = cats.choose_hops(hop_prob[:, None])[:, 0]
        is_selected = torch.zeros_like(hop_prob, dtype=torch.bool).scatter_(1, selected_hops, True)
        # The class list may have been reordered since training.
        indices = list(map(Lookup(model.spec.classes).find_index, dataset.classes))
        if None in indices:
            raise AVVPError(f"{run.directory.best} was trained on other classes than {dataset.root} has now.")
        by_seed.append([tensor[indices].numpy(force=True) for tensor in (hop_prob, is_selected, decay)])
    hop_probs, selections, decays = map(np.stack, zip(*by_seed))
    hop_seconds = dataset.grid.seconds * np.arange(1, hop_probs.shape[-1] + 1)
    return CATSStatistics(hop_seconds, hop_probs, selections, decays / dataset.grid.seconds)


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's ρ over the pairs without NaN, or NaN for under three pairs or a constant input."""
    pairs = np.stack([first, second]).astype(float)
    # Rounding keeps equal durations tied, although they are differences of floats.
    pairs = pairs[:, ~np.isnan(pairs).any(0)].round(9)
    if pairs.shape[1] < 3 or not np.ptp(pairs, axis=1).all():
        return np.nan
    ranks = np.sign(pairs[:, :, None] - pairs[:, None]).sum(-1)  # Ties get their mean rank.
    return float(np.corrcoef(ranks)[0, 1])


def _compute_seed_deviation(values: np.ndarray) -> np.ndarray:
    return values.std(0, ddof=1) if len(values) > 1 else np.full(values.shape[1:], np.nan)


def write_cats_table(
    path: Path, classes: list[str], durations: ClassDurations, models: Mapping[str, CATSStatistics]
) -> Path:
    """Write a CSV row for each model and class. An undefined value is an empty cell."""
    rows = []
    for label, statistics in models.items():
        columns = {
            **dict(zip(("duration_q1_s", "duration_median_s", "duration_q3_s"), durations.quartiles)),
            "selected_hop_s": statistics.mean_selected_hop.mean(0),
            "selected_hop_sd": _compute_seed_deviation(statistics.mean_selected_hop),
            "decay_per_s": statistics.decay.mean(0),
            "decay_sd": _compute_seed_deviation(statistics.decay),
        }
        for seconds, prob in zip(statistics.hop_seconds, statistics.hop_prob.mean(0).T):
            columns[f"prob_hop_{seconds:g}s"] = prob
        for index, name in enumerate(classes):
            row = {"model": label, "class": name, "seeds": str(len(statistics.decay))}
            row["events"] = str(durations.event_counts[index])
            row |= {key: "" if np.isnan(x[index]) else f"{x[index]:.5f}" for key, x in columns.items()}
            rows.append(row)
    # The models may differ in `max_hop`.
    header = list(dict.fromkeys(key for row in rows for key in row))
    write_text(path, format_csv([header, *([row.get(key, "") for key in header] for row in rows)]))
    return path
