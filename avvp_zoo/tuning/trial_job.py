"""The job that trains one trial. It never opens the test split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from avvp_zoo.benchmark.jobs import STALE_PLAN_MESSAGE, Job
from avvp_zoo.config import load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.errors import AVVPError
from avvp_zoo.tuning.study import Curve

if TYPE_CHECKING:
    from avvp_zoo.engine.plan_types import Plan


def compute_curve(history: Sequence[Mapping[str, Any]]) -> Curve:
    validated = [entry for entry in history if entry["selection_score"] is not None]
    best_scores = accumulate((entry["selection_score"] for entry in validated), max)
    return [[entry["epoch"], score] for entry, score in zip(validated, best_scores)]


@dataclass(frozen=True)
class PruningRule:
    """Decides from a trial's history alone, so a requeued or resumed trial stops at the same epoch.

    Attributes:
        complete_curves: The curves of the complete trials that it is compared with.
        min_epochs: The first epoch after which it may be pruned, or None for a quarter of its schedule.
    """

    complete_curves: Sequence[Curve] = ()
    min_epochs: int | None = None

    def should_prune(self, history: Sequence[Mapping[str, Any]], max_epochs: int) -> bool:
        from avvp_zoo.tuning.algorithms import (
            should_prune,
        )  # A Slurm job unpickles this class without Optuna.

        min_epochs = self.min_epochs or math.ceil(max_epochs / 4)
        is_unfinished = 0 < len(history) < max_epochs
        return is_unfinished and should_prune(compute_curve(history), self.complete_curves, min_epochs)


@dataclass(frozen=True)
class TrialJob(Job):
    """Plans or trains a point of the space.

    Attributes:
        probe_options: The options whose plan had `fingerprint` when the search started.
    """

    probe_options: Mapping[str, Any] = field(default_factory=dict)
    pruning_rule: PruningRule = PruningRule()

    def build_plan(self, settings: Settings) -> "Plan":
        from avvp_zoo.engine.plan import make_plan
        from avvp_zoo.engine.setup import mock_text_requests
        from avvp_zoo.models.building import build_model

        if self.run_dir:
            probe_plan = make_plan(load_settings(self.config, self.probe_options), with_test=False)
            if probe_plan.fingerprint != self.fingerprint:
                raise AVVPError(STALE_PLAN_MESSAGE)
        plan = make_plan(settings, with_test=False)
        if not self.run_dir:  # A module's keys and values are validated when it is built.
            text = mock_text_requests(plan.text, plan.data["train"])
            build_model(plan.settings.model, replace(plan, text=text).build_data_spec())
        return plan

    def build_hooks(self) -> list[Any]:
        from avvp_zoo.tuning.pruning_hook import PruningHook

        return [PruningHook(self.pruning_rule.should_prune)]
