"""Upgrading checkpoints. Each step raises the content by one format version, in place."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from avvp_zoo.config.plugins import is_external_module
from avvp_zoo.config.settings import get_config_keys
from avvp_zoo.migrations.supervision import upgrade_checkpoint_lineage
from avvp_zoo.registry import DATASETS, get_registered_class, is_registered
from avvp_zoo.structures import Grid

# Version 1 stored only the settings that a config wrote. These were the defaults then; never change one.
# A later setting is added here with the value that gives the behaviour of that time.
_PARSER_DEFAULTS_OF_VERSION_1 = {
    **dict.fromkeys(["text_source", "fusion", "attention", "temporal", "gate", "targets"]),
    "head_dropout": (0.0, 0.0),
    "unimodal_blend": 0.0,
}
_DEFAULTS_OF_VERSION_1: dict[str, dict[str, Any]] = {
    "HANAttention": {
        "layers": 1,
        "heads": 1,
        "feed_forward": None,
        "dropout": 0.1,
        "cross_attention": True,
        "audio_first": False,
        "unimodal_share": 0.0,
    },
    "ClassTokenAttention": {"heads": 1, "feed_forward": None, "dropout": 0.1},
    "ModalityGateDecoder": {"segment_threshold": 0.5, "video_threshold": 0.5},
    "JointGateDecoder": {"segment_threshold": 0.5, "video_threshold": 0.5},
    "VEnc": {"channels": (64, 128, 256, 512, 1024)},
    "AEnc": {"channels": (64, 128, 256, 512)},
    "LinearEncoder": {"standardise": False, "dropout": 0.0},
    "ELUEncoder": {"standardise": False, "dropout": 0.0},
    "BiT": {"heads": 1, "dropout": 0.1, "residual": True, "reach": None, "summary": True},
    "GCMA": {"heads": 4, "dropout": 0.1},
    "MLPFusion": {"hidden": None, "dropout": 0.1, "norm": True},
    "EvidentialHead": {"dropout": 0.2},
    "UnimodalHead": {"classifier_dropout": (0.0, 0.0)},
    "PosteriorHead": {"continuity": 1.0, "coupling": 0.0},
    "ModalityBCE": {"audio": 1.0, "visual": 1.0},
    "SegmentLabelBCE": {"audio": 1.0, "visual": 1.0},
    "PseudoLabelBCE": {"audio": 1.0, "visual": 1.0},
    "AsymmetricLoss": {"audio": 1.0, "visual": 1.0, "tokens": False, "peer_thresholds": None},
    "AudioVisualNCE": {"temperature": 0.2, "smoothing": 0.1, "extra": None},
    "EventAwareNCE": {"audio": 1.0, "visual": 1.0, "temperature": 0.2, "smoothing": 0.1},
    "MutualLoss": {"uncertainty_floor": 0.9},
    "CooccurrenceLoss": {
        "audio": 1.0,
        "visual": 1.0,
        "absent_below": (0.1, 0.4),
        "present_above": (0.8, 0.6),
    },
    "SmoothedTargets": {"smoothing": (0.0, 0.0)},
    "JoMoLDTargets": {"smoothing": (0.0, 0.0), "start_epoch": 2},
    "PredictedText": {"threshold": 0.5, "gain": 4.0},
    "ZeroShotText": {"threshold": 0.3, "scale": (26.9, 100.0), "modalities": ("audio", "visual")},
    "SingleBranchParser": _PARSER_DEFAULTS_OF_VERSION_1,
    "AnchorReferenceParser": _PARSER_DEFAULTS_OF_VERSION_1,
    "CATS": {"max_hop": 9, "top_k": 3, "temperature": 1.0, "heads": 4, "layers": 2}
    | {"positive_decay": False, "receiver": "later"},
    "GatedFusion": {"modalities": ("audio", "visual")},
    "MultiHopGAT": {
        "max_hop": 4,
        "heads": 4,
        "layers": 1,
        "dropout": 0.0,
        "bidirectional": True,
        "norm": True,
        "add_mean": True,
    },
}
_RUN_DEFAULTS_OF_VERSION_1: dict[str, Any] = {
    "train_dataloader": {"max_segments": 8192},
    "train_cfg": {"val_interval": 1},
    "optim_wrapper": {"accumulative_counts": 1},
    "randomness": {"diff_rank_seed": False, "deterministic": False},
}


def _fill_version_1_defaults(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    filled = _DEFAULTS_OF_VERSION_1.get(str(value.get("type")), {}) | value
    return {key: _fill_version_1_defaults(child) for key, child in filled.items()}


def _upgrade_version_1_model(model_config: dict[str, Any]) -> dict[str, Any]:
    model = _fill_version_1_defaults(model_config)
    model["targets"] = model.get("targets") or _fill_version_1_defaults({"type": "SmoothedTargets"})
    for slot in {"losses", "reference_losses"} & model.keys():
        model[slot] = {
            name: loss and {"weight": 1.0, "epochs": [1, None], **loss} for name, loss in model[slot].items()
        }
    return model


def _recover_input_statistics(stored: dict[str, Any]) -> None:
    """Read the inputs' statistics from the weights of an encoder that standardises them."""
    counts: dict[str, int] = {}
    for stream in stored["inputs"].values():
        index = counts[stream["modality"]] = counts.get(stream["modality"], -1) + 1
        prefix = f"branch.encoder.{stream['modality']}.scalers.{index}"
        stream["mean"] = stored["state_dict"].get(f"{prefix}.mean")
        stream["std"] = None
        if stream["mean"] is not None:
            padded_std = 1 / stored["state_dict"][f"{prefix}.scale"]  # std + 0.05 · mean(std)
            stream["std"] = (padded_std - padded_std.mean() * 0.05 / 1.05).clamp(min=0)


def _upgrade_version_1(stored: dict[str, Any]) -> None:
    config = {key: value for key, value in stored["config"].items() if key in get_config_keys("")}
    for group, defaults in _RUN_DEFAULTS_OF_VERSION_1.items():
        config[group] = defaults | (config.get(group) or {})
    stored["config"] = {
        "selection_metric": "mean",
        "validate": True,
        **config,
        "model": _upgrade_version_1_model(config["model"]),
    }
    _recover_input_statistics(stored)
    stored["seen"] = {}
    stored["fingerprint"] = None
    # LLP's published features came from JPEG files, as the extractor config now says.
    if config.get("dataset", {}).get("type") == "LLP" and stored["feature_recipe"]:
        image, motion = stored["feature_recipe"]["visual"]
        stored["feature_recipe"]["visual"] = [
            image | {"sampling": "valor-jpeg"},
            motion | {"type": "R2Plus1DOnJPEG"},
        ]


def migrate_cats_settings(value: Any) -> Any:
    """Move a `CATS` with settings beyond its paper to `CATSVariant`, or drop them if all are disabled."""
    if isinstance(value, list):
        return [migrate_cats_settings(element) for element in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") != "CATS":
        return {key: migrate_cats_settings(child) for key, child in value.items()}
    disabled_values = {"summary": True, "noise": 1.0, "gain": 1.0, "hops": "learned"}
    if any(value.get(key, default) != default for key, default in disabled_values.items()):
        return value | {"type": "CATSVariant"}
    return {key: child for key, child in value.items() if key not in disabled_values}


def _upgrade_version_2(stored: dict[str, Any]) -> None:
    stored["config"]["model"] = migrate_cats_settings(stored["config"]["model"])
    meta = stored["meta"]
    stored["lineage"] = {
        # Only their count was stored. Name hashes are non-negative, so these placeholders match none.
        "timed": -1 - np.arange(meta.pop("timed_videos", 0)),
        "validation_chose": np.array([False, meta.pop("labels_tuned_on_validation", False)]),
        **{
            f"{split}_{key}": array
            for split, videos in stored.pop("seen").items()
            for key, array in videos.items()
        },
    }
    if stored["fingerprint"] is not None:  # Embeddings from a file were named by its path.
        stored["fingerprint"] = {
            key: checksum for key, checksum in stored["fingerprint"].items() if " prompt " not in key
        }


def infer_legacy_grid(dataset_config: dict[str, Any], data_root: str | None) -> dict[str, float]:
    """Return the segment grid of a run from before checkpoints and results stored it."""
    from avvp_zoo.data import open_dataset  # That package imports this one.

    grid = Grid(0.32, (0.96 - 0.32) / 2) if dataset_config.get("grid") == "native" else Grid()  # UnAV-100
    if "type" in dataset_config and is_registered(DATASETS, dataset_config):
        cls = get_registered_class(DATASETS, dataset_config)
        if is_external_module(cls.__module__):  # A user-defined dataset may set any `grid`.
            with suppress(Exception):  # Its constructor may need files that are absent.
                return asdict(open_dataset(dataset_config, data_root).grid)
            if isinstance(cls.grid, Grid) and cls.grid != Grid():
                grid = cls.grid
    return asdict(grid)


def _upgrade_version_3(stored: dict[str, Any]) -> None:
    config = stored["config"]
    stored["grid"] = infer_legacy_grid(config.get("dataset") or {}, config.get("data_root"))
    stored["user_code"] = {}
    upgrade_checkpoint_lineage(stored)


def _upgrade_version_4(stored: dict[str, Any]) -> None:
    """Select the zero-shot encoder and head that give the predictions of versions 3 and 4."""
    model_config = stored["config"]["model"]
    for slot, name in (("encoder", "ConceptShares"), ("head", "HysteresisHead")):
        if (model_config.get(slot) or {}).get("type") in (name, f"avvp_zoo.{name}"):
            model_config[slot]["type"] = f"{name}V3"


CHECKPOINT_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {
    1: _upgrade_version_1,
    2: _upgrade_version_2,
    3: _upgrade_version_3,
    4: _upgrade_version_4,
}
