"""EviPLS's loss on videos whose audio has been swapped with another video's."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from avvp_zoo.models.layers import average_over_frames, mean_over_time, normalise_l2
from avvp_zoo.models.losses.common import PerModalityLoss, bce_with_optional_logits, get_segment_targets
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Step, Streams


def choose_donors(mean_audio: Tensor, uncertainty: Tensor, min_uncertainty: float) -> Tensor:
    """Return (B,): for each video i, the j ≠ i with the highest cos(audioᵢ, audioⱼ) · uncertaintyⱼ."""
    mean_audio = normalise_l2(mean_audio)
    scores = mean_audio @ mean_audio.T * uncertainty.clamp(min=min_uncertainty)
    diagonal = torch.eye(len(mean_audio), dtype=torch.bool, device=mean_audio.device)
    return scores.masked_fill(diagonal, -torch.inf).argmax(1)


def _compute_mean_audio(step: Step) -> Tensor:
    """Return (B, D), each video's mean audio input."""
    if "mean_audio" in step.prediction.extras:
        return step.prediction.extras["mean_audio"]
    return mean_over_time(average_over_frames(step.batch.inputs["audio"][0].float()), step.batch.mask)


def _swap_audio(values: Tensor, donors: Tensor) -> Tensor:
    """Return (2, B, ...) in which each video has its donor's audio and its own visual."""
    # Indexing would do the same, but on a GPU its gradient sums a donor's uses in no fixed order.
    one_hot = donors[:, None] == torch.arange(len(donors), device=donors.device)
    audio = einsum(one_hot.to(values.dtype), values[0], "video donor, donor ... -> video ...")
    return torch.stack([audio, values[1]])


@MODELS.register_module()
class SoundSwapBCE(PerModalityLoss):
    """EviPLS's hard negative mining: each video is parsed again, with the audio of a similar, uncertain one.

        uncertainty uⱼ = mean over classes of 2 / (e⁺ + e⁻ + 1), from the audio's `modality_evidence`
        donor of i     = argmaxⱼ≠ᵢ cos(mean audio input of i, of j) · max(uⱼ, least_uncertainty)
        loss           = BCE(pᵐ, min(1, Σₜ sᵐ)), with the donor's pseudo labels s for audio

    The swap is made on the attention's input, so the encoder runs only once. Of two videos of different
    lengths, the longer is cut. An encoder's extra `mean_audio` (B, D) replaces the mean of the inputs.

    Args:
        least_uncertainty: The lower bound on a video's uncertainty u when donors are chosen.
        **weights: The weights of the two modalities' terms, as `audio` and `visual`. Both default to 1.
    """

    replayable = True
    needs_both_modalities = "it pairs each video's visual features with another video's audio"
    needs = ("modality_evidence",)
    pseudo_labels = "training"

    def __init__(self, least_uncertainty: float = 0.01, **weights: float) -> None:
        super().__init__(**weights)
        self.least_uncertainty = least_uncertainty

    @torch.no_grad()
    def select_donors(self, step: Step) -> Tensor:
        audio_evidence = step.prediction.extras["modality_evidence"][0]
        uncertainty = (2 / (audio_evidence.sum(-1) + 1)).mean(-1)
        return choose_donors(_compute_mean_audio(step), uncertainty, self.least_uncertainty)

    def compute_terms(self, step: Step) -> Tensor:
        assert step.from_attention is not None and step.prediction.encoded is not None
        donors = self.select_donors(step)
        common_mask = step.batch.mask & step.batch.mask.index_select(0, donors)
        encoded = _swap_audio(step.prediction.encoded, donors)
        swapped = step.from_attention(Streams(encoded, common_mask, step.prediction.extras))

        labels = _swap_audio(get_segment_targets(step).float(), donors)
        target = (labels * rearrange(common_mask, "b t -> b t 1")).sum(2).clamp(max=1)
        return bce_with_optional_logits(
            swapped.modality_prob, swapped.extras.get("modality_logit"), target
        ).mean((1, 2))
