"""`ConceptShares` and `HysteresisHead` as they were in checkpoints of format versions 3 and 4."""

import torch
from torch import Tensor

from avvp_zoo.models.encoders.concepts import ConceptEvidence, ConceptShares
from avvp_zoo.models.heads.hysteresis import HysteresisHead, compute_window_min
from avvp_zoo.models.layers import to_modality_tensor
from avvp_zoo.structures import Streams

_TOTAL_CLASS_PRIOR = 80
_PHRASE_PRIOR_RANGE = (2, 8)  # (min, max)
_MAX_RISE = 2.0


class _ListDependentEvidence(ConceptEvidence):
    def compute_phrase_priors(self, kinds: Tensor) -> Tensor:
        return torch.tensor(_TOTAL_CLASS_PRIOR / kinds.shape[1]).clamp(*_PHRASE_PRIOR_RANGE)

    def compute_total_mass(self, concept_mass: Tensor, phrase_mass: Tensor) -> Tensor:
        has_no_concept = self.kinds.sum(0) == 0
        shared_mass = (phrase_mass * has_no_concept).sum(-1, keepdim=True)
        return concept_mass.sum(-1, keepdim=True) + torch.where(has_no_concept, shared_mass, phrase_mass)


class ConceptSharesV3(ConceptShares):
    """A `ConceptShares` in which a class's evidence depends on the other classes.

    A phrase's prior is 80 / C, kept between 2 and 8. The denominator covers the whole vocabulary, and classes
    with no concept also compete with one another. The arguments are those of `ConceptShares`.
    """

    evidence_class = _ListDependentEvidence


class HysteresisHeadV3(HysteresisHead):
    """A `HysteresisHead` in which every rise counts, and only a reported visual event gives audio a hint.

    The arguments are those of `HysteresisHead`. It ignores `isolation`, `min_rise` and `hint_range`.
    """

    def compute_scores(self, streams: Streams, mask: Tensor) -> tuple[Tensor, Tensor]:
        evidence = streams.extras["class_evidence"]
        rise = (evidence - compute_window_min(evidence, mask, self.reach)).clamp(0.0, _MAX_RISE)
        bonus = to_modality_tensor(self.contrast, evidence) * rise
        margin = evidence + bonus - to_modality_tensor(self.bar, evidence)
        score = self.compute_peak_score(margin, mask)
        if len(score) > 1:
            score = torch.stack([score[0] + self.hint * (score[1] >= 0), score[1]])
        return score, margin
