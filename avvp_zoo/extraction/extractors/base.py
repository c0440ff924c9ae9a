"""The contract of an extractor."""

from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.chunk_layout import ChunkLayout, ScaledPicture, SoundWindows, divide_segment
from avvp_zoo.extraction.sampling import FrameSampler, Picture, Sound


class Extractor(nn.Module):
    """The base class of feature extractors, which turn waveforms or frames into one feature row per second.

    To add one, set `modality` and `reads`, implement `forward`, and register the class in `EXTRACTORS`. The
    constructor's arguments are saved in the extractor config, so that the same features can be extracted
    from new videos. The same code serves any `--segment-seconds`, since its chunks keep their shape.

    Attributes:
        modality: `audio` or `visual`.
        alias: Its short name for `--audio` or `--visual`.
        text_tower: The name of the text encoder whose embeddings can be compared with these features, if
            there is one. Zero-shot prediction and text search require it. A subclass must set it again.
        gives_vectors: Whether each row is a vector. If not, it cannot be combined with another extractor of
            its modality.
        tags_audioset: Whether each row holds the probabilities of AudioSet's 527 classes.
        reads: The format of its input chunks. `Sound` sets the sample rate and the seconds in a chunk, and
            `Picture` the size and the times of the frames in each second.
    """

    modality: ClassVar[str]
    alias: ClassVar[str] = ""
    text_tower: ClassVar[str | None] = None
    gives_vectors: ClassVar[bool] = True
    tags_audioset: ClassVar[bool] = False
    reads: Sound | Picture
    _chunk_layout: ChunkLayout | None = None

    def get_chunk_layout(self) -> ChunkLayout:
        return self._chunk_layout or ChunkLayout(self.reads, self.reads.seconds)

    def adapt_to_segments(self, segment_seconds: float) -> None:
        self._chunk_layout = layout = self._plan_chunks(segment_seconds)
        if not self.gives_vectors and layout.hop != segment_seconds:
            raise AVVPError(
                f"{type(self).__name__} outputs a row every {layout.hop:g} s, and its rows are not vectors, "
                f"so they cannot be resampled to segments of {segment_seconds:g} s. Use --segment-seconds "
                f"{layout.hop:g}, or another {self.modality} extractor."
            )

    def _plan_chunks(self, segment_seconds: float) -> ChunkLayout:
        """Return a layout for `segment_seconds` != 1. Rows with another hop are then resampled by time."""
        reads = self.reads
        if isinstance(reads, Picture) and isinstance(reads.create_sampler(), FrameSampler):
            return ChunkLayout(ScaledPicture(reads, segment_seconds), hop=segment_seconds)
        if type(reads) is Sound and reads.seconds == 1:
            hop = divide_segment(segment_seconds, 1)
            return ChunkLayout(SoundWindows(reads.rate, 1, hop), hop=hop)
        return ChunkLayout(reads, reads.seconds)

    def prepare(self, chunk: np.ndarray) -> np.ndarray:
        """Preprocess one chunk on the CPU, before it is batched. By default it is returned unchanged.

        This runs in the decoding thread, without mixed precision.

        Args:
            chunk: Mono float32 samples, or RGB bytes with the shape (frames, height, width, 3).

        Returns:
            The network's input for that chunk.
        """
        return chunk

    def forward(self, batch: Tensor) -> Tensor:
        """Compute the features of a batch. A chunk's rows must not depend on the other chunks.

        Args:
            batch: N chunks from `prepare`, stacked.

        Returns:
            One row for each second, so N × `reads.seconds` rows.
        """
        return batch


def validate_count(name: str, value: object, max_value: int) -> None:
    if type(value) is not int or not 1 <= value <= max_value:
        raise ValueError(f"{name} must be an integer from 1 to {max_value}, got {value!r}")
