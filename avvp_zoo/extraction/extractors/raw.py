"""Inputs that need no weights, for models that learn from the signal itself."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from avvp_zoo.extraction.chunk_layout import ChunkLayout, SoundWindows
from avvp_zoo.extraction.extractors.base import Extractor, validate_count
from avvp_zoo.extraction.sampling import Picture, Sound, compute_frame_offsets
from avvp_zoo.registry import EXTRACTORS

VGGISH_SAMPLE_RATE = 16_000
_HANN_WINDOW = np.hanning(401)[:-1].astype(np.float32)
_HOP_LENGTH = 160
_FFT_SIZE = 512
_MIN_WINDOW_SECONDS = 0.05  # three frames, of which `LogMel` keeps the middle one


@cache
def _build_mel_filters() -> np.ndarray:
    """Return the (FFT bins, 64) triangular filters from 125 to 7,500 Hz, on the HTK mel scale."""
    bin_mels = np.log1p(np.fft.rfftfreq(_FFT_SIZE, 1 / VGGISH_SAMPLE_RATE) / 700)
    edges = np.linspace(np.log1p(125 / 700), np.log1p(7500 / 700), 66)
    triangles = 1 - np.abs(bin_mels[:, None] - edges[1:-1]) / (edges[1] - edges[0])
    return triangles.clip(0).astype(np.float32)


def compute_vggish_log_mel(waveform: np.ndarray, frame_slice: slice) -> np.ndarray:
    """Return VGGish's (frames, 64) log-mel patch of a 16 kHz waveform, for a slice of its STFT frames."""
    frames = sliding_window_view(waveform, len(_HANN_WINDOW))[::_HOP_LENGTH][frame_slice]
    magnitude = np.abs(np.fft.rfft(frames * _HANN_WINDOW, _FFT_SIZE)).astype(np.float32)
    # A matrix product would start BLAS's thread pool, which then competes with torch's.
    return np.log(np.einsum("tf,fm->tm", magnitude, _build_mel_filters()) + np.float32(0.01))


@EXTRACTORS.register_module()
class LogMel(Extractor):
    """Computes a log-mel spectrogram of each second, for models that learn from the signal itself.

    A row has the shape (96 frames, 64 bands) and holds log(mel magnitude + 0.01). As in VGGish, frames are 25
    ms long and 10 ms apart, and the bands cover 125 to 7,500 Hz. A segment of S seconds has 100 S − 4 frames.
    """

    modality = "audio"
    alias = "log-mel"
    gives_vectors = False

    def __init__(self) -> None:
        super().__init__()
        self.reads = Sound(VGGISH_SAMPLE_RATE)

    def _plan_chunks(self, segment_seconds: float) -> ChunkLayout:
        spec = SoundWindows(VGGISH_SAMPLE_RATE, max(segment_seconds, _MIN_WINDOW_SECONDS), segment_seconds)
        return ChunkLayout(spec, hop=segment_seconds)

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        return compute_vggish_log_mel(chunk, slice(1, -1))  # The middle 96 of a second's 98 frames.


@EXTRACTORS.register_module()
class Frames(Extractor):
    """Takes raw frames from each second, for models that learn from the pixels themselves.

    A row holds RGB bytes with the shape (frames, size, size, 3).

    Args:
        size: The side in pixels of the square to which each frame is resized, without cropping.
        frames: How many evenly spaced frames to take from each second.
    """

    modality = "visual"
    alias = "frames"
    gives_vectors = False

    def __init__(self, size: int = 224, frames: int = 16) -> None:
        super().__init__()
        validate_count("size", size, 1024)
        validate_count("frames", frames, 64)
        self.reads = Picture((size, size), compute_frame_offsets(frames))
