"""VALOR's prompts, and its logits between them and CLAP or CLIP features."""

import numpy as np

from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.tables import normalize_name
from avvp_zoo.structures import MODALITIES
from avvp_zoo.text.templates import build_class_prompts

VALOR_TEMPLATES = {"audio": "This is a sound of {}", "visual": "A photo of {}."}
# The learned temperatures by which CLAP and CLIP multiply cosine similarities.
LOGIT_SCALES = {"audio": 26.9, "visual": 100.0}
_LLP_DESCRIPTIONS = {normalize_name(entry.name): entry.prompts for entry in LLP_CLASSES}


def get_default_description(name: str, modality: str) -> str:
    """Return VALOR's description of an LLP class, or `name` for any other class."""
    return _LLP_DESCRIPTIONS.get(normalize_name(name), (name, name))[MODALITIES.index(modality)]


def build_valor_prompts(modality: str, classes: list[str]) -> list[str]:
    """Return VALOR's prompt for each class."""
    return build_class_prompts(
        VALOR_TEMPLATES[modality], [get_default_description(name, modality) for name in classes]
    )


def normalize_embeddings(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True).clip(1e-12)


def compute_logits(features: np.ndarray, prompt_embeddings: np.ndarray, modality: str) -> np.ndarray:
    """(T, E) and (C, E) → (T, C) scaled cosines."""
    return LOGIT_SCALES[modality] * normalize_embeddings(features) @ normalize_embeddings(prompt_embeddings).T
