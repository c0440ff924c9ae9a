"""The checkpoint format: plain data and tensors, which suffice for prediction."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avvp_zoo import __version__
from avvp_zoo.checkpoints.locations import (
    CONFIG_FILENAME,
    SOURCE_DIR,
    WEIGHTS_FILENAME,
    find_checkpoint,
    parse_hub_address,
)
from avvp_zoo.checkpoints.published import read_published_files
from avvp_zoo.checkpoints.user_code import (
    USER_CODE_PREFIX,
    UserCode,
    find_changed_classes,
    get_predicting_classes,
    select_hashes,
)
from avvp_zoo.config.settings import Settings, get_config_keys
from avvp_zoo.data.features.lineage import from_arrays, to_arrays
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.migrations import CHECKPOINT_STEPS
from avvp_zoo.models.assembly import INJECTED_ARGUMENTS, ensure_list
from avvp_zoo.models.building import (
    build_model,
    get_effective_config,
    get_inference_config,
    iter_module_configs,
    needs_class_embeddings,
)
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.slots import SLOTS, Part
from avvp_zoo.registry import MODELS, fill_constructor_defaults, get_registered_class, is_registered
from avvp_zoo.structures import DataSpec, Grid, InputSpec, Lineage
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.devices import fork_random_state
from avvp_zoo.utils.hashing import compute_file_sha256, hash_values
from avvp_zoo.utils.local_paths import matches_stored
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.reading import check_format_version
from avvp_zoo.utils.safe_loading import load_tensors
from avvp_zoo.utils.writing import atomic_write, to_json_compatible

FORMAT_VERSION = 5


def _to_tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else torch.tensor(array)


def _to_array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()


def _parse_grid(stored: Mapping[str, Any]) -> Grid:
    grid = Grid(float(stored["seconds"]), float(stored["start"]))
    if not (0 < grid.seconds < math.inf and math.isfinite(grid.start)):
        raise ValueError(f"its segment grid is {stored}")
    return grid


def _get_architecture(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting, defaults included, that decides what the same weights compute."""
    training_only_slots = {name for name, slot in SLOTS.items() if slot.training_only}
    model_config = get_effective_config(
        {name: model_config.get(name) for name in SLOTS.keys() - training_only_slots}
    )
    architecture: dict[str, Any] = {}
    for slot in SLOTS.keys() - {"decoder"} - (set() if model_config["temporal"] else {"gate"}):
        for index, module_config in enumerate(ensure_list(model_config.get(slot))):
            module_path = f"model.{slot}.{index}" if index else f"model.{slot}"
            ignored = getattr(
                get_registered_class(MODELS, module_config), "training_settings", Part.training_settings
            )
            values = fill_constructor_defaults(MODELS, module_config, excluded_keys=INJECTED_ARGUMENTS)
            architecture |= {
                f"{module_path}.{key}": value for key, value in values.items() if key not in ignored
            }
    return to_json_compatible(architecture)


def _get_training_only_prefixes() -> set[str]:
    """Return the prefixes of the weights that no parser needs to predict."""
    names = {name for name, slot in SLOTS.items() if slot.training_only}
    for cls in MODELS.module_dict.values():
        if issubclass(cls, SingleBranchParser):
            names |= {*cls.training_branches, *cls.loss_groups.values()}
    return {f"{name}." for name in names}


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    spec: DataSpec
    state_dict: dict[str, Tensor]
    meta: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] | None = None  # what resuming needs
    fingerprint: dict[str, str] | None = None  # of the data and code behind it
    user_code: UserCode = field(default_factory=UserCode)
    path: Path = Path("checkpoint")  # of its file, or of its published directory
    name: str = "checkpoint"  # for display, without local directories
    allow_code_changes: bool = False  # the caller's choice, which is never stored

    def to_dict(self) -> dict[str, Any]:
        """Return the content of its file, as tensors and plain data."""
        spec = self.spec
        return {
            "format_version": FORMAT_VERSION,
            "config": to_json_compatible(self.config),
            "classes": list(spec.classes),
            "inputs": {
                name: {
                    "modality": stream.modality,
                    "shape": list(stream.shape),
                    "mean": _to_tensor(stream.mean),
                    "std": _to_tensor(stream.std),
                }
                for name, stream in spec.inputs.items()
            },
            "lineage": {key: torch.tensor(array) for key, array in to_arrays(spec.lineage).items()},
            "fingerprint": self.fingerprint,
            "user_code": asdict(self.user_code),
            "prompt_embeddings": {modality: torch.tensor(table) for modality, table in spec.prompts.items()},
            "noise_ratios": None if spec.noise_ratios is None else spec.noise_ratios.tolist(),
            "feature_recipe": to_json_compatible(spec.recipe),
            "window": spec.window,
            "grid": {"seconds": float(spec.grid.seconds), "start": float(spec.grid.start)},
            "state_dict": self.state_dict,
            "meta": to_json_compatible({"avvp_zoo": __version__, **self.meta}),
            "training": self.training,
        }

    def save(self, path: PathLike) -> None:
        with atomic_write(path) as file:
            try:
                torch.save(self.to_dict(), file)
            except RuntimeError as error:
                # torch reports any interruption, such as a full disk or Ctrl-C, as a bad archive offset.
                raise error.__context__ or error from None

    @classmethod
    def load(cls, location: PathLike, allow_code_changes: bool = False) -> "Checkpoint":
        """Load a `.pth` file, a run's best epoch, a published directory or `hf://OWNER/NAME`."""
        path = find_checkpoint(location)
        stored = read_published_files(path) if path.is_dir() else load_tensors(path)
        if "format_version" not in stored:
            raise AVVPError(
                f"{path} is not an avvp_zoo checkpoint. If it comes from a method's original code, convert "
                "it with `avvp convert`."
            )
        check_format_version(path, stored["format_version"], FORMAT_VERSION)
        try:
            for version in range(stored["format_version"], FORMAT_VERSION):
                CHECKPOINT_STEPS[version](stored)
            spec = DataSpec(
                stored["classes"],
                {
                    name: InputSpec(
                        stream["modality"],
                        tuple(stream["shape"]),
                        _to_array(stream["mean"]),
                        _to_array(stream["std"]),
                    )
                    for name, stream in stored["inputs"].items()
                },
                {modality: table.numpy() for modality, table in stored["prompt_embeddings"].items()},
                None if stored["noise_ratios"] is None else np.array(stored["noise_ratios"]),
                stored["feature_recipe"],
                stored["window"],
                from_arrays({key: np.asarray(array) for key, array in stored["lineage"].items()}),
                grid=_parse_grid(stored["grid"]),
            )
            if not isinstance(stored["config"]["model"], dict):
                raise TypeError("its model is not a dict")
            plain_fields = {
                key: stored[key] for key in ("config", "state_dict", "meta", "training", "fingerprint")
            }
            name = str(location) if parse_hub_address(location) else path.absolute().name
            return cls(
                spec=spec,
                user_code=UserCode(**stored["user_code"]),
                path=path,
                name=name,
                allow_code_changes=allow_code_changes,
                **plain_fields,
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise AVVPError(f"{path} is damaged ({error!r}). Use another copy of it.") from error

    def compute_checksum(self) -> str:
        """Return a checksum of its files, excluding the card of a published model."""
        if self.path.is_dir():
            return hash_values(
                compute_file_sha256(self.path / CONFIG_FILENAME),
                compute_file_sha256(self.path / WEIGHTS_FILENAME),
            )
        return compute_file_sha256(self.path)

    def get_plugin_names(self) -> list[str]:
        """Return the names of the user-defined modules and classes that it was trained with."""
        return sorted(select_hashes(self.fingerprint, USER_CODE_PREFIX))

    def find_changed_modules(self, model_config: Mapping[str, Any] | None = None) -> list[str]:
        """Return the types of the imported, predicting modules whose code has changed since training.

        A module that `model_config` replaces, such as the decoder, is skipped.
        """
        classes = get_predicting_classes(self.config["model"])
        used_types = {config["type"] for config in iter_module_configs(model_config or self.config["model"])}
        return [name for name in find_changed_classes(self.fingerprint, classes) if name in used_types]

    def accept_code_changes(self, names: Sequence[str]) -> list[str]:
        """Raise if there are changed `names`, unless `allow_code_changes`. Return all accepted changes."""
        change = f"The code of {format_truncated_list(names, 5)} has changed since {self.path} was trained"
        if names and not self.allow_code_changes:
            raise AVVPError(
                f"{change}, so its predictions may be wrong. Restore that code, or train again. If the "
                "change is intended, add --allow-code-changes (in Python, allow_code_changes=True)."
            )
        if names:
            logger.warning(f"{change}. Continuing, because code changes are allowed.")
        return sorted({*self.user_code.accepted_changes, *names})

    def check_module_code(self, model_config: Mapping[str, Any] | None = None) -> list[str]:
        """Reject modules that were edited after training. Return the accepted changes."""
        return self.accept_code_changes(self.find_changed_modules(model_config))

    def parse_settings(self) -> Settings:
        """Return the settings that it was trained with. They are data, and import nothing."""
        return Settings.read({key: value for key, value in self.config.items() if key in get_config_keys("")})

    def get_inference_model_config(self) -> dict[str, Any]:
        """Return the config of the modules needed for prediction. Raise if one is not registered."""
        model_config = self.config["model"]
        if is_registered(MODELS, model_config):
            model_config = get_inference_config(model_config)
        if missing := [
            module_config["type"]
            for module_config in iter_module_configs(model_config)
            if not is_registered(MODELS, module_config)
        ]:
            plugin_hint = (
                f" It was trained with {format_truncated_list(self.get_plugin_names(), 5)}."
                if self.get_plugin_names()
                else ""
            )
            raise AVVPError(
                f"No model part is registered as {format_truncated_list(missing)}, which {self.name} "
                f"needs.{plugin_hint} A checkpoint never imports code, so import that module first, or name "
                f"it with --import. A published model has the author's files under {SOURCE_DIR}/."
            )
        return model_config

    def get_downstream_lineage(self) -> Lineage:
        """Return the lineage of a model that learns from this one, or is initialised from it."""
        was_selected = self.meta.get("selection_score") is not None
        return self.spec.lineage | Lineage(
            validation_chose=frozenset(["epoch"] if was_selected else []),
            changed_code=bool(self.user_code.accepted_changes),
        )

    def _build_mismatch_error(self, cause: str) -> AVVPError:
        return AVVPError(
            f"{self.path} does not fit this model: {cause}. Use the config that it was trained with."
        )

    def load_into(
        self, model: SingleBranchParser, model_config: Mapping[str, Any], strict: bool = False
    ) -> None:
        """Load the weights into a `model` built from `model_config`. Raise on any mismatch.

        Unless `strict`, a training-only module may be absent from the model or from the checkpoint.
        """
        expected = _get_architecture(model_config)
        actual = _get_architecture(self.config["model"])
        keys = sorted(expected.keys() | actual.keys(), key=lambda key: (not key.endswith(".type"), key))
        if changed := [key for key in keys if not matches_stored(actual.get(key), expected.get(key))]:
            raise self._build_mismatch_error(
                format_truncated_list(
                    [
                        f"{key} is {actual.get(key)} in the checkpoint and {expected.get(key)} in the config"
                        for key in changed
                    ]
                )
            )
        if model.spec.classes != self.spec.classes:
            raise self._build_mismatch_error(
                f"its classes are {format_truncated_list(self.spec.classes, 5)}, not "
                f"{format_truncated_list(model.spec.classes, 5)}"
            )

        model_state = model.state_dict()
        stored = self.state_dict
        optional_prefixes = tuple(
            prefix
            for prefix in (() if strict else _get_training_only_prefixes())
            if not all(
                any(key.startswith(prefix) for key in state_dict) for state_dict in (model_state, stored)
            )
        )
        errors = [
            f"{key} is missing"
            for key in model_state
            if key not in stored and not key.startswith(optional_prefixes)
        ]
        errors += [
            f"{key} is unexpected"
            for key in stored
            if key not in model_state and not key.startswith(optional_prefixes)
        ]
        errors += [
            (
                f"{key} has the shape {tuple(value.shape)} in the checkpoint and "
                f"{tuple(model_state[key].shape)} in the model"
            )
            for key, value in stored.items()
            if key in model_state and value.shape != model_state[key].shape
        ]
        if errors:
            raise self._build_mismatch_error(format_truncated_list(errors))
        model.load_state_dict(stored, strict=False)

    def build(self, settings: Mapping[str, Any] | None = None) -> SingleBranchParser:
        """Return the loaded model of `settings`, by default the stored config, in evaluation mode."""
        self.check_module_code(settings)
        if settings is None:
            with suppress(AVVPError):  # A training-only module may be unregistered, or edited.
                return self._build_and_load(self.config["model"])
        return self._build_and_load(settings or self.get_inference_model_config())

    def _build_and_load(self, settings: Mapping[str, Any]) -> SingleBranchParser:
        reads_text = get_effective_config(settings).get("text_source") or needs_class_embeddings(settings)
        if reads_text and not self.spec.prompts:
            raise self._build_mismatch_error("it was trained without text embeddings, which this model reads")
        with fork_random_state():
            model = build_model(settings, self.spec)
        self.load_into(model, settings)
        return model.eval()


def load_model(checkpoint: PathLike, allow_code_changes: bool = False) -> SingleBranchParser:
    """Load a trained model from a checkpoint, without needing its config or its data.

    Loading runs no code from the checkpoint. If the model has user-defined modules, import them first.

    Args:
        checkpoint: A `.pth` file, a run's work directory (for its `best.pth`), a directory from
            `avvp publish`, or `hf://OWNER/NAME` for a repository on the Hugging Face Hub.
        allow_code_changes: Accept a user-defined module that was edited after training. By default that is
            an error.

    Returns:
        The model, on the CPU and in evaluation mode. Call it as `model(audio, visual)` on features, to get a
            `Prediction`. Its class names are in `model.spec.classes`.
    """
    return Checkpoint.load(checkpoint, allow_code_changes).build()
