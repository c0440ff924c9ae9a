"""The results of planning. `plan.py` and `stage_plans.py` build them, and all later steps read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.user_code import UserCode
from avvp_zoo.config import list_configs, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import Dataset
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import Checksums
from avvp_zoo.engine.setup import describe_data
from avvp_zoo.engine.stage_graph import StageGraph, StageNode
from avvp_zoo.models.building import get_prompt_templates
from avvp_zoo.structures import DataNeeds, DataSpec, Lineage
from avvp_zoo.text.embedding import TextRequest, embed_requests
from avvp_zoo.text.templates import TENCATS_TEMPLATES


def load_built_in_settings(name: str) -> Settings | None:
    """Return the settings of the built-in config `name`, or None if there is none."""
    path = list_configs().get(name)
    return None if path is None else load_settings(path)


@dataclass(frozen=True)
class PlannedStage:
    """A stage whose inputs are opened, validated and fingerprinted.

    Attributes:
        plan: The plan to train, if the stage trains a config. The remaining fields are then empty.
        teacher_text: The prompts of the dataset's classes, if the teacher was trained on other classes.
        data_needs: The requirements that `data` was opened with.
        teacher: The teacher's checkpoint, unless an upstream stage writes it.
        held_out_data: The splits that the teacher must not have learned from, with the teacher's features.
        label_lineage: The lineage of the pseudo labels in `data`, unless an upstream stage writes them.
    """

    node: StageNode
    fingerprint: str
    plan: "Plan | None" = None
    data: Mapping[str, SplitData] = field(default_factory=dict)
    text: Mapping[str, TextRequest] = field(default_factory=dict)
    teacher_text: Mapping[str, TextRequest] = field(default_factory=dict)
    data_needs: DataNeeds = field(default_factory=DataNeeds)
    teacher: Checkpoint | None = None
    held_out_data: Sequence[SplitData] = ()
    label_lineage: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Plan:
    """A resolved and validated config.

    Attributes:
        settings: The settings with all defaults filled in. References stay as written, and are stored so.
        stages: The stages that the run depends on, in topological order.
        selection_metric: The validation metric that selects the best epoch.
        initial_checkpoint: The checkpoint in `load_from`.
        inherited_lineage: The lineage of the pseudo labels, the noise ratios and `initial_checkpoint`.
        contents: The checksums of the data, the prompts, the code and the stages.
        fingerprint: A hash of all that determines the result except the seed, so it is equal across seeds.
        built_in_settings: The settings of the built-in config with the same name, if there is one.
    """

    settings: Settings
    graph: StageGraph
    data: dict[str, SplitData]
    text: dict[str, TextRequest]
    stages: dict[str, PlannedStage]
    selection_metric: str
    initial_checkpoint: Checkpoint | None
    inherited_lineage: Lineage
    contents: Checksums
    user_code: UserCode = field(default_factory=UserCode, kw_only=True)  # as it was before training
    fingerprint: str
    built_in_settings: Settings | None = None

    @property
    def dataset(self) -> Dataset:
        return self.data["train"].dataset

    def replace_settings(self, **changes: Any) -> Self:
        """Return a copy with other output paths or another seed. No change may affect the fingerprint."""
        return replace(self, settings=replace(self.settings, **changes))

    def build_data_spec(self, resume_checkpoint: Checkpoint | None = None) -> DataSpec:
        """Return the model's `DataSpec`. A checkpoint's text embeddings are loaded with its weights."""
        checkpoint = resume_checkpoint or self.initial_checkpoint
        if checkpoint and self._has_same_prompts(checkpoint):
            prompts = checkpoint.spec.prompts
        else:
            prompts = embed_requests(self.text)
        spec = describe_data(self.settings, self.data["train"], prompts)
        lineage = self.inherited_lineage | spec.lineage
        if "val" in self.data:
            lineage |= self.data["val"].get_lineage()
        if resume_checkpoint:  # An older format stores the count of the timed videos, not their names.
            stored_lineage = resume_checkpoint.spec.lineage
            lineage = replace(stored_lineage | lineage, timed=stored_lineage.timed)
        return replace(spec, lineage=lineage)

    def _has_same_prompts(self, checkpoint: Checkpoint) -> bool:
        model = checkpoint.config["model"]
        spec = checkpoint.spec
        templates = (model.get("text_source") or model).get("templates") or TENCATS_TEMPLATES
        expected = (
            get_prompt_templates(self.settings.model),
            self.dataset.classes,
            self.dataset.get_extractor_config(),
            self.text.keys(),
        )
        return (templates, spec.classes, spec.recipe, spec.prompts.keys()) == expected
