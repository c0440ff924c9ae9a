"""The stages that train a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from avvp_zoo.config import load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.stage_datasets import resolve_teacher_dataset, restrict_modality_labels
from avvp_zoo.engine.staging import Stage, StageInputs, StageNeeds
from avvp_zoo.engine.training import run_plan
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import STAGES

_INHERITED_KEYS = (
    "skip_missing",
    "allow_code_changes",
    "validate",
    "precision",
    "compile",
    "device",
    "replay",
    "launcher",
    "env_cfg",
    "log_interval",
)


class _TrainingStage(Stage):
    in_every_process = True

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        assert inputs.plan is not None
        randomness = inputs.plan.settings.randomness
        if randomness.seed is None:  # Its options may have set one.
            randomness = replace(randomness, seed=inputs.seed)
        run_plan(
            inputs.plan.replace_settings(work_dir=str(folder), resume=True, randomness=randomness), device
        )
        return RunDirectory(folder).best


def _build_training_needs(settings: Settings, options: Mapping[str, Any] | None) -> StageNeeds:
    overridden = load_settings(settings.replace_seed(None).to_config(), options, imports=False)
    return StageNeeds(trains=replace(overridden, file=settings.file))


@STAGES.register_module()
@dataclass
class Train(_TrainingStage):
    """Trains another config, such as a teacher's, with the run's seed. Its output is that model's `best.pth`.

    It never opens the test split.

    Args:
        config: The name of a built-in config, or a file, which is also resolved relative to the run's config.
        options: Overrides of that config, nested or by dotted key.
        own_data: Whether to train on that config's dataset and data root, and not on the run's.
    """

    config: str
    options: Mapping[str, Any] | None = None
    own_data: bool = False

    def needs(self, settings: Settings) -> StageNeeds:
        teacher_settings = load_settings(self.config)
        inherited = {key: getattr(settings, key) for key in _INHERITED_KEYS}
        if self.own_data:
            inherited["dataset"] = restrict_modality_labels(teacher_settings.dataset, settings.dataset)
        else:
            inherited |= {"data_root": settings.data_root, "text_encoders": settings.text_encoders}
            inherited["dataset"] = resolve_teacher_dataset(teacher_settings, settings.dataset)
        return _build_training_needs(replace(teacher_settings, **inherited), self.options)


@STAGES.register_module()
@dataclass
class EarlierRound(_TrainingStage):
    """Trains the run's own config on other pseudo labels, as in EviPLS. Its output is that `best.pth`.

    Any change to the run's model or schedule therefore holds in every round.

    Args:
        labels: The directory of this round's pseudo labels.
        rate_factor: The factor on the run's learning rate in this round.
        options: Other overrides of the config, such as `load_from` or `dataset.noise_ratios` where a stage
            produces those.
    """

    labels: str
    rate_factor: float = 1.0
    options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rate_factor, int | float) or self.rate_factor <= 0:
            raise ValueError(f"rate_factor must be a positive number, got {self.rate_factor!r}")

    def needs(self, settings: Settings) -> StageNeeds:
        optimizer = dict(settings.optim_wrapper.optimizer)
        if not isinstance(optimizer.get("lr"), int | float):
            raise AVVPError(
                "The stage EarlierRound scales the learning rate, so the config must set "
                "optim_wrapper.optimizer.lr to a number."
            )
        optimizer["lr"] *= self.rate_factor
        round_settings = replace(
            settings,
            dataset=settings.dataset | {"pseudo_labels": self.labels},
            optim_wrapper=replace(settings.optim_wrapper, optimizer=optimizer),
        )
        return _build_training_needs(round_settings, self.options)
