"""Classifiers that were trained on AudioSet."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from avvp_zoo.errors import format_truncated_list
from avvp_zoo.extraction.extractors.base import Extractor, validate_count
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.text.vocabulary import load_audioset_counts
from avvp_zoo.utils import pretrained

_YAMNET_SAMPLES = 15_600


class _Tagger(Extractor):
    """A row holds the probabilities of AudioSet's 527 classes, in their official order.

    A class that the network lacks has −1.
    """

    modality = "audio"
    tags_audioset = True

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__()
        audioset_index = {name: index for index, name in enumerate(load_audioset_counts())}
        self.label_indices = [index for index, label in enumerate(labels) if label in audioset_index]
        self.audioset_indices = [audioset_index[labels[index]] for index in self.label_indices]
        if len(self.label_indices) < len(labels) / 2:
            unknown_labels = [label for label in labels if label not in audioset_index]
            raise ValueError(
                "the model must predict AudioSet's classes, but its labels include "
                f"{format_truncated_list(unknown_labels)}"
            )

    def _to_audioset_order(self, probabilities: Tensor) -> Tensor:
        features = probabilities.new_full((len(probabilities), len(load_audioset_counts())), -1)
        features[:, self.audioset_indices] = probabilities[:, self.label_indices]
        return features.repeat_interleave(self.reads.seconds, 0)


@EXTRACTORS.register_module()
class HFTagger(_Tagger):
    """Outputs the probabilities of AudioSet's 527 classes, from a `transformers` classifier such as AST.

    The columns are in AudioSet's official order. A class that the model lacks gets −1.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory. Its labels must be AudioSet's.
        window: The length of its input, in seconds. All seconds of a window get the same row.
    """

    alias = "tagger"

    def __init__(self, model: str = "MIT/ast-finetuned-audioset-10-10-0.4593", window: int = 1) -> None:
        validate_count("window", window, 10)
        network, preprocessor = pretrained.load_audio_classifier(model)
        super().__init__([label for _, label in sorted(network.config.id2label.items())])
        self.network = network
        self.preprocessor = preprocessor
        self.reads = Sound(preprocessor.sampling_rate, window)

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        inputs = self.preprocessor(chunk, sampling_rate=self.preprocessor.sampling_rate, return_tensors="np")
        return inputs[self.preprocessor.model_input_names[0]][0].astype(np.float32)

    def forward(self, batch: Tensor) -> Tensor:
        return self._to_audioset_order(self.network(batch).logits.float().sigmoid())


@EXTRACTORS.register_module()
class YAMNet(_Tagger):
    """Outputs the probabilities of AudioSet's classes, from Google's 4 MB YAMNet (the `[yamnet]` extra).

    It reads the middle 0.975 s of each second, and runs on the CPU. The columns are those of `HFTagger`.

    Args:
        weights: A local copy of the model's file. By default it is downloaded.
    """

    alias = "yamnet"

    def __init__(self, weights: str | None = None) -> None:
        interpreter, labels = pretrained.load_yamnet(weights)
        super().__init__(labels)
        self.interpreter = interpreter
        self.input_index = interpreter.get_input_details()[0]["index"]
        self.output_index = interpreter.get_output_details()[0]["index"]
        self.reads = Sound(16_000)

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        start = (len(chunk) - _YAMNET_SAMPLES) // 2
        self.interpreter.set_tensor(self.input_index, chunk[start : start + _YAMNET_SAMPLES])
        self.interpreter.invoke()
        return self.interpreter.get_tensor(self.output_index)[0]

    def forward(self, batch: Tensor) -> Tensor:
        return self._to_audioset_order(batch)
