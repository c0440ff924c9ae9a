"""Predicting a split of a dataset without a Runner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from avvp_zoo.data import Dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.compatibility import check_data_compatibility
from avvp_zoo.data.loader import Loader
from avvp_zoo.data.splits import SplitData
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Batch, DataNeeds, VideoResult


def open_split(dataset: Dataset, split: str = "train", skip_missing: bool = False) -> SplitData:
    """Open one split of a dataset, to read its features and labels without training.

    The files are checked as they are for training, and copied into the feature cache on first use. An
    `AVVPError` lists every problem that is found.

    Args:
        dataset: A dataset from `open_dataset`.
        split: `train`, `val` or `test`.
        skip_missing: Whether to skip the videos whose feature files are missing.

    Returns:
        The split, which has a length and gives one `Video` by its index or its name.
    """
    return open_checked_splits(dataset, [split], DataNeeds(), skip_missing)[split]


def open_split_for_model(
    model: SingleBranchParser, dataset: Dataset, split: str, skip_missing: bool = False
) -> SplitData:
    """Open a split for a trained model, and raise if the data is incompatible or leaks its training set."""
    data = open_checked_splits(dataset, [split], model.data_needs.drop_labels(), skip_missing)[split]
    check_data_compatibility(model.spec, data, "The model")
    return data


def iter_batches(model: SingleBranchParser, data: SplitData) -> Iterator[Batch]:
    """Yield evaluation batches on the model's device."""
    return (data_batch["batch"] for data_batch in Loader(data, model.device))


def collect_predictions(results: Sequence[VideoResult], data: SplitData, classes: list[str]) -> Predictions:
    """Collect the results of a model with these classes, in the order of the split's videos."""
    by_name = {result.name: result for result in results}
    ordered_results = [by_name[name] for name in data.names]
    dataset = data.dataset
    predictions = Predictions.from_results(ordered_results, classes, dataset.grid, dataset.modalities)
    if (intervals := predictions.intervals) is None:
        return predictions
    durations = dataset.durations(data.names)
    end_times = np.where(np.isfinite(durations), durations, dataset.grid.to_seconds(predictions.lengths))
    intervals = replace(intervals, offset=np.minimum(intervals.offset, end_times[intervals.video]))
    return replace(predictions, intervals=intervals.select(intervals.offset > intervals.onset))


@torch.no_grad()
def predict_videos(model: SingleBranchParser, data: SplitData) -> Predictions:
    results = [video for batch in iter_batches(model, data) for video in model(batch, mode="predict")]
    return collect_predictions(results, data, model.spec.classes)


def predict_split(
    model: SingleBranchParser, dataset: Dataset, split: str = "test", skip_missing: bool = False
) -> Predictions:
    """Run a trained model on every video of a split. The model is put in evaluation mode.

    An `AVVPError` is raised if the classes or features differ from those that the model was trained on, or if
    a validation or test split holds videos that it was trained on.

    Args:
        model: A model from `load_model`, on the device that you want it to run on.
        dataset: A dataset from `open_dataset`.
        split: `train`, `val` or `test`.
        skip_missing: Whether to skip the videos whose feature files are missing.

    Returns:
        The decisions and probabilities for every segment, which `score` and `diagnose` take.
    """
    return predict_videos(model.eval(), open_split_for_model(model, dataset, split, skip_missing))
