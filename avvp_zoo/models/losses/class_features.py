"""Losses on per-class features: MM-CSE's decoupled features, and MGN's tokens."""

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import MLP, cosine_similarity, mean_over_segments
from avvp_zoo.models.losses.common import PerModalityLoss, get_segment_targets
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Step


@MODELS.register_module()
class ReconstructionLoss(PerModalityLoss):
    """MM-CSE's loss for rebuilding a segment's feature x from the `splits` that `ClassDecoupling` made of it.

        MSE(ReLU(MLP(all of a segment's splits)), x)

    Each modality has its own MLP.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        class_width: The width of each class's feature in `splits`.
        data_modalities: The modalities that the data has.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    needs = ("splits",)

    def __init__(
        self,
        width: int,
        num_classes: int,
        class_width: int = 128,
        data_modalities: tuple[str, ...] = MODALITIES,
        **weights: float,
    ) -> None:
        super().__init__(**weights)
        self.mlps = nn.ModuleList(
            MLP([(num_classes + 1) * class_width, width, width]) for _ in data_modalities
        )

    def compute_terms(self, step: Step) -> Tensor:
        assert step.prediction.encoded is not None
        splits = rearrange(step.prediction.extras["splits"].float(), "m b t c k -> m b t (c k)")
        reconstructed = F.relu(
            torch.stack([mlp(modality_splits) for mlp, modality_splits in zip(self.mlps, splits)])
        )
        error = (reconstructed - step.prediction.encoded).square().mean(-1)
        return mean_over_segments(error, step.batch.mask)


@MODELS.register_module()
class OrthogonalityLoss(PerModalityLoss):
    """MM-CSE's loss that pushes each class's feature away from the background's.

    It is the mean cosine between the two, in the extra `splits`.

    Args:
        visual_mean_first: Whether to average the classes' visual features before the cosine, as MM-CSE's code
            does.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    needs = ("splits",)

    def __init__(self, visual_mean_first: bool = False, **weights: float) -> None:
        super().__init__(**weights)
        self.visual_mean_first = visual_mean_first

    def compute_terms(self, step: Step) -> Tensor:
        splits = step.prediction.extras["splits"]
        stacked_features, backgrounds = splits.split([splits.shape[3] - 1, 1], 3)
        features = [
            x.mean(2, keepdim=True) if self.visual_mean_first and modality == "visual" else x
            for modality, x in zip(step.modalities, stacked_features)
        ]
        cosines = [
            cosine_similarity(class_features, background).mean(-1)
            for class_features, background in zip(features, backgrounds)
        ]
        return mean_over_segments(torch.stack(cosines), step.batch.mask)


@MODELS.register_module()
class ClassAttentionLoss(PerModalityLoss):
    """MM-CSE's loss that teaches the attention between classes which of them occur together.

        MSE(class attention, s^query ⊗ s^key)

    Here s is the pseudo labels. The loss is summed over the attention within a modality and across.

    Args:
        audio: The weight of the audio term.
        visual: The weight of the visual term.
    """

    replayable = True
    supports_one_modality = True
    needs = ("class_attention",)
    pseudo_labels = "training"

    def compute_terms(self, step: Step) -> Tensor:
        s = get_segment_targets(step)
        keys = torch.stack([s, s.flip(0)] if len(s) > 1 else [s], 1)
        cooccurrence = einsum(s, keys, "m b t query, m path b t key -> m path b t query key")
        error = (step.prediction.extras["class_attention"] - cooccurrence).square().mean((-2, -1))
        return mean_over_segments(error, step.batch.mask).sum(1)


@MODELS.register_module()
class TokenIdentityLoss(PerModalityLoss):
    """MGN's loss that makes each learned class token identify its class.

    It is the cross-entropy of one linear classifier on each token, against that token's class.

    Args:
        width: The model's width, d.
        num_classes: The number of classes, C.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    supports_one_modality = True
    needs = ("learned_tokens",)

    def __init__(self, width: int, num_classes: int, **weights: float) -> None:
        super().__init__(**weights)
        self.classifier = Linear(width, num_classes)

    def compute_terms(self, step: Step) -> Tensor:
        log_prob = self.classifier(step.prediction.extras["learned_tokens"]).log_softmax(-1)
        return -log_prob.diagonal(0, -2, -1).mean(-1)
