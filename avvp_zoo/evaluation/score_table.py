"""Formatting scores as tables for a terminal."""

from collections.abc import Mapping
from typing import Any

from avvp_zoo.evaluation.protocols import Evaluation
from avvp_zoo.metrics.accuracy import ACCURACY
from avvp_zoo.metrics.fscore import LEVELS, SCORE_TYPES, VIDEO_SCORE
from avvp_zoo.metrics.segment_map import SEGMENT_MAP_SCORES
from avvp_zoo.utils.console import format_columns

Scores = Mapping[str, float]

MODALITY_LABELS_NOTE = "learned from video-level labels by modality, which say more than their union"


def format_scores(splits: Mapping[str, Scores]) -> str:
    keys = {key for scores in splits.values() for key in scores}
    score_types = [score_type for score_type in (*SCORE_TYPES, "Ao", "Vo") if f"segment/{score_type}" in keys]
    if not score_types:
        return format_columns(
            [["", VIDEO_SCORE], *([split, f"{scores[VIDEO_SCORE]:.1f}"] for split, scores in splits.items())]
        )
    headline = ACCURACY if ACCURACY in keys else "mean"
    overall = [key for key in (VIDEO_SCORE, headline, "mAP@0.5", *SEGMENT_MAP_SCORES) if key in keys]
    rows = [["", "", *score_types, *overall]]
    for split, scores in splits.items():
        cells = {key: f"{scores[key]:5.1f}" if key in scores else "" for key in keys}
        segment, event = ([cells[f"{level}/{score_type}"] for score_type in score_types] for level in LEVELS)
        rows.append([split, "segment", *segment, *(cells[key] for key in overall)])
        rows.append(["", "event", *event, *("" for _ in overall)])
    return format_columns(rows, text_columns=2)


def format_per_class(per_class: Mapping[str, Mapping[str, float | None]]) -> str:
    rows = [
        [name, *("-" if value is None else f"{value:.1f}" for value in scores.values())]
        for name, scores in per_class.items()
    ]
    return format_columns([["class", *next(iter(per_class.values()))], *rows])


def describe_scope(evaluation: Evaluation) -> str:
    """Return the segment length and the modality of the scores, or "" for both modalities at 1 s."""
    notes = []
    if evaluation.grid.seconds != 1 and "segment" in {key.partition("/")[0] for key in evaluation.scores}:
        notes.append(f"The scores count segments of {evaluation.grid.seconds:g} s.")
    if evaluation.modality:
        notes.append(f"Only {evaluation.modality} events are scored.")
    return " ".join(notes)


def list_caveats(protocol: Mapping[str, Any]) -> list[str]:
    """Return the caveats that apply to a run's scores, given its `protocol`."""
    notes = [
        f"{split}: {scored_count:,} of {protocol['listed_videos'][split]:,} videos"
        for split, scored_count in protocol["videos"].items()
        if scored_count != protocol["listed_videos"][split]
    ]
    if protocol["classes"] != protocol["listed_classes"]:
        notes.append(
            f"over the {protocol['classes']:,} of {protocol['listed_classes']:,} classes that the model has"
        )
    if protocol.get("modality_labels"):
        notes.append(MODALITY_LABELS_NOTE)
    if timed_count := protocol["timed_videos"]:
        notes.append(f"learned from the event times of {timed_count:,} videos, so not weakly supervised")
    if protocol["labels_tuned_on_validation"]:
        notes.append("its pseudo labels' thresholds were tuned on validation")
    if protocol["teacher_chosen_on_validation"]:
        notes.append("a model that it learned from had its epoch chosen on validation")
    for split, timed_count in protocol.get("videos_with_times", {}).items():
        notes.append(
            f"{split}: video/F covers {protocol['videos'][split]:,} videos, and the scores on times "
            f"{timed_count:,}"
        )
    if protocol["labels_only"]:
        notes.append("the mean is scored on video labels alone, which says nothing of the events' times")
    if code_changes := protocol.get("code_changes"):
        notes.append(f"the code of {', '.join(code_changes)} was changed after training")
    if protocol.get("teacher_code_changed"):
        notes.append("a teacher's code was changed after its training")
    if replaced_features := protocol.get("replaced_features"):
        notes.append(f"not the published features: {replaced_features}")
    if len(protocol.get("modalities", ())) == 1:
        notes.append(f"{protocol['modalities'][0]} features only")
    if "grid" in protocol and protocol["grid"]["seconds"] != 1:
        notes.append(f"scored on segments of {protocol['grid']['seconds']:g} s")
    if protocol["synthetic_data"]:
        notes.append("synthetic demo data: not a benchmark result")
    if protocol["uses_test_labels"]:
        notes.append("oracle text: test labels reach the predictions")
    return notes


def format_results(results: Mapping[str, Any]) -> str:
    splits = {split: results[split] for split in ("val", "test") if results.get(split)}
    notes = [f"Note: {note}." for note in list_caveats(results["protocol"])]
    return "\n".join([format_scores(splits), *notes] if splits else ["There is no split to score."])
