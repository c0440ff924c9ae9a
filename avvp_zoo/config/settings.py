"""A config as checked, typed settings, with every default filled in. Importing this does not import torch."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeAliasType, Union, get_args, get_origin

from avvp_zoo.errors import AVVPError, suggest_name

type ModuleConfig = dict[str, Any]  # dict(type="Name", ...), which is checked when it is built

_TYPE_NAMES = {bool: "True or False", int: "an integer", str: "a string", dict: "a dict(...)", list: "a list"}
_UNKNOWN_KEY_HINTS = {
    "default_hooks.": "Only default_hooks.checkpoint is supported. Set log_interval for logging, and add "
    "other hooks to custom_hooks."
}


def _declare_count(default: Any = MISSING) -> Any:
    return field(default=default, metadata={"minimum": 1})


@dataclass(frozen=True)
class DataLoaderConfig:
    batch_size: int = _declare_count(16)
    max_segments: int = _declare_count(8192)
    drop_last: bool = False
    group_by_length: bool = True
    crop_segments: int | None = _declare_count(None)
    min_steps: int | None = _declare_count(None)


@dataclass(frozen=True)
class TrainLoopConfig:
    max_epochs: int = _declare_count()
    val_interval: int = _declare_count(1)


@dataclass(frozen=True)
class OptimWrapperConfig:
    type: str | None = None
    optimizer: ModuleConfig = field(default_factory=dict)
    clip_grad: ModuleConfig | None = None
    accumulative_counts: int = _declare_count(1)
    paramwise_cfg: ModuleConfig | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "OptimWrapper"):
            raise AVVPError(
                f"optim_wrapper.type is {self.type}, which is not supported. Leave it out. For mixed "
                'precision, set precision="bf16" or pass --amp; bf16 needs no loss scaling and also runs on '
                "a CPU."
            )


@dataclass(frozen=True)
class CheckpointHookConfig:
    """The supported subset of MMEngine's `CheckpointHook`. The best and the last epoch are always saved."""

    type: str = "CheckpointHook"
    interval: int = -1  # in epochs
    max_keep_ckpts: int = -1
    by_epoch: bool = True
    save_last: bool = True
    save_best: str | None = None

    def __post_init__(self) -> None:
        if (
            self.type != "CheckpointHook"
            or not self.by_epoch
            or not self.save_last
            or self.save_best not in (None, "auto")
        ):
            raise AVVPError(
                "default_hooks.checkpoint supports only interval (in epochs) and max_keep_ckpts, so remove "
                "its other settings. The last epoch is always saved, and selection_metric chooses the best "
                "one."
            )

    def select_retained_epochs(self, epochs: list[int]) -> list[int]:
        """Return those of `epochs` whose periodic checkpoints are retained."""
        periodic_epochs = [epoch for epoch in epochs if self.interval > 0 and epoch % self.interval == 0]
        return periodic_epochs[-self.max_keep_ckpts :] if self.max_keep_ckpts > 0 else periodic_epochs


@dataclass(frozen=True)
class DefaultHooksConfig:
    checkpoint: CheckpointHookConfig = CheckpointHookConfig()


@dataclass(frozen=True)
class AutoScaleLRConfig:
    enable: bool = False
    base_batch_size: int = _declare_count(16)


@dataclass(frozen=True)
class RandomnessConfig:
    seed: int | None = None
    diff_rank_seed: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.seed is not None and not 0 <= self.seed < 2**31:
            raise AVVPError(f"The seed must be an integer from 0 to {2**31 - 1}, got {self.seed!r}.")


@dataclass(frozen=True)
class EnvironmentConfig:
    cudnn_benchmark: bool = False
    dist_cfg: ModuleConfig = field(default_factory=dict)


@dataclass(frozen=True)
class CustomImportsConfig:
    imports: str | list[str] = field(default_factory=list)
    allow_failed_imports: bool = False

    @property
    def modules(self) -> list[str]:
        return [self.imports] if isinstance(self.imports, str) else self.imports


@dataclass(frozen=True)
class TextEncodersConfig:
    audio: ModuleConfig = field(default_factory=lambda: {"type": "CLAPText"})
    visual: ModuleConfig = field(default_factory=lambda: {"type": "CLIPText"})


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The settings that decide a run's result."""

    model: ModuleConfig
    dataset: ModuleConfig
    train_cfg: TrainLoopConfig
    randomness: RandomnessConfig
    train_dataloader: DataLoaderConfig = DataLoaderConfig()
    optim_wrapper: OptimWrapperConfig = field(default_factory=OptimWrapperConfig)
    param_scheduler: ModuleConfig | list[ModuleConfig] | None = None
    auto_scale_lr: AutoScaleLRConfig = AutoScaleLRConfig()
    custom_hooks: list[ModuleConfig] | None = None
    selection_metric: str = "mean"
    precision: str = "auto"
    compile: bool | dict[str, Any] | None = None  # the keyword arguments of `torch.compile`
    validate: bool = True

    def __post_init__(self) -> None:
        # Equivalent values must have one fingerprint. As in MMEngine, an empty dict enables compilation.
        object.__setattr__(self, "compile", True if self.compile == {} else self.compile or None)


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingSettings):
    """The training settings, and where and how they are run.

    Of the files named here, only the content decides the result.
    """

    data_root: str | None = None
    skip_missing: bool = False
    text_encoders: TextEncodersConfig = field(default_factory=TextEncodersConfig)
    custom_imports: CustomImportsConfig = field(default_factory=CustomImportsConfig)
    load_from: str | None = None
    allow_code_changes: bool = False
    stages: dict[str, ModuleConfig | None] = field(default_factory=dict)
    stage_dir: str | None = None
    work_dir: str | None = None
    resume: bool | str = False
    device: str | None = None
    replay: bool = True
    launcher: str = "none"
    env_cfg: EnvironmentConfig = field(default_factory=EnvironmentConfig)
    log_interval: int = _declare_count(50)
    default_hooks: DefaultHooksConfig = DefaultHooksConfig()
    visualizer: ModuleConfig | None = None
    save_timeline: bool = False
    runner_type: str = "avvp_zoo.Runner"  # for MMEngine's registry

    # Not a key of a config:
    file: Path | None = None

    @property
    def name(self) -> str:
        return self.file.stem if self.file else "config"

    @classmethod
    def read(cls, config: Mapping[str, Any], file: Path | None = None) -> "Settings":
        for key in ("model", "dataset", "train_cfg", "randomness"):
            if not isinstance(config.get(key), Mapping):
                raise AVVPError(
                    f"{file or 'The config'} sets no {key!r}. Its _base_ must list a model, a dataset, a "
                    "schedule and default_runtime.py, as the built-in configs do."
                )
        config = _strip_delete_keys(config)
        if config.get("runner_type", cls.runner_type) != cls.runner_type:
            raise AVVPError(
                f"runner_type is {config['runner_type']!r}, but only {cls.runner_type} can run these "
                "configs. Remove that setting."
            )
        _move_checkpoint_hook(config)
        for stage in (config.get("stages") or {}).values():
            # A work directory's copy of the config must find the same file.
            if (
                file
                and isinstance(stage, dict)
                and (sibling_file := file.parent / str(stage.get("config"))).is_file()
            ):
                stage["config"] = str(sibling_file.resolve())
        return _parse_group(cls, config, "", file=file)

    def replace_seed(self, seed: int | None) -> "Settings":
        return replace(self, randomness=replace(self.randomness, seed=seed))

    def to_config(self) -> dict[str, Any]:
        config = _to_plain_data(self)
        del config["file"]
        return config


def get_config_keys(group: str) -> list[str]:
    """Return the keys of a group such as `train_cfg`, or of the top level for "". A module has none."""
    cls: Any = Settings
    for key in filter(None, group.split(".")):
        cls = {attribute.name: attribute.type for attribute in fields(cls)}.get(key)
        if not is_dataclass(cls):
            return []
    return [attribute.name for attribute in fields(cls) if attribute.name != "file"]


def _move_checkpoint_hook(config: dict[str, Any]) -> None:
    """Move a `CheckpointHook` from `custom_hooks` to `default_hooks`. Its checkpoints would not load."""
    hooks = config.get("custom_hooks")
    if not isinstance(hooks, list):
        return
    for hook in list(hooks):
        if isinstance(hook, dict) and hook.get("type") == "CheckpointHook":
            hooks.remove(hook)
            hook.pop("priority", None)
            config["default_hooks"] = {"checkpoint": hook}


def _strip_delete_keys(value: Any) -> Any:
    """Return a copy without `_delete_`, which MMEngine leaves in a dict that had nothing to replace."""
    if isinstance(value, Mapping):
        # A stage's options are yet to be merged.
        return {
            key: deepcopy(child) if key == "options" else _strip_delete_keys(child)
            for key, child in value.items()
            if key != "_delete_"
        }
    return type(value)(map(_strip_delete_keys, value)) if type(value) in (list, tuple) else value


def _to_plain_data(value: Any) -> Any:
    if is_dataclass(value):
        return {attribute.name: _to_plain_data(getattr(value, attribute.name)) for attribute in fields(value)}
    return _strip_delete_keys(value)  # a copy


def _get_allowed_types(annotation: Any) -> list[Any]:
    """Return the classes that `annotation` allows, with aliases and unions expanded."""
    origin = get_origin(annotation) or annotation
    if isinstance(origin, TypeAliasType):
        return _get_allowed_types(origin.__value__)
    if origin in (Union, UnionType):
        return [cls for member in get_args(annotation) for cls in _get_allowed_types(member)]
    return [origin]


def _parse_value(annotation: Any, value: Any, key: str) -> Any:
    allowed_types = _get_allowed_types(annotation)
    if is_dataclass(allowed_types[0]) and isinstance(value, Mapping | None):
        return _parse_group(allowed_types[0], value or {}, f"{key}.")
    value = str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value
    if type(value) not in allowed_types:
        names = [_TYPE_NAMES.get(cls, _TYPE_NAMES[dict]) for cls in allowed_types if cls is not NoneType]
        raise AVVPError(f"{key} must be {' or '.join(names)}, got {value!r}.")
    return value


def _parse_group(cls: Any, config: Mapping[str, Any], prefix: str, **fixed_values: Any) -> Any:
    """Validate `config` against the dataclass `cls`. Importing pydantic would slow down every start-up."""
    attributes = {
        attribute.name: attribute for attribute in fields(cls) if attribute.name not in fixed_values
    }
    values = {}
    if cls is OptimWrapperConfig:  # Check `type` first, because a wrong type explains the unknown keys.
        cls(type=config.get("type"))
    for key, value in config.items():
        if key not in attributes:
            hint = _UNKNOWN_KEY_HINTS.get(prefix) or suggest_name(key, attributes)
            raise AVVPError(f"The config has no key {prefix + key!r}. {hint}")
        values[key] = _parse_value(attributes[key].type, value, prefix + key)
        minimum = attributes[key].metadata.get("minimum")
        if minimum is not None and value is not None and value < minimum:
            raise AVVPError(f"{prefix}{key} must be an integer >= {minimum}, got {value!r}.")
    for key, attribute in attributes.items():
        if key not in values and attribute.default is MISSING and attribute.default_factory is MISSING:
            raise AVVPError(f"The config sets no {prefix}{key}. Add it.")
    return cls(**values, **fixed_values)
