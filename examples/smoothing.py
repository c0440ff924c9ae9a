"""A temporal block from outside the package. Train it with `avvp train examples/smoothing_demo.py`."""

from collections.abc import Callable

from torch import Tensor, nn

from avvp_zoo import MODELS
from avvp_zoo.models import Temporal
from avvp_zoo.structures import Streams


@MODELS.register_module()
class LocalSmoothing(Temporal):
    """x + a depthwise convolution of x over time. (2, B, T, d) → the same."""

    replayable = True  # It is safe for CUDA graphs, because it uses only tensor operations.
    supports_one_modality = True

    def __init__(self, width: int, reach: int = 1) -> None:  # `width` is filled in for us
        super().__init__()
        self.conv = nn.Conv1d(width, width, 2 * reach + 1, padding=reach, groups=width)

    def forward(self, streams: Streams, classify: Callable[[Streams], Tensor]) -> Streams:
        x = streams.values * streams.mask[..., None]  # padding must not leak into real segments
        return streams.replace(x + self.conv(x.flatten(0, 1).mT).mT.view_as(x))
