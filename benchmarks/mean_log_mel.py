"""An audio extractor that needs no download, so that `speed.py` can time `avvp predict`."""

import numpy as np

from avvp_zoo.extraction.extractors.raw import LogMel
from avvp_zoo.registry import EXTRACTORS


@EXTRACTORS.register_module()
class MeanLogMel(LogMel):
    """Averages each second's log-mel spectrogram over time."""

    alias = "mean-log-mel"
    gives_vectors = True

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        return super().prepare(chunk).mean(0)
