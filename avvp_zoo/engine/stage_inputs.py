"""Loading the inputs of a planned stage, once its upstream stages have run."""

from dataclasses import replace
from typing import Any

import torch

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import is_open_vocabulary, replace_classes
from avvp_zoo.config.settings import ModuleConfig, Settings
from avvp_zoo.data.features.compatibility import check_feature_compatibility, check_no_leakage
from avvp_zoo.engine.plan_types import PlannedStage
from avvp_zoo.engine.stage_graph import StageGraph, StageNode
from avvp_zoo.engine.stage_plans import attach_pseudo_labels, plan_stage
from avvp_zoo.engine.staging import Stage, StageInputs
from avvp_zoo.registry import STAGES
from avvp_zoo.structures import Lineage
from avvp_zoo.utils.devices import choose_device


def _load_teacher(path: str, stage_plan: PlannedStage) -> Checkpoint:
    checkpoint = stage_plan.teacher or Checkpoint.load(path)
    train = stage_plan.data["train"]
    check_feature_compatibility(checkpoint.spec, train, path)
    if stage_plan.teacher is None:  # Planning has checked any other teacher.
        for data in stage_plan.held_out_data:
            check_no_leakage(checkpoint.spec.lineage, data, path)
    if stage_plan.teacher_text and is_open_vocabulary(checkpoint, checkpoint.parse_settings()):
        return replace_classes(checkpoint, train.dataset.classes, stage_plan.teacher_text)
    return checkpoint


def load_stage_inputs(
    stage: Stage, stage_plan: PlannedStage, settings: Settings, device: torch.device
) -> StageInputs:
    """Return the argument of `stage.run`.

    Args:
        stage: The stage, built with the outputs of its upstream stages.
        settings: The unbound settings of the run, with its final seed.
    """
    seed = settings.randomness.seed or 0
    if stage_plan.plan is not None:
        return StageInputs({}, {}, None, stage_plan.plan, seed, Lineage())
    needs = stage.needs(settings)
    data = stage_plan.data
    lineage = Lineage(modality_labels=data["train"].has_modality_labels)
    teacher = None
    if needs.teacher is not None:
        checkpoint = _load_teacher(needs.teacher, stage_plan)
        lineage |= checkpoint.get_downstream_lineage()
        teacher = checkpoint.build().to(device)
    if needs.tunes:
        lineage |= replace(data["val"].get_lineage(), validation_chose=frozenset(["thresholds"]))
    label_lineage = stage_plan.label_lineage
    if needs.pseudo_labels is not None and not data["train"].pseudo_labels:
        data, label_lineage = attach_pseudo_labels(
            data, needs.pseudo_labels, stage_plan.data_needs, settings.skip_missing
        )
    return StageInputs(data, stage_plan.text, teacher, None, seed, lineage | label_lineage)


def prepare_standalone_stage(stage_config: ModuleConfig, graph: StageGraph) -> tuple[Any, StageInputs]:
    """Return a stage that trains nothing, and its inputs, for a command that runs it outside `graph`."""
    settings = graph.unbound_settings
    stage = STAGES.build(stage_config)
    stage_plan = plan_stage(StageNode(stage_config, dependencies={}), settings, upstream={})
    return stage, load_stage_inputs(stage, stage_plan, settings, choose_device(settings.device))
