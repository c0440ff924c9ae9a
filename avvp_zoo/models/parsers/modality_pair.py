"""The parser with a complete branch for each modality, as in NREP (Jiang et al., TNNLS 2024)."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from avvp_zoo.models.assembly import ModuleConfig
from avvp_zoo.models.losses.objective import Objective
from avvp_zoo.models.parsers.single import SingleBranchParser
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, Prediction, Step

# The extras that a merged prediction keeps. Their first axis is the modality.
_MERGED_EXTRAS = ("segment_evidence", "modality_evidence")


def _merge_predictions(audio: Prediction, visual: Prediction) -> Prediction:
    """Return the audio of one branch's prediction with the visual of the other's."""
    assert audio.features is not None and visual.features is not None
    extra_names = [name for name in _MERGED_EXTRAS if name in audio.extras]
    return Prediction(
        segment_prob=torch.stack([audio.segment_prob[0], visual.segment_prob[1]]),
        modality_prob=torch.stack([audio.modality_prob[0], visual.modality_prob[1]]),
        video_prob=(audio.video_prob + visual.video_prob) / 2,
        extras={name: torch.stack([audio.extras[name][0], visual.extras[name][1]]) for name in extra_names},
        features=torch.stack([audio.features[0], visual.features[1]]),
        proposals=tuple(
            replace(
                first,
                logit=torch.stack([first.logit[0], second.logit[-1]]),
                distances=torch.stack([first.distances[0], second.distances[-1]]),
            )
            for first, second in zip(audio.proposals, visual.proposals)
        ),
    )


@MODELS.register_module()
class ModalityPairParser(SingleBranchParser):
    """NREP's model with two branches, of which the first predicts audio and the second visual.

    The branches are copies, and start from the same weights.

    Args:
        visual_losses: The losses that train the second branch, by name. Those in `losses` train the first.
        **audio: The other arguments, as for `SingleBranchParser`.
    """

    replayable = True
    needs_both_modalities = (
        "it has one branch for each, and each branch takes its evidence of absence from the other modality"
    )
    loss_groups: ClassVar = {"losses": "objective", "visual_losses": "visual_objective"}
    predicting_branches = ("branch", "visual_branch")

    def __init__(self, visual_losses: Mapping[str, ModuleConfig | None] | None = None, **audio: Any) -> None:
        super().__init__(**audio)
        self.visual_branch = deepcopy(self.branch)
        self.visual_objective = Objective(visual_losses or {}, self.spec, self.width)
        self._check_needs(self.visual_branch, self.visual_objective)

    def predict_full_and_unimodal(
        self, batch: Batch, with_unimodal: bool
    ) -> tuple[Prediction, Prediction | None]:
        text = self._choose_text(batch)
        audio, audio_unimodal = self.branch(batch, text and text.active, with_unimodal)
        visual, visual_unimodal = self.visual_branch(batch, text and text.active, with_unimodal)
        return _merge_predictions(audio, visual), audio_unimodal and _merge_predictions(
            audio_unimodal, visual_unimodal
        )

    def compute_loss_terms(self, step: Step, active: Tensor | None) -> dict[str, Tensor]:
        prediction, _ = self.visual_branch(step.batch, active)
        terms = self.visual_objective(
            replace(step, prediction=prediction, **self.visual_branch.get_entry_points(step.batch))
        )
        visual_terms = {name.replace("loss_", "loss_visual_branch_", 1): term for name, term in terms.items()}
        return self.objective(step) | visual_terms
