"""Running a checkpoint on classes that differ from its training classes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.transfer import find_class_axes
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import Dataset
from avvp_zoo.data.features.extractor_config import ExtractorConfig
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.building import collect_model_prompts, get_inference_config, needs_class_embeddings
from avvp_zoo.structures import MODALITIES
from avvp_zoo.text.embedding import TextRequest, TextSpace, embed_requests

_MIN_SAME_ENCODER_COSINE = 0.99


def _has_per_class_thresholds(decoder: dict[str, Any]) -> bool:
    pairs = [value for value in decoder.values() if isinstance(value, list | tuple)]
    return any(isinstance(threshold, list | tuple) for pair in pairs for threshold in pair)


def is_open_vocabulary(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Return whether the model has no per-class weights or thresholds, and reads class embeddings."""
    model = get_inference_config(settings.model)
    if not needs_class_embeddings(model) or _has_per_class_thresholds(model["decoder"]):
        return False
    return not find_class_axes(model, checkpoint.spec)


def build_class_text_requests(
    settings: Settings,
    classes: list[str],
    recipe: ExtractorConfig | None,
    root: Path | None = None,
    modalities: tuple[str, ...] = MODALITIES,
    features_dir: Path | None = None,
) -> dict[str, TextRequest]:
    """Return the prompts that a trained model needs embedded for `classes`. See `TextSpace` for the rest."""
    prompts = collect_model_prompts(get_inference_config(settings.model), classes, modalities)
    return TextSpace(settings.text_encoders, recipe, root, modalities, features_dir).build_requests(prompts)


def build_dataset_text_requests(
    settings: Settings, dataset: Dataset, recipe: ExtractorConfig | None
) -> dict[str, TextRequest]:
    """Return the prompts that a model trained on `recipe` needs embedded for the classes of `dataset`."""
    return build_class_text_requests(
        settings, dataset.classes, recipe, dataset.root, dataset.modalities, dataset.features_dir
    )


def replace_classes(
    checkpoint: Checkpoint, classes: list[str], text: Mapping[str, TextRequest]
) -> Checkpoint:
    """Return an open-vocabulary `checkpoint` with its classes replaced by `classes`."""
    modalities = checkpoint.spec.modalities
    prompts = embed_requests({key: text[key] for key in text if key.partition("/")[0] in modalities})
    for modality, table in prompts.items():
        # Both tables end with "no event", which shows whether they come from one encoder.
        stored_embedding = checkpoint.spec.prompts[modality][-1]
        new_embedding = table[-1]
        min_dot_product = (
            _MIN_SAME_ENCODER_COSINE * np.linalg.norm(stored_embedding) * np.linalg.norm(new_embedding)
        )
        if (
            stored_embedding.shape != new_embedding.shape
            or stored_embedding @ new_embedding < min_dot_product
        ):
            raise AVVPError(
                f"The {modality} text embeddings of the new classes are not from the text encoder that "
                f"{checkpoint.path} was trained with. Set text_encoders.{modality} to that encoder, or give "
                "a prompt table that was made with it."
            )
    return replace(
        checkpoint, spec=replace(checkpoint.spec, classes=classes, prompts=prompts, noise_ratios=None)
    )
