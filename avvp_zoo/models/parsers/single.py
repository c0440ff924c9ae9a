"""The parser with one branch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched, chain
from typing import Any, ClassVar

import numpy as np
import torch
from einops import rearrange
from mmengine.model import BaseModel
from torch import Tensor, nn

from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.models.assembly import (
    ModuleConfig,
    build_slot,
    check_extras,
    ensure_list,
    get_named_slot_modules,
)
from avvp_zoo.models.layers import disable_weight_cache
from avvp_zoo.models.losses.objective import Objective
from avvp_zoo.models.losses.targets import apply_modality_labels
from avvp_zoo.models.modalities import (
    check_modality_support,
    expand_modalities,
    expand_prediction,
    select_modalities,
    select_prediction,
)
from avvp_zoo.models.parsers.branch import Branch
from avvp_zoo.models.parsers.sliding_windows import iter_windows, join_window_intervals
from avvp_zoo.models.parsers.tensor_inputs import to_batch
from avvp_zoo.models.slots import BRANCH_SLOTS, SLOTS, IntervalDecoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import (
    MODALITIES,
    Batch,
    Clock,
    DataNeeds,
    DataSpec,
    Events,
    Intervals,
    Prediction,
    Step,
    TextChoice,
    VideoResult,
)

_FIRST_STEP = Clock()
_MAX_WINDOW_BATCH_SEGMENTS = 1280


def _select_unpadded_videos(batch: Batch, video_indices: list[int], length: int) -> Batch:
    """Return what prediction reads of the videos at `video_indices`, which all have `length` segments."""
    names = [batch.names[index] for index in video_indices]
    unlabelled = Batch(names, batch.inputs, batch.mask, pseudo_labels=batch.pseudo_labels)
    return unlabelled.map(lambda tensor: tensor[video_indices, :length])


def _stack_windows(video: Batch, starts: Sequence[int], length: int) -> Batch:
    """Return the windows of `length` segments at `starts`, from a batch of one unlabelled video."""
    windows = video.map(lambda tensor: torch.stack([tensor[0, start : start + length] for start in starts]))
    return replace(windows, names=video.names * len(starts))


def _discard_absent_decisions(
    modalities: Sequence[str], _decoder: Any, _inputs: Any, output: Tensor | Intervals
) -> Tensor | Intervals:
    """A decoder's forward hook. Without it, a threshold of 0 would report the absent modality."""
    if not isinstance(output, Intervals):
        return expand_modalities(select_modalities(output, modalities), modalities)
    return (
        Intervals(*(select_modalities(x, modalities) for x in output)) if len(output.scores) > 1 else output
    )


def _split_intervals(intervals: Intervals, spec: DataSpec) -> Iterator[Events]:
    """Yield each video's intervals in seconds, without the unused entries."""
    track_flags = (
        np.isin(MODALITIES, spec.modalities)[None] if len(intervals.scores) == 1 else np.eye(2, dtype=bool)
    )
    for spans, labels, scores in zip(*(tensor.transpose(0, 1).numpy(force=True) for tensor in intervals)):
        is_used = scores > 0
        tracks = is_used.nonzero()[0]
        onset, offset = spec.grid.to_seconds(spans[is_used].astype(np.float64)).clip(0).T
        score = scores[is_used].astype(np.float64)
        yield Events(np.zeros_like(tracks), labels[is_used], onset, offset, track_flags[tracks], score)


def _select_labels(batch: Batch, modality: str) -> Batch:
    """Return `batch` without the labels and pseudo labels that belong to the other modality alone."""
    pseudo_labels = {m: labels for m, labels in batch.pseudo_labels.items() if m == modality}
    return replace(batch, labels=batch.labels_in(modality), pseudo_labels=pseudo_labels)


@MODELS.register_module()
class SingleBranchParser(BaseModel):
    """A complete model with one branch: it builds the module of each slot, and runs them in order.

    Args:
        spec: The data's description, with its classes and features.
        width: The model's width, d, which every module receives.
        head_dropout: The (audio, visual) dropout rates on the head's input.
        unimodal_blend: The weight of the prediction made without cross-attention in the segment and modality
            probabilities. It applies only in evaluation.
        templates: A prompt template for each modality, with `{}` for the class, from which `class_embeddings`
            are computed. A text source's templates take precedence.
        frozen: The modules that do not learn and stay in evaluation mode, such as `encoder` or `temporal.0`.
        **slots: The config of each slot's module, such as `encoder` and `head`.
    """

    replayable = True
    supports_one_modality = True
    has_peers = False
    other_settings = tuple(SLOTS)
    # Each config key that holds named losses, with the attribute that keeps them.
    loss_groups: ClassVar[dict[str, str]] = {"losses": "objective"}
    predicting_branches: tuple[str, ...] = ("branch",)  # A slot's name in `frozen` means its module in each.
    training_branches: tuple[str, ...] = ()
    # `build_model` sets these two:
    data_needs = DataNeeds()
    unreplayable_modules: tuple[str, ...] = ()

    def __init__(
        self,
        spec: DataSpec,
        width: int,
        head_dropout: tuple[float, float] = (0.0, 0.0),
        unimodal_blend: float = 0.0,
        templates: Mapping[str, str] | None = None,
        frozen: Sequence[str] = (),
        **slots: ModuleConfig,
    ) -> None:
        super().__init__()
        if not isinstance(width, int) or width < 1:
            raise ValueError(f"width must be an integer >= 1, got {width!r}")
        check_modality_support(type(self), "model.type", spec.modalities)
        self.spec = spec
        self.modalities = spec.modalities
        self.width = width
        self.unimodal_blend = unimodal_blend
        self.frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        self.branch = Branch(spec, width, slots, head_dropout)
        self.text_source = build_slot("text_source", slots.get("text_source"), spec, width)
        self.targets = build_slot("targets", slots.get("targets") or {"type": "SmoothedTargets"}, spec, width)
        self.objective = Objective(slots.get("losses") or {}, spec, width)
        self.decoder = build_slot("decoder", slots.get("decoder"), spec, width)
        if len(self.modalities) == 1:
            self.decoder.register_forward_hook(partial(_discard_absent_decisions, self.modalities))
        self.transforms = build_slot("transforms", slots.get("transforms"), spec, width)
        self.teacher = build_slot("teacher", slots.get("teacher"), spec, width)
        self._check_needs(self.branch, self.objective)
        # The extras that a transform provides exist only in training.
        check_extras([*self.branch.get_slot_modules(), self.decoder])

    @classmethod
    def get_branch_slots(cls, config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
        """Return the slot configs of each branch in the model `config`, by the branch's attribute name."""
        return dict.fromkeys(cls.predicting_branches, config)

    @classmethod
    def get_inference_config(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` without the modules that only training uses."""
        training_keys = {name for name, slot in SLOTS.items() if slot.training_only} | {
            *cls.loss_groups,
            "frozen",
        }
        return {key: value for key, value in config.items() if key not in training_keys}

    def _check_needs(self, branch: Branch, objective: Objective) -> None:
        check_extras([*ensure_list(self.transforms), *branch.get_slot_modules(), *objective.terms.values()])
        for loss in objective.terms.values():
            if getattr(loss, "needs_peer", False) and not self.has_peers:
                raise AVVPError(
                    f"{type(loss).__name__} compares two branches, but this model has only one. Set "
                    "model.type=AnchorReferenceParser, or remove that loss."
                )
            if getattr(loss, "needs_teacher", False) and self.teacher is None:
                raise AVVPError(
                    f"{type(loss).__name__} learns from a teacher. "
                    "Set model.teacher.type=MovingAverageTeacher."
                )

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def has_weights(self) -> bool:
        return next(self.parameters(), None) is not None

    def count_parameters(self) -> int:
        """Return the number of parameters, excluding the teacher's."""
        return sum(p.numel() for name, p in self.named_parameters() if not name.startswith("teacher."))

    def get_modules_at(self, module_path: str) -> list[nn.Module]:
        """Return the modules at `module_path`, such as `head`, `temporal.1` or `reference.encoder`."""
        in_branch = module_path.partition(".")[0] in BRANCH_SLOTS
        paths = (
            [f"{branch}.{module_path}" for branch in self.predicting_branches] if in_branch else [module_path]
        )
        try:
            return [self.get_submodule(path) for path in paths]
        except AttributeError:
            valid_paths = [name.removeprefix("branch.") for name, _ in self.named_modules() if name]
            raise AVVPError(
                f"The model has no module {module_path!r}. {suggest_name(module_path, valid_paths)}"
            ) from None

    def named_slot_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield (module path, module) for every slot's modules, with each path as it is in the config."""
        for name, module in self.named_children():
            if isinstance(module, Branch):
                prefix = "" if module is self.branch else f"{name}."
                yield from (
                    (prefix + module_path, slot_module)
                    for module_path, slot_module in module.named_slot_modules()
                )
            elif name in SLOTS:
                yield from get_named_slot_modules(name, module)
        for group, attribute in self.loss_groups.items():
            for name, term in getattr(self, attribute).terms.items():
                yield f"{group}.{name.removeprefix('loss_')}", term

    def get_frozen_modules(self) -> list[nn.Module]:
        return [module for module_path in self.frozen for module in self.get_modules_at(module_path)]

    def train(self, mode: bool = True) -> "SingleBranchParser":
        super().train(mode)
        for module in self.get_frozen_modules():
            module.eval().requires_grad_(False)
        return self

    @disable_weight_cache()
    def forward(
        self,
        audio: Any = None,
        visual: Any = None,
        *,
        batch: Batch | None = None,
        clock: Clock = _FIRST_STEP,
        mode: str = "tensor",
    ) -> Any:
        """Run the model on plain features, as `model(audio, visual)`, or on a `Batch`, as `model(batch)`.

        Args:
            audio: The audio features, as (T, D) for one video or (B, T, D) for several. Give a list of
                tensors if the model reads several kinds.
            visual: The visual features, in the same form. A model of one modality takes only that one, as in
                `model(audio)` or `model(visual=features)`.
            batch: A padded batch, in place of `audio` and `visual`.
            clock: The epoch and batch number, which only the mode `loss` reads.
            mode: `"tensor"`, `"predict"` or `"loss"`.

        Returns:
            A `Prediction` in the mode `tensor`, a list with a `VideoResult` for each video in the mode
                `predict`, and a dict of the loss terms by name in the mode `loss`. A modality that the model
                does not have gets probability 0 and no decisions.
        """
        batch = batch or to_batch(audio, visual, self.spec, self.device)
        if missing := [modality for modality in self.modalities if not batch.inputs.get(modality)]:
            raise AVVPError(
                f"The model reads {missing[0]} features, but the batch has none. Add them to the data, or "
                "train a model on this data."
            )
        if mode == "loss":
            return self.loss(batch, clock)
        return self._predict_videos(batch) if mode == "predict" else self.predict_probabilities(batch)

    @property
    def decodes_padded_batches(self) -> bool:
        """Whether the decoder's own class declares that it ignores padding. A subclass may not."""
        declarations = vars(type(self.decoder))
        return bool(declarations.get("per_segment") or declarations.get("accepts_padding"))

    def _predict_videos(self, batch: Batch) -> list[VideoResult]:
        uses_windows = isinstance(self.decoder, IntervalDecoder) and self.decoder.sliding_window
        if not uses_windows or batch.mask.shape[1] <= self.spec.window:
            return self._predict_whole_videos(batch)
        return [
            self._predict_in_windows(_select_unpadded_videos(batch, [index], length))
            for index, length in enumerate(batch.mask.sum(1).tolist())
        ]

    def _predict_in_windows(self, video: Batch) -> VideoResult:
        """Predict one unpadded video in the windows that `avvp predict` uses."""
        segment_count = video.mask.shape[1]
        length = min(self.spec.window, segment_count)
        windows = list(iter_windows(segment_count, length))
        batch_size = max(1, _MAX_WINDOW_BATCH_SEGMENTS // length)
        results = [
            result
            for starts in batched((start for start, _, _ in windows), batch_size)
            for result in self._predict_whole_videos(_stack_windows(video, starts, length))
        ]
        window_intervals = [result.intervals for result in results if result.intervals is not None]
        intervals = join_window_intervals(window_intervals, windows, self.spec.grid)
        return VideoResult(
            video.names[0],
            np.concatenate([result.segment_prob[output] for result, (_, _, output) in zip(results, windows)]),
            np.stack([result.modality_prob for result in results]).max(axis=0),
            np.stack([result.video_prob for result in results]).max(axis=0),
            self.rasterize_intervals(intervals, segment_count),
            intervals,
        )

    def _predict_whole_videos(self, batch: Batch) -> list[VideoResult]:
        if self.decodes_padded_batches or batch.mask.all():
            return self.decode(self.predict_probabilities(batch), batch)
        # The batch is split, and not the prediction, because an extra's time axis is unknown.
        indices_by_length = defaultdict[int, list[int]](list)
        for index, length in enumerate(batch.mask.sum(1).tolist()):
            indices_by_length[length].append(index)
        results: dict[int, VideoResult] = {}
        for length, video_indices in indices_by_length.items():
            unpadded = _select_unpadded_videos(batch, video_indices, length)
            results.update(zip(video_indices, self.decode(self.predict_probabilities(unpadded), unpadded)))
        return [results[index] for index in range(len(results))]

    def _choose_text(self, batch: Batch) -> TextChoice | None:
        return None if self.text_source is None else self.text_source(batch)

    def predict_full_and_unimodal(
        self, batch: Batch, with_unimodal: bool
    ) -> tuple[Prediction, Prediction | None]:
        """Return the branch's prediction and, if `with_unimodal`, the one without cross-attention."""
        text = self._choose_text(batch)
        prediction, unimodal = self.branch(batch, text and text.active, with_unimodal)
        return (
            expand_prediction(prediction, self.modalities),
            unimodal and expand_prediction(unimodal, self.modalities),
        )

    def predict_probabilities(self, batch: Batch) -> Prediction:
        prediction, unimodal = self.predict_full_and_unimodal(batch, self.unimodal_blend > 0)
        if unimodal is None:
            return prediction
        return replace(
            prediction,
            segment_prob=prediction.segment_prob.lerp(unimodal.segment_prob, self.unimodal_blend),
            modality_prob=prediction.modality_prob.lerp(unimodal.modality_prob, self.unimodal_blend),
        )

    @torch.no_grad()
    def decode(self, prediction: Prediction, batch: Batch) -> list[VideoResult]:
        # `batch` may hold padding only if `decodes_padded_batches`.
        prob = rearrange(prediction.segment_prob, "m b t c -> b t m c").contiguous().numpy(force=True)
        modality_prob = rearrange(prediction.modality_prob, "m b c -> b m c").numpy(force=True)
        video_prob = prediction.video_prob.clamp(max=1).numpy(force=True)
        lengths = batch.mask.sum(1).tolist()
        decoded = zip(batch.names, lengths, self._run_decoder(prediction, lengths))
        return [
            VideoResult(
                name, prob[b, :length], modality_prob[b], video_prob[b], decisions[:length], intervals
            )
            for b, (name, length, (decisions, intervals)) in enumerate(decoded)
        ]

    def _run_decoder(
        self, prediction: Prediction, lengths: list[int]
    ) -> list[tuple[np.ndarray, Events | None]]:
        """Return each video's (T, 2, C) decisions, with its intervals if the decoder returns any."""
        output = self.decoder(prediction)
        if not isinstance(self.decoder, IntervalDecoder):
            batch_decisions = rearrange(output, "m b t c -> b t m c").contiguous().numpy(force=True)
            return [(decisions, None) for decisions in batch_decisions]
        return [
            (self.rasterize_intervals(intervals, length), intervals)
            for intervals, length in zip(_split_intervals(output, self.spec), lengths)
        ]

    def rasterize_intervals(self, intervals: Events, segment_count: int) -> np.ndarray:
        """Return the (T, 2, C) decisions that follow from an `IntervalDecoder`'s intervals for one video."""
        lengths = np.array([segment_count])
        return self.decoder.compute_decisions(intervals, len(self.spec.classes), self.spec.grid, lengths)

    @torch.no_grad()
    def _run_teacher(self, original: Batch, transformed: Batch, clock: Clock) -> Prediction | None:
        """Update the teacher, if any, and return its prediction if one of this epoch's losses reads it."""
        if self.teacher is None:
            return None
        # Updating inside the training step works in any training loop, and is captured in the CUDA graph.
        if self.training:
            self.teacher.follow(self)
        if not any(getattr(self, objective).needs_teacher(clock) for objective in self.loss_groups.values()):
            return None
        teacher_batch = original if self.teacher.before_transforms else transformed
        return select_prediction(self.teacher(replace(teacher_batch, labels=None)), self.modalities)

    @disable_weight_cache()
    def loss(self, batch: Batch, clock: Clock) -> dict[str, Tensor]:
        if len(self.modalities) == 1:
            batch = _select_labels(batch, self.modalities[0])
        original = batch
        if self.training:
            for transform in ensure_list(self.transforms):
                batch = transform(batch)
        assert batch.labels is not None, "A training batch needs labels."
        teacher = self._run_teacher(original, batch, clock)
        text = self._choose_text(batch)
        active = None if text is None else text.active
        prediction, unimodal = self.branch(batch, active, self.targets.needs_unimodal(clock))
        targets = apply_modality_labels(self.targets(batch.labels, unimodal), batch, self.modalities)
        entry_points = self.branch.get_entry_points(batch)
        step = Step(
            batch,
            clock,
            batch.labels,
            targets,
            prediction,
            teacher=teacher,
            choose_text=self._choose_text,
            modalities=self.modalities,
            **entry_points,
        )
        terms = self.compute_loss_terms(step, active)
        if not terms:
            raise AVVPError(f"No loss applies in epoch {clock.epoch}. Add one to model.losses.")
        if text is not None and text.loss is not None:
            terms["loss_text_source"] = text.loss
        return terms

    def compute_loss_terms(self, step: Step, active: Tensor | None) -> dict[str, Tensor]:
        return self.objective(step)

    @cached_property
    def _modules_with_replay_key(self) -> list[Any]:
        return [module for module in self.modules() if module is not self and hasattr(module, "replay_key")]

    def replay_key(self, clock: Clock) -> Hashable:
        """Return what the training step depends on, other than its batch and the weights."""
        return tuple(module.replay_key(clock) for module in self._modules_with_replay_key)
