"""A feature set's extractor config, which is stored as `recipe.json`.

It maps each modality to its extractors' constructor arguments, in the order of their columns in the files.
Version 2 adds an empty list for a modality without features, `SEGMENT_SECONDS_KEY`, and `zero_shot_audio`, an
extractor whose features only zero-shot parsing and search read.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 2
ZERO_SHOT_AUDIO = "zero_shot_audio"  # the key of that extractor, and the directory of its features
# The segment length in each extractor's config, unless it is 1 s. It is not a constructor argument. As part
# of the config, it reaches checkpoints and fingerprints, and two lengths never compare as equal.
SEGMENT_SECONDS_KEY = "_segment_seconds_"
_SEGMENT_SECONDS_RANGE = (0.01, 3600)
ExtractorConfig = dict[str, list[dict[str, Any]]]

VALOR_EXTRACTOR_CONFIG: ExtractorConfig = {
    "audio": [{"type": "LaionCLAPTokenMap", "checkpoint": None}],
    "visual": [
        {"type": "OpenCLIP", "model": "ViT-L-14-quickgelu", "pretrained": "openai", "sampling": "valor-jpeg"},
        {"type": "R2Plus1DOnJPEG", "weights": None},
    ],
}
LLP_EXTRACTOR_CONFIG: ExtractorConfig = {
    "audio": [{"type": "VGGish", "weights": None, "resampling": "nearest"}],
    "visual": [{"type": "ResNet152OnJPEG", "weights": None}, {"type": "R2Plus1DOnJPEG", "weights": None}],
}
WEIGHT_CONFIG_KEYS = ("model", "pretrained", "checkpoint", "weights")


def get_published_extractor_config(
    run_config: Mapping[str, Any], average_frames: bool = True
) -> ExtractorConfig | None:
    """Return the extractors that reproduce the published features of a run's dataset, if there are any.

    Runs on these features store no extractor config, and their fingerprints depend on that.

    Args:
        run_config: The config that the run was trained with.
        average_frames: Whether the model's output is unchanged by averaging each segment's frames.
    """
    match run_config.get("dataset"):
        case {"features_dir": features_dir} if features_dir:
            return None
        case {"type": "LLP", "features": "clip_clap_tokens"}:
            return VALOR_EXTRACTOR_CONFIG | {"audio": [{"type": "LaionCLAPTokenWindows", "checkpoint": None}]}
        case {"type": "LLP", **arguments} if arguments.get("features", "standard") == "standard":
            if average_frames:
                return LLP_EXTRACTOR_CONFIG
            resnet, r2plus1d = LLP_EXTRACTOR_CONFIG["visual"]
            return LLP_EXTRACTOR_CONFIG | {"visual": [resnet | {"type": "ResNet152FramesOnJPEG"}, r2plus1d]}
    return None


def _is_dict_of_lists(value: Any, item_type: type) -> bool:
    return isinstance(value, dict) and all(
        isinstance(items, list) and all(isinstance(item, item_type) for item in items)
        for items in value.values()
    )


def _is_segment_length(value: Any) -> bool:
    return isinstance(value, int | float) and _SEGMENT_SECONDS_RANGE[0] <= value <= _SEGMENT_SECONDS_RANGE[1]


def is_extractor_config(value: Any) -> bool:
    return _is_dict_of_lists(value, dict) and all(
        "type" in config and _is_segment_length(config.get(SEGMENT_SECONDS_KEY, 1))
        for configs in value.values()
        for config in configs
    )


def get_segment_seconds(extractor_config: ExtractorConfig) -> float:
    """Return the length of the segments that the extractors output one row for."""
    configs = [config for configs in extractor_config.values() for config in configs]
    return float(configs[0].get(SEGMENT_SECONDS_KEY, 1)) if configs else 1.0


def replace_segment_seconds(extractor_config: ExtractorConfig, segment_seconds: float) -> ExtractorConfig:
    if not _is_segment_length(segment_seconds):
        minimum, maximum = _SEGMENT_SECONDS_RANGE
        raise AVVPError(f"--segment-seconds must be from {minimum} to {maximum}, got {segment_seconds!r}.")
    entry = {} if segment_seconds == 1 else {SEGMENT_SECONDS_KEY: float(segment_seconds)}
    return {
        modality: [
            {key: value for key, value in config.items() if key != SEGMENT_SECONDS_KEY} | entry
            for config in configs
        ]
        for modality, configs in extractor_config.items()
    }


def get_extracted_modalities(extractor_config: ExtractorConfig) -> tuple[str, ...]:
    return tuple(modality for modality in MODALITIES if extractor_config.get(modality))


def get_extractor_config_path(root: Path) -> Path:
    return root / "features" / "recipe.json"


def write_extractor_config(
    root: Path,
    extractor_config: ExtractorConfig,
    widths: dict[str, list[int]],
    code_hash: str | None = None,
    zero_shot_audio: dict[str, Any] | None = None,
) -> None:
    """Record the extractors. `code_hash` identifies the code of any user-defined ones."""
    # Earlier releases can extend a feature set that uses nothing of version 2.
    is_version_1 = (
        not zero_shot_audio
        and get_segment_seconds(extractor_config) == 1
        and get_extracted_modalities(extractor_config) == MODALITIES
    )
    version = 1 if is_version_1 else FORMAT_VERSION
    fields = {"format_version": version, "extractors": extractor_config, "widths": widths}
    optional_fields = {"code": code_hash, ZERO_SHOT_AUDIO: zero_shot_audio}
    write_json(
        get_extractor_config_path(root),
        fields | {key: value for key, value in optional_fields.items() if value},
    )


def _read_fields(root: Path) -> dict[str, Any]:
    """Return the validated fields of `recipe.json`, or none if it does not exist."""
    path = get_extractor_config_path(root)
    if not path.exists():
        return {}
    content = read_json(path)
    fields = content if isinstance(content, dict) else {}
    check_format_version(path, fields.get("format_version", 1), FORMAT_VERSION)
    if not (
        is_extractor_config(fields.get("extractors"))
        and _is_dict_of_lists(fields.get("widths"), int)
        and (ZERO_SHOT_AUDIO not in fields or is_extractor_config({"audio": [fields[ZERO_SHOT_AUDIO]]}))
    ):
        raise AVVPError(
            f"{path} is not an extractor config written by `avvp extract`. Restore it from a backup, or "
            "delete it."
        )
    return fields


def read_extractor_code_hash(root: Path) -> str | None:
    return _read_fields(root).get("code")


def read_zero_shot_audio(root: Path) -> dict[str, Any] | None:
    """Return the extractor that replaces the first audio extractor for zero-shot parsing and search."""
    return _read_fields(root).get(ZERO_SHOT_AUDIO)


def read_extractor_config(root: Path) -> tuple[ExtractorConfig | None, dict[str, list[int]]]:
    """Return the extractor config of a feature set, if it has one, and each extractor's width."""
    fields = _read_fields(root)
    return fields.get("extractors"), fields.get("widths", {})


def replace_first_audio_extractor(
    extractor_config: ExtractorConfig, config: dict[str, Any] | None
) -> ExtractorConfig:
    if config is None:
        return extractor_config
    return extractor_config | {"audio": [config, *extractor_config["audio"][1:]]}


def _format_extractor(config: dict[str, Any]) -> str:
    values = ", ".join(
        str(value) for key, value in config.items() if key not in ("type", SEGMENT_SECONDS_KEY) and value
    )
    return f"{config['type']}({values})"


def format_extractor_config(extractor_config: ExtractorConfig) -> str:
    description = "; ".join(
        f"{modality}: {' + '.join(map(_format_extractor, extractor_config[modality]))}"
        for modality in get_extracted_modalities(extractor_config)
    )
    segment_seconds = get_segment_seconds(extractor_config)
    return description if segment_seconds == 1 else f"{description} on segments of {segment_seconds:g} s"
