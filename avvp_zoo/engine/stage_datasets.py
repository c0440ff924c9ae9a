"""The dataset config that a stage's teacher inherits from its run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avvp_zoo.config.settings import ModuleConfig, Settings
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.registry import DATASETS, fill_constructor_defaults, get_registered_class

# These keys of `dataset` change neither the classes nor the features.
SUPERVISION_KEYS = frozenset({"pseudo_labels", "noise_ratios"})


def _select_features_dir(
    teacher_dataset: ModuleConfig, run_dataset: ModuleConfig, is_trained: bool
) -> str | None:
    """Return the `features_dir` of a teacher on the run's dataset type, or None for published features."""
    teacher_dir, run_dir = teacher_dataset.get("features_dir"), run_dataset.get("features_dir")
    if teacher_dir:  # A checkpoint's directory may have moved, and a published one holds only its name.
        is_stale = is_trained and not Path(teacher_dir).expanduser().is_dir()
        return run_dir if is_stale and run_dir else teacher_dir
    if is_trained:
        return None
    teacher, run = (fill_constructor_defaults(DATASETS, config) for config in (teacher_dataset, run_dataset))
    feature_keys = set(get_registered_class(DATASETS, run_dataset).feature_keys) - {"features_dir"}
    return run_dir if all(teacher.get(key) == run.get(key) for key in feature_keys) else None


def resolve_teacher_dataset(
    teacher_settings: Settings, run_dataset: ModuleConfig, is_trained: bool = False
) -> ModuleConfig:
    """Return the run's dataset config, for a teacher. The run's pseudo labels are never passed on.

    The teacher keeps the inputs that its own stages produce. On the same dataset type, it also keeps the
    features, pseudo labels and noise ratios that its config selects. The run's `features_dir` replaces the
    feature set of the run, so it applies to an untrained teacher that selects the same set.

    Args:
        is_trained: Whether `teacher_settings` are those that the teacher was, or will be, trained with.
    """
    teacher_dataset = teacher_settings.dataset
    retained_keys = set(StageGraph.from_settings(teacher_settings).pending_dataset_keys)
    if teacher_dataset["type"] == run_dataset["type"]:
        retained_keys |= set(get_registered_class(DATASETS, run_dataset).feature_keys)
        retained_keys |= {key for key in SUPERVISION_KEYS if teacher_dataset.get(key) is not None}
    inherited = {
        key: value for key, value in run_dataset.items() if key not in (*retained_keys, "pseudo_labels")
    }
    resolved = inherited | {key: value for key, value in teacher_dataset.items() if key in retained_keys}
    if teacher_dataset["type"] == run_dataset["type"] and "features_dir" in teacher_dataset | run_dataset:
        resolved["features_dir"] = _select_features_dir(teacher_dataset, run_dataset, is_trained)
    return resolved


def override_dataset(dataset: ModuleConfig, overrides: Mapping[str, Any]) -> ModuleConfig:
    """Return `dataset` with a stage's `overrides`. A feature set that they select replaces `features_dir`."""
    selects_features = overrides.keys() & set(get_registered_class(DATASETS, dataset).feature_keys)
    reset = {"features_dir": None} if selects_features and dataset.get("features_dir") else {}
    return {**dataset, **reset, **overrides}


def restrict_modality_labels(teacher_dataset: ModuleConfig, run_dataset: ModuleConfig) -> ModuleConfig:
    """Return a teacher's own dataset config, with `modality_labels` disabled if the run disables it."""
    has_option = "modality_labels" in fill_constructor_defaults(DATASETS, teacher_dataset)
    is_disabled = has_option and not run_dataset.get("modality_labels", True)
    return teacher_dataset | {"modality_labels": False} if is_disabled else teacher_dataset


def has_same_features(first: ModuleConfig, second: ModuleConfig) -> bool:
    """Return whether two dataset configs differ at most in `SUPERVISION_KEYS`."""
    first, second = (fill_constructor_defaults(DATASETS, config) for config in (first, second))
    return all(first.get(key) == second.get(key) for key in (first | second).keys() - SUPERVISION_KEYS)
