"""Reducing a checkpoint and its results to what may leave the publisher's machine."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.locations import CONFIG_FILENAME
from avvp_zoo.checkpoints.user_code import (
    DEFINITION_PREFIX,
    get_predicting_classes,
    hash_definitions,
)
from avvp_zoo.config.settings import TrainingSettings, get_config_keys
from avvp_zoo.config.source_files import MISSING_SOURCE_COMMENT, SCRIPT_FILENAME, collect_source_files
from avvp_zoo.data.features.extractor_config import format_extractor_config
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.extraction.code_changes import (
    add_loaded_extractors,
    find_changed_extractors,
    get_extractor_classes,
)
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.building import get_inference_config, get_parser_class, iter_module_configs
from avvp_zoo.models.slots import SLOTS
from avvp_zoo.registry import MODELS, get_registered_class, is_registered
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.local_paths import strip_directories
from avvp_zoo.utils.reading import read_json

# The other settings describe the publisher's machine, and a logger's may hold an API key.
_PUBLIC_KEYS = (*(attribute.name for attribute in fields(TrainingSettings)), "text_encoders", "stages")
_PRIVATE_STAGE_KEYS = {*get_config_keys("")} - {*_PUBLIC_KEYS, "load_from"} | {"custom_hooks"}


def _strip_stage_options(value: Any) -> Any:
    """Return the `stages` config without the private settings that its `options` override."""
    if not isinstance(value, Mapping):
        return value
    return {
        key: _strip_stage_options(child)
        for key, child in value.items()
        if _PRIVATE_STAGE_KEYS.isdisjoint(str(key).split("."))
    }


def _get_public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    public = {key: value for key, value in config.items() if key in _PUBLIC_KEYS}
    public["stages"] = {name: _strip_stage_options(stage) for name, stage in public.get("stages", {}).items()}
    # Any hook may be a logger, whose strings are addresses and keys.
    public["custom_hooks"] = [
        {key: value for key, value in hook.items() if key == "type" or isinstance(value, bool | float)}
        for hook in ensure_list(public.get("custom_hooks"))
    ] or None
    return strip_directories(public)


def _get_public_state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the weights without those of the training-only slots, which may hold training features.

    A reference branch stays, because fine-tuning continues to train it.
    """
    model_config = checkpoint.config["model"]
    if not is_registered(MODELS, model_config):  # Only its class knows which modules predict.
        checkpoint.get_inference_model_config()
    parser = get_parser_class(model_config)
    names = {name for name, slot in SLOTS.items() if slot.training_only}
    names = names - get_inference_config(model_config).keys() | {*parser.loss_groups.values()}
    return {key: value for key, value in checkpoint.state_dict.items() if key.partition(".")[0] not in names}


def _update_user_code(checkpoint: Checkpoint) -> Checkpoint:
    """Check the imported code. Record it where it is an accepted change, or where the source is absent."""
    model_config = checkpoint.config["model"]
    classes = get_predicting_classes(model_config)
    user_code = checkpoint.user_code
    fingerprint = checkpoint.fingerprint
    changed_modules = checkpoint.find_changed_modules()
    changes = checkpoint.accept_code_changes(changed_modules + find_changed_extractors(checkpoint))
    if changed_modules or (not user_code.files and hash_definitions(classes)):
        checkpoint.get_inference_model_config()  # A partial record would reject the other modules.
        configs = [config for config in iter_module_configs(model_config) if is_registered(MODELS, config)]
        files = collect_source_files(get_registered_class(MODELS, config) for config in configs)
        user_code = replace(user_code, files=files)
        fingerprint = (fingerprint or {}) | hash_definitions(classes, DEFINITION_PREFIX)
    extractor_hashes = hash_definitions(get_extractor_classes(checkpoint.spec.recipe))
    if extractor_hashes and (extractor_hashes != user_code.extractors or changed_modules):
        user_code = add_loaded_extractors(user_code, checkpoint.spec.recipe or {})
    if MISSING_SOURCE_COMMENT in user_code.files.get(SCRIPT_FILENAME, ""):
        logger.warning(
            f"{SCRIPT_FILENAME} lacks a value that your classes use, as its comments show. Add it, or move "
            "the classes into a module and train again."
        )
    lacks_modules = checkpoint.get_plugin_names() and not user_code.files
    if lacks_modules or (user_code.feature_code and not user_code.extractors):
        logger.warning(
            f"{checkpoint.path} does not hold the source of its user-defined "
            f"{'modules' if lacks_modules else 'extractor'}. To publish it, name its file with --import."
        )
    return replace(
        checkpoint, fingerprint=fingerprint, user_code=replace(user_code, accepted_changes=changes)
    )


def make_public_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without absolute paths, logger settings or training-only state."""
    return replace(
        _update_user_code(checkpoint),
        config=_get_public_config(checkpoint.config),
        spec=replace(checkpoint.spec, recipe=strip_directories(checkpoint.spec.recipe)),
        state_dict=_get_public_state_dict(checkpoint),
        meta=strip_directories(checkpoint.meta),
        training=None,
    )


def find_public_results(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the results of exactly these weights, if they are stored in the same directory."""
    if checkpoint.path.is_dir():
        return strip_directories(read_json(checkpoint.path / CONFIG_FILENAME).get("results"))
    run = RunDirectory(checkpoint.path.parent)
    if not run.is_finished():
        return None
    results = run.read_results()
    protocol = results["protocol"]
    is_same_epoch = all(protocol[key] == checkpoint.meta.get(key) for key in ("epoch", "seed"))
    if checkpoint.path != run.best or not is_same_epoch:
        return None
    public = {key: value for key, value in protocol.items() if key not in ("data_root", "model")}
    public = strip_directories(public)
    if public["replaced_features"] and public["feature_recipe"]:  # The description may embed a local path.
        public["replaced_features"] = format_extractor_config(public["feature_recipe"])
    return results | {"protocol": public}
