"""Converting the authors' checkpoints to the avvp_zoo format."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from avvp_zoo.checkpoints.converters import CONVERTERS
from avvp_zoo.checkpoints.converters.rules import rename_key
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import build_dataset_text_requests
from avvp_zoo.config import load_settings
from avvp_zoo.data import open_dataset
from avvp_zoo.data.features.identity import hash_stems
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.models.building import build_model, fill_model_defaults
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import DataSpec, Lineage
from avvp_zoo.text.embedding import embed_requests
from avvp_zoo.utils.devices import fork_random_state
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.safe_loading import load_tensors

type Shards = dict[str, dict[int, Tensor]]  # by target key, then by shard index


def _rename_weights(method: str, stored: Mapping[str, Any]) -> Shards:
    networks = CONVERTERS[method].networks
    if not any(isinstance(stored.get(network), Mapping) for network in networks):
        stored = {next(iter(networks)): stored}
    shards: Shards = defaultdict(dict)
    unknown_keys = []
    for network in networks.keys() & stored.keys():
        for key, value in stored[network].items():
            try:
                if not isinstance(value, Tensor):
                    raise KeyError(key)
                if target := rename_key(networks[network], str(key).removeprefix("module.")):
                    shards[target[0]][target[1]] = value
            except KeyError:
                unknown_keys.append(key)
    if unknown_keys or not shards:
        raise AVVPError(f"it holds {format_truncated_list(unknown_keys) or 'no weights'}")
    return dict(shards)


def _build_empty_checkpoint(name: str, data_root: PathLike | None) -> tuple[Checkpoint, SingleBranchParser]:
    """Return a built-in config's model, and a checkpoint for it that has no weights yet."""
    settings = load_settings(name)
    dataset = open_dataset(settings.dataset, data_root or settings.data_root)
    # The authors' files hold no text embeddings.
    prompts = embed_requests(build_dataset_text_requests(settings, dataset, dataset.get_extractor_config()))
    spec = DataSpec(
        dataset.classes,
        dataset.get_declared_inputs(),
        prompts,
        dataset.get_noise_ratios(),
        dataset.get_extractor_config(),
        grid=dataset.grid,
    )
    with fork_random_state():
        model = build_model(settings.model, spec)
    config = settings.to_config() | {"model": fill_model_defaults(settings.model)}
    return Checkpoint(config, spec, {}, {"config": name}), model


def _hash_training_names(checkpoint: Checkpoint, data_root: PathLike | None) -> frozenset[int]:
    settings = checkpoint.parse_settings()
    dataset = open_dataset(settings.dataset, data_root or settings.data_root)
    stems = [dataset.stem(name) for name in dataset.videos("train").names]
    return frozenset(hash_stems(stems).tolist())


def _count_matching_weights(shards: Shards, model: SingleBranchParser) -> int:
    model_state = model.state_dict()
    return sum(
        key in model_state
        and _merge_shards(shards_by_index, model_state[key]).shape == model_state[key].shape
        for key, shards_by_index in shards.items()
    )


def _merge_shards(shards_by_index: dict[int, Tensor], target: Tensor | None) -> Tensor:
    """Merge a tensor's shards. A convolution becomes a linear map over its concatenated taps."""
    shards = [shards_by_index[index] for index in sorted(shards_by_index)]
    if target is None or len({shard.shape for shard in shards}) > 1:
        return shards[0]
    if len(shards) == 1 and shards[0].ndim == 3 and target.ndim == 1:  # (1, channels, 1)
        return shards[0].flatten()
    if len(shards) == 1:
        return shards[0].mT.flatten(1) if shards[0].ndim == 3 and target.ndim == 2 else shards[0]
    stacked = torch.stack(shards)
    return stacked.view_as(target) if stacked.numel() == target.numel() else stacked


def convert_checkpoint(
    method: str, source: PathLike, out: PathLike, data_root: PathLike | None = None
) -> str:
    """Convert a checkpoint of one of `CONVERTERS`, and return the name of the config that it fits.

    Args:
        data_root: The data root with the class text embeddings, for a model that reads them.
    """
    if Path(out).exists():
        raise AVVPError(f"{out} already exists. Choose another name, or delete it first.")
    stored = load_tensors(Path(source), allow_numpy=True)
    error_prefix = (
        f"{source} is not the authors' {method} checkpoint. Check that you named the right method. Detail: "
    )
    try:
        shards = _rename_weights(method, stored)
    except AVVPError as error:
        raise AVVPError(f"{error_prefix}{error}") from error
    candidates = [_build_empty_checkpoint(name, data_root) for name in CONVERTERS[method].configs]
    empty_checkpoint, model = max(
        candidates, key=lambda candidate: _count_matching_weights(shards, candidate[1])
    )
    model_state = model.state_dict()
    state = {
        key: _merge_shards(shards_by_index, model_state.get(key)) for key, shards_by_index in shards.items()
    }
    converter = CONVERTERS[method]
    lineage = Lineage(
        timed=_hash_training_names(empty_checkpoint, data_root)
        if converter.uses_event_times
        else frozenset(),
        validation_chose=frozenset(["thresholds"] if converter.tuned_on_validation else []),
    )
    spec = replace(empty_checkpoint.spec, lineage=lineage, window=converter.window)
    meta = empty_checkpoint.meta | {"converted_from": method}
    checkpoint = replace(empty_checkpoint, spec=spec, state_dict=state, meta=meta, path=Path(source))
    try:
        checkpoint.load_into(model, checkpoint.config["model"])
    except AVVPError as error:
        raise AVVPError(f"{error_prefix}{error}") from error
    checkpoint.save(out)
    return checkpoint.meta["config"]
