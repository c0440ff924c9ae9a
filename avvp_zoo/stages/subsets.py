"""The language-guided pseudo labels of LSLD (Fan et al., NeurIPS 2023)."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from avvp_zoo.data.features.pseudo_labels import LabelRecord
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.staging import Stage, StageInputs
from avvp_zoo.engine.training import check_labels_exist
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.registry import STAGES
from avvp_zoo.stages.pseudo_labels import write_labels
from avvp_zoo.stages.teachers import embed_modality_prompts, get_text_space_modalities
from avvp_zoo.text.embedding import TextSpace
from avvp_zoo.text.templates import Sentences, build_class_prompts
from avvp_zoo.text.valor import normalize_embeddings

_PREFIXES = {"audio": "This is a sound of ", "visual": ""}
_MAX_CLASSES = 3


def _list_video_subsets(labels: np.ndarray) -> list[tuple[int, ...]]:
    class_indices = tuple(np.flatnonzero(labels).tolist())
    if len(class_indices) > _MAX_CLASSES:
        return [class_indices]
    return [subset for size in range(len(class_indices) + 1) for subset in combinations(class_indices, size)]


def _list_all_subsets(labels: np.ndarray) -> list[tuple[int, ...]]:
    return sorted({subset for video_labels in labels for subset in _list_video_subsets(video_labels)})


def build_subset_prompts(labels: np.ndarray, class_texts: list[str], prefix: str) -> list[str]:
    """Return a prompt for each subset of any video's `labels`, which are (N, C)."""
    return [
        prefix + (" and ".join(class_texts[class_index] for class_index in subset) or "other")
        for subset in _list_all_subsets(labels)
    ]


def select_nearest_subsets(
    features: Sequence[np.ndarray], labels: np.ndarray, embeddings: np.ndarray
) -> np.ndarray:
    """Assign each segment the subset of its video's labels whose prompt is nearest. Return (S, C) bool.

    Args:
        features: (T, E) for each video.
        labels: (N, C).
        embeddings: The embeddings of the prompts from `build_subset_prompts`.
    """
    embeddings = normalize_embeddings(embeddings)
    subset_indices = {subset: index for index, subset in enumerate(_list_all_subsets(labels))}
    multi_hot = np.array([np.isin(np.arange(labels.shape[1]), subset) for subset in subset_indices])
    segment_labels = []
    for video_features, video_labels in zip(features, labels):
        candidate_indices = np.array([subset_indices[subset] for subset in _list_video_subsets(video_labels)])
        segment_labels.append(
            multi_hot[candidate_indices[(video_features @ embeddings[candidate_indices].T).argmax(1)]]
        )
    return np.concatenate(segment_labels)


def reweight_labels(labels: np.ndarray, features: np.ndarray, class_embeddings: np.ndarray) -> np.ndarray:
    """Soften the (S, C) labels whose cosine s lies where positives and negatives overlap.

    There, 1 becomes 4s and 0 becomes 0.4s.
    """
    similarity = normalize_embeddings(features) @ normalize_embeddings(class_embeddings).T
    min_positive = similarity.min(0, where=labels, initial=np.inf)
    max_negative = similarity.max(0, where=~labels, initial=-np.inf)
    is_uncertain_positive = labels & (similarity < max_negative) & (similarity > 0) & (4 * similarity < 1)
    is_uncertain_negative = ~labels & (similarity > min_positive) & (similarity > 0)
    return np.select(
        [is_uncertain_positive, is_uncertain_negative], [4 * similarity, 0.4 * similarity], labels
    )


@STAGES.register_module()
class SubsetLabel(Stage):
    """Generates LSLD's pseudo labels from CLAP and CLIP features. Its output is their directory.

    Each segment gets the subset of its video's labels whose prompt is most similar to its features. The
    visual labels are then reweighted. A video with over three classes keeps them all.

    Args:
        phrases: A mapping from class names to their wording in the prompts. The default for a class is its
            name, in lower case and with spaces.
    """

    def __init__(self, phrases: Mapping[str, str] | None = None) -> None:
        self.phrases = dict(phrases or {})

    def sentences(self, train: SplitData, space: TextSpace) -> Mapping[str, Sentences]:
        classes = train.dataset.classes
        if unknown := sorted(self.phrases.keys() - set(classes)):
            raise AVVPError(
                f"The SubsetLabel stage's phrases name {format_truncated_list(unknown)}, but the dataset has "
                "no such class. Use the dataset's class names as the keys."
            )
        class_texts = [
            self.phrases.get(name, default_prompt)
            for name, default_prompt in zip(classes, build_class_prompts("{}", classes))
        ]
        prompts = {
            modality: Sentences(
                modality,
                build_subset_prompts(train.get_labels_in(modality), class_texts, _PREFIXES[modality]),
            )
            for modality in get_text_space_modalities(space)
        }
        if "visual" in prompts:
            prompts["class names"] = Sentences("visual", classes)
        return prompts

    def check(self, inputs: StageInputs) -> None:
        check_labels_exist(inputs.data["train"])
        embed_modality_prompts(inputs)

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        train = inputs.data["train"]
        for modality, embeddings in embed_modality_prompts(inputs).items():
            store = train.features[train.get_stream_names(modality)[0]]
            features = store.array[train.get_segment_row_indices(store)]
            labels = select_nearest_subsets(
                np.split(features, train.lengths.cumsum()[:-1]), train.get_labels_in(modality), embeddings
            )
            if modality == "visual":
                labels = reweight_labels(labels, features, inputs.text["class names"].embed())
            write_labels(
                train.dataset.get_label_files(folder)[modality],
                inputs,
                labels,
                LabelRecord(train.dataset.classes),
            )
        return folder
