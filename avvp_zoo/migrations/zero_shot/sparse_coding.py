"""Encoding each segment as a sparse sum of prompts, after the sparse coding of SCoPE (arXiv 2608.07923)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from einops import reduce
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.migrations.zero_shot.background_phrases import BACKGROUND_PHRASES, FAINT_NOISES
from avvp_zoo.models.encoders.concepts import Phrases, check_class_descriptions, check_text_space
from avvp_zoo.models.layers import average_over_frames
from avvp_zoo.models.slots import Encoder
from avvp_zoo.structures import Batch, DataSpec, Streams
from avvp_zoo.text.templates import build_class_prompts
from avvp_zoo.text.valor import get_default_description

_TEMPLATES = {
    "audio": ("This is a sound of {}", "{}", "the sound of {}."),
    "visual": ("A photo of {}.", "{}", "a picture of a {}"),
}
# Thresholds on the centred cosine between a background phrase and a class.
_MAX_DISTRACTOR_COSINE = 0.35
_MIN_SYNONYM_COSINE = 0.6
_STEPS = 40
_CHUNK_SIZE = 2048


def _normalize(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def _get_class_phrases(classes: Sequence[str], phrases: Phrases | None, modality: str) -> list[list[str]]:
    descriptions = [(phrases or {}).get(name) or get_default_description(name, modality) for name in classes]
    return [[phrase] if isinstance(phrase, str) else list(phrase) for phrase in descriptions]


def _get_phrase_embeddings(spec: DataSpec, modality: str, table: str) -> Tensor:
    """Return each phrase's mean over the templates."""
    embeddings = _normalize(torch.tensor(spec.prompts[f"{modality}/{table}"]))
    return _normalize(reduce(embeddings, "(template n) e -> n e", "mean", template=len(_TEMPLATES[modality])))


class _Dictionary(nn.Module):
    """One modality's atoms: the classes' phrases, and then the distractors."""

    nuisance: Tensor
    atoms: Tensor
    gram: Tensor
    penalty: Tensor
    owners: Tensor

    def __init__(
        self, spec: DataSpec, modality: str, owners: Tensor, penalty: float, rival_penalty: float
    ) -> None:
        super().__init__()
        phrases = _get_phrase_embeddings(spec, modality, "phrases")
        background = _get_phrase_embeddings(spec, modality, "everyday")
        check_text_space(spec, modality)
        centre = background.mean(0)
        similarity = _normalize(phrases - centre) @ _normalize(background - centre).T
        phrases = _normalize(phrases + (similarity * (similarity > _MIN_SYNONYM_COSINE)) @ background)
        distractors = background[similarity.amax(0) <= _MAX_DISTRACTOR_COSINE]

        # The direction common to all inputs: a recording's noise floor, and CLIP's "a photo of".
        common_direction = background[: len(FAINT_NOISES)].mean(0) if modality == "audio" else centre
        self.register_buffer("nuisance", _normalize(common_direction), persistent=False)
        atoms = self._remove_nuisance(torch.cat([phrases, distractors]))
        buffers = {
            "atoms": atoms,
            "gram": atoms @ atoms.T,
            "penalty": torch.tensor([penalty] * len(phrases) + [rival_penalty] * len(distractors)),
            "owners": owners,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        self.step_size = 1 / max(float(torch.linalg.eigvalsh(self.gram)[-1]), 1.0)

    def _remove_nuisance(self, x: Tensor) -> Tensor:
        return _normalize(x - (x @ self.nuisance)[:, None] * self.nuisance)

    def forward(self, x: Tensor) -> Tensor:
        """(N, E) → (N, C), by projected gradient steps with Nesterov's momentum."""
        correlation = self._remove_nuisance(x) @ self.atoms.T - self.penalty / 2
        weights = extrapolated = torch.zeros_like(correlation)
        for step in range(_STEPS):
            previous = weights
            weights = (extrapolated + self.step_size * (correlation - extrapolated @ self.gram)).clamp(min=0)
            extrapolated = weights + step / (step + 3) * (weights - previous)
        return weights[:, : len(self.owners)] @ self.owners


class SparseCoding(Encoder):
    """A zero-shot encoder, after SCoPE, that encodes each segment as a sparse sum of prompts.

    Stored zero-shot checkpoints use it. It writes a segment's embedding z as a weighted sum of the prompt
    embeddings D:

        w = argmin over w ≥ 0 of ‖z − w D‖² + λ · w      by 40 accelerated gradient steps

    D holds the classes' phrases, and background phrases as distractors, each averaged over three
    templates. Similarity is the cosine after subtracting the mean of the background phrases:

    1. A background phrase with a similarity above 0.6 to a class's phrase is added to it, weighted by that.
    2. One with a similarity above 0.35 to any class's phrase is not a distractor.
    3. One direction is removed from z and D: that of faint noises, or that of all visual background phrases.

    A class excludes its subclasses, so `a piano` takes the weight from Music; see `ConceptShares`. Each
    modality's first kind of feature must lie in a text space. It has no weights. It maps (B, T, E) to
    each class's summed w, (2, B, T, C), which is also the extra `class_weights`.

    Args:
        spec: The data's description, with the embeddings of the classes' phrases and the background ones.
        phrases: A mapping from a class to the phrase or phrases to use in place of its name.
        only: A mapping from a class to `audio` or `visual`, if it occurs in only that modality.
        penalty: The sparsity penalty λ on a class's phrase.
        rival_penalty: The sparsity penalty λ on a distractor. It is larger, since a requested class is
            more likely.
    """

    provides = ("class_weights",)
    linear_in_frames = True
    supports_one_modality = True

    def __init__(
        self,
        spec: DataSpec,
        phrases: Phrases | None = None,
        only: Mapping[str, str] | None = None,
        penalty: float = 0.1,
        rival_penalty: float = 0.4,
    ) -> None:
        super().__init__()
        only = only or {}
        check_class_descriptions(spec.classes, phrases or {}, only)
        self.num_classes = len(spec.classes)
        self.dictionaries = nn.ModuleDict()
        for modality in spec.modalities:
            counts = torch.tensor(
                [len(class_phrases) for class_phrases in _get_class_phrases(spec.classes, phrases, modality)]
            )
            reported = torch.tensor([float(only.get(name, modality) == modality) for name in spec.classes])
            owners = reported.diag().repeat_interleave(counts, 0)
            self.dictionaries[modality] = _Dictionary(spec, modality, owners, penalty, rival_penalty)

    @classmethod
    def sentences(
        cls, settings: Mapping[str, Any], classes: list[str], modality: str
    ) -> dict[str, list[str]]:
        class_phrases = [
            phrase for row in _get_class_phrases(classes, settings.get("phrases"), modality) for phrase in row
        ]
        return {
            name: [
                prompt
                for template in _TEMPLATES[modality]
                for prompt in build_class_prompts(template, phrases)
            ]
            for name, phrases in {"phrases": class_phrases, "everyday": BACKGROUND_PHRASES[modality]}.items()
        }

    def forward(self, batch: Batch) -> Streams:
        weights = torch.zeros(
            len(self.dictionaries), *batch.mask.shape, self.num_classes, device=batch.mask.device
        )
        for index, (modality, dictionary) in enumerate(self.dictionaries.items()):
            features = average_over_frames(batch.inputs[modality][0]).flatten(0, 1).float()
            class_weights = torch.cat([dictionary(chunk) for chunk in features.split(_CHUNK_SIZE)])
            weights[index] = class_weights.unflatten(0, batch.mask.shape)
        return Streams(weights, batch.mask, {"class_weights": weights})
