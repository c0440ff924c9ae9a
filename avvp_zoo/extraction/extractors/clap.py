"""LAION's CLAP, run through `transformers`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from einops import reduce
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.data.features.resampling import pool_clap_token_map, window_clap_token_map
from avvp_zoo.extraction.chunk_layout import ChunkLayout, SoundWindows, choose_row_rate, divide_segment
from avvp_zoo.extraction.extractors.base import Extractor
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.models.layers import disable_autocast
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.utils import pretrained

_SAMPLE_RATE = 48_000
_CLIP_SECONDS = 10
_QUIET_POWER_RATIO = 0.1  # -10 dB
_WINDOW_ROW_RATES = (1, 2, 4)  # rows per second of `CLAPWindows`, whose tokens are 0.31 s apart
_STFT_BATCH_SIZE = 8  # A clip's spectrum takes 16 MB to compute.


def _preprocess_clap_audio(batch: Tensor) -> Tensor:
    """Quantize the samples to 16 bits and repeat them to fill 10 s, as in CLAP's training."""
    samples = (batch.clamp(-1, 1) * 32767).trunc() / 32767
    clip_size = _SAMPLE_RATE * _CLIP_SECONDS
    return F.pad(samples.tile(clip_size // batch.shape[1]), (0, clip_size % batch.shape[1]))


class _LogMel(nn.Module):
    """The preprocessor's spectrogram in decibels, on the device. (N, samples) → (N, 1, frames, mels)."""

    filters: Tensor

    def __init__(self, preprocessor: Any) -> None:
        super().__init__()
        is_fused = preprocessor.truncation == "fusion"
        filters = preprocessor.mel_filters if is_fused else preprocessor.mel_filters_slaney
        self.hop_length = preprocessor.hop_length
        self.window_size = preprocessor.fft_window_size
        self.register_buffer("filters", torch.tensor(filters, dtype=torch.float32))

    def _compute_power(self, samples: Tensor) -> Tensor:
        # In fp32, rounding errors dominate the weak bands beside a loud tone. MPS has no fp64.
        samples = samples if samples.is_mps else samples.double()
        window = torch.hann_window(self.window_size, dtype=samples.dtype, device=samples.device)
        spectrum = torch.stft(
            samples, self.window_size, self.hop_length, window=window, return_complex=True
        ).to(torch.complex64)
        return spectrum.real.square() + spectrum.imag.square()

    def forward(self, samples: Tensor) -> Tensor:
        with disable_autocast(samples):
            mel = torch.cat(
                [self._compute_power(clips).mT @ self.filters for clips in samples.split(_STFT_BATCH_SIZE)]
            )
            return 10 * mel.clamp(min=1e-10).log10()[:, None]


class _CLAPAudioEncoder(Extractor):
    """Outputs CLAP's unit-length audio embedding of each chunk of `seconds` seconds."""

    modality = "audio"
    seconds = 1

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__()
        self.tower = network.audio_model
        self.projection = network.audio_projection
        self.log_mel = _LogMel(preprocessor)
        self.reads = Sound(_SAMPLE_RATE, self.seconds)

    def _plan_chunks(self, segment_seconds: float) -> ChunkLayout:
        if type(self).forward is not _CLAPAudioEncoder.forward:  # An override may rely on a chunk's length.
            return super()._plan_chunks(segment_seconds)
        hop = divide_segment(segment_seconds, _CLIP_SECONDS)
        return ChunkLayout(SoundWindows(_SAMPLE_RATE, hop, hop), hop=hop)

    def _encode_waveforms(self, batch: Tensor) -> Any:
        # No input exceeds 10 s. CLAP's preprocessor would flag a random one as longer.
        is_longer = batch.new_zeros(len(batch), 1, dtype=torch.bool)
        return self.tower(self.log_mel(_preprocess_clap_audio(batch)), is_longer=is_longer)

    def _resample_token_maps(
        self, batch: Tensor, resample: Callable[[np.ndarray, float], np.ndarray]
    ) -> Tensor:
        """Resample each 10 s chunk's (2 bands × 32 steps, D) token map to seconds, as for VALOR's files."""
        token_maps = self._encode_waveforms(batch).last_hidden_state.flatten(2).mT.float().numpy(force=True)
        features = [resample(token_map, _CLIP_SECONDS) for token_map in token_maps]
        return torch.from_numpy(np.concatenate(features))

    def forward(self, batch: Tensor) -> Tensor:
        return F.normalize(self.projection(self._encode_waveforms(batch).pooler_output).float(), dim=-1)


@EXTRACTORS.register_module()
class CLAP(_CLAPAudioEncoder):
    """Embeds each second of audio with LAION's CLAP, as a unit vector that can be compared with text.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    alias = "clap"
    text_tower = "CLAPText"

    def __init__(self, model: str = "laion/clap-htsat-fused") -> None:
        network, processor = pretrained.load_clap(model)
        super().__init__(network, processor.feature_extractor)


def _group_rows_by_loudness(window: Tensor) -> list[Tensor]:
    """Split the row indices of a (rows, samples) window into loud, quiet and silent groups."""
    # The variance within each 5 ms excludes low-frequency rumble, which has high power but is barely audible.
    power = window.unflatten(1, (-1, _SAMPLE_RATE // 200)).var(2).mean(1)
    levels = (power < _QUIET_POWER_RATIO * power.max()).int() + (power == 0).int()
    return [(levels == level).nonzero()[:, 0] for level in levels.unique()]


@EXTRACTORS.register_module()
class CLAPWindows(CLAP):
    """Embeds each second of audio with CLAP, from windows of 10 s. It is faster than `CLAP`.

    A second's embedding comes from the tokens that cover it, and can be compared with text. Attention spreads
    a loud sound over its whole window, so a window's loud, quiet and silent seconds are embedded separately,
    each group repeated to fill 10 s. Repeating makes one sound seem like many, so the loud seconds are
    averaged with their embeddings from the unchanged window. That takes one to four passes for each window,
    where `CLAP` takes ten.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    alias = "clap-windows"
    text_tower = "CLAPText"
    seconds = _CLIP_SECONDS

    def _plan_chunks(self, segment_seconds: float) -> ChunkLayout:
        if type(self).forward is not CLAPWindows.forward:  # An override outputs one row per second.
            return super()._plan_chunks(segment_seconds)
        rate = choose_row_rate(segment_seconds, _WINDOW_ROW_RATES)
        return ChunkLayout(self.reads, _CLIP_SECONDS * rate, 1 / rate)

    def _pool_tokens_by_row(self, windows: Tensor) -> Tensor:
        """(N, rows, samples) → (N, rows, D)"""
        tokens = self._encode_waveforms(windows.flatten(1)).last_hidden_state.float()
        sixteenths = tokens.repeat_interleave(5, -1)  # Each of the 32 steps lasts 5/16 of a second.
        return reduce(sixteenths, "n d bands (t sixteenths) -> n t d", "mean", t=windows.shape[1])

    def _embed_window(self, window: Tensor) -> Tensor:
        """(rows, samples) → (rows, D)"""
        groups = _group_rows_by_loudness(window)
        if len(groups) == 1:
            return self._pool_tokens_by_row(window[None])[0]
        indices = torch.arange(len(window), device=window.device)
        repeated_groups = [group[indices % len(group)] for group in groups]
        windows = window[torch.stack([indices, *repeated_groups])]
        window_features, *group_features = self._pool_tokens_by_row(windows)
        source_indices = torch.cat(repeated_groups)
        features = torch.zeros_like(window_features).index_add(0, source_indices, torch.cat(group_features))
        features /= source_indices.bincount()[:, None]
        loud_indices = groups[0]
        features[loud_indices] = (features[loud_indices] + window_features[loud_indices]) / 2
        return features

    def forward(self, batch: Tensor) -> Tensor:
        windows = batch.unflatten(1, (self.get_chunk_layout().row_count, -1))
        tokens = torch.cat([self._embed_window(window) for window in windows])
        return F.normalize(self.projection(tokens).float(), dim=-1)


@EXTRACTORS.register_module()
class CLAPTokenMap(CLAP):
    """Extracts VALOR's kind of audio feature, which is CLAP's last-layer tokens pooled to seconds.

    CLAP reads chunks of 10 s. These features cannot be compared with text.

    Args:
        model: A model's name on the Hugging Face Hub, or a local directory.
    """

    alias = "clap-tokens"
    seconds = _CLIP_SECONDS

    def forward(self, batch: Tensor) -> Tensor:
        return self._resample_token_maps(batch, pool_clap_token_map)


@EXTRACTORS.register_module()
class LaionCLAP(_CLAPAudioEncoder):
    """Embeds each second of audio as `CLAP` does, from a checkpoint in the `laion-clap` library's format.

    Args:
        checkpoint: A local file of weights. By default the checkpoint that VALOR used is downloaded.
    """

    alias = "laion-clap"
    text_tower = "LaionCLAPText"

    def __init__(self, checkpoint: str | None = None) -> None:
        super().__init__(*pretrained.load_laion_clap_audio(checkpoint))


@EXTRACTORS.register_module()
class LaionCLAPTokenMap(LaionCLAP):
    """Extracts the features of `CLAPTokenMap` from a checkpoint in the `laion-clap` library's format.

    Args:
        checkpoint: A local file of weights. By default the checkpoint that VALOR used is downloaded.
    """

    alias = "laion-clap-tokens"
    seconds = _CLIP_SECONDS

    def forward(self, batch: Tensor) -> Tensor:
        return self._resample_token_maps(batch, pool_clap_token_map)


@EXTRACTORS.register_module()
class LaionCLAPTokenWindows(LaionCLAP):
    """Extracts the tokens of `LaionCLAPTokenMap` without pooling, as `TokenMapEncoder` reads them.

    A row has the shape (tokens, D), and holds the tokens that cover its second. Their alignment depends on
    the second's index within its 10 s chunk.

    Args:
        checkpoint: A local file of weights. By default the checkpoint that VALOR used is downloaded.
    """

    alias = "laion-clap-token-windows"
    gives_vectors = False
    seconds = _CLIP_SECONDS
    alignment_seconds = _CLIP_SECONDS  # A model's input must start at a multiple of this.

    def forward(self, batch: Tensor) -> Tensor:
        return self._resample_token_maps(batch, window_clap_token_map)
