"""Deciding whether a plan continues the run that wrote a checkpoint."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.settings import Settings
from avvp_zoo.engine.fingerprint import (
    BUILT_IN_CODE_KEY,
    INITIAL_WEIGHTS_KEY,
    LINEAGE_KEY,
    Checksums,
    get_fingerprinted_settings,
)
from avvp_zoo.engine.plan import fill_config_defaults
from avvp_zoo.engine.plan_types import Plan
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_values
from avvp_zoo.utils.writing import to_json_compatible


def _format_value(value: Any) -> str:
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _describe_setting_changes(stored_settings: Settings, current_settings: Settings) -> list[str]:
    stored = get_fingerprinted_settings(stored_settings)
    current = get_fingerprinted_settings(current_settings)
    if current_settings.train_cfg.max_epochs >= stored_settings.train_cfg.max_epochs:
        stored["train_cfg.max_epochs"] = current["train_cfg.max_epochs"]
    keys = sorted(stored.keys() | current.keys(), key=lambda key: (not key.endswith(".type"), key))
    return [
        f"{key} was {_format_value(stored.get(key))} and is now {_format_value(current.get(key))}"
        for key in keys
        if stored.get(key) != current.get(key)
    ]


def _build_resume_error(checkpoint: Checkpoint, changes: list[str]) -> AVVPError:
    return AVVPError(
        f"Cannot resume from {checkpoint.path}: {format_truncated_list(changes, 4)}. A resumed run must keep "
        "its settings, data and code, except that train_cfg.max_epochs may be raised. Undo the change, or "
        "train into a new --work-dir without --resume."
    )


def _describe_content_changes(stored: Checksums, current: Checksums, keys: Iterable[str]) -> list[str]:
    changed_keys = [key for key in keys if stored.get(key) != current.get(key)]
    return [f"it was trained with different {format_truncated_list(changed_keys, 4)}"] if changed_keys else []


def _restore_stage_fingerprints(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """Return `plan` with the stages of a run that was started with another version of this package."""
    logger.warning(
        f"{checkpoint.path} was trained with a different version of avvp_zoo's code, or with other modules, "
        "so the result may differ a little from that of an uninterrupted run."
    )
    stored = checkpoint.fingerprint or {}
    fingerprints = {
        name: stored.get(f"stage {name}", stage.fingerprint) for name, stage in plan.stages.items()
    }
    stages = {name: replace(stage, fingerprint=fingerprints[name]) for name, stage in plan.stages.items()}
    return replace(
        plan, stages=stages, fingerprint=hash_values(plan.fingerprint, stored.get(BUILT_IN_CODE_KEY))
    )


def _has_same_code(plan: Plan, checkpoint: Checkpoint) -> bool:
    return (checkpoint.fingerprint or {}).get(BUILT_IN_CODE_KEY) == plan.contents[BUILT_IN_CODE_KEY]


def reconcile_plan(plan: Plan, checkpoint: Checkpoint, has_explicit_seed: bool) -> Plan:
    """Return `plan` with the checkpoint's seed, and reject any change except a longer schedule.

    This precedes the stages, so that none trains for a run that is then rejected.
    """
    if checkpoint.training is None:
        raise AVVPError(
            f"Cannot resume from {checkpoint.path}, because it holds only weights and no optimizer state. "
            "Resume from an epoch_N.pth, or start a new run from these weights with --cfg-options "
            "load_from=FILE."
        )
    seed = checkpoint.meta["seed"]
    precision = checkpoint.meta["precision"]
    settings = plan.settings if has_explicit_seed else plan.settings.replace_seed(seed)
    stored_settings = fill_config_defaults(checkpoint.parse_settings()).replace_seed(seed)
    stored_settings = replace(stored_settings, precision=precision)
    # A parameter-free model is scored in fp32, whatever precision is requested.
    keeps_precision = settings.precision == "auto" or checkpoint.meta["epoch"] == 0
    compared_settings = replace(settings, precision=precision) if keeps_precision else settings
    changes = _describe_setting_changes(stored_settings, compared_settings)

    stored = checkpoint.fingerprint or {}
    keys = list(plan.contents)
    if not _has_same_code(plan, checkpoint):
        # A stage's fingerprint includes the package's code, so its config is compared instead.
        keys = [
            key
            for key in keys
            if key in stored and not key.startswith((BUILT_IN_CODE_KEY, LINEAGE_KEY, "stage "))
        ]
        changed_stages = [
            name
            for name in plan.stages
            if stored_settings.stages.get(name) != to_json_compatible(settings.stages[name])
        ]
        changes += [f"it was trained with different settings of the stage {name}" for name in changed_stages]
        plan = _restore_stage_fingerprints(plan, checkpoint)
    if changes := changes + _describe_content_changes(stored, plan.contents, keys):
        raise _build_resume_error(checkpoint, changes)
    return replace(plan, settings=settings)


def reconcile_contents(plan: Plan, checkpoint: Checkpoint) -> Checksums:
    """Return the checksums to store, which include the stages' outputs, and reject any that changed."""
    contents = dict(plan.contents)
    stored = checkpoint.fingerprint or {}
    if not stored:
        logger.warning(
            f"{checkpoint.path} is from an earlier release that did not record its data, so resuming cannot "
            "check that the data is unchanged."
        )
    # The checkpoint supersedes the initial weights, so their file is not needed.
    if INITIAL_WEIGHTS_KEY in stored and plan.initial_checkpoint is None:
        contents |= {key: stored[key] for key in (INITIAL_WEIGHTS_KEY, LINEAGE_KEY) if key in stored}
    keys = [*(stored | contents)]
    if not _has_same_code(plan, checkpoint):
        # Another release may record more in a lineage. The resumed run merges both lineages.
        keys = [key for key in stored if key not in (BUILT_IN_CODE_KEY, LINEAGE_KEY)]
        contents[BUILT_IN_CODE_KEY] = hash_values(stored.get(BUILT_IN_CODE_KEY), contents[BUILT_IN_CODE_KEY])
    if changes := _describe_content_changes(stored, contents, keys):
        raise _build_resume_error(checkpoint, changes)
    meta = checkpoint.meta
    logger.info(f"Resuming {checkpoint.path} after epoch {meta['epoch']}, with its seed {meta['seed']}.")
    return contents
