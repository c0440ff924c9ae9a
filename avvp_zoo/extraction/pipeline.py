"""Running the extractors on batches, while a background thread prepares the next chunks."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from avvp_zoo.data.features.extractor_config import SEGMENT_SECONDS_KEY
from avvp_zoo.data.features.time_grid import StreamGrid, TimeResampler
from avvp_zoo.errors import AVVPError
from avvp_zoo.extraction.decoding import DecoderPool, EndOfFile
from avvp_zoo.extraction.extractors import Extractor
from avvp_zoo.extraction.feature_buffer import FeatureBuffer
from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.registry import EXTRACTORS
from avvp_zoo.structures import Grid
from avvp_zoo.utils.devices import choose_device, resolve_precision
from avvp_zoo.utils.threads import produce_in_background

_PREFETCH_CHUNKS = 32


@dataclass(frozen=True)
class Runtime:
    """The device, precision and batch size of extraction. They are not part of the extractor config."""

    device: torch.device
    precision: str
    batch_size: int  # seconds of video

    @classmethod
    def from_options(
        cls, device: str | None = None, precision: str = "auto", batch_size: int | None = None
    ) -> "Runtime":
        torch_device = choose_device(device)
        if batch_size is not None and batch_size < 1:
            raise AVVPError(f"--batch-size must be an integer >= 1, got {batch_size}.")
        # On a CPU, larger batches only overflow its caches.
        return cls(
            torch_device,
            resolve_precision(precision, torch_device),
            batch_size or (10 if torch_device.type == "cpu" else 64),
        )

    def load_extractor(self, config: Mapping[str, Any]) -> Extractor:
        arguments = dict(config)
        segment_seconds = arguments.pop(SEGMENT_SECONDS_KEY, 1)
        extractor = EXTRACTORS.build(arguments).eval().requires_grad_(False)
        if segment_seconds != 1:
            extractor.adapt_to_segments(segment_seconds)
        if self.precision == "bf16":
            # Autocast alone would convert every matrix again for every batch.
            for parameter in extractor.parameters():
                parameter.data = parameter.data.bfloat16() if parameter.ndim > 1 else parameter.data
        return extractor.to(self.device)

    @torch.no_grad()
    def run(self, extractor: Extractor, chunks: Sequence[np.ndarray]) -> np.ndarray:
        with torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16"):
            features = extractor(torch.from_numpy(np.stack(chunks)).to(self.device))
        return (features.float() if features.is_floating_point() else features).numpy(force=True)


@dataclass
class ExtractedVideo:
    media: Media
    features: dict[
        str, list[FeatureBuffer]
    ]  # by modality, one for each extractor; at least `media.segments` long
    error: MediaError | None = None
    pending_chunk_count: int = 0


def _prepare_chunks(
    files: Sequence[Media], extractors: Sequence[Extractor], decoder_pool: DecoderPool
) -> Generator[tuple[ExtractedVideo, tuple[int, FeatureBuffer, np.ndarray | None] | None]]:
    """Yield each file's prepared chunks, with their extractor index and buffer, and then None.

    A chunk that equals the previous one is yielded as None, since its features can be repeated.
    """
    open_files: dict[int, tuple[ExtractedVideo, list[FeatureBuffer]]] = {}
    previous_chunks = defaultdict[int, dict[int, np.ndarray]](dict)  # by file and extractor
    for file_index, decoded in decoder_pool.decode_files(
        files, [extractor.get_chunk_layout().spec for extractor in extractors]
    ):
        if file_index not in open_files:
            open_files[file_index] = video, buffers = (
                ExtractedVideo(files[file_index], {}),
                [FeatureBuffer() for _ in extractors],
            )
            for extractor, buffer in zip(extractors, buffers):
                video.features.setdefault(extractor.modality, []).append(buffer)
        video, buffers = open_files[file_index]
        if isinstance(decoded, EndOfFile):
            del open_files[file_index]
            previous_chunks.pop(file_index, None)
            video.media = decoded.media
            video.error = decoded.error or video.error
            yield video, None
        else:
            index = decoded.spec_index
            previous_chunk = previous_chunks[file_index].get(index)
            previous_chunks[file_index][index] = decoded.values
            is_new = previous_chunk is None or not np.array_equal(previous_chunk, decoded.values)
            chunk = extractors[index].prepare(decoded.values.copy()) if is_new else None
            yield video, (index, buffers[index], chunk)


def _resample_to_segments(video: ExtractedVideo, extractors: Sequence[Extractor]) -> ExtractedVideo:
    """Resample the features of the extractors whose hop is not the length of a segment."""
    grid = Grid(video.media.segment_seconds)
    for modality, buffers in video.features.items():
        hops = [
            extractor.get_chunk_layout().hop for extractor in extractors if extractor.modality == modality
        ]
        for index, hop in enumerate(hops):
            if not video.error and (resampler := TimeResampler.create(StreamGrid(hop, hop / 2), grid)):
                features = buffers[index].read(0, buffers[index].row_count)
                buffers[index] = FeatureBuffer()
                buffers[index].append(resampler.resample(features))
    return video


def extract_features(
    files: Sequence[Media],
    extractors: Sequence[Extractor],
    runtime: Runtime,
    advance: Callable[[float], None] = lambda seconds: None,
    decoder_pool: DecoderPool | None = None,
) -> Generator[ExtractedVideo]:
    """Yield every file as it finishes, with its features or its error. A batch may span several files.

    Args:
        advance: Called with the seconds of video that each batch completes.
    """
    batches: list[list[tuple[ExtractedVideo, FeatureBuffer, np.ndarray | None]]] = [[] for _ in extractors]
    decoded_videos = deque[ExtractedVideo]()
    layouts = [extractor.get_chunk_layout() for extractor in extractors]

    def run_batch(index: int) -> None:
        extractor = extractors[index]
        layout = layouts[index]
        new_chunks = [chunk for _, _, chunk in batches[index] if chunk is not None]
        results = iter(np.split(runtime.run(extractor, new_chunks), len(new_chunks)) if new_chunks else [])
        for video, buffer, chunk in batches[index]:
            video.pending_chunk_count -= 1
            if chunk is None:
                buffer.repeat_last_rows(layout.row_count)
                continue
            buffer.append(result := next(results))
            if len(result) != layout.row_count:
                raise AVVPError(
                    f"{type(extractor).__name__}.forward must return {layout.row_count} row(s) for each "
                    f"chunk, got {len(result)}. Its features would not be aligned with the segments."
                )
            if not np.isfinite(result).all():
                video.error = MediaError(
                    f"{video.media.path}: {type(extractor).__name__} returned NaN or infinite values. "
                    "Check its weights, or try --precision fp32."
                )
        advance(len(batches[index]) * layout.chunk_seconds / len(extractors))
        batches[index].clear()

    with closing(
        produce_in_background(
            _prepare_chunks(files, extractors, decoder_pool or DecoderPool()), _PREFETCH_CHUNKS
        )
    ) as stream:
        for video, task in stream:
            if task is None:
                decoded_videos.append(video)
            else:
                index, buffer, chunk = task
                batches[index].append((video, buffer, chunk))
                video.pending_chunk_count += 1
                # A chunk for a short segment takes as much memory as one for a second.
                if len(batches[index]) * max(layouts[index].chunk_seconds, 1) >= runtime.batch_size:
                    run_batch(index)
            while decoded_videos and not decoded_videos[0].pending_chunk_count:
                yield _resample_to_segments(decoded_videos.popleft(), extractors)
    for index, batch in enumerate(batches):
        if batch:
            run_batch(index)
    for video in decoded_videos:
        yield _resample_to_segments(video, extractors)
