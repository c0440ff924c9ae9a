"""Evaluating a finished run from its stored predictions, without loading its model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.config.settings import ModuleConfig
from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.scoring import Evaluation, evaluate_predictions
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Prediction


def is_decoder_threshold(key: str) -> bool:
    """Return whether a config's dotted key is a threshold of the decoder."""
    return key.rpartition(".")[0] == "model.decoder" and key.endswith("threshold")


def decode_predictions(predictions: Predictions, decoder: ModuleConfig) -> Predictions:
    """Return `predictions` with the decisions that `decoder` makes from their probabilities."""
    import torch

    from avvp_zoo.models.slots import IntervalDecoder

    assert predictions.segment_prob is not None and predictions.modality_prob is not None
    assert predictions.video_prob is not None
    decoder_module = MODELS.build(decoder, num_classes=len(predictions.classes))
    if isinstance(decoder_module, IntervalDecoder):  # Its intervals are stored, and only thresholded again.
        assert predictions.intervals is not None
        decisions = decoder_module.compute_decisions(
            predictions.intervals, len(predictions.classes), predictions.grid, predictions.lengths
        )
        return replace(predictions, decisions=decisions)
    decisions = np.empty_like(predictions.decisions)
    starts = predictions.lengths.cumsum() - predictions.lengths
    for length in np.unique(predictions.lengths):
        videos = np.flatnonzero(predictions.lengths == length)
        segment_indices = starts[videos, None] + np.arange(length)
        prediction = Prediction(
            torch.from_numpy(predictions.segment_prob[segment_indices]).movedim(2, 0),
            torch.from_numpy(predictions.modality_prob[videos]).movedim(1, 0),
            torch.from_numpy(predictions.video_prob[videos]),
        )
        decisions[segment_indices] = decoder_module(prediction).movedim(0, 2).numpy()
    decisions[:, ~np.isin(MODALITIES, predictions.modalities)] = False  # even at a threshold of 0
    return replace(predictions, decisions=decisions, intervals=None)


@dataclass
class RunEvaluator:
    """Scores the stored predictions of a finished run against its dataset, under any decoder.

    Args:
        run_dir: The run's work directory. All of its files are accessed through `directory`.
        data_root: The current data root, if the data has moved since training.
        swept: The values of the swept keys, if the run belongs to a sweep.
        chosen: Whether that sweep selected these values on the validation split.
        features_dir: The current `dataset.features_dir`, if the run used one and it has moved since.
    """

    run_dir: Path
    data_root: Path | None = None
    swept: Mapping[str, Any] = field(default_factory=dict)
    chosen: bool = True
    features_dir: str | None = None

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.run_dir)

    @cached_property
    def results(self) -> dict[str, Any]:
        return self.directory.read_results()

    @property
    def protocol(self) -> dict[str, Any]:
        return self.results["protocol"]

    @property
    def decoder(self) -> ModuleConfig:
        """The run's decoder config with the swept thresholds applied. One run serves all threshold values."""
        swept = {
            key.rpartition(".")[2]: value for key, value in self.swept.items() if is_decoder_threshold(key)
        }
        return self.protocol["decoder"] | swept

    @cached_property
    def dataset(self) -> Dataset:
        config = dict(self.protocol["dataset"])
        modalities = self.protocol["modalities"]
        if self.features_dir and config.get("features_dir"):
            config["features_dir"] = self.features_dir
        # `Custom` infers these from its features, which may have been deleted or extended since the run.
        if "segment_seconds" in config:
            config["segment_seconds"] = self.protocol["grid"]["seconds"]
        if "modality" in config and len(modalities) == 1:
            config["modality"] = modalities[0]
        dataset = open_dataset(config, self.data_root or self.protocol["data_root"])
        if dataset.features_dir and list(dataset.modalities) != modalities:
            raise AVVPError(
                f"{self.run_dir} was scored on {' and '.join(modalities)} features, but "
                f"{dataset.features_dir} has moved or has other modalities. Name the run's features with "
                "--cfg-options dataset.features_dir=DIR."
            )
        return dataset

    def evaluate(self, predictions: Predictions, split: str = "test") -> Evaluation:
        """Score `predictions`. Raise if the videos of `split` have changed since the run was scored."""
        listed_names = self.dataset.videos(split).names
        counts = (len(set(listed_names) & set(predictions.names)), len(listed_names))
        if counts != (self.protocol["videos"][split], self.protocol["listed_videos"][split]):
            raise AVVPError(
                f"The {split} split in {self.dataset.root} has changed since {self.run_dir} was scored on "
                "it. Train again, or score its checkpoint with `avvp test`."
            )
        return evaluate_predictions(predictions, self.dataset, split, skip_missing=True)

    def load_predictions(self, split: str = "test", decoder: ModuleConfig | None = None) -> Predictions:
        stored = Predictions.load(self.directory.get_dump_path(split))
        decoder = decoder or self.decoder
        return stored if decoder == self.protocol["decoder"] else decode_predictions(stored, decoder)

    def compute_validation_scores(self, decoder: ModuleConfig | None = None) -> dict[str, float]:
        if (decoder or self.decoder) == self.protocol["decoder"]:
            return self.results["val"]
        return self.evaluate(self.load_predictions("val", decoder), "val").scores


def deduplicate_datasets(runs: Iterable[RunEvaluator]) -> list[Dataset]:
    """Make runs on the same data share one `Dataset`, and return one dataset for each set of annotations."""
    datasets: dict[tuple[object, ...], Dataset] = {}
    for run in runs:
        key = (str(run.protocol["dataset"]), run.dataset.root, run.dataset.grid, *run.protocol["modalities"])
        run.dataset = datasets.setdefault(key, run.dataset)
    return list(
        {
            (type(dataset), dataset.root, dataset.grid, dataset.get_single_modality()): dataset
            for dataset in datasets.values()
        }.values()
    )
