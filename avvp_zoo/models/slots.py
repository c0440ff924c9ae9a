"""The slots of a model, and the base class that defines each slot's interface.

In every module, unpadded segments must never depend on padded ones, evaluation must be deterministic, and all
state that training changes must be in the `state_dict`. `check_part` tests these rules.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from avvp_zoo.metrics.intervals import rasterize_intervals
from avvp_zoo.structures import (
    Attended,
    Batch,
    Clock,
    Events,
    Grid,
    Intervals,
    Prediction,
    PseudoLabelUse,
    Step,
    Streams,
    TextChoice,
)


class Part(nn.Module):
    """The base class of every module in a slot. Its class attributes declare what it needs and provides.

    A module's constructor receives `width` (d), `num_classes` (C), `spec` (a `DataSpec`), `data_modalities`
    and `class_embeddings` if it has arguments of those names. An extra is a named tensor that one module
    passes to later ones, in addition to its return value.

    Attributes:
        provides: The names of the extras that the module adds. It also lists `"scales"` if the module
            returns a pyramid, and `"proposals"` if it regresses boundaries.
        needs: The names of the extras that it reads. A preceding module must provide them.
        pseudo_labels: Which pseudo labels its batches must hold: `"none"`, the training split's if there
            are any (`"optional"`), the training split's (`"training"`), or those of `"every split"`.
        needs_segment_labels: Whether training batches must hold the event times of videos that have them.
        needs_event_times: Whether training batches must also hold the exact times, as `batch.events`. The
            training split must then have some.
        needs_covariances: Whether `spec.inputs` must hold the features' covariances before training.
        class_major: The names of its weights that have several consecutive rows for each class. Fine-tuning
            on other classes needs this to match the rows.
        training_settings: The names of its constructor arguments that have no effect in evaluation. A
            checkpoint that was trained with other values of them still loads.
        replayable: Whether its training step is safe to run in a CUDA graph, where no Python code runs. A
            subclass does not inherit this, and `check_part` tests it.
        supports_one_modality: Whether it runs on data with one modality, where the modality axis has size 1
            in place of 2. A subclass does not inherit this, and `check_part` tests it.
        needs_both_modalities: The reason that it cannot run on one modality, for the error message.
    """

    provides: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    pseudo_labels: PseudoLabelUse = "none"
    needs_segment_labels = False
    needs_event_times = False
    needs_covariances = False
    class_major: tuple[str, ...] = ()
    training_settings: tuple[str, ...] = ("dropout",)
    replayable = False
    supports_one_modality = False
    needs_both_modalities: str | None = None

    @classmethod
    def sentences(
        cls, settings: Mapping[str, Any], classes: list[str], modality: str
    ) -> dict[str, list[str]]:
        """Declare the prompts whose text embeddings the module needs. By default there are none.

        Args:
            settings: The module's config.
            classes: The class names.
            modality: `"audio"` or `"visual"`. The method is called for each.

        Returns:
            Lists of prompts by name. They are embedded with that modality's text encoder, and the module
                reads the result from `spec.prompts["MODALITY/NAME"]`.
        """
        return {}

    def replay_key(self, clock: Clock) -> Hashable:
        """Declare how the training step depends on the epoch or batch number. By default it does not.

        Args:
            clock: The current epoch and batch number.

        Returns:
            The value that the module derives from `clock`. A separate CUDA graph is captured for each value.
        """
        return None


class Transform(Part):
    """A module for the slot `transforms`: it augments training batches, and is skipped in evaluation."""

    def forward(self, batch: Batch) -> Batch:
        """Transform a batch.

        Args:
            batch: The training batch, with its labels.

        Returns:
            The batch to train on instead.
        """
        raise NotImplementedError


class Encoder(Part):
    """A module for the slot `encoder`: it maps each modality's input features to the model's width.

    Attributes:
        linear_in_frames: Set this if averaging a segment's frames beforehand gives the same output. The
            data loader then averages them once, which saves time and memory.
    """

    linear_in_frames = False

    def forward(self, batch: Batch) -> Streams:
        """Encode a batch.

        Args:
            batch: The batch. `batch.inputs[modality]` lists its (B, T, D) or (B, T, frames, D) tensors.

        Returns:
            The (2, B, T, d) features, with the batch's mask.
        """
        raise NotImplementedError


class TextSource(Part):
    """A module for the slot `text_source`: it selects the classes whose prompts describe each segment.

    The embeddings of the selected classes' prompts are passed to a `Fusion` that sets `needs_text`.

    Attributes:
        needs_text_space: Whether the module compares features with text, so that both must come from the same
            pretrained model, such as CLAP or CLIP.
        templates: By modality, a prompt template with `{}` for the class name.
    """

    needs_text_space = False
    templates: dict[str, str]

    def forward(self, batch: Batch) -> TextChoice:
        """Select each segment's classes.

        Args:
            batch: The batch, with its input features.

        Returns:
            The (2, B, T, C) selection, and a loss if the module is trained.
        """
        raise NotImplementedError


class Fusion(Part):
    """A module for the slot `fusion`: it combines the encoded features with text, or with each other.

    Attributes:
        needs_text: Whether the module reads text. The model must then have a `text_source`.
    """

    needs_text = False

    def forward(self, streams: Streams, text: Streams | None) -> Streams:
        """Fuse the features.

        Args:
            streams: The (2, B, T, d) features.
            text: Each segment's text embedding, in the same shape. It is None unless `needs_text` is set.

        Returns:
            The new features, in the same shape.
        """
        raise NotImplementedError


class Attention(Part):
    """A module for the slot `attention`: it mixes segments over time, and possibly across modalities."""

    def forward(self, streams: Streams, with_unimodal: bool = False) -> Attended:
        """Apply the attention.

        Args:
            streams: The (2, B, T, d) features.
            with_unimodal: Whether to also compute the output without cross-modal attention.

        Returns:
            The new features in the same shape, and those without cross-modal attention if they differ.
        """
        raise NotImplementedError


class Temporal(Part):
    """A module for the slot `temporal`: it refines the attention's output along time, as CATS does."""

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        """Refine the features.

        Args:
            streams: The (2, B, T, d) features.
            classify: A function that gives the head's (2, B, T, C) segment probabilities for any features,
                without a gradient.

        Returns:
            The new features, in the same shape. A pyramid adds coarser scales with `streams.replace_scales`.
        """
        raise NotImplementedError


class Gate(Part):
    """A module for the slot `gate`: it merges the input and the output of the `temporal` slot."""

    def forward(self, attended: Streams, refined: Streams) -> Streams:
        """Merge the two.

        Args:
            attended: The (2, B, T, d) features before the temporal block.
            refined: The features after it.

        Returns:
            The features for the head, in the same shape.
        """
        raise NotImplementedError


class Head(Part):
    """A module for the slot `head`: it turns features into probabilities for segments and whole videos."""

    def forward(self, streams: Streams, encoded: Streams | None = None) -> Prediction:
        """Classify the features.

        Args:
            streams: The (2, B, T, d) features.
            encoded: The features before attention, or None where only segment probabilities are needed.

        Returns:
            The probabilities in fp32, and `proposals` if the head regresses boundaries.
        """
        raise NotImplementedError


class Targets(Part):
    """A module for the slot `targets`: it turns video-level labels into a target for each modality."""

    def needs_unimodal(self, clock: Clock) -> bool:
        """Return whether `forward` needs the prediction without cross-modal attention in this step."""
        return False

    def replay_key(self, clock: Clock) -> Hashable:
        return self.needs_unimodal(clock)

    def forward(self, labels: Tensor, unimodal: Prediction | None) -> Tensor:
        """Compute the targets, which losses read as `step.targets`.

        Args:
            labels: The (B, C) video-level labels.
            unimodal: The prediction without cross-modal attention if `needs_unimodal` is true, or else None.

        Returns:
            The (2, B, C) targets.
        """
        raise NotImplementedError


class Teacher(Part):
    """A module for the slot `teacher`: a copy of the model that follows the student during training.

    A loss that sets `needs_teacher` gets its prediction as `step.teacher`. A subclass implements `follow`.

    Args:
        before_transforms: Whether the teacher receives each batch as it was before the transforms. The
            transforms must then preserve the order of the batch's videos and segments.

    Attributes:
        model: The copy, without the modules that only training uses. It is in evaluation mode, and gets no
            gradient. Its weights have the same names as the student's.
    """

    model: nn.Module

    def __init__(self, before_transforms: bool = False) -> None:
        super().__init__()
        self.before_transforms = before_transforms

    def train(self, mode: bool = True) -> "Teacher":
        return super().train(False)

    def follow(self, student: nn.Module) -> None:
        """Update `self.model` in place. This is called before each training step, without gradients.

        Args:
            student: The model that is being trained.
        """
        raise NotImplementedError

    def forward(self, batch: Batch) -> Prediction:
        """Return the copy's prediction for a batch."""
        return self.model(batch)


class Loss(Part):
    """A module for the slot `losses`: one term of the training loss.

    The config's `weight` and `epochs` are applied by the model, so a loss does not handle them.

    Attributes:
        needs_peer: Whether it reads `step.peer`, and so needs a model with two branches.
        needs_teacher: Whether it reads `step.teacher`, and so needs a module in `model.teacher`.
    """

    needs_peer = False
    needs_teacher = False

    def forward(self, step: Step) -> Tensor | None:
        """Compute the loss.

        Args:
            step: The batch, its labels and the model's prediction.

        Returns:
            A scalar in fp32, or None if the data has nothing for this loss to learn from.
        """
        raise NotImplementedError


class Decoder(Part):
    """A module for the slot `decoder`: it turns probabilities into decisions, usually by thresholds.

    Its input holds no padding, because the model runs videos of different lengths separately. Its modality
    axis always has size 2. An absent modality has probability 0, and the model discards its decisions.

    Attributes:
        per_segment: Set this if a segment's decision reads no other segment. The decoder then gets padded
            batches, which is faster. A subclass does not inherit this, and `check_part` tests it.
        other_thresholds: The arguments that `avvp predict --threshold` replaces, beside those whose names end
            in `threshold`.
    """

    per_segment = False
    other_thresholds: tuple[str, ...] = ()

    def adjust_window(self, prediction: Prediction) -> Prediction:
        """Prepare one window of a video that is longer than the training videos, for `avvp predict`.

        Args:
            prediction: The head's probabilities for the window.

        Returns:
            The prediction to decode, which is `prediction` by default.
        """
        return prediction

    def score_segments(self, prediction: Prediction) -> Tensor:
        """Return the scores that a `segment_threshold` applies to, from which pseudo labels are made.

        Args:
            prediction: The head's probabilities, without extras. Where a video's labels will select its
                classes, every `video_prob` is 1.

        Returns:
            A (2, B, T, C) tensor, which is `segment_prob` by default.
        """
        return prediction.segment_prob

    def forward(self, prediction: Prediction) -> Tensor:
        """Decide which classes to report.

        Args:
            prediction: The head's probabilities.

        Returns:
            A (2, B, T, C) boolean tensor that is True where a class is reported.
        """
        raise NotImplementedError


class IntervalDecoder(Decoder):
    """A decoder that returns scored intervals, whose boundaries may lie inside a segment.

    mAP ranks all of the intervals. Those that reach `threshold` are the reported events, and give the
    decisions for the segments.

    Args:
        threshold: The score from which an interval is reported as an event.
        min_overlap: The fraction of a segment that an event must reach into for it to be positive.

    Attributes:
        accepts_padding: Set this if the decoder ignores padding, through the masks of the `proposals`. It
            then gets padded batches. A subclass does not inherit this, and `check_part` tests it.
        sliding_window: Set this to validate and test a video that is longer than `spec.window` in overlapping
            windows, as `avvp predict` does. Otherwise the model gets the whole video.
    """

    accepts_padding = False
    sliding_window = False

    def __init__(self, threshold: float = 0.5, min_overlap: float = 0.5) -> None:
        super().__init__()
        for name, value in {"threshold": threshold, "min_overlap": min_overlap}.items():
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
        self.threshold = threshold
        self.min_overlap = min_overlap

    def forward(self, prediction: Prediction) -> Intervals:  # type: ignore[override]
        """Find the events.

        Args:
            prediction: The head's probabilities, and any `proposals`.

        Returns:
            The scored intervals of each video.
        """
        raise NotImplementedError

    def select_events(self, intervals: Events) -> Events:
        """Return those of the scored `intervals` that are reported."""
        assert intervals.score is not None
        return intervals.select(intervals.score >= self.threshold)

    def compute_decisions(
        self, intervals: Events, class_count: int, grid: Grid, lengths: np.ndarray
    ) -> np.ndarray:
        """Return the (sum of `lengths`, 2, C) decisions that follow from the scored `intervals`."""
        return rasterize_intervals(
            self.select_events(intervals), self.min_overlap, class_count, grid, lengths
        )


class Slot(NamedTuple):
    """The rules of one slot of a model. `SLOTS` holds them by the slot's name.

    Attributes:
        base: The base class of the slot's modules.
        in_branch: Whether each branch has a separate module. Otherwise all branches share one.
        accepts_list: Whether the slot may hold a list of modules, which run in order.
        required: Whether every model must fill the slot.
        training_only: Whether the slot is used only in training.
        inherited: Whether a reference branch gets a separate copy of the anchor's module by default.
        reads_inputs: Whether the module's weights suit only one kind of features, so that fine-tuning on
            other features does not load them.
    """

    base: type[Part]
    in_branch: bool = False
    accepts_list: bool = False
    required: bool = False
    training_only: bool = False
    inherited: bool = False
    reads_inputs: bool = False


# In execution order.
SLOTS: dict[str, Slot] = {
    "transforms": Slot(Transform, accepts_list=True, training_only=True),
    "text_source": Slot(TextSource, reads_inputs=True),
    "encoder": Slot(Encoder, in_branch=True, required=True, reads_inputs=True),
    "fusion": Slot(Fusion, in_branch=True, accepts_list=True, inherited=True),
    "attention": Slot(Attention, in_branch=True, accepts_list=True),
    "temporal": Slot(Temporal, in_branch=True, accepts_list=True, inherited=True),
    "gate": Slot(Gate, in_branch=True, accepts_list=True, inherited=True),
    "head": Slot(Head, in_branch=True, required=True),
    "targets": Slot(Targets, training_only=True),
    "teacher": Slot(Teacher, training_only=True),
    "losses": Slot(Loss, training_only=True),
    "decoder": Slot(Decoder, required=True),
}
BRANCH_SLOTS = tuple(name for name, slot in SLOTS.items() if slot.in_branch)


def get_slot_name(cls: type) -> str | None:
    return next((name for name, slot in SLOTS.items() if issubclass(cls, slot.base)), None)
