"""Combining the evidence on each stream's layout into the `avvp import-features` command that fixes it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from avvp_zoo.data.datasets.base import Dataset
from avvp_zoo.data.features.array_file import map_array
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.time_grid import StreamGrid
from avvp_zoo.data.layout.axes import describe_transposition
from avvp_zoo.data.layout.hops import (
    HopEstimate,
    estimate_hop_from_durations,
    estimate_hop_from_event_range,
    estimate_hop_from_events,
)
from avvp_zoo.data.layout.names import find_name_patterns
from avvp_zoo.data.layout.sample import MIN_VIDEOS, Span, StreamSample, select_evenly
from avvp_zoo.data.tables.names import MEDIA_SUFFIXES
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import MODALITIES

_MAX_PROBED_MEDIA = 12
_MAX_SPANS_PER_VIDEO = 4


@dataclass(frozen=True)
class _Fix:
    sample: StreamSample
    problem: str  # a clause that follows the stream's directory
    arguments: tuple[str, ...]

    def format(self, root: Path) -> str:
        # A relative path that starts with a hyphen would be parsed as a flag.
        source, out = (
            f"./{path}" if str(path).startswith("-") else str(path) for path in (self.sample.directory, root)
        )
        flags = ["--out", out, "--modality", self.sample.files.modality, *self.arguments]
        command = shlex.join(["avvp", "import-features", source, *flags])
        return f"{self.sample.directory}/ {self.problem}. To correct it, run:\n    {command}"


def _collect_spans(dataset: Dataset, splits: Sequence[str]) -> dict[str, dict[str, list[Span]]]:
    """Return the events by modality and stem."""
    spans = {modality: defaultdict[str, list[Span]](list) for modality in MODALITIES}
    for split in splits:
        with suppress(AVVPError):  # The annotation checks report it.
            names = dataset.videos(split).names
            events = dataset.training_events() if split == "train" else dataset.events(split)
            for modality, is_present in zip(MODALITIES, events.modalities.T):
                rows = events.select(is_present & (events.onset < events.offset))
                columns = (rows.video, rows.label, rows.onset, rows.offset)
                for video, *span in zip(*(column.tolist() for column in columns)):
                    spans[modality][dataset.stem(names[video])].append(Span(*span))
    return {
        modality: {
            stem: sorted(video_spans, key=lambda span: span.offset)[-_MAX_SPANS_PER_VIDEO:]
            for stem, video_spans in spans_by_stem.items()
        }
        for modality, spans_by_stem in spans.items()
    }


def _read_media_durations(media_dir: Path, stems: list[str]) -> dict[str, float]:
    """Return the durations in the headers of a few of the videos' files."""
    paths = {path.stem: path for path in media_dir.glob("*") if path.suffix.lower() in MEDIA_SUFFIXES}
    durations = {}
    for stem in select_evenly([stem for stem in stems if stem in paths], _MAX_PROBED_MEDIA):
        from avvp_zoo.utils.media_container import open_container

        with suppress(AVVPError), open_container(paths[stem]) as container:
            if container.duration:
                durations[stem] = container.duration / 1e6
    return durations


def _find_name_fix(sample: StreamSample, stems: list[str]) -> _Fix | None:
    if not (patterns := find_name_patterns(sample, stems)):
        return None
    problem = f"has files named {' and '.join(patterns)}, not {{name}}.npy"
    flags = (f"--pattern={patterns[0]}",) if patterns[0].startswith("-") else ("--pattern", patterns[0])
    return _Fix(sample, problem, flags)


def _find_axis_fix(
    sample: StreamSample, other: StreamSample | None, durations: dict[str, float]
) -> _Fix | None:
    if not (evidence := describe_transposition(sample, other, durations)):
        return None
    stem = max(sample.shapes, key=lambda stem: sample.shapes[stem][1])
    stored_shape = map_array(sample.files.get_source(stem)).shape
    time_axis = max((axis for axis, size in enumerate(stored_shape) if size > 1), default=1)
    problem = f"seems to hold transposed arrays, (width, time): {evidence}"
    return _Fix(sample, problem, ("--time-axis", str(time_axis)))


def _estimate_hops_from_ratio(
    samples: list[StreamSample], estimates: dict[str, HopEstimate]
) -> dict[str, HopEstimate]:
    """Return the hop of the one stream that best explains a constant ratio between the streams' lengths."""
    candidates = []
    for sample, other in zip(samples, reversed(samples)):
        modality, other_modality = sample.files.modality, other.files.modality
        other_hop = estimates[other_modality].hop if other_modality in estimates else other.grid.hop
        durations = {stem: other.get_duration(stem) * other_hop / other.grid.hop for stem in other.shapes}
        source = f"if the {other_modality} hop is {other_hop:g} s"
        if estimate := estimate_hop_from_durations(sample, durations, source):
            offsets = sample.get_last_offsets().items()
            rank = (
                modality in estimates,
                any(offset > durations.get(stem, np.inf) + 1 for stem, offset in offsets),
                sample.grid != StreamGrid(),
                not estimate.is_common,
                estimate.hop,
            )
            candidates.append((rank, modality, estimate))
    if not candidates:
        return {}
    _, modality, estimate = min(candidates)
    # Events that confirm the expected hop cannot resolve a small drift, so only a corrected hop is final.
    (sample,) = (sample for sample in samples if sample.files.modality == modality)
    is_corrected = modality in estimates and estimates[modality].hop != sample.grid.hop
    return {} if is_corrected else {modality: estimate}


def _find_hop_fixes(samples: list[StreamSample], durations: dict[str, float]) -> list[_Fix]:
    estimates: dict[str, HopEstimate] = {}
    has_durations = len(durations) >= MIN_VIDEOS
    for sample in samples:
        if has_durations:
            estimate = estimate_hop_from_durations(sample, durations, "the video's duration")
        else:
            estimate = estimate_hop_from_events(sample)
        if estimate:
            estimates[sample.files.modality] = estimate
    if len(samples) == 2 and not has_durations:
        estimates |= _estimate_hops_from_ratio(samples, estimates)
        # Streams of the same length have the same hop, even if only one has annotated events.
        for sample, other in zip(samples, reversed(samples)):
            estimate = estimates.get(other.files.modality)
            common_stems = sample.shapes.keys() & other.shapes.keys()
            if (
                estimate
                and sample.grid == other.grid
                and all(abs(sample.shapes[stem][0] - other.shapes[stem][0]) <= 1 for stem in common_stems)
            ):
                estimates.setdefault(sample.files.modality, estimate)
    if not estimates and not has_durations:
        range_estimates = [estimate_hop_from_event_range(sample) for sample in samples]
        if all(estimate or not sample.spans for sample, estimate in zip(samples, range_estimates)):
            estimate = next(filter(None, range_estimates), None)
            estimates = {sample.files.modality: estimate for sample in samples if estimate}
    fixes = []
    for sample in samples:
        estimate = estimates.get(sample.files.modality)
        if estimate and estimate.hop != sample.grid.hop:
            problem = (
                f"seems to have a hop (the time between rows) of {estimate.hop:.4g} s, not "
                f"{sample.grid.hop:.4g} s: {estimate.evidence}"
            )
            fixes.append(_Fix(sample, problem, ("--hop", f"{estimate.hop:.9g}")))
    return fixes


def _find_fixes(dataset: Dataset, feature_root: FeatureRoot, splits: Sequence[str]) -> list[_Fix]:
    """Return the fixes of the first kind that applies, because each check relies on the previous ones."""
    spans = _collect_spans(dataset, splits)
    names = {dataset.stem(name): name for split in splits for name in dataset.videos(split).names}
    timed_stems = list(dict.fromkeys(stem for modality in MODALITIES for stem in spans[modality]))
    stems = list(dict.fromkeys([*select_evenly(timed_stems), *select_evenly(list(names))]))
    samples = [
        StreamSample.read(
            files, feature_root.recorded_grids.get(files.modality), stems, spans[files.modality]
        )
        for files in dataset.features().values()
        if files.folder.is_dir()
    ]
    if fixes := [fix for sample in samples if (fix := _find_name_fix(sample, stems))]:
        return fixes
    samples = [sample for sample in samples if len(sample.shapes) >= MIN_VIDEOS]
    annotated = dataset.durations([names[stem] for stem in stems]).tolist()
    durations = {stem: seconds for stem, seconds in zip(stems, annotated) if seconds < np.inf}
    durations = durations or _read_media_durations(dataset.root / "videos", stems)
    others = samples[::-1] if len(samples) == 2 else [None]
    fixes = [fix for pair in zip(samples, others) if (fix := _find_axis_fix(*pair, durations))]
    return fixes or _find_hop_fixes(samples, durations)


def check_feature_layout(dataset: Dataset, splits: Sequence[str]) -> None:
    """Raise if features from another tool have other file names, another axis order or another hop."""
    feature_root = dataset.feature_root
    if feature_root is None or feature_root.get_extractor_config():
        return
    if not (fixes := _find_fixes(dataset, feature_root, splits)):
        return
    lines = [f"  {fix.format(feature_root.path)}" for fix in fixes]
    if any(
        fix.sample.recorded_grid is None and fix.arguments[0] in ("--hop", "--time-axis") for fix in fixes
    ):
        lines.append("If the arrays are (time, width) and you know their hop, pass only that as --hop.")
    raise AVVPError("\n".join([f"{len(fixes)} problem(s) in {feature_root.path}:", *lines]))
