"""Comparing user-defined extractors with those that made a checkpoint's training features."""

from dataclasses import replace
from pathlib import Path

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.user_code import UserCode, hash_definitions
from avvp_zoo.config.source_files import collect_source_files
from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    read_extractor_code_hash,
    read_extractor_config,
)
from avvp_zoo.extraction.choices import hash_extractor_code
from avvp_zoo.migrations import iter_equivalent_code_hashes
from avvp_zoo.registry import EXTRACTORS, get_registered_class, is_registered


def get_extractor_classes(extractor_config: ExtractorConfig | None) -> dict[str, type]:
    """Return the extractors' classes by type, or nothing unless all of them are registered."""
    configs = [config for configs in (extractor_config or {}).values() for config in configs]
    if not all(is_registered(EXTRACTORS, config) for config in configs):
        return {}
    return {config["type"]: get_registered_class(EXTRACTORS, config) for config in configs}


def is_loaded_code(feature_code: str | None, extractor_config: ExtractorConfig) -> bool:
    """Return whether the registered extractors made the features whose `recipe.json` has `feature_code`."""
    return bool(get_extractor_classes(extractor_config)) and feature_code in iter_equivalent_code_hashes(
        hash_extractor_code(extractor_config), extractor_config
    )


def add_loaded_extractors(user_code: UserCode, extractor_config: ExtractorConfig) -> UserCode:
    """Return `user_code` with the hashes and the source of the registered extractors."""
    classes = get_extractor_classes(extractor_config)
    return replace(
        user_code,
        files=user_code.files | collect_source_files(classes.values()),
        extractors=hash_definitions(classes),
    )


def get_feature_code(checkpoint: Checkpoint) -> str | None:
    """Return the extractors' code hash. Before format version 4, only the training data root recorded it."""
    if checkpoint.user_code.feature_code or not (data_root := checkpoint.config.get("data_root")):
        return checkpoint.user_code.feature_code
    root = Path(data_root).expanduser()
    is_same_config = read_extractor_config(root)[0] == checkpoint.spec.recipe
    return read_extractor_code_hash(root) if is_same_config else None


def find_changed_extractors(checkpoint: Checkpoint) -> list[str]:
    """Return the types of the registered extractors whose code differs from that of the training features."""
    extractor_config = checkpoint.spec.recipe or {}
    current_hashes = hash_definitions(get_extractor_classes(extractor_config))
    if stored_hashes := checkpoint.user_code.extractors:
        return [name for name, code_hash in current_hashes.items() if code_hash != stored_hashes.get(name)]
    if not current_hashes or is_loaded_code(get_feature_code(checkpoint), extractor_config):
        return []
    return list(current_hashes)
