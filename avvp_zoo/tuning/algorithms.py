"""Optuna's sampler and pruner, as pure functions of the previous trials.

Each call builds a study in memory. No database is shared between machines, and a resumed search makes the
decisions of an uninterrupted one.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState, create_trial

from avvp_zoo.tuning.space import Params, Space
from avvp_zoo.tuning.study import Curve, Trial

_RANDOM_TRIAL_COUNT = 10
_UNPRUNED_TRIAL_COUNT = 5
_MAX_TPE_ATTEMPTS = 5


def _index_by_epoch(curve: Curve) -> dict[int, float]:
    return {point[0]: point[1] for point in curve}


@contextmanager
def _suppress_optuna_logging() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@_suppress_optuna_logging()
def sample_params(space: Space, trials: Sequence[Trial], history_count: int, seed: int) -> Params:
    """Return a point that is not among `trials`, using the scores of the first `history_count` of them.

    The space must have such a point.
    """
    distributions = {key: dimension.build_distribution() for key, dimension in space.items()}
    trial_seed = int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, seed=trial_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        params = {key: dimension.encode_value(trial.params[key]) for key, dimension in space.items()}
        if trial.number > history_count:
            outcome: dict[str, Any] = {"state": TrialState.RUNNING}
        elif trial.state == "complete":
            outcome = {"value": trial.score}
        else:  # TPE ignores failed trials, but avoids the region of a pruned one that has no score.
            curve = trial.curve if trial.state == "pruned" else []
            outcome = {"state": TrialState.PRUNED, "intermediate_values": _index_by_epoch(curve)}
        study.add_trial(create_trial(params=params, distributions=distributions, **outcome))
    used_points = {json.dumps(trial.params) for trial in trials}
    attempts = count(1)
    while True:
        encoded = study.ask(distributions).params
        params = {key: dimension.decode_value(encoded[key]) for key, dimension in space.items()}
        if json.dumps(params) not in used_points:  # All trials share a seed, so a repeat adds nothing.
            return params
        if next(attempts) == _MAX_TPE_ATTEMPTS:
            study.sampler = optuna.samplers.RandomSampler(trial_seed)


@_suppress_optuna_logging()
def should_prune(curve: Curve, complete_curves: Sequence[Curve], min_epochs: int) -> bool:
    """Return whether the last score of `curve` is below the median of `complete_curves` at that epoch."""
    pruner = optuna.pruners.MedianPruner(_UNPRUNED_TRIAL_COUNT, n_warmup_steps=min_epochs)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for complete_curve in filter(None, complete_curves):
        scores = _index_by_epoch(complete_curve)
        study.add_trial(create_trial(value=complete_curve[-1][1], intermediate_values=scores))
    trial = create_trial(state=TrialState.RUNNING, intermediate_values=_index_by_epoch(curve))
    return pruner.prune(study, trial)
