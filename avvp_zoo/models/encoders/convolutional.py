"""FC2's encoders of raw frames and spectrograms."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from avvp_zoo.models.kernels import Linear
from avvp_zoo.models.layers import Standardise
from avvp_zoo.models.modalities import select_modalities
from avvp_zoo.models.slots import Encoder
from avvp_zoo.registry import MODELS
from avvp_zoo.structures import Batch, DataSpec, InputSpec, Streams


class _BatchNorm(nn.BatchNorm1d):
    """Batch norm for any number of axes. A batch of one value uses the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        use_batch_statistics = self.training and x.numel() > self.num_features
        statistics = self.running_mean, self.running_var
        return F.batch_norm(
            x, *statistics, self.weight, self.bias, use_batch_statistics, self.momentum or 0, self.eps
        )


def _global_average_pool(feature_maps: Tensor) -> Tensor:
    return rearrange(feature_maps, "n channels ... -> n channels (...)").mean(-1)


def _build_separable_stages(channels: Sequence[int], dimensions: int) -> nn.Sequential:
    """Return stages of a depthwise convolution of stride 2, a pointwise one, batch norm and Swish."""
    conv = nn.Conv3d if dimensions == 3 else nn.Conv2d
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(channels):
        # One filter for each of 1 or 3 input channels would be too narrow a bottleneck.
        depthwise_channels = in_channels * (8 if in_channels <= 3 else 1)
        layers += [
            conv(in_channels, depthwise_channels, 3, 2, 1, groups=in_channels, bias=False),
            conv(depthwise_channels, out_channels, 1, bias=False),
        ]
        layers += [_BatchNorm(out_channels), nn.SiLU()]
    return nn.Sequential(*layers)


@MODELS.register_module()
class VEnc(nn.Module):
    """FC2's visual network for `ConvEncoder`: separable 3-D convolutions, then average pooling.

    It maps raw frames, as (N, frames, H, W, 3) bytes, to (N, `channels[-1]`).

    Args:
        stream: The description of the input, with its shape. `ConvEncoder` fills it in.
        channels: The number of output channels of each convolutional stage.
    """

    def __init__(self, stream: InputSpec, channels: Sequence[int] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        if len(stream.shape) != 4:
            raise ValueError(
                "it reads raw frames (from `avvp extract --visual frames`), but each segment's features "
                f"have the shape {stream.shape}"
            )
        self.stages = _build_separable_stages([3, *channels], 3)
        self.width = channels[-1]

    def forward(self, clips: Tensor) -> Tensor:
        pixels = rearrange(clips / 127.5 - 1, "n frames h w rgb -> n rgb frames h w")
        return _global_average_pool(self.stages(pixels))


@MODELS.register_module()
class AEnc(nn.Module):
    """FC2's audio network for `ConvEncoder`: separable 2-D convolutions, then average pooling.

    It maps (N, frames, mels) spectrograms to (N, `channels[-1]`).

    Args:
        stream: The description of the input, with its shape and statistics. `ConvEncoder` fills it in.
        channels: The number of output channels of each convolutional stage.
    """

    def __init__(self, stream: InputSpec, channels: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()
        if len(stream.shape) != 2:
            raise ValueError(
                "it reads spectrograms (from `avvp extract --audio log-mel`), but each segment's features "
                f"have the shape {stream.shape}"
            )
        self.standardise = Standardise(stream)
        self.stages = _build_separable_stages([1, *channels], 2)
        self.width = channels[-1]

    def forward(self, spectrograms: Tensor) -> Tensor:
        x = rearrange(self.standardise(spectrograms), "n frames mels -> n 1 frames mels")
        x = self.stages[0](x).contiguous(memory_format=torch.channels_last)
        return _global_average_pool(self.stages[1:](x))


@MODELS.register_module()
class ConvEncoder(Encoder):
    """FC2's encoder, which runs each modality's network on every segment and projects its output to d.

    Only unpadded segments go through the networks, so padding never enters their batch statistics.

    Args:
        spec: The data's description, with the shapes and statistics of the inputs.
        width: The model's width, d.
        audio: The config of the audio network, such as `dict(type="AEnc")`.
        visual: The config of the visual network, such as `dict(type="VEnc")`.
    """

    supports_one_modality = True

    def __init__(
        self, spec: DataSpec, width: int, audio: Mapping[str, Any], visual: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleDict()
        network_configs = select_modalities((audio, visual), spec.modalities)
        for modality, network_config in zip(spec.modalities, network_configs):
            if len(streams := list(spec.get_inputs(modality).values())) != 1:
                raise ValueError(
                    f"it reads exactly one kind of {modality} features, but the data has {len(streams)}"
                )
            network = MODELS.build(network_config, stream=streams[0])
            self.networks[modality] = nn.Sequential(network, Linear(network.width, width))

    def forward(self, batch: Batch) -> Streams:
        # On a CPU, the gradients of depthwise convolutions are several times slower in bf16.
        with torch.autocast("cpu", enabled=False):
            tokens = torch.stack(
                [network(batch.inputs[m][0][batch.mask]) for m, network in self.networks.items()]
            )
        values = tokens.new_zeros(len(self.networks), *batch.mask.shape, tokens.shape[-1])
        values[:, batch.mask] = tokens
        return Streams(values, batch.mask)
