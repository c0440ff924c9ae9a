"""The soft pseudo labels of UWAV (Lai et al., CVPR 2025)."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.features.pseudo_labels import LabelRecord
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.engine.training import check_labels_exist
from avvp_zoo.registry import STAGES
from avvp_zoo.stages.pseudo_labels import (
    expand_timed_video_labels,
    expand_video_labels,
    get_ground_truth_segments,
    tune_thresholds,
    write_labels,
)
from avvp_zoo.stages.teachers import build_teacher, build_teacher_prompts
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.text.templates import Sentences


def fit_thresholds(
    logits: np.ndarray, label_mask: np.ndarray, truth: np.ndarray, keep_absent: bool
) -> np.ndarray:
    """Return (C,) thresholds from three (S, C) arrays.

    A class that no video has gets −∞. One that is never true gets ∞, or −∞ if `keep_absent` is set.
    """
    thresholds = tune_thresholds(logits, label_mask, truth, np.full(logits.shape[1], -np.inf))
    return np.where(np.isposinf(thresholds), -np.inf, thresholds) if keep_absent else thresholds


def compute_soft_labels(
    logits: np.ndarray, label_mask: np.ndarray, thresholds: np.ndarray, temperature: float
) -> np.ndarray:
    """Return y σ((z − θ) / temperature). A θ of −∞ becomes the class's minimum logit minus 1.

    A temperature of 0 gives y 1[z > θ].
    """
    if temperature == 0:
        return label_mask & (logits > thresholds)
    thresholds = np.where(np.isneginf(thresholds), logits.min(0) - 1, thresholds)
    return label_mask * (1 + np.tanh((logits - thresholds) / temperature / 2)) / 2


@STAGES.register_module()
@dataclass
class SoftLabel(Stage):
    """Generates UWAV's soft pseudo labels from a teacher's logits z. Its output is their directory.

        label = y σ((z − θ) / τ)

    Here y is the video-level label. Each class's threshold θ is fitted to the validation split's event times.

    Args:
        checkpoint: The teacher's checkpoint. Without one, the logits are the similarities of CLAP and CLIP
            features to each class's text.
        dataset: Overrides of the run's `dataset`, which select the features that the teacher reads.
        temperature: The temperature, τ. The authors' code has 2, and their paper 1. With 0 the labels are
            hard, as in EviPLS.
        keep_absent: Whether a class that validation never shows in a modality is kept there, in every segment
            of its videos, as in the authors' code. By default it is kept in none.
    """

    checkpoint: str | None = None
    dataset: Mapping[str, Any] | None = None
    temperature: float = 2.0
    keep_absent: bool = False

    def needs(self, settings: Settings) -> StageNeeds:
        return StageNeeds(teacher=self.checkpoint, tunes=True, dataset=self.dataset or {})

    def sentences(self, train: SplitData, space: TextSpace) -> Mapping[str, Sentences]:
        return {} if self.checkpoint else build_teacher_prompts(train.dataset.classes, space, None)

    def _to_logits(self, scores: np.ndarray) -> np.ndarray:
        return torch.from_numpy(scores).double().logit(1e-12).numpy() if self.checkpoint else scores

    def check(self, inputs: StageInputs) -> None:
        check_labels_exist(inputs.data["train"])
        teacher = build_teacher(inputs)
        get_ground_truth_segments(inputs.data["val"], teacher.modalities[0])

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        train = inputs.data["train"]
        val = inputs.data["val"]
        teacher = build_teacher(inputs)
        train_scores = teacher.compute_scores(train)
        for modality, val_scores in teacher.compute_scores(val).items():
            truth = get_ground_truth_segments(val, modality)
            thresholds = fit_thresholds(
                self._to_logits(val_scores), expand_timed_video_labels(val, modality), truth, self.keep_absent
            )
            logits = self._to_logits(train_scores[modality])
            labels = compute_soft_labels(
                logits, expand_video_labels(train, modality), thresholds, self.temperature
            )
            record = LabelRecord(train.dataset.classes, masked=True, tuned=True)
            write_labels(train.dataset.get_label_files(folder)[modality], inputs, labels, record)
        return folder
