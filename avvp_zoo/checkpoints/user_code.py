"""A checkpoint's record of its user-defined code, and the comparison of that record with the loaded code."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from avvp_zoo.config.definitions import hash_definition
from avvp_zoo.migrations.code_hashes import matches_file_hashes
from avvp_zoo.models.building import get_effective_config, get_inference_config, iter_module_configs
from avvp_zoo.registry import MODELS, get_registered_class, is_registered

DEFINITION_PREFIX = "definition of "  # of the fingerprint keys of the user-defined modules that predict
USER_CODE_PREFIX = "code in "  # of the fingerprint keys of all user-defined files and script classes
_SOURCE_PATH = re.compile(r"([^/\\:.]+/)*[^/\\:.]+\.py")


@dataclass(frozen=True)
class UserCode:
    """The user-defined code behind a checkpoint. The hashes of the model's modules are in its fingerprint.

    Attributes:
        files: The source text by relative path. It is never run, and only `avvp publish` reads it.
        feature_code: The `code` in the training features' `recipe.json`, a hash of the extractors' files.
        extractors: The hash of each user-defined extractor's definition by type, if training imported them.
        accepted_changes: The types whose changed code was accepted, as when the model was published.
    """

    files: dict[str, str] = field(default_factory=dict)
    feature_code: str | None = None
    extractors: dict[str, str] = field(default_factory=dict)
    accepted_changes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for path in self.files:
            check_source_path(path)


def check_source_path(path: str) -> str:
    """Return `path`. Raise `ValueError` unless it names a `.py` file inside the directory it is joined to."""
    if not _SOURCE_PATH.fullmatch(path):
        raise ValueError(f"{path!r} is not the relative path of a source file")
    return path


def get_predicting_classes(model_config: Mapping[str, Any]) -> dict[str, type]:
    """Return, by type, the registered classes of the modules that affect a prediction."""
    if is_registered(MODELS, model_config):
        model_config = get_inference_config(model_config)
    if all(is_registered(MODELS, config) for config in iter_module_configs(model_config)):
        model_config = get_effective_config(model_config)
    return {
        config["type"]: get_registered_class(MODELS, config)
        for config in iter_module_configs(model_config)
        if is_registered(MODELS, config)
    }


def hash_definitions(classes: Mapping[str, type], prefix: str = "") -> dict[str, str]:
    """Return the hash of each user-defined class in `classes`, by `prefix` and its key."""
    return {prefix + name: code_hash for name, cls in classes.items() if (code_hash := hash_definition(cls))}


def select_hashes(fingerprint: Mapping[str, str] | None, prefix: str) -> dict[str, str]:
    """Return the entries of `fingerprint` whose keys start with `prefix`, without that prefix."""
    entries: Iterable[tuple[str, str]] = (fingerprint or {}).items()
    return {key.removeprefix(prefix): value for key, value in entries if key.startswith(prefix)}


def find_changed_classes(fingerprint: Mapping[str, str] | None, classes: Mapping[str, type]) -> list[str]:
    """Return the keys of the `classes` whose code differs from that recorded in `fingerprint`."""
    if not fingerprint:  # A converted checkpoint, or one of format version 1, records no code.
        return []
    if stored_hashes := select_hashes(fingerprint, DEFINITION_PREFIX):
        return [name for name, cls in classes.items() if hash_definition(cls) != stored_hashes.get(name)]
    file_hashes = select_hashes(fingerprint, USER_CODE_PREFIX)
    return [name for name, cls in classes.items() if not matches_file_hashes(cls, file_hashes)]
