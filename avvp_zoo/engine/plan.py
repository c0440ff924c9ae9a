"""Resolving a config into a `Plan`, and binding the outputs of its stages to that plan."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from pathlib import Path

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.user_code import DEFINITION_PREFIX, USER_CODE_PREFIX
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import open_dataset
from avvp_zoo.data.features.compatibility import check_no_leakage
from avvp_zoo.data.features.lineage import read_lineage
from avvp_zoo.data.features.pseudo_labels import read_label_lineage
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import (
    BUILT_IN_CODE_KEY,
    Checksums,
    compute_input_checksums,
    compute_run_checksums,
    get_fingerprinted_settings,
)
from avvp_zoo.engine.plan_types import Plan, PlannedStage, load_built_in_settings
from avvp_zoo.engine.runner.config import validate_mmengine_configs
from avvp_zoo.engine.runner.validation import validate_hooks_and_schedulers
from avvp_zoo.engine.setup import (
    build_text_requests,
    mock_text_requests,
    open_splits,
    resolve_selection_metric,
)
from avvp_zoo.engine.stage_datasets import SUPERVISION_KEYS
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.engine.stage_plans import plan_stages
from avvp_zoo.engine.user_code import record_user_code
from avvp_zoo.models.building import build_model, fill_model_defaults, get_data_needs
from avvp_zoo.registry import DATASETS, fill_constructor_defaults
from avvp_zoo.structures import Lineage
from avvp_zoo.utils.hashing import hash_values


def fill_config_defaults(settings: Settings) -> Settings:
    """Fill in the modules' constructor defaults, so that a stored config is unaffected if they change."""
    return replace(
        settings,
        model=fill_model_defaults(settings.model),
        dataset=fill_constructor_defaults(DATASETS, settings.dataset),
    )


def _load_upstream_models(
    settings: Settings, data: Mapping[str, SplitData], initial_checkpoint: Checkpoint | None = None
) -> tuple[Checkpoint | None, Lineage]:
    """Return the checkpoint in `load_from`, and the lineage that the run inherits from all other models.

    Args:
        initial_checkpoint: That checkpoint, if planning has loaded it. Its file may have changed since.

    Raises:
        AVVPError: If one of those models was trained on a held-out video of `data`.
    """
    if initial_checkpoint is None and settings.load_from:
        initial_checkpoint = Checkpoint.load(settings.load_from)
    train = data["train"]
    label_dirs = [train.dataset.get_label_files()[modality].folder for modality in train.pseudo_labels]
    lineages = {f"The teacher of {label_dir}": read_label_lineage(label_dir) for label_dir in label_dirs}
    if ratios_path := settings.dataset.get("noise_ratios"):
        lineages[f"The model behind {ratios_path}"] = read_lineage(Path(ratios_path))
    if initial_checkpoint is not None:
        lineages[str(initial_checkpoint.path)] = initial_checkpoint.get_downstream_lineage()
    for source, lineage in lineages.items():
        for split_data in data.values():
            check_no_leakage(lineage, split_data, source)
    return initial_checkpoint, reduce(or_, lineages.values(), Lineage())


def _get_stage_contents(stages: Mapping[str, PlannedStage]) -> Checksums:
    return {f"stage {name}": stage.fingerprint for name, stage in stages.items()}


def make_plan(settings: Settings, with_test: bool = True) -> Plan:
    """Resolve a config, and validate all that can be validated before training, in its stages too."""
    settings = fill_config_defaults(settings)
    validate_mmengine_configs(settings)
    graph = StageGraph.from_settings(settings)
    dataset = open_dataset(graph.unbound_settings.dataset, settings.data_root)
    if "noise_ratios" in graph.pending_dataset_keys and len(dataset.modalities) == 1:
        # A noise ratio is the fraction of labels that belong only to the other modality.
        graph = StageGraph.from_settings(
            replace(settings, dataset={**settings.dataset, "noise_ratios": None})
        )
    selection_metric = resolve_selection_metric(settings, dataset)
    splits = ["train", "val"] if settings.validate else ["train"]
    if with_test and dataset.has_split("test"):
        splits.append("test")
    data = open_splits(dataset, splits, graph.unbound_settings, graph.pending_dataset_keys)
    validate_hooks_and_schedulers(settings, data.get("val"))
    stages = plan_stages(graph, partial(make_plan, with_test=False), data)
    text = build_text_requests(settings, dataset)
    checkpoint, lineage = _load_upstream_models(graph.unbound_settings, data)
    contents = compute_input_checksums(data, text) | compute_run_checksums(
        settings, data["train"], checkpoint, lineage
    )
    contents |= _get_stage_contents(stages)
    hashed = {
        key: value for key, value in get_fingerprinted_settings(settings).items() if key != "randomness.seed"
    }
    fingerprint = hash_values(hashed, contents)
    plan = Plan(
        settings,
        graph,
        data,
        text,
        stages,
        selection_metric,
        checkpoint,
        lineage,
        contents,
        fingerprint,
        load_built_in_settings(settings.name),
    )
    plan = replace(plan, user_code=record_user_code(settings, dataset))
    if stages:  # Report an invalid model config before the teachers train.
        build_model(
            settings.model, replace(plan, text=mock_text_requests(text, data["train"])).build_data_spec()
        )
    return plan


def bind_stage_outputs(plan: Plan, outputs: Mapping[str, str]) -> Plan:
    """Return `plan` with the stages' `outputs` among its inputs. Its settings and fingerprint are unchanged.

    Only the splits and prompts that an output can affect are opened again.
    """
    if not plan.stages:
        return plan
    settings = plan.graph.bind_outputs(outputs)
    data, text = plan.data, plan.text
    if bound_keys := plan.graph.pending_dataset_keys:
        dataset = open_dataset(settings.dataset, settings.data_root)
        splits = list(data) if get_data_needs(settings.model).pseudo_labels == "every split" else ["train"]
        if not bound_keys <= SUPERVISION_KEYS:  # A user-defined dataset may take any input from a stage.
            splits, text = list(data), build_text_requests(settings, dataset)
        data = data | open_splits(dataset, splits, settings)
    checkpoint, lineage = _load_upstream_models(settings, data, plan.initial_checkpoint)
    contents = compute_input_checksums(data, text) | compute_run_checksums(
        settings, data["train"], checkpoint, lineage
    )
    contents |= _get_stage_contents(plan.stages)
    # The process runs the code that it imported, even if a file was edited while the stages ran.
    contents |= {
        key: value
        for key, value in plan.contents.items()
        if key.startswith((BUILT_IN_CODE_KEY, USER_CODE_PREFIX, DEFINITION_PREFIX))
    }
    return replace(
        plan,
        data=data,
        text=text,
        initial_checkpoint=checkpoint,
        inherited_lineage=lineage,
        contents=contents,
    )
