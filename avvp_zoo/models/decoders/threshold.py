"""Decoders that keep a segment when both it and its video pass a threshold."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from avvp_zoo.models.slots import Decoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Prediction

Threshold = float | Sequence[float | Sequence[float]]


def _expand_threshold(threshold: Threshold, num_classes: int) -> Tensor:
    modality_thresholds = threshold if isinstance(threshold, Sequence) else [threshold] * 2
    tensors = [
        torch.tensor(modality_threshold, dtype=torch.float32) for modality_threshold in modality_thresholds
    ]
    has_valid_shapes = len(tensors) == 2 and all(tensor.shape in ((), (num_classes,)) for tensor in tensors)
    if not has_valid_shapes or not all(0 <= tensor.min() <= tensor.max() <= 1 for tensor in tensors):
        raise ValueError(
            "a threshold must be a number from 0 to 1, or a pair (audio, visual) in which each is such a "
            "number or a list with one for each class"
        )
    return rearrange([tensor.expand(num_classes) for tensor in tensors], "m c -> m 1 1 c")


@MODELS.register_module()
class ModalityGateDecoder(Decoder):
    """CoLeaF's rule, which keeps a segment if it and its modality's video probability pass thresholds.

        pᵐₜ ≥ segment_threshold and pᵐ ≥ video_threshold

    A threshold is a number, or a pair (audio, visual). Each of the pair is a number, or a list with one for
    each class.

    Args:
        num_classes: The number of classes, C.
        segment_threshold: The threshold for a segment's probability.
        video_threshold: The threshold for a modality's video probability.
    """

    per_segment = True
    supports_one_modality = True
    segment_threshold: Tensor
    video_threshold: Tensor

    def __init__(
        self, num_classes: int, segment_threshold: Threshold = 0.5, video_threshold: Threshold = 0.5
    ) -> None:
        super().__init__()
        thresholds = {"segment_threshold": segment_threshold, "video_threshold": video_threshold}
        for name, threshold in thresholds.items():
            self.register_buffer(name, _expand_threshold(threshold, num_classes), persistent=False)

    def get_gate_prob(self, prediction: Prediction) -> Tensor:
        return prediction.modality_prob

    def forward(self, prediction: Prediction) -> Tensor:
        passes_video_threshold = (
            rearrange(self.get_gate_prob(prediction), "m b c -> m b 1 c") >= self.video_threshold
        )
        return (prediction.segment_prob >= self.segment_threshold) & passes_video_threshold


@MODELS.register_module()
class JointGateDecoder(ModalityGateDecoder):
    """HAN's rule, which keeps a segment if it and the joint video probability pass thresholds.

        pᵐₜ ≥ segment_threshold and p ≥ video_threshold

    A threshold is a number, or a pair (audio, visual). Each of the pair is a number, or a list with one for
    each class.

    Args:
        num_classes: The number of classes, C.
        segment_threshold: The threshold for a segment's probability.
        video_threshold: The threshold for the joint video probability.
    """

    per_segment = True
    supports_one_modality = True

    def get_gate_prob(self, prediction: Prediction) -> Tensor:
        return rearrange(prediction.video_prob, "b c -> 1 b c")


@MODELS.register_module()
class MixedGateDecoder(ModalityGateDecoder):
    """MM-CSE's rule, which is `JointGateDecoder` for audio and `ModalityGateDecoder` for visual.

    A threshold is a number, or a pair (audio, visual). Each of the pair is a number, or a list with one for
    each class.

    Args:
        num_classes: The number of classes, C.
        segment_threshold: The threshold for a segment's probability.
        video_threshold: The threshold for the video's probability: the joint one for audio segments, and the
            visual one for visual segments.
    """

    per_segment = True
    supports_one_modality = True

    def get_gate_prob(self, prediction: Prediction) -> Tensor:
        return torch.stack([prediction.video_prob, prediction.modality_prob[1]])


@MODELS.register_module()
class RelativeDecoder(ModalityGateDecoder):
    """Our recommended recipe's rule, whose thresholds are relative to the video's highest probabilities.

        pᵐₜ ≥ segment_threshold · maxₘₜ pᵐₜ and p ≥ max(video_threshold, top_class_ratio · max over classes p)

    So a weak event keeps its extent, and a class must compete with the video's most probable one. A video
    whose classes are all below `video_threshold` has no events.

    A threshold is a number, or a pair (audio, visual). Each of the pair is a number, or a list with one for
    each class.

    Args:
        num_classes: The number of classes, C.
        segment_threshold: The threshold for a segment's probability, as a fraction of its class's highest in
            any segment and modality of the video.
        video_threshold: The threshold for the joint video probability.
        top_class_ratio: A second threshold for the joint video probability, as a fraction of the most
            probable class's. 0 disables it.
        min_window_prob: A third threshold for the joint video probability, in each window of a video that is
            longer than the training videos. Unlike a training clip, such a window often has no event.
    """

    supports_one_modality = True
    other_thresholds = ("top_class_ratio", "min_window_prob")

    def __init__(
        self,
        num_classes: int,
        segment_threshold: Threshold = 0.55,
        video_threshold: Threshold = 0.15,
        top_class_ratio: float = 0.55,
        min_window_prob: float = 0.35,
    ) -> None:
        super().__init__(num_classes, segment_threshold, video_threshold)
        for name, value in {"top_class_ratio": top_class_ratio, "min_window_prob": min_window_prob}.items():
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
        self.top_class_ratio = top_class_ratio
        self.min_window_prob = min_window_prob

    def adjust_window(self, prediction: Prediction) -> Prediction:
        video_prob = prediction.video_prob
        return replace(prediction, video_prob=video_prob * (video_prob >= self.min_window_prob))

    def _select_classes(self, prediction: Prediction) -> Tensor:
        video_prob = rearrange(prediction.video_prob, "b c -> 1 b 1 c")
        relative_threshold = self.top_class_ratio * video_prob.amax(-1, keepdim=True)
        return video_prob >= torch.maximum(self.video_threshold, relative_threshold)

    def score_segments(self, prediction: Prediction) -> Tensor:
        # Every class reaches 1 at its peak, so the scores of absent classes must be zeroed.
        peak_prob = prediction.segment_prob.amax((0, 2), keepdim=True)
        return (prediction.segment_prob / peak_prob).nan_to_num() * self._select_classes(prediction)

    def forward(self, prediction: Prediction) -> Tensor:
        peak_prob = prediction.segment_prob.amax((0, 2), keepdim=True)
        passes_segment_threshold = prediction.segment_prob >= self.segment_threshold * peak_prob
        return passes_segment_threshold & self._select_classes(prediction)


@MODELS.register_module()
class ProductDecoder(Decoder):
    """The rule of UWAV's teacher, which keeps only audio-visual events.

        pᵃₜ pᵛₜ ≥ threshold

    Both modalities get the same decisions.

    Args:
        threshold: The threshold for the product of a segment's audio and visual probabilities.
    """

    per_segment = True
    needs_both_modalities = "it reports only audio-visual events"

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, prediction: Prediction) -> Tensor:
        return (prediction.segment_prob.prod(0) >= self.threshold).expand_as(prediction.segment_prob)
