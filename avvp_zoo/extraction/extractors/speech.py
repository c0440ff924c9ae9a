"""Hugging Face audio encoders that output one vector per time frame."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from avvp_zoo.extraction.chunk_layout import ChunkLayout, choose_row_rate
from avvp_zoo.extraction.extractors.base import Extractor, validate_count
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.utils import pretrained

_ROW_RATES = (1, 2, 5, 10, 25, 50)  # rows per second that divide these encoders' 50 frames per second


@EXTRACTORS.register_module()
class HFAudio(Extractor):
    """Averages the last hidden states of Whisper, wav2vec 2.0, HuBERT or a similar encoder over each second.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
        window: The length of the encoder's input, in seconds.
    """

    modality = "audio"
    alias = "hf"

    def __init__(self, model: str = "openai/whisper-tiny", window: int = 10) -> None:
        super().__init__()
        self.encoder, self.preprocessor = pretrained.load_audio_encoder(model)
        # Whisper pads every input to one length.
        padded_seconds = getattr(self.preprocessor, "chunk_length", None)
        validate_count("window", window, padded_seconds or 60)
        self.reads = Sound(self.preprocessor.sampling_rate, window)
        self.input_seconds = padded_seconds or window
        if not padded_seconds and self._count_frames(2) <= self._count_frames(1):
            raise ValueError(f"{model} does not output one vector per time frame, as Whisper and HuBERT do")

    @torch.no_grad()
    def _count_frames(self, seconds: int) -> int:
        silence = self.prepare(np.zeros(seconds * self.preprocessor.sampling_rate, np.float32))
        return self.encoder(torch.from_numpy(silence)[None]).last_hidden_state.shape[1]

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        inputs = self.preprocessor(chunk, sampling_rate=self.preprocessor.sampling_rate, return_tensors="np")
        return inputs[self.preprocessor.model_input_names[0]][0].astype(np.float32)

    def _plan_chunks(self, segment_seconds: float) -> ChunkLayout:
        if type(self).forward is not HFAudio.forward:  # An override outputs one row per second.
            return super()._plan_chunks(segment_seconds)
        rate = choose_row_rate(segment_seconds, _ROW_RATES)
        return ChunkLayout(self.reads, self.reads.seconds * rate, 1 / rate)

    def forward(self, batch: Tensor) -> Tensor:
        layout = self.get_chunk_layout()
        hidden_states = self.encoder(batch).last_hidden_state.float()
        features = F.adaptive_avg_pool1d(hidden_states.mT, round(self.input_seconds / layout.hop)).mT
        return features[:, : layout.row_count].flatten(0, 1)
