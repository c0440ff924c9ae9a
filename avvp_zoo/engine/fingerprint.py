"""What decides a run's result, beside its settings: the data, the text, the code and the starting weights.

Only content counts, so moving or copying a data root changes nothing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, fields, replace
from typing import Any

import numpy as np
from mmengine import dist
from mmengine.registry import HOOKS, OPTIMIZERS, PARAM_SCHEDULERS

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.user_code import (
    DEFINITION_PREFIX,
    USER_CODE_PREFIX,
    get_predicting_classes,
    hash_definitions,
)
from avvp_zoo.config.code_hashing import HASH_VERSION, hash_built_in_code, hash_user_code
from avvp_zoo.config.loading import import_custom_modules
from avvp_zoo.config.settings import Settings, TrainingSettings
from avvp_zoo.data import FeatureFiles
from avvp_zoo.data.features.lineage import to_arrays
from avvp_zoo.data.features.store import Store
from avvp_zoo.data.features.time_grid import StreamGrid, read_stream_grid
from avvp_zoo.data.splits import SplitData
from avvp_zoo.migrations.code_hashes import iter_version_1_hashes
from avvp_zoo.models.assembly import ensure_list
from avvp_zoo.models.building import get_module_classes
from avvp_zoo.registry import DATASETS, get_registered_class
from avvp_zoo.structures import Events, Grid, Lineage
from avvp_zoo.text.embedding import TextRequest
from avvp_zoo.utils.hashing import hash_arrays, hash_values
from avvp_zoo.utils.writing import to_json_compatible

# Checksums by what they describe, in words that can follow "different".
Checksums = dict[str, str]

INITIAL_WEIGHTS_KEY = "weights in load_from"
LINEAGE_KEY = "teachers"
BUILT_IN_CODE_KEY = "code of avvp_zoo"
# The files that these paths name are hashed by content.
_EXCLUDED_KEYS = ("dataset.noise_ratios", "dataset.pseudo_labels", "optim_wrapper.type")


def flatten_config(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(child, dict) for child in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from flatten_config(child, f"{key}.{child_key}")
    elif value is not None and value != []:
        yield key, float(value) if type(value) is int else value  # 1 and 1.0 are one setting.


def get_fingerprinted_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that decide the result, by dotted key. Empty ones are left out."""
    config = to_json_compatible(settings.to_config())
    if not settings.auto_scale_lr.enable:
        del config["auto_scale_lr"]
    flat = {
        key: value
        for attribute in fields(TrainingSettings)
        for key, value in flatten_config(config.get(attribute.name), attribute.name)
    }
    if "dataset.features_dir" in flat:  # Its files are hashed by content, so only its presence counts.
        flat["dataset.features_dir"] = "set"
    return {key: value for key, value in flat.items() if key not in _EXCLUDED_KEYS}


def _hash_events(events: Events) -> str:
    """Return a checksum that ignores the rows' order and any repeats, which change no score."""
    rows = np.column_stack([events.video, events.label, events.onset, events.offset, events.modalities])
    return hash_arrays(np.unique(rows.astype(np.float64), axis=0))


def _hash_stream(store: Store, files: FeatureFiles, *arrays: np.ndarray) -> str:
    """Return a checksum of a stream's files, `arrays` and any time grid other than one row per second."""
    grid = read_stream_grid(files.folder)
    grid_arrays = [] if grid in (None, StreamGrid()) else [np.array(astuple(grid), np.float64)]
    return hash_arrays(store.file_stats.checksums, *arrays, *grid_arrays)


def iter_split_checksums(data: SplitData) -> Iterator[tuple[str, str]]:
    dataset = data.dataset
    split = data.split
    yield f"{split} videos", hash_values(data.names, dataset.videos(split).names)
    yield f"{split} labels", hash_arrays(data.labels)
    if split == "train" and data.modality_labels is not None:
        yield "train labels by modality", hash_arrays(data.modality_labels)
    if split != "train":
        yield f"{split} event times", _hash_events(dataset.events(split))
    if data.segment_labels is not None:
        yield f"{split} event times", hash_arrays(data.segment_labels.labels, data.segment_labels.is_timed)
        if spans := data.segment_labels.event_spans:
            yield f"exact {split} event times", hash_arrays(spans.spans, spans.labels, spans.counts)
    for stream, store in data.features.items():
        yield f"{split} {stream} features", _hash_stream(store, dataset.features()[stream], store.lengths)
    for modality, store in data.pseudo_labels.items():
        yield f"{split} {modality} pseudo labels", _hash_stream(store, dataset.get_label_files()[modality])


def _iter_used_classes(settings: Settings) -> Iterator[type]:
    yield from get_module_classes(settings.model)
    yield get_registered_class(DATASETS, settings.dataset)
    groups = [
        (OPTIMIZERS, [settings.optim_wrapper.optimizer]),
        (PARAM_SCHEDULERS, ensure_list(settings.param_scheduler)),
        (HOOKS, settings.custom_hooks or []),
    ]
    yield from (get_registered_class(registry, config) for registry, configs in groups for config in configs)


def compute_input_checksums(data: Mapping[str, SplitData], text: Mapping[str, TextRequest]) -> Checksums:
    """Return the checksums of the data and the prompts that a run or a stage receives."""
    dataset = data["train"].dataset
    contents = {
        "classes": hash_values(dataset.classes),
        "feature recipe": hash_values(dataset.get_extractor_config()),
    }
    if dataset.grid != Grid():
        contents["segment grid"] = hash_values(float(dataset.grid.seconds), float(dataset.grid.start))
    for split_data in data.values():
        contents |= iter_split_checksums(split_data)
    return contents | {
        f"{name} prompt embeddings": request.compute_fingerprint() for name, request in text.items()
    }


def compute_run_checksums(
    settings: Settings, train: SplitData, start: Checkpoint | None, inherited: Lineage
) -> Checksums:
    """Return the checksums of a run's code, world size, noise ratios, initial weights and lineage."""
    classes = list(_iter_used_classes(settings))
    contents = {
        BUILT_IN_CODE_KEY: hash_built_in_code(classes, ["avvp_zoo.engine.training"]),
        "number of processes": str(dist.get_world_size()),
    }
    for name, code_hash in hash_user_code(classes, import_custom_modules(settings)).items():
        contents[USER_CODE_PREFIX + name] = code_hash
    contents |= hash_definitions(get_predicting_classes(settings.model), DEFINITION_PREFIX)
    if (ratios := train.dataset.get_noise_ratios()) is not None:
        contents["noise ratios"] = hash_arrays(ratios)
    if start is not None:
        weights = [tensor.double().numpy() for _, tensor in sorted(start.state_dict.items())]
        contents[INITIAL_WEIGHTS_KEY] = hash_arrays(*weights)
    if inherited.seen or inherited.timed or inherited.validation_chose or inherited.modality_labels:
        contents[LINEAGE_KEY] = hash_arrays(*(array for _, array in sorted(to_arrays(inherited).items())))
    return contents


def upgrade_code_hashes(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Return `checkpoint` with the current hash in place of each version 1 hash of unchanged user code."""
    stored = checkpoint.fingerprint or {}
    if all(
        stored[USER_CODE_PREFIX + name].startswith(f"{HASH_VERSION}:")
        for name in checkpoint.get_plugin_names()
    ):
        return checkpoint
    classes = list(_iter_used_classes(settings))
    modules = import_custom_modules(settings)
    current_hashes = hash_user_code(classes, modules)
    upgraded = {
        USER_CODE_PREFIX + name: current_hashes[name]
        for legacy_hashes in iter_version_1_hashes(classes, modules)
        for name, legacy_hash in legacy_hashes.items()
        if stored.get(USER_CODE_PREFIX + name) == legacy_hash
    }
    return replace(checkpoint, fingerprint=stored | upgraded)
