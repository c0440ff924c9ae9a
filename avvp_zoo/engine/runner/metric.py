"""The scorer as an MMEngine metric."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine import dist
from mmengine.evaluator import BaseMetric

from avvp_zoo.data.splits import SplitData
from avvp_zoo.evaluation.predictions import Predictions
from avvp_zoo.evaluation.scoring import Evaluation, evaluate_predictions
from avvp_zoo.inference.splits import collect_predictions
from avvp_zoo.structures import Events, VideoResult


class AVVPMetric(BaseMetric):
    """Scores one split. Afterwards `predictions` and `evaluation` hold the details, in every process."""

    default_prefix = ""
    predictions: Predictions
    evaluation: Evaluation

    def __init__(self, data: SplitData, classes: list[str]) -> None:
        super().__init__()
        self.data = data
        self.classes = classes

    def process(self, data_batch: Any, data_samples: Sequence[VideoResult]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[VideoResult]) -> dict[str, float]:
        self.predictions = collect_predictions(results, self.data, self.classes)
        self.evaluation = evaluate_predictions(
            self.predictions, self.data.dataset, self.data.split, skip_missing=True, shared_classes=True
        )
        return dict(self.evaluation.scores)

    def evaluate(self, size: int) -> dict[str, float]:
        # The base method assumes that all ranks hold shards of equal size, padded with duplicates.
        shards = dist.all_gather_object(self.results)
        self.results: list[VideoResult] = []
        return self.compute_metrics([result for shard in shards for result in shard])


def list_score_names(data: SplitData, has_intervals: bool = False) -> list[str]:
    """Return a split's score keys. They depend on its annotations, so this scores empty predictions."""
    classes = data.dataset.classes
    prob = np.zeros((data.lengths.max(), 2, len(classes)), np.float32)
    intervals = replace(Events.create_empty(), score=np.zeros(0)) if has_intervals else None
    results = [
        VideoResult(name, prob[:length], prob[0], prob[0, 0], prob[:length] > 0, intervals)
        for name, length in zip(data.names, data.lengths)
    ]
    return list(AVVPMetric(data, classes).compute_metrics(results))
