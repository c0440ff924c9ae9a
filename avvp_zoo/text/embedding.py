"""Choosing a text encoder for prompts, and computing their embeddings.

Prompts that are compared with features go through the text tower of those features' extractor, if the
extractor config names one. All others go through the config's `text_encoders`. A prompt table in the data
root replaces the encoder whenever it contains every prompt.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from avvp_zoo.config.settings import TextEncodersConfig
from avvp_zoo.data import Dataset
from avvp_zoo.data.features.extractor_config import (
    WEIGHT_CONFIG_KEYS,
    ExtractorConfig,
    format_extractor_config,
)
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import EXTRACTORS, MODELS, get_registered_class, is_registered
from avvp_zoo.structures import MODALITIES
from avvp_zoo.text.encoders import ClassTable
from avvp_zoo.text.tables import read_class_table, read_prompt_table, write_prompt_table
from avvp_zoo.text.templates import Sentences
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_arrays, hash_values, replace_paths_with_checksums
from avvp_zoo.utils.paths import get_cache_dir


class NotInTextSpaceError(AVVPError):
    """The features cannot be compared with text embeddings."""


def _look_up_embeddings(table_path: Path, prompts: list[str]) -> np.ndarray | None:
    embeddings_by_prompt = read_prompt_table(table_path)
    return (
        np.stack([embeddings_by_prompt[prompt] for prompt in prompts])
        if embeddings_by_prompt.keys() >= set(prompts)
        else None
    )


@dataclass(frozen=True)
class TextRequest:
    """Prompts with the source of their embeddings. No encoder is loaded until `embed` is called."""

    prompts: list[str]
    encoder_config: Mapping[str, Any]
    table_path: Path | None  # the prompt table or class table that may contain their embeddings
    stored_embeddings: np.ndarray | None  # the embeddings from `table_path`, if it contains them all
    modality: str = ""  # of the features that the prompts describe

    @cached_property
    def _encoder_digest(self) -> str:
        return hash_values(replace_paths_with_checksums(self.encoder_config))

    def compute_fingerprint(self) -> str:
        """Hash the stored embeddings, or else the encoder config, since its output varies by machine."""
        return self._encoder_digest if self.stored_embeddings is None else hash_arrays(self.stored_embeddings)

    @property
    def _cache_path(self) -> Path:
        return get_cache_dir("prompts") / f"{hash_values(self._encoder_digest, self.prompts)}.npz"

    def find_embeddings(self) -> np.ndarray | None:
        """Return the embeddings if a table or the cache holds them, so that no encoder is needed."""
        if self.stored_embeddings is not None:
            return self.stored_embeddings
        return _look_up_embeddings(self._cache_path, self.prompts)

    def mock_embeddings(self, default_width: int) -> np.ndarray:
        """Return the embeddings if they are stored, or else random unit vectors of the encoder's width.

        An encoder without `get_width`, such as a user-defined one, is run instead.

        Args:
            default_width: The width to use if the encoder's is unknown.
        """
        if (embeddings := self.find_embeddings()) is not None:
            return embeddings
        encoder = MODELS.build(self.encoder_config)
        if not hasattr(encoder, "get_width"):
            return self.embed()
        shape = (len(self.prompts), encoder.get_width() or default_width)
        vectors = np.random.default_rng(0).standard_normal(shape, np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def embed(self) -> np.ndarray:
        """Return (len(prompts), E)."""
        if (embeddings := self.find_embeddings()) is not None:
            return embeddings
        logger.info(f"Embedding {len(self.prompts)} prompts with {self.encoder_config['type']}.")
        try:
            embeddings = MODELS.build(self.encoder_config)(self.prompts).numpy()
        except AVVPError as error:
            if self.table_path is None:
                raise
            raise AVVPError(
                f"{error}\nThe config's text_encoders.{self.table_path.stem} chooses that text encoder. If "
                f"you cannot load any, save the prompts' embeddings at {self.table_path} (see "
                "docs/reference/data.md)."
            ) from error
        write_prompt_table(self._cache_path, dict(zip(self.prompts, embeddings)))
        return embeddings


def get_text_tower_config(extractor_config: ExtractorConfig | None, modality: str) -> dict[str, Any] | None:
    """Return the text encoder in whose space a modality's first stream lies, if there is one."""
    extractors = (extractor_config or {}).get(modality)
    if not extractors or not is_registered(EXTRACTORS, extractors[0]):
        return None
    # A subclass may give other features than its base, so its base's tower does not count.
    if (tower_type := vars(get_registered_class(EXTRACTORS, extractors[0])).get("text_tower")) is None:
        return None
    return {
        "type": tower_type,
        **{key: value for key, value in extractors[0].items() if key in WEIGHT_CONFIG_KEYS},
    }


def is_tagger(config: Mapping[str, Any]) -> bool:
    """Return whether an extractor's rows are the probabilities of AudioSet's classes."""
    return is_registered(EXTRACTORS, config) and get_registered_class(EXTRACTORS, config).tags_audioset


def require_text_tower(extractor_config: ExtractorConfig | None, modality: str) -> None:
    """Raise `NotInTextSpaceError` if the modality's first extractor has no text tower."""
    if not extractor_config or not extractor_config.get(modality):
        return
    if get_text_tower_config(extractor_config, modality) is None:
        first_extractor = format_extractor_config({modality: extractor_config[modality][:1]})
        raise NotInTextSpaceError(
            f"The features ({first_extractor}) cannot be compared with text, "
            f"because their extractor has no matching text encoder. Use --{modality} "
            f"{'clap' if modality == 'audio' else 'siglip or clip'} to extract features that can, or use a "
            "trained model."
        )


@dataclass(frozen=True)
class TextSpace:
    """Resolves prompts to embedding sources, for one config on one feature set.

    Attributes:
        root: The data root, which may hold class tables and prompt tables.
        modalities: The modalities that have features.
        features_dir: The directory of the features, if that is not `root`. Its prompt tables take precedence.
    """

    encoders: TextEncodersConfig
    extractor_config: ExtractorConfig | None
    root: Path | None = None
    modalities: tuple[str, ...] = MODALITIES
    features_dir: Path | None = None

    @classmethod
    def from_dataset(cls, encoders: TextEncodersConfig, dataset: Dataset) -> Self:
        extractor_config = dataset.get_extractor_config()
        return cls(encoders, extractor_config, dataset.root, dataset.modalities, dataset.features_dir)

    def build_request(self, prompt_set: Sentences) -> TextRequest:
        modality, texts, in_feature_space, one_for_each_class = prompt_set
        encoder = getattr(self.encoders, modality)
        if one_for_each_class and issubclass(get_registered_class(MODELS, encoder), ClassTable):
            class_table = MODELS.build(encoder)
            table_path = Path(self.root or "", class_table.file)
            return TextRequest(
                texts, encoder, table_path, read_class_table(table_path, len(texts) - 1, class_table.width)
            )
        if not one_for_each_class:  # These prompts are only ever compared with the features.
            require_text_tower(self.extractor_config, modality)
        tower = get_text_tower_config(self.extractor_config, modality) if in_feature_space else None
        encoder = tower or encoder
        if self.root is None:
            return TextRequest(texts, encoder, table_path=None, stored_embeddings=None, modality=modality)
        relative_path = Path("prompts", f"{modality}.npz")
        table_path = (self.features_dir or self.root) / relative_path
        # The table in `root` belongs to the published features, so it never replaces another text tower.
        if tower is None and not table_path.exists():
            table_path = self.root / relative_path
        return TextRequest(texts, encoder, table_path, _look_up_embeddings(table_path, texts), modality)

    def build_requests(self, prompt_sets: Mapping[str, Sentences]) -> dict[str, TextRequest]:
        return {name: self.build_request(prompt_set) for name, prompt_set in prompt_sets.items()}


def embed_requests(requests: Mapping[str, TextRequest]) -> dict[str, np.ndarray]:
    return {name: request.embed() for name, request in requests.items()}
