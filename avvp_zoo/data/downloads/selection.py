"""Resolving the command's arguments to a data root and the feature files that it needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avvp_zoo.config import load_config
from avvp_zoo.data import Dataset, FeatureFiles, open_dataset
from avvp_zoo.data.datasets.uwav import CLASS_TABLES
from avvp_zoo.data.downloads.catalogue import RELEASES
from avvp_zoo.data.features.feature_stack import FeatureStack
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import MODELS, get_registered_class
from avvp_zoo.utils.paths import PathLike

_DATASET_TYPES = {"llp": "LLP", "unav100": "UnAV100", "lfav": "LFAV", "ave": "AVE"}

# By glob pattern relative to the data root. The value is None for a file that belongs to no video.
type FilesByPattern = dict[str, FeatureFiles | None]


class Selection(NamedTuple):
    root: Path
    files: FilesByPattern


def select_files(
    dataset_name: str, data_root: PathLike | None, features: Sequence[str] | None, configs: Sequence[PathLike]
) -> Selection:
    """Return the files that `configs` read, or else those of the feature sets `features`."""
    if features and configs:
        raise AVVPError("--features and --config both choose the features. Give only one of them.")
    release = RELEASES[dataset_name]
    valid_names = [*release.default_feature_sets, *release.extra_feature_sets]
    if invalid_names := [name for name in features or () if name not in valid_names]:
        raise AVVPError(
            f"{dataset_name} has no feature set {invalid_names[0]!r}. Choose among {', '.join(valid_names)}, "
            "or omit --features."
        )
    selections = [_select_for_config(dataset_name, data_root, config) for config in configs]
    for name in () if configs else features or release.default_feature_sets:
        options = {} if name == "standard" else {"features": name}
        dataset = open_dataset({"type": _DATASET_TYPES[dataset_name], **options}, data_root)
        selections.append(Selection(dataset.root, _list_dataset_files(dataset)))
    merged = {pattern: files for selection in selections for pattern, files in selection.files.items()}
    return Selection(selections[0].root, merged)


def _select_for_config(dataset_name: str, data_root: PathLike | None, config: PathLike) -> Selection:
    cfg = load_config(config)
    if str(cfg.dataset.get("type")).lower() != dataset_name:
        raise AVVPError(
            f"{config} reads the dataset {cfg.dataset.get('type')}, not {dataset_name}. "
            f"Give a config for {dataset_name}, or omit --config."
        )
    data_root = data_root or cfg.get("data_root")
    dataset = open_dataset(cfg.dataset, data_root)
    files = _list_dataset_files(dataset)
    for stage in cfg.get("stages", {}).values():
        if overrides := (stage or {}).get("dataset"):
            files |= _list_dataset_files(open_dataset({**cfg.dataset, **overrides}, data_root))
    files |= {encoder["file"]: None for encoder in cfg.get("text_encoders", {}).values() if "file" in encoder}
    if _needs_pseudo_labels(cfg.model) and not cfg.dataset.get("pseudo_labels"):
        files |= {
            _format_pattern(dataset, labels): labels for labels in dataset.get_default_label_files().values()
        }
    return Selection(dataset.root, files)


def _needs_pseudo_labels(model: Mapping[str, Any]) -> bool:
    losses = [get_registered_class(MODELS, loss) for loss in (model.get("losses") or {}).values() if loss]
    return any(getattr(loss, "pseudo_labels", "none") == "training" for loss in losses)


def _format_pattern(dataset: Dataset, files: FeatureFiles) -> str:
    return f"{files.folder.relative_to(dataset.root).as_posix()}/*{files.suffix}"


def _list_dataset_files(dataset: Dataset) -> FilesByPattern:
    if dataset.features_dir:
        return {}
    streams = list(dataset.features().values())
    if stacks := [stream for stream in streams if isinstance(stream, FeatureStack)]:
        return {file_name: stack for stack in stacks for file_name in stack.stems_by_file}
    # Pseudo labels are small, and are in the archives of their teachers' features.
    teacher_dirs = {stream.folder.parent for stream in streams}
    streams += [
        labels
        for labels in dataset.get_default_label_files().values()
        if labels.folder.parent in teacher_dirs
    ]
    files: FilesByPattern = {_format_pattern(dataset, stream): stream for stream in streams}
    return files | {table: None for directory, table in CLASS_TABLES.items() if f"{directory}/*.npy" in files}
