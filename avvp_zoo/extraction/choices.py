"""Resolving a user's choice of extractors into an extractor config."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avvp_zoo.config.code_hashing import hash_user_code
from avvp_zoo.data.features.extractor_config import (
    LLP_EXTRACTOR_CONFIG,
    SEGMENT_SECONDS_KEY,
    VALOR_EXTRACTOR_CONFIG,
    WEIGHT_CONFIG_KEYS,
    ExtractorConfig,
)
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.registry import (
    EXTRACTORS,
    get_constructor_parameters,
    get_registered_class,
    validate_module_config,
)
from avvp_zoo.utils.hashing import hash_values

# Text such as "clip:ViT-B-32,pretrained=openai", or a config such as dict(type="OpenCLIP"), or a list.
ExtractorChoice = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

PRESETS: dict[str, ExtractorConfig] = {
    "default": {"audio": [{"type": "CLAP"}], "visual": [{"type": "OpenCLIP"}]},
    "llp": LLP_EXTRACTOR_CONFIG,
    "valor": VALOR_EXTRACTOR_CONFIG,
}


def _parse_extractor_choice(text: str, modality: str) -> dict[str, Any]:
    """Read NAME[:VALUE][,KEY=VALUE...]. A value with no key is the extractor's first parameter."""
    EXTRACTORS.import_from_location()
    extractor_classes = {
        name: cls for name, cls in EXTRACTORS.module_dict.items() if cls.modality == modality
    }
    # A subclass does not take over its base's alias.
    aliases = {vars(cls).get("alias") or name: name for name, cls in extractor_classes.items()}
    name, *items = re.split(r",(?=\w+=)", text)
    name, _, first_item = name.partition(":")
    if (type_name := name if name in extractor_classes else aliases.get(name.lower())) is None:
        raise AVVPError(
            f"There is no {modality} extractor {name!r}. {suggest_name(name, aliases)} The choices are "
            f"{', '.join(aliases)}. To pick a model, add it after a colon, as in hf:openai/whisper-tiny."
        )
    if name == "siglip" and "siglip2" in text.lower():  # `SigLIP` resizes as the first version does.
        type_name = "SigLIP2"
    if first_item and not re.match(r"\w+=", first_item):
        first_item = (
            f"{next(iter(get_constructor_parameters(extractor_classes[type_name])), 'model')}={first_item}"
        )
    pairs = (item.split("=", 1) for item in [first_item, *items] if item)
    return {"type": type_name, **{key: _parse_value(value) for key, value in pairs}}


def _parse_value(value: str) -> int | float | str:
    if not re.fullmatch(r"-?\d+(\.\d+)?", value):
        return value
    return float(value) if "." in value else int(value)


def fill_extractor_defaults(config: Mapping[str, Any], modality: str) -> dict[str, Any]:
    """Fill in the defaults, so that a stored config keeps its meaning if they change."""
    cls = get_registered_class(EXTRACTORS, config)
    if cls.modality != modality:
        raise AVVPError(
            f"{config['type']} extracts {cls.modality} features, not {modality} ones. Pass it to "
            f"--{cls.modality}."
        )
    validate_module_config(EXTRACTORS, config, [SEGMENT_SECONDS_KEY])
    parameters = get_constructor_parameters(cls)
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    return {"type": config["type"], **defaults, **config}


def _resolve_weight_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Make the paths of local weights absolute, because the config is read again from other directories."""
    paths = {key: Path(str(config[key])).expanduser() for key in WEIGHT_CONFIG_KEYS if config.get(key)}
    local_paths = {
        key: path for key, path in paths.items() if path.is_file() or (path / "config.json").exists()
    }
    return {**config, **{key: str(path.absolute()) for key, path in local_paths.items()}}


def resolve_extractors(choice: ExtractorChoice, modality: str) -> list[dict[str, Any]]:
    choices = [choice] if isinstance(choice, str | Mapping) else choice
    if "none" in choices:
        if len(choices) > 1:
            raise AVVPError(f"--{modality} none cannot be combined with another {modality} extractor.")
        return []
    configs = [
        _parse_extractor_choice(config, modality) if isinstance(config, str) else config for config in choices
    ]
    non_vector_types = [
        config["type"] for config in configs if not get_registered_class(EXTRACTORS, config).gives_vectors
    ]
    if non_vector_types and len(configs) > 1:
        raise AVVPError(
            f"{non_vector_types[0]} does not output one vector per second, so it cannot be combined with "
            f"another {modality} extractor. Pass it alone to --{modality}."
        )
    return [fill_extractor_defaults(_resolve_weight_paths(config), modality) for config in configs]


def resolve_extractor_config(
    audio: ExtractorChoice | None = None, visual: ExtractorChoice | None = None, preset: str = "default"
) -> ExtractorConfig:
    """Return the preset, with a modality replaced where one is chosen."""
    if preset not in PRESETS:
        raise AVVPError(f"There is no preset {preset!r}. {suggest_name(preset, PRESETS)}")
    choices = {"audio": audio, "visual": visual}
    return {
        modality: resolve_extractors(choices[modality] or preset_configs, modality)
        for modality, preset_configs in PRESETS[preset].items()
    }


def hash_extractor_code(extractor_config: ExtractorConfig) -> str | None:
    """Return a hash of the code of the user-defined extractors, if there are any."""
    code_hashes = hash_user_code(
        get_registered_class(EXTRACTORS, config)
        for configs in extractor_config.values()
        for config in configs
    )
    return hash_values(sorted(code_hashes.values())) if code_hashes else None
