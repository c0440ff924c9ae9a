"""Google's VGGish, the audio network of LLP's standard features."""

from collections.abc import Mapping

import numpy as np
from einops import rearrange
from torch import Tensor, nn

from avvp_zoo.extraction.extractors.base import Extractor
from avvp_zoo.extraction.extractors.raw import VGGISH_SAMPLE_RATE, compute_vggish_log_mel
from avvp_zoo.extraction.sampling import Sound
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.utils import pretrained

_CONVOLUTIONS_BY_STAGE = (1, 1, 2, 2)
_DECODING_RATES = {"lowpass": VGGISH_SAMPLE_RATE, "nearest": 44_100}
_PATCH_FRAMES = 96


class VGGishNetwork(nn.Module):
    """Maps (N, 96 frames, 64 bands) log-mel patches to (N, 128), with the parameter names of torchvggish.

    Args:
        stem_channels: The channels of the first stage. Each later stage doubles them.
        hidden_width: The width of the two hidden fully connected layers.
    """

    def __init__(self, stem_channels: int = 64, hidden_width: int = 4096) -> None:
        super().__init__()
        self.features = nn.Sequential()
        in_channels = 1
        for stage, convolution_count in enumerate(_CONVOLUTIONS_BY_STAGE):
            out_channels = stem_channels * 2**stage
            for _ in range(convolution_count):
                self.features.extend([nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()])
                in_channels = out_channels
            self.features.append(nn.MaxPool2d(2))
        self.embeddings = nn.Sequential()
        for widths in ((6 * 4 * in_channels, hidden_width), (hidden_width,) * 2, (hidden_width, 128)):
            self.embeddings.extend([nn.Linear(*widths), nn.ReLU()])

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> "VGGishNetwork":
        network = cls(len(state_dict["features.0.weight"]), len(state_dict["embeddings.0.weight"]))
        network.load_state_dict(state_dict)
        return network.eval()

    def forward(self, log_mel: Tensor) -> Tensor:
        feature_maps = self.features(log_mel[:, None])
        # The weights come from TensorFlow, which flattens with the channels last.
        return self.embeddings(rearrange(feature_maps, "n channel frame band -> n (frame band channel)"))


@EXTRACTORS.register_module()
class VGGish(Extractor):
    """Embeds the first 0.96 s of each second with VGGish, as in LLP's standard features.

    The 128 values are taken after the last ReLU, without the PCA and quantization of AudioSet's release.

    Args:
        weights: A local file with the state dict, in torchvggish's layout. By default it is downloaded.
        resampling: How the audio gets to 16 kHz. `lowpass` filters it first. `nearest` picks samples from
            44.1 kHz without a filter, as MoviePy does in LLP's script, so it reproduces that aliasing.
    """

    modality = "audio"
    alias = "vggish"

    def __init__(self, weights: str | None = None, resampling: str = "lowpass") -> None:
        super().__init__()
        if resampling not in _DECODING_RATES:
            raise ValueError(f"resampling must be lowpass or nearest, got {resampling!r}")
        self.network = pretrained.load_vggish(VGGishNetwork.from_state_dict, weights)
        self.reads = Sound(_DECODING_RATES[resampling])
        positions = np.arange(VGGISH_SAMPLE_RATE) * self.reads.rate / VGGISH_SAMPLE_RATE
        self.sample_indices = positions.round().astype(int)

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        # The reference front end reads 16-bit WAV files, which clip at full scale.
        return compute_vggish_log_mel(chunk[self.sample_indices].clip(-1, 1), slice(_PATCH_FRAMES))

    def forward(self, batch: Tensor) -> Tensor:
        return self.network(batch)
