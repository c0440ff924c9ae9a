"""Recording a run's user-defined code, and checking features against the record of a checkpoint."""

from dataclasses import replace

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.user_code import UserCode
from avvp_zoo.config.settings import Settings
from avvp_zoo.config.source_files import collect_source_files
from avvp_zoo.data import Dataset
from avvp_zoo.data.features.extractor_config import read_extractor_code_hash
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import iter_split_checksums
from avvp_zoo.models.building import get_module_classes


def _read_feature_code(dataset: Dataset) -> str | None:
    return (
        read_extractor_code_hash(dataset.features_dir or dataset.root)
        if dataset.get_extractor_config()
        else None
    )


def record_user_code(settings: Settings, dataset: Dataset) -> UserCode:
    """Return the source of the model and the dataset, and the record of the features' extractors."""
    files = collect_source_files([*get_module_classes(settings.model), type(dataset)])
    user_code = UserCode(files, _read_feature_code(dataset))
    if user_code.feature_code is None:
        return user_code
    # Imported here, because most runs need no extractor.
    from avvp_zoo.extraction.code_changes import add_loaded_extractors, is_loaded_code

    extractor_config = dataset.get_extractor_config() or {}
    if not is_loaded_code(user_code.feature_code, extractor_config):
        return user_code
    return add_loaded_extractors(user_code, extractor_config)


def _has_changed_feature_code(checkpoint: Checkpoint, data: SplitData, feature_code: str) -> bool:
    stored = checkpoint.fingerprint or {}
    current = dict(iter_split_checksums(data))
    if all(stored.get(key) == current[key] for key in current if key.endswith(" features")):
        return False
    if checkpoint.user_code.feature_code is None:  # Before format version 4, only the features can tell.
        return stored.get(f"{data.split} videos") == current[f"{data.split} videos"]
    if checkpoint.user_code.feature_code == feature_code:
        return False
    from avvp_zoo.extraction.code_changes import find_changed_extractors, is_loaded_code

    # `feature_code` covers entire files, so the edit may have been to another definition.
    is_loaded = is_loaded_code(feature_code, checkpoint.spec.recipe or {})
    return not is_loaded or bool(find_changed_extractors(checkpoint))


def check_feature_code(checkpoint: Checkpoint, data: SplitData) -> list[str]:
    """Reject features from an extractor that was edited after training. Return the accepted changes."""
    feature_code = _read_feature_code(data.dataset)
    is_changed = (
        feature_code is not None
        and checkpoint.spec.recipe is not None
        and _has_changed_feature_code(checkpoint, data, feature_code)
    )
    return checkpoint.accept_code_changes(["the feature extractor"] if is_changed else [])


def check_teacher_code(teacher: Checkpoint, data: SplitData, allow_code_changes: bool) -> Checkpoint:
    """Reject a teacher with an edited module or extractor, or return it with the accepted changes."""
    teacher = replace(teacher, allow_code_changes=allow_code_changes)
    changes = sorted({*teacher.check_module_code(), *check_feature_code(teacher, data)})
    return replace(teacher, user_code=replace(teacher.user_code, accepted_changes=changes))
