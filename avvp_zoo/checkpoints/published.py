"""A checkpoint as a published directory: its tensors as safetensors, and everything else as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from avvp_zoo.checkpoints.locations import CONFIG_FILENAME, SOURCE_DIR, WEIGHTS_FILENAME
from avvp_zoo.checkpoints.user_code import check_source_path
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.reading import check_format_version, read_json

FORMAT_VERSION = 2
# The weights keep their own names. The other tensors are named GROUP/NAME.
_TENSOR_GROUPS = ("lineage", "prompt_embeddings")
_STATISTICS = ("mean", "std")


def serialize_published_files(stored: Mapping[str, Any], **extra_entries: Any) -> dict[str, bytes]:
    """Return each file's content by path. `extra_entries` go in the JSON, and are never loaded."""
    tensors = dict(stored["state_dict"])
    if non_tensor_keys := [key for key, value in tensors.items() if not isinstance(value, torch.Tensor)]:
        raise AVVPError(
            f"safetensors cannot hold {format_truncated_list(non_tensor_keys)}, because it stores only "
            "tensors. Keep a module's state in tensors, with register_buffer."
        )
    for group in _TENSOR_GROUPS:
        tensors |= {f"{group}/{name}": table for name, table in stored[group].items()}
    inputs = {}
    for name, stream in stored["inputs"].items():
        inputs[name] = {key: value for key, value in stream.items() if key not in _STATISTICS}
        tensors |= {f"{key}/{name}": stream[key] for key in _STATISTICS if stream[key] is not None}

    excluded_keys = ("format_version", "state_dict", "training", *_TENSOR_GROUPS)
    config = {
        "format_version": FORMAT_VERSION,
        "checkpoint_version": stored["format_version"],
        **extra_entries,
    }
    config |= {key: value for key, value in stored.items() if key not in excluded_keys} | {"inputs": inputs}
    sources = stored["user_code"]["files"]
    config["user_code"] = stored["user_code"] | {"files": sorted(sources)}
    # safetensors rejects tensors that share memory, or that are views.
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    return {
        WEIGHTS_FILENAME: save(copies, {"format": "pt"}),
        CONFIG_FILENAME: (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode(),
        **{f"{SOURCE_DIR}/{name}": text.encode() for name, text in sources.items()},
    }


def _read_source_files(model_dir: Path, names: list[str]) -> dict[str, str]:
    """Read the source files as text. A download from the Hub has none, because loading does not need them."""
    paths = {name: model_dir / SOURCE_DIR / check_source_path(name) for name in names}
    return {name: path.read_text("utf-8", "replace") for name, path in paths.items() if path.is_file()}


def read_published_files(model_dir: Path) -> dict[str, Any]:
    """Return what a `.pth` file of the same checkpoint would hold."""
    stored = read_json(model_dir / CONFIG_FILENAME)
    if not isinstance(stored, dict) or "checkpoint_version" not in stored:
        raise AVVPError(
            f"{model_dir / CONFIG_FILENAME} was not written by `avvp publish`, so that directory is not an "
            "avvp_zoo model. Check the path."
        )
    check_format_version(model_dir / CONFIG_FILENAME, stored.get("format_version"), FORMAT_VERSION)
    try:
        tensors = load_file(model_dir / WEIGHTS_FILENAME)
    except (SafetensorError, FileNotFoundError) as error:
        raise AVVPError(
            f"{model_dir / WEIGHTS_FILENAME} is missing or damaged. Copy or download it again; a git clone "
            "needs git-lfs."
        ) from error

    def pop_group(group: str) -> dict[str, torch.Tensor]:
        keys = [key for key in tensors if key.startswith(f"{group}/")]
        return {key.partition("/")[2]: tensors.pop(key) for key in keys}

    stored |= {group: pop_group(group) for group in _TENSOR_GROUPS}
    statistics = {key: pop_group(key) for key in _STATISTICS}
    try:
        for name, stream in stored["inputs"].items():
            stream |= {key: by_stream.get(name) for key, by_stream in statistics.items()}
        if user_code := stored.get("user_code"):
            user_code["files"] = _read_source_files(model_dir, user_code["files"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise AVVPError(
            f"{model_dir / CONFIG_FILENAME} is damaged ({error!r}). Use another copy of it."
        ) from error
    return stored | {"format_version": stored["checkpoint_version"], "state_dict": tensors, "training": None}
