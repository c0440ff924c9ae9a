"""Rescoring a run's stored probabilities under another decoder, or without their timing."""

import hashlib
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from avvp_zoo.benchmark.run_evaluator import RunEvaluator, decode_predictions
from avvp_zoo.config.settings import ModuleConfig
from avvp_zoo.data import Dataset
from avvp_zoo.errors import AVVPError
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.protocols import get_available_modality
from avvp_zoo.evaluation.scoring import Evaluation
from avvp_zoo.registry import MODELS, fill_constructor_defaults

COMMON_DECODERS: dict[str, ModuleConfig] = {
    "han": {"type": "JointGateDecoder", "segment_threshold": 0.5, "video_threshold": 0.5},
    "coleaf": {"type": "ModalityGateDecoder", "segment_threshold": 0.25, "video_threshold": 0.52},
}
_DECODER_NAMES = {
    "JointGateDecoder": "joint gate",
    "ModalityGateDecoder": "modality gate",
    "MixedGateDecoder": "mixed gate",
    "RelativeDecoder": "relative",
}
# The steps shrink towards 0 and 1, because some heads concentrate their probabilities there.
THRESHOLDS = (
    0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
    0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999,
)  # fmt: skip


def get_thresholds(decoder: ModuleConfig) -> dict[str, Any]:
    return {key: value for key, value in decoder.items() if key.endswith("threshold")}


def copy_classes_to_all_segments(predictions: Predictions, dataset: Dataset) -> Predictions:
    """Return `predictions` without their timing: a class reported in any segment is reported in all."""
    starts = predictions.lengths.cumsum() - predictions.lengths

    def broadcast_maximum(values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values, starts).repeat(predictions.lengths, axis=0)

    decisions = predictions.decisions
    if dataset.audio_visual_only and not get_available_modality(dataset, predictions.modalities):
        decisions = decisions & decisions[:, ::-1]  # Only these are predicted events on such a dataset.
    # A scorer may rank segments or classes by probability, which would restore the timing.
    segment_prob = None if predictions.segment_prob is None else broadcast_maximum(predictions.segment_prob)
    return Predictions(
        predictions.names,
        predictions.classes,
        predictions.lengths,
        broadcast_maximum(decisions),
        segment_prob,
        grid=predictions.grid,
        modalities=predictions.modalities,
    )


def _tune_decoders(run: RunEvaluator) -> tuple[ModuleConfig, ModuleConfig]:
    """Return the decoder configs with the best validation mean, before and after copying the classes."""
    if run.results["val"] is None:
        raise AVVPError(
            f"{run.run_dir} was not validated, so there are no validation predictions to tune thresholds on. "
            "Use another --decoder."
        )
    base_decoder = fill_constructor_defaults(MODELS, run.decoder)
    keys = list(get_thresholds(base_decoder))
    # A tie goes to the first candidate, and so to the least extreme thresholds.
    sorted_thresholds = sorted(THRESHOLDS, key=lambda threshold: abs(threshold - 0.5))
    candidates = [
        base_decoder | dict(zip(keys, values)) for values in product(sorted_thresholds, repeat=len(keys))
    ]
    val_predictions = run.load_predictions("val")
    cached_means = dict[tuple[bool, bytes], float]()  # Many candidates make the same decisions.

    def compute_validation_mean(predictions: Predictions, is_copied: bool) -> float:
        key = is_copied, hashlib.sha256(np.packbits(predictions.decisions).tobytes()).digest()
        if key not in cached_means:
            cached_means[key] = run.evaluate(predictions, "val").scores["mean"]
        return cached_means[key]

    means = []
    for decoder in candidates:
        decided = decode_predictions(val_predictions, decoder)
        # Without probabilities the scorer skips mAP, which is slow and is not what is tuned.
        if not run.dataset.get_scorer().mean_uses_probabilities:
            decided = replace(decided, segment_prob=None, intervals=None)
        copied = copy_classes_to_all_segments(decided, run.dataset)
        means.append([compute_validation_mean(decided, False), compute_validation_mean(copied, True)])
    best_index, best_copied_index = np.argmax(means, axis=0)
    return candidates[best_index], candidates[best_copied_index]


class RescoredRun(NamedTuple):
    evaluation: Evaluation
    decoder: ModuleConfig
    copied_evaluation: Evaluation  # of `copy_classes_to_all_segments`


def rescore_run(run: RunEvaluator, decoder: str = "own") -> RescoredRun:
    """Score the test split under `decoder` (own, han, coleaf or tuned), with and without its timing.

    With `tuned`, the copied classes get their own thresholds. Those tuned for the timed predictions would
    understate their score, and so overstate the gain from timing.
    """
    if decoder == "tuned":
        decoder_config, copied_config = _tune_decoders(run)
    else:
        decoder_config = copied_config = run.decoder if decoder == "own" else COMMON_DECODERS[decoder]
    predictions = run.load_predictions("test", decoder_config)
    to_copy = predictions if copied_config == decoder_config else run.load_predictions("test", copied_config)
    return RescoredRun(
        run.evaluate(predictions),
        decoder_config,
        run.evaluate(copy_classes_to_all_segments(to_copy, run.dataset)),
    )


def describe_decoder(decoder_config: ModuleConfig) -> str:
    name = _DECODER_NAMES.get(decoder_config["type"], decoder_config["type"])
    return f"{name} {'/'.join(map(str, get_thresholds(decoder_config).values()))}".strip()
