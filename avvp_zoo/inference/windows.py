"""Running a model on a video of any length, in overlapping windows of the length that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.feature_buffer import FeatureBuffer
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.parsers.sliding_windows import iter_windows, join_window_intervals
from avvp_zoo.registry import MODELS, fill_constructor_defaults, get_registered_class
from avvp_zoo.structures import MODALITIES, Batch, Events, Grid

FeaturesByModality = Mapping[
    str, Sequence[FeatureBuffer | np.ndarray]
]  # one feature stream for each extractor


class ParsedSegments(NamedTuple):
    """A model's output for the T segments of one video."""

    prob: np.ndarray  # (T, 2, C)
    decisions: np.ndarray  # (T, 2, C)
    max_prob: np.ndarray  # (2, C) each class's highest probability
    events: Events | None = None  # those that an interval decoder reports, which may overlap


def concatenate_parsed(parts: Sequence[ParsedSegments], grid: Grid) -> ParsedSegments:
    """Join the outputs for consecutive parts of a video, each of whose times start from its first segment."""
    prob, decisions, max_prob, part_events = zip(*parts)
    shifts = grid.seconds * np.cumsum([0, *map(len, prob)])
    tables = [
        replace(events, onset=events.onset + shift, offset=events.offset + shift)
        for events, shift in zip(part_events, shifts)
        if events is not None
    ]
    return ParsedSegments(
        np.concatenate(prob),
        np.concatenate(decisions),
        np.stack(max_prob).max(axis=0),
        Events.join(tables) if tables else None,
    )


def _clip_events(events: Events, end_seconds: float) -> Events:
    onset, offset = events.onset.clip(min=0), events.offset.clip(max=end_seconds)
    return replace(events, onset=onset, offset=offset).select(offset > onset)


def override_thresholds(model_config: Mapping[str, Any], threshold: float | None) -> dict[str, Any]:
    """Return `model_config` with every decoder threshold set to `threshold`, unless that is None."""
    if threshold is None:
        return dict(model_config)
    if not 0 < threshold <= 1:
        raise AVVPError(f"--threshold must be a probability above 0 and at most 1, got {threshold}.")
    decoder = fill_constructor_defaults(MODELS, model_config["decoder"])
    other_keys = get_registered_class(MODELS, decoder).other_thresholds
    if not (keys := [key for key in decoder if key.endswith("threshold") or key in other_keys]):
        raise AVVPError(f"The decoder {decoder['type']} has no threshold. Leave out --threshold.")
    return {**model_config, "decoder": decoder | dict.fromkeys(keys, threshold)}


def _build_batch(model: SingleBranchParser, features: FeaturesByModality, start: int, stop: int) -> Batch:
    inputs = {}
    average_frames = model.data_needs.average_frames
    for modality, streams in features.items():
        arrays = [stream[start:stop] for stream in streams]
        arrays = [array.mean(1) if average_frames and array.ndim == 3 else array for array in arrays]
        inputs[modality] = [torch.tensor(array, device=model.device)[None] for array in arrays]
    return Batch(["window"], inputs, torch.ones(1, stop - start, dtype=torch.bool, device=model.device))


@torch.no_grad()
def parse_in_windows(
    model: SingleBranchParser,
    features: FeaturesByModality,
    segment_count: int,
    present_modalities: Sequence[str],
) -> ParsedSegments:
    """Run `model` on each window, and join the outputs.

    Args:
        present_modalities: The modalities that the file has.
    """
    grid = model.spec.grid
    windows = list(iter_windows(segment_count, model.spec.window))
    parts, window_intervals = [], []
    for start, stop, output_slice in windows:
        batch = _build_batch(model, features, start, stop)
        prediction = model(batch)
        if len(present_modalities) == 1:
            # A missing stream must not suppress the other, through a joint gate or a relative threshold.
            index = MODALITIES.index(present_modalities[0])
            segment_prob = prediction.segment_prob.clone()
            if model.decoder.supports_one_modality:
                segment_prob[1 - index] = 0
            prediction = replace(
                prediction, segment_prob=segment_prob, video_prob=prediction.modality_prob[index]
            )
        if segment_count > model.spec.window:
            prediction = model.decoder.adjust_window(prediction)
        (result,) = model.decode(prediction, batch)
        max_prob = np.minimum(result.modality_prob, result.segment_prob.max(0))
        if result.intervals is not None:
            window_intervals.append(result.intervals)
        parts.append(
            ParsedSegments(result.segment_prob[output_slice], result.decisions[output_slice], max_prob)
        )
    parsed = concatenate_parsed(parts, grid)
    if not window_intervals:
        return parsed
    intervals = join_window_intervals(window_intervals, windows, grid)
    return parsed._replace(
        decisions=model.rasterize_intervals(intervals, segment_count),
        events=_clip_events(
            model.decoder.select_events(intervals), grid.start + segment_count * grid.seconds
        ),
    )
