"""The encoder of zero-shot parsing, which scores each class against a vocabulary of background concepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from einops import reduce
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.errors import suggest_name
from avvp_zoo.models.layers import average_over_frames, disable_autocast, to_modality_pair
from avvp_zoo.models.slots import Encoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, Streams
from avvp_zoo.text.embedding import is_tagger
from avvp_zoo.text.templates import ZERO_SHOT_TEMPLATES, build_zero_shot_prompts
from avvp_zoo.text.valor import get_default_description
from avvp_zoo.text.vocabulary import load_audioset_counts, load_vocabulary, split_alternatives, tokenize_words

_SYNONYM_THRESHOLD = 0.75  # the cosine similarity above which two centred prompt embeddings are synonyms
_PHRASE_PRIOR = 2  # A requested class is more likely than a background concept, whose prior is 1.
_ANCESTOR_WEIGHT = 0.1
_TYPICAL_CLIP_COUNT = 60  # AudioSet's balanced set has about this many clips of most classes.
_PRIOR_POWER = 0.6
_MIN_TAG_PROB = 0.004  # YAMNet rounds anything less to 0.
_NO_EVIDENCE = -20.0

Phrases = Mapping[str, Sequence[str] | str]


def _get_class_phrases(classes: Sequence[str], phrases: Phrases | None, modality: str) -> list[list[str]]:
    phrases_by_class = [
        (phrases or {}).get(name) or split_alternatives(get_default_description(name, modality))
        for name in classes
    ]
    return [
        [class_phrases] if isinstance(class_phrases, str) else list(class_phrases)
        for class_phrases in phrases_by_class
    ]


def check_class_descriptions(classes: Sequence[str], phrases: Phrases, only: Mapping[str, str]) -> None:
    if unknown_classes := [name for name in [*phrases, *only] if name not in classes]:
        raise ValueError(
            f"there is no class {unknown_classes[0]!r}. {suggest_name(unknown_classes[0], classes)}"
        )
    if not set(only.values()) <= set(MODALITIES):
        raise ValueError("`only` must map each of its classes to 'audio' or 'visual'")


def check_text_space(spec: DataSpec, modality: str) -> None:
    width = next(iter(spec.get_inputs(modality).values())).width
    if width != (text_width := spec.prompts[f"{modality}/phrases"].shape[1]):
        raise ValueError(
            f"the {modality} features ({width} wide) are not in the text space ({text_width} wide), so they "
            f"cannot be compared with text; set text_encoders.{modality} to the text encoder of their "
            "extractor"
        )


def _compute_mean_embeddings(spec: DataSpec, modality: str, table: str) -> Tensor:
    """Return each phrase's mean over the templates."""
    prompt_embeddings = F.normalize(torch.tensor(spec.prompts[f"{modality}/{table}"]), dim=-1)
    mean = reduce(
        prompt_embeddings, "(template n) e -> n e", "mean", template=len(ZERO_SHOT_TEMPLATES[modality])
    )
    return F.normalize(mean, dim=-1)


def _find_synonyms(phrase: str, similarities: Tensor, concepts: Sequence[str]) -> set[str]:
    """Return the concepts that are very similar to `phrase`, unless it narrows them (`red car`, `a car`)."""
    similar_concepts = [
        concepts[index] for index in (similarities > _SYNONYM_THRESHOLD).nonzero()[:, 0].tolist()
    ]
    return {
        concept
        for concept in similar_concepts
        if not set(tokenize_words(concept)) < set(tokenize_words(phrase))
    }


def _build_membership_matrix(groups: Sequence[set[str]], concepts: Sequence[str]) -> Tensor:
    """Return (concepts, groups), with 1 where the group holds the concept."""
    return torch.tensor([[concept in group for group in groups] for concept in concepts]).float()


class ConceptEvidence(nn.Module):
    """One modality's evidence from its text space. (B, T, E) → (B, T, C).

    Attributes:
        named_concepts: For each class, the concepts that it names, with their descendants.
    """

    concepts: Tensor
    phrases: Tensor
    prior: Tensor
    kinds: Tensor
    owners: Tensor
    competitors: Tensor
    handicap: Tensor

    def __init__(self, spec: DataSpec, modality: str, custom_phrases: Phrases, size_penalty: float) -> None:
        super().__init__()
        check_text_space(spec, modality)
        concept_vocabulary = load_vocabulary(modality)
        concepts = _compute_mean_embeddings(spec, modality, "concepts")
        phrases = _compute_mean_embeddings(spec, modality, "phrases")
        centre = concepts.mean(0)
        similarities = iter(F.normalize(phrases - centre, dim=-1) @ F.normalize(concepts - centre, dim=-1).T)

        phrases_by_class = _get_class_phrases(spec.classes, custom_phrases, modality)
        self.named_concepts = []
        class_concepts = []
        ancestors = []
        for name, class_phrases in zip(spec.classes, phrases_by_class):
            named_concepts = set() if name in custom_phrases else concept_vocabulary.find_concepts(name)
            named_concepts = named_concepts or set().union(
                *map(concept_vocabulary.find_concepts, class_phrases)
            )
            synonyms = [
                _find_synonyms(phrase, next(similarities), concept_vocabulary.concepts)
                for phrase in class_phrases
            ]
            self.named_concepts.append(concept_vocabulary.collect_descendants(named_concepts))
            roots = named_concepts or set().union(*synonyms)
            class_concepts.append(concept_vocabulary.collect_descendants(roots))
            ancestors.append(concept_vocabulary.collect_ancestors(roots) - class_concepts[-1])

        counts = load_audioset_counts() if modality == "audio" else {}
        relative_counts = torch.tensor(
            [counts.get(concept, 0) / _TYPICAL_CLIP_COUNT for concept in concept_vocabulary.concepts]
        )
        kinds = _build_membership_matrix(class_concepts, concept_vocabulary.concepts)
        phrase_counts = torch.tensor([len(class_phrases) for class_phrases in phrases_by_class])
        phrase_owners = torch.eye(len(phrases_by_class)).repeat_interleave(phrase_counts, 0)
        owners = self.compute_phrase_priors(kinds) * phrase_owners
        is_ancestor = _build_membership_matrix(ancestors, concept_vocabulary.concepts).bool()
        buffers = {
            "concepts": concepts,
            "phrases": phrases,
            "prior": relative_counts.clamp(min=1) ** _PRIOR_POWER,
            "kinds": kinds,
            "owners": owners,
            "competitors": torch.where(is_ancestor, _ANCESTOR_WEIGHT, 1.0),
            "handicap": size_penalty * (kinds.sum(0) + owners.sum(0)).log(),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def compute_phrase_priors(self, kinds: Tensor) -> Tensor:
        """Return the prior of each class's phrases, given the (concepts, C) membership matrix `kinds`."""
        # A class outside the vocabulary gets the prior of the concept that it lacks.
        return _PHRASE_PRIOR + (kinds.sum(0) == 0).float()

    def compute_total_mass(self, concept_mass: Tensor, phrase_mass: Tensor) -> Tensor:
        """Return the denominator of each class's fraction. No other class enters it."""
        return concept_mass @ self.competitors + phrase_mass

    def forward(self, x: Tensor) -> Tensor:
        concept_similarities = x @ self.concepts.T
        mean = concept_similarities.mean(-1, keepdim=True)
        std = concept_similarities.std(-1, keepdim=True).clamp(min=1e-6)

        def compute_mass(cosines: Tensor) -> Tensor:
            return ((cosines - mean) / std).clamp(max=60).exp()

        concept_mass = self.prior * compute_mass(concept_similarities)
        phrase_mass = compute_mass(x @ self.phrases.T) @ self.owners
        total = self.compute_total_mass(concept_mass, phrase_mass)
        fraction = (concept_mass @ self.kinds + phrase_mass) / total
        return fraction.clamp(min=1e-9).log() - self.handicap


@MODELS.register_module()
class ConceptShares(Encoder):
    """The encoder of our zero-shot parsing, which weighs each class against common audio or visual concepts.

    It computes the fraction of a segment's mass that each class takes from a vocabulary of such concepts. A
    class stands for the set K of its phrases, the concepts that they name, and all descendants of those. So
    Music includes a piano, and Person a man. A phrase that names no concept takes its nearest synonyms. With
    z a prompt's cosine similarity to the segment, standardised over the vocabulary:

        mᵢ = πᵢ exp(zᵢ)
        evidence = log(Σ over K of m / Σ of m) − size_penalty · log |K|

    The denominator covers the vocabulary and the class's phrases, so a class's evidence never depends on the
    other classes. Its ancestors count there with a weight of 0.1, since Animal is little evidence against
    Dog. A phrase's prior π is 2, or 3 if the class has no concept, and it counts π times in the size of K. A
    concept's prior is 1 or, for a sound that is n times as common in AudioSet as most, n to the power of 0.6.

    A later kind of audio feature may come from an AudioSet tagger. If p is the Euclidean norm of its
    probabilities for the concepts that a class names and their descendants, that class's evidence gains:

        tagger_weight · log(p / tagger_level)

    Each modality's first kind of feature must lie in a text space. The module has no weights. It maps
    (B, T, E) to the (2, B, T, C) evidence, which is also the extra `class_evidence`. The extra
    `unrestricted_evidence` is the same before `only` is applied, and `chance_evidence` is the evidence where
    every z is 0.

    Args:
        spec: The data's description, with the embeddings of the phrases and concepts, and the features'
            extractor config.
        phrases: A mapping from a class to the phrase or phrases to use in place of its name.
        only: A mapping from a class to the one modality in which it is reported, `audio` or `visual`.
        size_penalty: The (audio, visual) weights of the penalty on the size of K. Without it, a class with
            many descendants would win by chance.
        tagger_weight: The weight of a tagger's evidence. At 0 a tagger is ignored.
        tagger_level: The probability at which a tagger's evidence is 0.
    """

    provides = ("class_evidence", "unrestricted_evidence", "chance_evidence")
    supports_one_modality = True
    linear_in_frames = True
    evidence_class = ConceptEvidence
    reported: Tensor
    chance: Tensor
    tagged: Tensor

    def __init__(
        self,
        spec: DataSpec,
        phrases: Phrases | None = None,
        only: Mapping[str, str] | None = None,
        size_penalty: Sequence[float] = (0.55, 0.2),
        tagger_weight: float = 0.3,
        tagger_level: float = 0.25,
    ) -> None:
        super().__init__()
        phrases = phrases or {}
        only = only or {}
        check_class_descriptions(spec.classes, phrases, only)
        if not tagger_level > 0:
            raise ValueError(f"tagger_level must be > 0, got {tagger_level!r}")
        penalties = dict(zip(MODALITIES, to_modality_pair("size_penalty", size_penalty)))
        shares = {m: self.evidence_class(spec, m, phrases, penalties[m]) for m in spec.modalities}
        self.shares = nn.ModuleDict(shares)
        chance = [module(torch.zeros_like(module.concepts[:1])) for module in shares.values()]
        self.register_buffer("chance", torch.stack(chance)[:, None], persistent=False)
        reported = [[only.get(name, m) == m for name in spec.classes] for m in spec.modalities]
        self.register_buffer("reported", torch.tensor(reported), persistent=False)

        audio_extractor_configs = (spec.recipe or {}).get("audio", []) if "audio" in shares else []
        self.tagger_indices = [
            index
            for index, extractor_config in enumerate(audio_extractor_configs)
            if index and is_tagger(extractor_config)
        ]
        if self.tagger_indices:
            tagged = _build_membership_matrix(shares["audio"].named_concepts, list(load_audioset_counts()))
            self.register_buffer("tagged", tagged, persistent=False)
        self.tagger_weight = tagger_weight
        self.tagger_level = tagger_level

    @classmethod
    def sentences(
        cls, settings: Mapping[str, Any], classes: list[str], modality: str
    ) -> dict[str, list[str]]:
        all_phrases = [
            phrase
            for class_phrases in _get_class_phrases(classes, settings.get("phrases"), modality)
            for phrase in class_phrases
        ]
        return {
            "phrases": build_zero_shot_prompts(modality, all_phrases),
            "concepts": build_zero_shot_prompts(modality, load_vocabulary(modality).concepts),
        }

    def _compute_tagger_evidence(self, tags: Tensor) -> Tensor:
        is_supported = (tags >= 0).float() @ self.tagged > 0  # A tagger gives −1 for a class that it lacks.
        probability = (tags.clamp(min=0).square() @ self.tagged).sqrt().clamp(min=_MIN_TAG_PROB)
        return is_supported * self.tagger_weight * (probability / self.tagger_level).log()

    def _compute_evidence(self, streams: Sequence[Tensor], modality: str) -> Tensor:
        x = average_over_frames(streams[0]).float()
        # Flattening makes these plain matrix products in an exported graph.
        evidence = self.shares[modality](x.flatten(0, 1)).unflatten(0, x.shape[:2])
        for index in self.tagger_indices if modality == "audio" else []:
            evidence = evidence + self._compute_tagger_evidence(streams[index].float()) / len(
                self.tagger_indices
            )
        return evidence

    def forward(self, batch: Batch) -> Streams:
        with disable_autocast(batch.mask):
            evidence = torch.stack([self._compute_evidence(batch.inputs[m], m) for m in self.shares])
        restricted = torch.where(self.reported[:, None, None], evidence, _NO_EVIDENCE)
        extras = {
            "class_evidence": restricted,
            "unrestricted_evidence": evidence,
            "chance_evidence": self.chance.expand_as(evidence),
        }
        return Streams(restricted, batch.mask, extras)
