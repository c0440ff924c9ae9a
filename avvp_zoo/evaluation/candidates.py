"""Separating a detector's decisions from the low-scoring candidates in its event table."""

import math

import numpy as np

from avvp_zoo.data.tables import Table
from avvp_zoo.data.tables.events import has_predict_header
from avvp_zoo.data.tables.unused_columns import LOW_SCORE_FRACTION, get_score_scale
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import Events
from avvp_zoo.utils.console import logger

_CANDIDATE_SCORE_FRACTION = 0.1  # Decision thresholds lie above this.


def _has_overlaps(events: Events) -> bool:
    """Return whether two events of one video, class and modality overlap, which decisions never do."""
    keys = np.column_stack([events.video, events.label, events.modalities])
    order = np.lexsort((events.onset, *keys.T))
    is_same_key = (keys[order[1:]] == keys[order[:-1]]).all(1)
    return bool((is_same_key & (events.onset[order[1:]] < events.offset[order[:-1]])).any())


def _check_low_scores(table: Table, events: Events, scores: np.ndarray, scorer_uses_scores: bool) -> None:
    scale = get_score_scale(scores.tolist())
    # A model of ours may have a low threshold, but `avvp predict` writes only its decisions.
    may_hold_candidates = not has_predict_header(table) or _has_overlaps(events)
    limit = scale * (LOW_SCORE_FRACTION if may_hold_candidates else _CANDIDATE_SCORE_FRACTION)
    if not (low_count := int((scores < limit).sum())):
        return
    message = (
        f"{table.path}: {low_count:,} of the {len(scores):,} events have a {table.headers['score']} below "
        f"{limit:g}, down to {scores.min():g}, and the F-scores count every row as a decision. Give a "
        "threshold with --min-score (min_score in Python), or keep every row with --min-score "
        f"{min(0, math.floor(scores.min()))}."
    )
    if may_hold_candidates and not scorer_uses_scores and scores.min() < scale * _CANDIDATE_SCORE_FRACTION:
        raise AVVPError(message)
    logger.warning(message)


def select_decisions(
    table: Table, events: Events, min_score: float | None, scorer_uses_scores: bool
) -> Events:
    """Return the `events` of `table` whose score is at least `min_score`.

    With no `min_score`, raise if the table seems to hold candidates, unless the scorer ranks them.
    """
    if min_score is None:
        if events.score is not None:
            _check_low_scores(table, events, events.score, scorer_uses_scores)
        return events
    if math.isnan(min_score):
        raise AVVPError("--min-score must be a number, got nan.")
    if not len(events):
        return events
    if events.score is None:
        raise AVVPError(f"--min-score needs a column named score, which {table.path} does not have.")
    if min_score > events.score.max():
        logger.warning(
            f"--min-score {min_score:g} removes every event: the highest score is {events.score.max():g}."
        )
    return events.select(events.score >= min_score)
