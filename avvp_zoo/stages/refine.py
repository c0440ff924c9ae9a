"""EviPLS's refinement of pseudo labels between two rounds of training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.features.compatibility import check_data_compatibility
from avvp_zoo.data.features.pseudo_labels import LabelRecord
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.splits import iter_batches
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.registry import STAGES
from avvp_zoo.stages.pseudo_labels import write_labels
from avvp_zoo.utils.console import logger

_EVIDENCE_KEY = "segment_evidence"


def refine_labels(labels: np.ndarray, evidence: np.ndarray, blend: float) -> np.ndarray:
    """Return refined (..., C) `labels`, from their (..., C, 2) `evidence` of presence and of absence."""
    strength = evidence.sum(-1) + 1
    prob = evidence[..., 0] / strength
    certainty = (1 - 2 / strength).clip(0)
    weight = blend * certainty
    return (1 - weight) * labels + weight * prob


@STAGES.register_module()
@dataclass
class RefineLabel(Stage):
    """EviPLS's refinement, which moves pseudo labels towards a model's prediction where that is certain.

    With the pseudo labels s, and the model's evidence e⁺ of presence and e⁻ of absence:

        S = e⁺ + e⁻ + 1;  η = blend · max(0, 1 − 2 / S);  s ← (1 − η) s + η e⁺ / S

    The video-level labels do not mask the result, except that a label of only one modality is 0 in the other.
    The stage's output is the directory of the new labels.

    Args:
        checkpoint: The checkpoint of a model whose head provides the extra `segment_evidence`.
        labels: The directory of the pseudo labels s.
        blend: The maximum weight of the prediction in a refined label.
    """

    checkpoint: str
    labels: str
    blend: float = 0.3

    def __post_init__(self) -> None:
        if not 0 <= self.blend <= 1:
            raise ValueError(f"blend must be a number from 0 to 1, got {self.blend!r}")

    def needs(self, settings: Settings) -> StageNeeds:
        return StageNeeds(teacher=self.checkpoint, pseudo_labels=self.labels, teacher_extras=(_EVIDENCE_KEY,))

    @torch.no_grad()
    def _iter_refined_labels(
        self, model: SingleBranchParser, train: SplitData
    ) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield each video's name with a modality and its (T, C) labels."""
        for batch in iter_batches(model, train):
            evidence = model(batch).extras[_EVIDENCE_KEY]
            lengths = batch.mask.sum(1).tolist()
            for modality, labels in batch.pseudo_labels.items():
                modality_evidence = evidence[model.spec.modalities.index(modality)].numpy(force=True)
                refined = refine_labels(labels.numpy(force=True), modality_evidence, self.blend)
                for name, video_labels, length in zip(batch.names, refined, lengths):
                    yield name, modality, video_labels[:length]

    def check(self, inputs: StageInputs) -> None:
        assert inputs.teacher is not None
        check_data_compatibility(inputs.teacher.spec, inputs.data["train"], self.checkpoint)

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        assert inputs.teacher is not None
        train = inputs.data["train"]
        dataset = train.dataset
        check_data_compatibility(inputs.teacher.spec, train, self.checkpoint)
        if inputs.teacher.spec.classes != dataset.classes:
            raise AVVPError(
                f"{self.checkpoint} was trained on different classes from those in {dataset.root}, or on a "
                "different order of them. First fine-tune it on this data, with load_from."
            )
        refined = {
            (name, modality): video_labels
            for name, modality, video_labels in self._iter_refined_labels(inputs.teacher, train)
        }
        for modality, files in dataset.get_label_files(folder).items():
            if modality in train.pseudo_labels:
                labels = np.concatenate([refined[name, modality] for name in train.names])
                write_labels(files, inputs, labels, LabelRecord(dataset.classes))
        logger.info(f"Refined the pseudo labels of {len(train):,} training videos.")
        return folder
