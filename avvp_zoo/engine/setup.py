"""Opening a config's data, and deriving the model's input and output sizes from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config import ConfigLike, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.data.checks import open_checked_splits
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.evaluation.protocols import get_scored_modality
from avvp_zoo.metrics.scorers import DEFAULT_METRICS
from avvp_zoo.models.building import (
    build_model,
    collect_model_prompts,
    decodes_intervals,
    get_data_needs,
    get_module_classes,
)
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import DataSpec
from avvp_zoo.text.embedding import TextRequest, TextSpace, embed_requests
from avvp_zoo.utils.paths import PathLike


def open_splits(
    dataset: Dataset, splits: Sequence[str], settings: Settings, pending_keys: Collection[str] = ()
) -> dict[str, SplitData]:
    """Validate and pack the splits as the model requires.

    Args:
        pending_keys: The keys of `settings.dataset` whose values are outputs of stages that have not run.
    """
    needs = get_data_needs(settings.model)
    if "pseudo_labels" in pending_keys:
        needs = replace(needs, pseudo_labels="none")
    elif (label_dir := settings.dataset.get("pseudo_labels")) and "train" in splits:
        if needs.pseudo_labels == "none":
            raise AVVPError(
                "dataset.pseudo_labels is set, but no module of the model reads pseudo labels. Add a loss "
                "such as PseudoLabelBCE to model.losses, or remove the setting."
            )
        if not any(files.folder.is_dir() for files in dataset.get_label_files().values()):
            raise AVVPError(
                f"dataset.pseudo_labels is {label_dir}, which has no audio/ or visual/ directory of pseudo "
                f"labels. Check the path, or generate them with `avvp label CONFIG --out {label_dir}`."
            )
    return open_checked_splits(dataset, splits, needs, settings.skip_missing)


def open_data(settings: Settings, splits: Sequence[str]) -> dict[str, SplitData]:
    """Open a config's splits without a plan, and therefore without the outputs of its stages."""
    graph = StageGraph.from_settings(settings)
    dataset = open_dataset(graph.unbound_settings.dataset, settings.data_root)
    return open_splits(dataset, splits, graph.unbound_settings, graph.pending_dataset_keys)


def resolve_selection_metric(settings: Settings, dataset: Dataset) -> str:
    """Return the metric that selects the best epoch, or `mean` if the configured one is not computed."""
    metric = settings.selection_metric
    available = dataset.get_scorer().list_metrics(dataset.audio_visual_only)
    is_interval_metric = metric == "mAP" and decodes_intervals(settings.model)
    if metric not in (*available, *DEFAULT_METRICS) and not is_interval_metric:
        raise AVVPError(f"Unknown selection_metric {metric!r}. {suggest_name(metric, available)}")
    has_only_video_labels = settings.validate and dataset.has_split("val") and not dataset.has_times("val")
    only_modality = settings.validate and dataset.has_split("val") and get_scored_modality(dataset)
    if only_modality:
        available = [f"{level}/{only_modality[0].upper()}" for level in ("segment", "event")]
    is_computed = metric in available or (is_interval_metric and dataset.get_scorer().reports_interval_map)
    return metric if is_computed and not has_only_video_labels else "mean"


def build_text_requests(settings: Settings, dataset: Dataset) -> dict[str, TextRequest]:
    """Return the prompts that the model needs embedded, by their keys in `spec.prompts`."""
    space = TextSpace.from_dataset(settings.text_encoders, dataset)
    return space.build_requests(collect_model_prompts(settings.model, dataset.classes, dataset.modalities))


def mock_text_requests(requests: Mapping[str, TextRequest], train: SplitData) -> dict[str, TextRequest]:
    """Return `requests` with random embeddings for those that would load a text encoder."""
    # An encoder of unknown width is assumed to match its modality's first stream.
    feature_widths = {spec.modality: spec.width for spec in reversed(train.get_input_specs().values())}
    return {
        name: replace(
            request, stored_embeddings=request.mock_embeddings(feature_widths.get(request.modality, 1))
        )
        for name, request in requests.items()
    }


def describe_data(
    settings: Settings, train: SplitData, prompts: dict[str, np.ndarray] | None = None
) -> DataSpec:
    """Return the `DataSpec` of a training split. If `prompts` is None, the model's prompts are embedded."""
    dataset = train.dataset
    inputs = train.get_input_specs()
    if any(getattr(cls, "needs_covariances", False) for cls in get_module_classes(settings.model)):
        for name, store in train.features.items():
            inputs[name] = replace(inputs[name], covariances=store.compute_covariances())
    return DataSpec(
        classes=dataset.classes,
        inputs=inputs,
        prompts=embed_requests(build_text_requests(settings, dataset)) if prompts is None else prompts,
        noise_ratios=dataset.get_noise_ratios(),
        recipe=dataset.get_extractor_config(),
        window=int(train.lengths.clip(max=settings.train_dataloader.crop_segments).max()),
        lineage=train.get_lineage(),
        labels_a_segment={
            modality: float((store.array > 0.5).sum() / len(store.array))
            for modality, store in train.pseudo_labels.items()
        },
        grid=dataset.grid,
    )


def create_model(
    config: ConfigLike,
    checkpoint: PathLike | None = None,
    data_root: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    allow_code_changes: bool = False,
) -> SingleBranchParser:
    """Build a config's model, either untrained or with a checkpoint's weights.

    A model's classes and input sizes are not in its config. They come from the checkpoint, or else from the
    training split, which must then be present.

    Args:
        config: The path of a config file, the name of a built-in config, an MMEngine `Config` or a dict.
        checkpoint: The weights to load, in any form that `load_model` takes. Without it, they are random.
        data_root: The dataset's directory, which overrides the config's. It is read only if there is no
            checkpoint.
        options: Overrides by dotted key, as in `{"model.width": 128}`.
        allow_code_changes: Accept a user-defined module that was edited after the checkpoint was trained.

    Returns:
        The model, on the CPU and in evaluation mode.
    """
    data_root_option = {"data_root": str(data_root)} if data_root else {}
    settings = load_settings(config, {**(options or {}), **data_root_option})
    if checkpoint is not None:
        return Checkpoint.load(checkpoint, allow_code_changes or settings.allow_code_changes).build(
            settings.model
        )
    return build_model(
        settings.model, describe_data(settings, open_data(settings, ["train"])["train"])
    ).eval()
