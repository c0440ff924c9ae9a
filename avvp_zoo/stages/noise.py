"""Estimating JoMoLD's noise ratios from a trained model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.features.compatibility import check_data_compatibility
from avvp_zoo.data.features.lineage import write_lineage
from avvp_zoo.data.tables.noise_ratios import estimate_noise_ratios, write_noise_ratios
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.inference.splits import iter_batches
from avvp_zoo.registry import STAGES
from avvp_zoo.utils.locking import lock_directory


@STAGES.register_module()
@dataclass
class NoiseRatios(Stage):
    """Estimates JoMoLD's noise ratios, as `avvp noise` does. Its output is their table.

    A noise ratio is the fraction of a class's video-level labels that are wrong in one modality.

    Args:
        checkpoint: The checkpoint of a model that was trained without cross-attention.
    """

    checkpoint: str

    def needs(self, settings: Settings) -> StageNeeds:
        return StageNeeds(teacher=self.checkpoint)

    def check(self, inputs: StageInputs) -> None:
        assert inputs.teacher is not None
        check_data_compatibility(inputs.teacher.spec, inputs.data["train"], self.checkpoint)

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        return self.write_table(inputs, folder / "noise_ratios.tsv")

    @torch.no_grad()
    def write_table(self, inputs: StageInputs, table_path: Path) -> Path:
        assert inputs.teacher is not None
        train = inputs.data["train"]
        check_data_compatibility(inputs.teacher.spec, train, self.checkpoint)
        prob: dict[str, np.ndarray] = {}
        for batch in iter_batches(inputs.teacher, train):
            _, unimodal = inputs.teacher.predict_full_and_unimodal(batch, with_unimodal=True)
            assert unimodal is not None
            prob.update(zip(batch.names, unimodal.modality_prob.transpose(0, 1).numpy(force=True)))
        ratios = estimate_noise_ratios(np.stack([prob[name] for name in train.names]), train.labels)
        with lock_directory(table_path.parent, table_path.stem):  # The stem also names the lineage's file.
            write_lineage(table_path, inputs.lineage)
            write_noise_ratios(table_path, ratios, train.dataset.classes)
        return table_path
