"""Text sources, which select the class prompts of each segment."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import Standardise, average_over_frames, disable_autocast, mean_over_segments
from avvp_zoo.models.losses.common import bce
from avvp_zoo.models.modalities import check_modality_setting, select_modalities
from avvp_zoo.models.slots import TextSource
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import MODALITIES, Batch, DataSpec, TextChoice

_PRIOR_LOGIT = -3.0


class _TemplatedSource(TextSource):
    """A text source whose prompts come from templates.

    Args:
        templates: By modality, a prompt template with {} for the class.
    """

    def __init__(self, templates: Mapping[str, str]) -> None:
        super().__init__()
        if set(templates) != set(MODALITIES) or not all("{}" in text for text in templates.values()):
            raise ValueError("templates needs an audio and a visual prompt, each with {} for the class name")
        self.templates = dict(templates)


@MODELS.register_module()
class PredictedText(_TemplatedSource):
    """Our text source for TEn-CATS and TeMTG, in which a linear classifier selects each segment's classes.

    It reads the standardised features, and selects the same way in training and at test. It learns from the
    training split's pseudo labels. Where a modality has none, it learns from the video-level labels, by
    pooling its probabilities p over time:

        Σₜ p² / Σₜ p

    Args:
        spec: The data's description, with the widths and statistics of the features.
        num_classes: The number of classes, C.
        templates: A prompt template for each modality, with `{}` for the class.
        threshold: The minimum probability of a class that is selected.
        gain: A factor on the classifier's logits, which scales its effective learning rate. At the parser's
            learning rate it would still predict "no event" almost everywhere when a short schedule ends.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "optional"

    def __init__(
        self,
        spec: DataSpec,
        num_classes: int,
        templates: Mapping[str, str],
        threshold: float = 0.5,
        gain: float = 4.0,
    ) -> None:
        super().__init__(templates)
        self.threshold = threshold
        self.gain = gain
        self.scalers = nn.ModuleDict()
        self.classifiers = nn.ModuleDict()
        for modality in spec.modalities:
            inputs = spec.get_inputs(modality).values()
            self.scalers[modality] = nn.ModuleList(Standardise(stream) for stream in inputs)
            self.classifiers[modality] = classifier = Linear(sum(s.width for s in inputs), num_classes)
            # Initialising to "no event" keeps random text from the fusion while the classifier learns.
            nn.init.zeros_(classifier.weight)
            nn.init.constant_(classifier.bias, _PRIOR_LOGIT / gain)

    def _classify_segments(self, batch: Batch, modality: str) -> Tensor:
        scalers = self.scalers[modality].children()
        scaled = [scaler(average_over_frames(x)) for scaler, x in zip(scalers, batch.inputs[modality])]
        logits = self.classifiers[modality](torch.cat(scaled, -1)).float()
        return (self.gain * logits).sigmoid()

    @staticmethod
    def _compute_loss(prob: Tensor, batch: Batch, modality: str) -> Tensor:
        if modality in batch.pseudo_labels:
            return mean_over_segments(bce(prob, batch.pseudo_labels[modality]).mean(-1), batch.mask)
        masked_prob = prob * rearrange(batch.mask, "b t -> b t 1")
        pooled = masked_prob.square().sum(1) / masked_prob.sum(1).clamp(min=1e-7)
        return bce(pooled, batch.labels_in(modality)).mean()

    def forward(self, batch: Batch) -> TextChoice:
        probs = {modality: self._classify_segments(batch, modality) for modality in self.classifiers}
        active = (torch.stack(list(probs.values())) >= self.threshold).float()
        if batch.labels is None:
            return TextChoice(active)
        return TextChoice(
            active, reduce(torch.add, (self._compute_loss(prob, batch, m) for m, prob in probs.items()))
        )


@MODELS.register_module()
class ZeroShotText(_TemplatedSource):
    """Selects each segment's classes by the similarity of its CLAP or CLIP features to their prompts.

        softmax(scale · cos(feature, prompt)) ≥ threshold

    The prompt for "no event" competes in the softmax too, and no label masks the choice. Each modality's
    first kind of feature must lie in its text encoder's space.

    Args:
        spec: The data's description, with the prompts' embeddings.
        templates: A prompt template for each modality, with `{}` for the class.
        threshold: The minimum probability of a class that is selected.
        scale: The (audio, visual) logit scales of CLAP and CLIP.
        modalities: The modalities whose features lie in the text space. Any other always reads "no event".
    """

    replayable = True
    supports_one_modality = True
    needs_text_space = True

    def __init__(
        self,
        spec: DataSpec,
        templates: Mapping[str, str],
        threshold: float = 0.3,
        scale: Sequence[float] = (26.9, 100.0),
        modalities: Sequence[str] = MODALITIES,
    ) -> None:
        super().__init__(templates)
        check_modality_setting(modalities, spec.modalities)
        self.threshold = threshold
        self.modalities = modalities
        self.data_modalities = spec.modalities
        for modality, logit_scale in zip(spec.modalities, select_modalities(scale, spec.modalities)):
            name, stream = next(iter(spec.get_inputs(modality).items()))
            prompts = F.normalize(torch.tensor(spec.prompts[modality]), dim=-1)
            if modality in modalities and stream.width != prompts.shape[1]:
                raise ValueError(
                    f"the {name} features ({stream.width} wide) are not in the text space "
                    f"({prompts.shape[1]} wide), so they cannot be compared with text; leave {modality} out "
                    "of model.text_source.modalities"
                )
            self.register_buffer(modality, logit_scale * prompts, persistent=False)

    def _select_classes(self, batch: Batch, modality: str) -> Tensor:
        prompts = self.get_buffer(modality)
        if modality not in self.modalities:
            return prompts.new_zeros(*batch.mask.shape, len(prompts) - 1)
        with disable_autocast(prompts):
            logits = F.normalize(average_over_frames(batch.inputs[modality][0]), dim=-1) @ prompts.T
        return (logits.softmax(-1)[..., :-1] >= self.threshold).float()

    def forward(self, batch: Batch) -> TextChoice:
        return TextChoice(
            torch.stack([self._select_classes(batch, modality) for modality in self.data_modalities])
        )


@MODELS.register_module()
class OracleText(_TemplatedSource):
    """Selects each segment's classes from the pseudo-label files of every split, as TEn-CATS's paper does.

    LLP's files are masked with the true labels, so this leaks the test labels.

    Args:
        templates: A prompt template for each modality, with `{}` for the class.
        data_modalities: The modalities that the data has.
    """

    replayable = True
    supports_one_modality = True
    pseudo_labels = "every split"

    def __init__(self, templates: Mapping[str, str], data_modalities: tuple[str, ...] = MODALITIES) -> None:
        super().__init__(templates)
        self.modalities = data_modalities

    def forward(self, batch: Batch) -> TextChoice:
        return TextChoice(
            torch.stack([batch.pseudo_labels[modality] >= 0.5 for modality in self.modalities]).float()
        )


@MODELS.register_module()
class ShiftedText(PredictedText):
    """Our control for `PredictedText`, in which each segment reads the text of the one half a video away.

    It takes the arguments of `PredictedText`.
    """

    replayable = True
    supports_one_modality = True

    def forward(self, batch: Batch) -> TextChoice:
        active, loss = super().forward(batch)
        lengths = batch.mask.sum(1, keepdim=True)
        shifted_indices = (torch.arange(batch.mask.shape[1], device=lengths.device) + lengths // 2) % lengths
        return TextChoice(
            active.gather(2, rearrange(shifted_indices, "b t -> 1 b t 1").expand_as(active)), loss
        )
