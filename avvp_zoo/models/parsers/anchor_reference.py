"""The two-branch parser of CoLeaF (Sardari et al., ECCV 2024)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.models.assembly import ModuleConfig
from avvp_zoo.models.losses.objective import Objective
from avvp_zoo.models.parsers.branch import Branch
from avvp_zoo.models.parsers.single import SingleBranchParser
from avvp_zoo.models.slots import BRANCH_SLOTS, SLOTS
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Step


@MODELS.register_module()
class AnchorReferenceParser(SingleBranchParser):
    """A model with two branches, as in CoLeaF: an anchor, which alone predicts, and a reference.

    The reference is used only in training. A loss on either branch sees the other's prediction as
    `step.peer`.

    Args:
        reference: The reference's slots, `width` and `head_dropout`. By default, it gets a separate copy of
            the anchor's fusion, temporal block and gate.
        reference_losses: The losses that train the reference, by name.
        **anchor: The anchor's arguments, as for `SingleBranchParser`.
    """

    replayable = True
    supports_one_modality = True
    has_peers = True
    loss_groups: ClassVar = {"losses": "objective", "reference_losses": "reference_objective"}
    training_branches = ("reference",)

    def __init__(
        self, reference: Mapping[str, Any], reference_losses: Mapping[str, ModuleConfig | None], **anchor: Any
    ) -> None:
        super().__init__(**anchor)
        valid_keys = (*BRANCH_SLOTS, "width", "head_dropout")
        if unknown_keys := [key for key in reference if key not in valid_keys]:
            key = unknown_keys[0]
            raise AVVPError(f"model.reference has no slot {key!r}. {suggest_name(key, valid_keys)}")
        width = reference.get("width", self.width)
        head_dropout = reference.get("head_dropout", (0.0, 0.0))
        slots = self.get_branch_slots({**anchor, "reference": reference})["reference"]
        self.reference = Branch(self.spec, width, slots, head_dropout)
        self.reference_objective = Objective(reference_losses, self.spec, self.width)
        self._check_needs(self.reference, self.reference_objective)

    @classmethod
    def get_branch_slots(cls, config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
        inherited_slots = {name: config.get(name) for name, slot in SLOTS.items() if slot.inherited}
        return super().get_branch_slots(config) | {
            "reference": {**inherited_slots, **(config.get("reference") or {})}
        }

    @classmethod
    def get_inference_config(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        inference_config = super().get_inference_config(config)
        if cls is not AnchorReferenceParser:  # A subclass may use the reference branch to predict.
            return inference_config | {"reference_losses": {}}
        inference_config.pop("reference", None)
        return inference_config | {"type": SingleBranchParser.__name__}

    def compute_loss_terms(self, step: Step, active: Tensor | None) -> dict[str, Tensor]:
        reference, _ = self.reference(step.batch, active)
        reference_step = replace(
            step, prediction=reference, peer=step.prediction, **self.reference.get_entry_points(step.batch)
        )
        reference_terms = self.reference_objective(reference_step)
        anchor_terms = self.objective(replace(step, peer=reference))
        return anchor_terms | {
            name.replace("loss_", "loss_reference_", 1): term for name, term in reference_terms.items()
        }
