"""The data structures that the loader, the model's modules and the scorer pass to each other.

In shapes, B is the number of videos in a batch, T the number of segments (usually seconds), C the number of
classes, D the width of the input features and d the model's width. An axis of size 2 is the modality, audio
first. On data with one modality, that axis has size 1 between a model's modules, and size 2 in a `Batch` and
in the model's output. Importing this module does not import torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from avvp_zoo.data.features.identity import Identities

MODALITIES = ("audio", "visual")
SPLITS = ("train", "val", "test")
MAX_SEGMENTS = 3600
MAX_CLASSES = 1000
MAX_CUDA_GRAPH_SEGMENTS = 128  # segments in a batch whose training step may run as a CUDA graph
# Encoders pad their streams, so a 10 s clip often lasts 10.06 s. Such a tail gets no segment.
MIN_TAIL_SECONDS = 0.25


def count_segments(seconds: float, segment_seconds: float = 1.0) -> int:
    min_tail_seconds = MIN_TAIL_SECONDS * min(segment_seconds, 1.0)
    return max(1, math.ceil((seconds - min_tail_seconds) / segment_seconds))


@dataclass(frozen=True)
class Grid:
    """How a video's time is divided into segments. Segment t starts at `start + t * seconds`.

    Attributes:
        seconds: The length of a segment, in seconds.
        start: The time at which the first segment starts, in seconds.
    """

    seconds: float = 1.0
    start: float = 0.0

    def to_segment_range(self, onset: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first segment that each span touches, and the one after its last."""
        # The margin keeps a time that lies on a boundary from rounding across it.
        first = np.floor((onset - self.start) / self.seconds + 1e-6).clip(0)
        stop = np.ceil((offset - self.start) / self.seconds - 1e-6)
        return first.astype(np.int64), np.where(offset > onset, stop, first).astype(np.int64)

    def to_seconds(self, segment: np.ndarray) -> np.ndarray:
        """Return the time at which each segment starts, in seconds."""
        return self.start + segment * self.seconds


@dataclass(frozen=True)
class Events:
    """A table of E events, with one array for each column.

    Attributes:
        video: (E,) Each event's video, as an index into a list of video names that is held separately.
        label: (E,) Each event's class, as an index into the list of class names.
        onset: (E,) The start, in seconds.
        offset: (E,) The end, in seconds.
        modalities: (E, 2) Booleans that say whether the event is audio, and whether it is visual.
        score: (E,) The confidence of each predicted event, or None.
    """

    video: np.ndarray
    label: np.ndarray
    onset: np.ndarray
    offset: np.ndarray
    modalities: np.ndarray
    score: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.video)

    @staticmethod
    def create_empty() -> Events:
        """Return a table with no events."""
        indices = np.zeros(0, np.int64)
        times = np.zeros(0)
        return Events(indices, indices, times, times, np.zeros((0, 2), bool))

    def select(self, rows: np.ndarray) -> Events:
        """Return the events at `rows`, which is a boolean mask or an array of indices."""
        return Events(*(None if column is None else column[rows] for column in vars(self).values()))  # type: ignore[arg-type]

    def renumber(self, old_names: list[str], new_names: list[str]) -> Events:
        """Return the events of the videos in `new_names`, indexed by that list."""
        index_by_name = {name: index for index, name in enumerate(new_names)}
        video = np.array([index_by_name.get(name, -1) for name in old_names], np.int64)[self.video]
        return replace(self, video=video).select(video >= 0)

    @staticmethod
    def join(tables: list[Events]) -> Events:
        """Concatenate tables whose indices refer to the same videos and classes."""
        columns = zip(*(vars(table).values() for table in tables))
        return Events(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]


@dataclass(frozen=True)
class InputSpec:
    """The shape and statistics of one kind of input features, such as LLP's ResNet features.

    Attributes:
        modality: `"audio"` or `"visual"`.
        shape: The shape for one segment: (D,), (frames, D), or (frames, H, W, 3) for raw frames.
        mean: (D,) The mean over the training split, or None if it is not known.
        std: (D,) The standard deviation over the training split, or None.
        covariances: (2, D, D) The total covariance, and the covariance within videos. It is None unless a
            module sets `needs_covariances`.
    """

    modality: str
    shape: tuple[int, ...]
    mean: np.ndarray | None = None
    std: np.ndarray | None = None
    covariances: np.ndarray | None = None

    @property
    def width(self) -> int:
        """D, the size of the last axis."""
        return self.shape[-1]


@dataclass(frozen=True)
class Lineage:
    """A record of the supervision behind a model or a set of pseudo labels.

    It passes from teacher to student and through `load_from`, so that no model is scored on videos that it
    learned from, even indirectly. `a | b` merges two records.

    Attributes:
        seen: The videos that were trained on (under `train`), and those that were used for validation
            (under `val`).
        timed: The hashed names of the videos whose event times were trained on.
        validation_chose: What was chosen on a validation split: `"thresholds"`, or an earlier model's
            `"epoch"`.
        modality_labels: Whether video-level labels by modality were learned from.
        changed_code: Whether a teacher ran with code that was edited after its training.
    """

    seen: dict[str, Identities] = field(default_factory=dict)
    timed: frozenset[int] = frozenset()
    validation_chose: frozenset[str] = frozenset()
    modality_labels: bool = False
    changed_code: bool = False

    def __or__(self, other: Lineage) -> Lineage:
        merged = {use: self.seen[use] | other.seen[use] for use in self.seen.keys() & other.seen.keys()}
        seen = self.seen | other.seen | merged
        return Lineage(
            seen,
            self.timed | other.timed,
            self.validation_chose | other.validation_chose,
            self.modality_labels or other.modality_labels,
            self.changed_code or other.changed_code,
        )


@dataclass(frozen=True)
class DataSpec:
    """Everything that a model takes from its data, so that no config has to repeat it.

    A module receives it if its constructor has an argument called `spec`.

    Attributes:
        classes: The C class names.
        inputs: The shape and statistics of each kind of input features, by name.
        prompts: Text embeddings. Under a modality's name they are (C + 1, E), one for each class and then
            one for "no event". Those from `Part.sentences` are under `"MODALITY/NAME"`.
        noise_ratios: (2, C) JoMoLD's noise ratios, or None.
        recipe: The config of the extractors that produced the features, or None if it is unknown.
        window: The number of segments in the longest training video, after any crop by the loader.
        lineage: The record of which videos and labels supervised the model.
        labels_a_segment: The mean number of pseudo labels in a training segment, by modality. It is empty
            outside training.
        grid: The length of a segment, and the start of the first one.
    """

    classes: list[str]
    inputs: dict[str, InputSpec]
    prompts: dict[str, np.ndarray] = field(default_factory=dict)
    noise_ratios: np.ndarray | None = None
    recipe: dict[str, Any] | None = None
    window: int = 10
    lineage: Lineage = field(default_factory=Lineage)
    labels_a_segment: dict[str, float] = field(default_factory=dict)
    grid: Grid = field(default_factory=Grid)

    @property
    def modalities(self) -> tuple[str, ...]:
        """The modalities that have input features, audio first."""
        return tuple(modality for modality in MODALITIES if self.get_inputs(modality))

    def get_inputs(self, modality: str) -> dict[str, InputSpec]:
        """Return the entries of `inputs` that belong to one modality."""
        return {name: spec for name, spec in self.inputs.items() if spec.modality == modality}


PseudoLabelUse = Literal["none", "optional", "training", "every split"]


@dataclass(frozen=True)
class DataNeeds:
    """What a model asks the data loader to provide. It is derived from what the model's modules declare.

    Attributes:
        average_frames: Whether to average each segment's frames beforehand. That changes nothing for a model
            that is linear in the frames.
        pseudo_labels: Which pseudo labels to load: `"none"`, the training split's if there are any
            (`"optional"`), the training split's (`"training"`), or those of `"every split"`.
        segment_labels: Whether to load any event times of the training split.
        event_times: Whether those are required, and batches hold them exactly.
    """

    average_frames: bool = False
    pseudo_labels: PseudoLabelUse = "none"
    segment_labels: bool = False
    event_times: bool = False

    def drop_labels(self) -> DataNeeds:
        """Return the needs without any labels, unless the model is an oracle."""
        return DataNeeds(
            self.average_frames, "every split" if self.pseudo_labels == "every split" else "none"
        )


class EventTimes(NamedTuple):
    """The exact times of a batch's true events, padded to E events for each video.

    The first axis lists the audio, the visual and the audio-visual events. Times are in segments, and segment
    t lasts from t to t + 1.

    Attributes:
        spans: (3, B, E, 2) Each event's onset and offset.
        labels: (3, B, E) Each event's class index, or -1 for padding.
    """

    spans: Tensor
    labels: Tensor


def _map_values(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    # A recursive closure would form a reference cycle, which keeps the tensors until a garbage collection.
    if isinstance(value, dict):
        return {key: _map_values(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_values(function, item) for item in value]
    if isinstance(value, EventTimes):
        return EventTimes(*map(function, value))
    return value if isinstance(value, str | None) else function(value)


@dataclass(frozen=True)
class Batch:
    """A batch of B videos, padded to T segments.

    Outside training it holds no labels, except for the pseudo labels that an oracle model reads.

    Attributes:
        names: The videos' names.
        inputs: By modality, a list with one (B, T, ...) tensor for each kind of features.
        mask: (B, T) True for a real segment, and False for padding.
        labels: (B, C) The video-level labels.
        pseudo_labels: (B, T, C) pseudo labels by modality, if a module asks for them.
        segment_labels: (2, B, T, C) The true events, with zeros for a video without event times. It is None
            unless a module sets `needs_segment_labels` and some training video has event times.
        timed: (B,) True for the videos with event times. It is given together with `segment_labels`.
        extras: Further tensors that transforms add, by name.
        modality_labels: (2, B, C) Which labels are audio and which are visual, if the dataset says so. A
            label that is marked in neither modality may be in either.
        events: The exact event times, if a module sets `needs_event_times`.
    """

    names: list[str]
    inputs: dict[str, list[Tensor]]
    mask: Tensor
    labels: Tensor | None = None
    pseudo_labels: dict[str, Tensor] = field(default_factory=dict)
    segment_labels: Tensor | None = None
    timed: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)
    modality_labels: Tensor | None = None
    events: EventTimes | None = None

    def labels_in(self, modality: str) -> Tensor:
        """Return the (B, C) labels that may be in this modality: all but those known to be in the other."""
        assert self.labels is not None, "Only a training batch has labels."
        if self.modality_labels is None:
            return self.labels
        unspecified = 1 - self.modality_labels.amax(0)
        return self.labels * (self.modality_labels[MODALITIES.index(modality)] + unspecified)

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return the batch with `function` applied to each of its tensors."""
        return Batch(**_map_values(function, vars(self)))

    def tensors(self) -> list[Tensor]:
        """Return all of the batch's tensors in one list."""
        tensors: list[Tensor] = []
        self.map(tensors.append)  # type: ignore[arg-type]
        return tensors

    def to(self, device: torch.device | str) -> Batch:
        """Return the batch with its tensors on `device`."""
        return self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True)
class Streams:
    """The audio and visual features that pass between modules.

    They are stacked in one tensor, so that one call to a shared layer processes both.

    Attributes:
        values: (2, B, T, d) The features, audio first. Padded segments hold arbitrary finite values.
        mask: (B, T) True for a real segment, and False for padding.
        extras: Further tensors that earlier modules provide, by name.
        coarser: The further scales of a temporal pyramid. Each has every second step of the one before it.
    """

    values: Tensor
    mask: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    coarser: tuple[Streams, ...] = ()

    @property
    def scales(self) -> tuple[Streams, ...]:
        """These features and then the `coarser` ones. Scale l has a step at every 2ˡ-th segment."""
        return (self, *self.coarser)

    @property
    def audio(self) -> Tensor:
        """The (B, T, d) audio features, of data with both modalities."""
        assert len(self.values) == len(MODALITIES), "With one modality, read `values` in place of `audio`."
        return self.values[0]

    @property
    def visual(self) -> Tensor:
        """The (B, T, d) visual features, of data with both modalities."""
        assert len(self.values) == len(MODALITIES), "With one modality, read `values` in place of `visual`."
        return self.values[1]

    def replace(self, values: Tensor, **extras: Tensor) -> Streams:
        """Return a copy with new `values`. Any keyword arguments are added to its extras."""
        return Streams(values, self.mask, self.extras | extras, self.coarser)

    def replace_scales(self, values: Sequence[Tensor]) -> Streams:
        """Return a copy with new scales, from the (2, B, ⌈T / 2ˡ⌉, d) `values` of each scale l."""
        coarser = (Streams(x, self.mask[:, :: 2**level]) for level, x in enumerate(values[1:], 1))
        return Streams(values[0], self.mask, self.extras, tuple(coarser))


class TextChoice(NamedTuple):
    """The output of a `TextSource`.

    Attributes:
        active: (2, B, T, C) 1 for the classes whose text describes a segment, and 0 for the others.
        loss: A scalar loss that trains the text source, or None if it does not learn.
    """

    active: Tensor
    loss: Tensor | None = None


class Attended(NamedTuple):
    """The output of an `Attention` module.

    Attributes:
        streams: The features after attention.
        unimodal: The features computed without cross-modal attention. It is None if they were not asked
            for, or would be the same.
    """

    streams: Streams
    unimodal: Streams | None = None


@dataclass(frozen=True)
class Proposals:
    """A head's candidate events at one scale, with one for each of its S points and each class, in fp32.

    K is the number of tracks: one for each of the data's modalities, or 1 for audio-visual events only.

    Attributes:
        logit: (K, B, S, C) The logit that the point lies in an event of the class.
        distances: (K, B, S, C, 2) The distances from the point to the event's onset and offset, in segments.
        mask: (B, S) True for a real point, and False for padding.
        stride: The number of segments between two points.
    """

    logit: Tensor
    distances: Tensor
    mask: Tensor
    stride: int = 1

    @property
    def times(self) -> Tensor:
        """The (S,) times of the points in segments: the centre of every `stride`-th segment."""
        return (self.logit.new_ones(self.mask.shape[1]).cumsum(0) - 1) * self.stride + 0.5

    @property
    def spans(self) -> Tensor:
        """The (K, B, S, C, 2) onsets and offsets, in segments."""
        signs = 2 * self.logit.new_ones(2).cumsum(0) - 3  # (-1, 1), without a copy from the host
        return self.times[:, None, None] + signs * self.distances


class Intervals(NamedTuple):
    """The output of an `IntervalDecoder`: up to N scored events for each track and video.

    K is 2 for separate audio and visual events, or 1 for events in all of the data's modalities.

    Attributes:
        spans: (K, B, N, 2) The onsets and offsets in segments, where segment t lasts from t to t + 1.
        labels: (K, B, N) The class indices.
        scores: (K, B, N) The confidences up to 1, and 0 for an unused entry.
    """

    spans: Tensor
    labels: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Prediction:
    """The output of a `Head`, and of the whole model, in fp32. Values at padded segments mean nothing.

    Attributes:
        segment_prob: (2, B, T, C) The probability that a class occurs in each modality and segment.
        modality_prob: (2, B, C) The probability that a class occurs in each modality, anywhere in the video.
        video_prob: (B, C) The probability that a class occurs in the video, in either modality.
        segment_logit: (2, B, T, C) The logits behind `segment_prob`, if the head has them.
        extras: Further tensors by name. The model adds those of the earlier modules to the head's own.
        features: (2, B, T, d) The head's input, before dropout. The model fills this in.
        encoded: (2, B, T, d) The attention's input. The model fills this in.
        proposals: The candidate events of each scale, finest first, if the head regresses boundaries.
    """

    segment_prob: Tensor
    modality_prob: Tensor
    video_prob: Tensor
    segment_logit: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)
    features: Tensor | None = None
    encoded: Tensor | None = None
    proposals: tuple[Proposals, ...] = ()


class Clock(NamedTuple):
    """How far training has progressed.

    Attributes:
        epoch: The epoch, counted from 1.
        batch: The batch within that epoch, counted from 0.
    """

    epoch: int = 1
    batch: int = 0


@dataclass(frozen=True)
class Step:
    """Everything that a `Loss` can read in one training step.

    Attributes:
        batch: The batch, after any transforms.
        clock: The current epoch and batch number.
        labels: (B, C) The video-level labels.
        targets: (2, B, C) The labels for each modality, after smoothing and denoising.
        prediction: The prediction of the branch that this loss trains.
        head: That branch's head, to call on other features.
        peer: The other branch's prediction, in a model with two branches.
        teacher: The prediction of `model.teacher`, for a loss that sets `needs_teacher`.
        from_attention: Runs that branch from its attention onwards, on other features in place of
            `prediction.encoded`.
        modalities: The data's modalities. The modality axis of `targets` and of the predictions has one entry
            for each, while that of the labels in `batch` always has size 2.
        run_branch: The branch's forward pass, for `predict`.
        choose_text: The model's text source, for `predict`.
    """

    batch: Batch
    clock: Clock
    labels: Tensor
    targets: Tensor
    prediction: Prediction
    head: Callable[[Streams], Prediction]
    peer: Prediction | None = None
    teacher: Prediction | None = None
    from_attention: Callable[[Streams], Prediction] | None = None
    modalities: tuple[str, ...] = MODALITIES
    run_branch: Callable[..., Prediction] | None = None
    choose_text: Callable[[Batch], TextChoice | None] | None = None

    def predict(self, batch: Batch) -> Prediction:
        """Run the branch that this loss trains on another view of the batch, from its input features.

        The pass is like the one that gave `prediction`: it has the same precision and runs the text source,
        but draws new dropout masks. No transform is applied. Under `torch.no_grad()` it has no gradient.

        Args:
            batch: `step.batch`, or a copy with other inputs, as from `dataclasses.replace`.

        Returns:
            The branch's prediction, with one entry for each of `modalities`.
        """
        assert self.run_branch is not None, "Step.predict needs the fields of Branch.get_entry_points."
        return self.run_branch(batch, self.choose_text)


@dataclass(frozen=True)
class VideoResult:
    """One video's probabilities and decisions, as NumPy arrays without padding.

    Attributes:
        name: The video's name.
        segment_prob: (T, 2, C) The probability that a class occurs in each modality and segment.
        modality_prob: (2, C) The probability that a class occurs in each modality, anywhere in the video.
        video_prob: (C,) The probability that a class occurs in the video.
        decisions: (T, 2, C) The decoder's output: True where a class is reported.
        intervals: All scored intervals of an `IntervalDecoder`, in seconds, with 0 as their `video`. The
            model does not know the video's duration, so one may end after it.
    """

    name: str
    segment_prob: np.ndarray
    modality_prob: np.ndarray
    video_prob: np.ndarray
    decisions: np.ndarray
    intervals: Events | None = None
