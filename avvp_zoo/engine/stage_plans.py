"""Planning a config's stages: opening, validating and fingerprinting the inputs of each."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import build_dataset_text_requests
from avvp_zoo.config.code_hashing import hash_built_in_code, hash_user_code
from avvp_zoo.config.settings import ModuleConfig, Settings
from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.features.compatibility import check_no_leakage
from avvp_zoo.data.features.extractor_config import ExtractorConfig
from avvp_zoo.data.features.pseudo_labels import read_label_lineage
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import compute_input_checksums
from avvp_zoo.engine.plan_types import Plan, PlannedStage
from avvp_zoo.engine.stage_datasets import has_same_features, override_dataset, resolve_teacher_dataset
from avvp_zoo.engine.stage_graph import StageGraph, StageNode, is_reference
from avvp_zoo.engine.staging import StageNeeds
from avvp_zoo.engine.user_code import check_teacher_code
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.assembly import find_extra_providers
from avvp_zoo.models.building import (
    get_data_needs,
    get_inference_config,
    get_module_classes,
    needs_class_embeddings,
)
from avvp_zoo.registry import DATASETS, STAGES, fill_constructor_defaults, get_registered_class
from avvp_zoo.structures import DataNeeds, Grid, Lineage
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.utils.hashing import hash_values, replace_paths_with_checksums

type PlanBuilder = Callable[[Settings], Plan]


def attach_pseudo_labels(
    data: Mapping[str, SplitData], label_dir: str, needs: DataNeeds, skip_missing: bool
) -> tuple[dict[str, SplitData], Lineage]:
    """Return `data` with the pseudo labels in `label_dir` in its training split, and their lineage."""
    dataset = copy(data["train"].dataset)
    dataset.label_folder = label_dir
    needs = replace(needs, pseudo_labels="training")
    train = open_checked_splits(dataset, ["train"], needs, skip_missing)["train"]
    lineage = Lineage()
    for modality in train.pseudo_labels:
        lineage |= read_label_lineage(dataset.get_label_files()[modality].folder)
    return {**data, "train": train}, lineage


def _open_held_out_splits(
    dataset: Dataset, needs: DataNeeds, settings: Settings, opened_data: Mapping[str, SplitData]
) -> list[SplitData]:
    splits = list(filter(dataset.has_split, ["val", "test"] if settings.validate else ["test"]))
    unopened_splits = [split for split in splits if split not in opened_data]
    data = {**opened_data, **open_checked_splits(dataset, unopened_splits, needs, settings.skip_missing)}
    return [data[split] for split in splits]


class _TeacherInfo(NamedTuple):
    """The properties of a teacher that are available before it is trained."""

    settings: Settings  # unbound
    classes: list[str]
    extractor_config: ExtractorConfig | None
    grid: Grid
    modalities: tuple[str, ...]
    checkpoint: Checkpoint | None = None  # None if an upstream stage writes it


def _get_teacher_info(
    teacher: str | None, node: StageNode, upstream: Mapping[str, PlannedStage]
) -> _TeacherInfo | None:
    if teacher is None:
        return None
    if teacher not in node.dependencies:
        checkpoint = Checkpoint.load(teacher)
        settings = StageGraph.from_settings(checkpoint.parse_settings()).unbound_settings
        spec = checkpoint.spec
        return _TeacherInfo(settings, spec.classes, spec.recipe, spec.grid, spec.modalities, checkpoint)
    if (plan := upstream[node.dependencies[teacher]].plan) is None:
        raise AVVPError(
            f"{teacher} cannot be a teacher, because that stage does not train a model. Name a stage of "
            "type Train."
        )
    dataset = plan.dataset
    return _TeacherInfo(
        plan.graph.unbound_settings,
        dataset.classes,
        dataset.get_extractor_config(),
        dataset.grid,
        dataset.modalities,
    )


def _check_modalities(stage_type: str, needs: StageNeeds, dataset: Dataset) -> None:
    if missing := [modality for modality in needs.modalities if modality not in dataset.modalities]:
        raise AVVPError(
            f"The stage {stage_type} needs {' and '.join(needs.modalities)} features, because "
            f"{needs.modality_reason}, but {dataset.features_dir or dataset.root} has no {missing[0]} "
            "features. Add them with `avvp extract` or `avvp import-features`, or use a config that does not "
            "need them."
        )


def _check_teacher_data(name: str | None, teacher: _TeacherInfo, dataset: Dataset) -> None:
    """Reject a teacher that cannot predict on `dataset`, before any stage trains."""
    if teacher.modalities != dataset.modalities:
        raise AVVPError(
            f"The teacher {name} reads {' and '.join(teacher.modalities)} features, but "
            f"{dataset.features_dir or dataset.root} has {' and '.join(dataset.modalities)} features. Use "
            "a teacher that was trained on the same modalities."
        )
    if teacher.grid != dataset.grid:
        raise AVVPError(
            f"The teacher {name} predicts segments of {teacher.grid.seconds:g} s, but {dataset.root} is read "
            f"in segments of {dataset.grid.seconds:g} s. Use a teacher that was trained on this grid, or set "
            f"dataset.segment_seconds={teacher.grid.seconds:g} on a `custom` root."
        )


def _check_teacher_extras(stage_type: str, needs: StageNeeds, module_classes: list[type]) -> None:
    for extra in needs.teacher_extras:
        if not any(extra in getattr(cls, "provides", ()) for cls in module_classes):
            raise AVVPError(
                f"The stage {stage_type} needs the extra {extra!r}, an output that its teacher "
                f"{needs.teacher} does not provide. Use a teacher with "
                f"{' or '.join(find_extra_providers(extra)) or 'a module that provides it'}."
            )


def plan_stage(
    node: StageNode,
    settings: Settings,
    upstream: Mapping[str, PlannedStage],
    build_plan: PlanBuilder | None = None,
    run_data: Mapping[str, SplitData] | None = None,
) -> PlannedStage:
    """Open and validate the inputs of a stage, without running it.

    Args:
        settings: The unbound settings of the run that the stage belongs to.
        upstream: The planned stages, which must include the dependencies of `node`.
        build_plan: Plans the config that the stage trains, if it trains one.
        run_data: The splits that the run has opened, which are reused for the teacher's leakage check.
    """
    stage = STAGES.build(node.config)
    needs = stage.needs(settings)
    classes = [type(stage)]
    if needs.trains is not None:
        assert build_plan is not None
        plan = build_plan(needs.trains)
        upstream_fingerprints = [upstream[name].fingerprint for name in node.dependencies.values()]
        code = [hash_user_code(classes), hash_built_in_code(classes)]
        seed = plan.settings.randomness.seed
        return PlannedStage(node, hash_values(plan.fingerprint, seed, upstream_fingerprints, code), plan)

    teacher = _get_teacher_info(needs.teacher, node, upstream)
    dataset_config: ModuleConfig = settings.dataset
    input_needs = DataNeeds(average_frames=True)
    if teacher is not None:
        model = get_inference_config(teacher.settings.model)
        _check_teacher_extras(node.config["type"], needs, get_module_classes(model))
        classes += get_module_classes(model)
        input_needs = get_data_needs(model).drop_labels()
        dataset_config = resolve_teacher_dataset(teacher.settings, settings.dataset, is_trained=True)
        dataset_config = {**dataset_config, "pseudo_labels": None}
    dataset_config = override_dataset(dataset_config, needs.dataset)
    dataset = open_dataset(dataset_config, settings.data_root)
    with_val = needs.tunes or (needs.scores and settings.validate and dataset.has_split("val"))
    splits = ["train", "val"] if with_val else ["train"]
    data = open_checked_splits(dataset, splits, input_needs, settings.skip_missing)
    _check_modalities(node.config["type"], needs, dataset)
    stored_teacher = teacher.checkpoint if teacher else None
    held_out_data = []
    if teacher is not None:  # A teacher that was trained on a held-out video would leak it to the student.
        _check_teacher_data(needs.teacher, teacher, dataset)
        shared_data = run_data if run_data and has_same_features(dataset_config, settings.dataset) else {}
        held_out_data = _open_held_out_splits(dataset, input_needs, settings, {**shared_data, **data})
    if stored_teacher is not None:
        stored_teacher = check_teacher_code(stored_teacher, data["train"], settings.allow_code_changes)
        for split_data in held_out_data:
            check_no_leakage(stored_teacher.spec.lineage, split_data, needs.teacher)
    label_lineage = Lineage()
    # An upstream stage's labels do not exist yet. That stage's fingerprint represents them.
    if needs.pseudo_labels is not None and not is_reference(needs.pseudo_labels):
        data, label_lineage = attach_pseudo_labels(
            data, needs.pseudo_labels, input_needs, settings.skip_missing
        )

    space = TextSpace.from_dataset(settings.text_encoders, dataset)
    text = space.build_requests(stage.sentences(data["train"], space))
    teacher_text = {}
    if teacher is not None and teacher.classes != dataset.classes and needs_class_embeddings(model):
        teacher_text = build_dataset_text_requests(teacher.settings, dataset, teacher.extractor_config)

    bound_config = node.bind_references(lambda name: upstream[name].fingerprint)
    hashed_config = replace_paths_with_checksums(fill_constructor_defaults(STAGES, bound_config))
    teacher_contents = {name: request.compute_fingerprint() for name, request in teacher_text.items()}
    contents = [compute_input_checksums(data, text), teacher_contents]
    classes.append(get_registered_class(DATASETS, dataset_config))
    # A run directory or a Hub address may resolve to other weights later.
    weights = stored_teacher and stored_teacher.compute_checksum()
    fingerprint = hash_values(
        hashed_config, contents, weights, hash_user_code(classes), hash_built_in_code(classes)
    )
    return PlannedStage(
        node,
        fingerprint,
        None,
        data,
        text,
        teacher_text,
        input_needs,
        stored_teacher,
        held_out_data,
        label_lineage,
    )


def plan_stages(
    graph: StageGraph, build_plan: PlanBuilder, run_data: Mapping[str, SplitData]
) -> dict[str, PlannedStage]:
    """Plan the stages that the run depends on, in topological order."""
    stages: dict[str, PlannedStage] = {}
    for name in graph.sort_required_stages():
        stages[name] = plan_stage(graph.nodes[name], graph.unbound_settings, stages, build_plan, run_data)
    return stages
