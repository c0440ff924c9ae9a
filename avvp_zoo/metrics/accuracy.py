"""AVE's accuracy: the fraction of segments that are assigned their true class, or correctly no class."""

import numpy as np

from avvp_zoo.metrics import spans
from avvp_zoo.metrics.fscore import FScores

ACCURACY = "accuracy"


def select_top_class(decisions: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Keep only the most confident audio-visual class in each segment of (S, 2, C) `decisions`.

    A class's confidence is the minimum over its two modalities.
    """
    audio_visual = decisions.all(1)
    top_index = np.where(audio_visual, confidence.min(1), -np.inf).argmax(1)
    top_class = audio_visual & (np.arange(audio_visual.shape[1]) == top_index[:, None])
    return np.stack([top_class, top_class], 1)


class Accuracy(FScores):
    """The audio-visual F-scores, and the accuracy as `mean`. A segment with several classes is incorrect.

    Args:
        lengths: (N,) Each video's segment count.
    """

    def __init__(
        self, predicted: list[np.ndarray], true: list[np.ndarray], shape: tuple[int, int], lengths: np.ndarray
    ) -> None:
        super().__init__(predicted, true, shape, "AV")
        self.lengths = lengths

    def replace_predictions(self, predicted: list[np.ndarray]) -> FScores:
        return Accuracy(predicted, self.true, self.shape, self.lengths)

    def compute_per_video(self) -> dict[str, np.ndarray]:
        _, false_positives, false_negatives = spans.partition(
            spans.intersect(*self.predicted), spans.intersect(*self.true)
        )
        is_wrong = np.zeros((len(self.lengths), self.lengths.max()), bool)
        for timeline in (false_positives, false_negatives):
            runs = spans.to_events(timeline, self.shape[1], (True, True))
            for video, start, stop in zip(runs.video, runs.onset, runs.offset):
                is_wrong[video, start:stop] = True
        accuracy = 100 * (1 - is_wrong.sum(1) / self.lengths)
        scores = {key: counts.compute_per_video() for key, counts in self.counts.items()}
        return scores | {ACCURACY: accuracy, "mean": accuracy}
