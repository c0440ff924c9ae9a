"""Finding moments in a data root's saved features, by a phrase or by an example."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from avvp_zoo.data.features.array_file import BadFileError
from avvp_zoo.data.features.extractor_config import (
    ZERO_SHOT_AUDIO,
    ExtractorConfig,
    format_extractor_config,
    get_extracted_modalities,
    get_extractor_config_path,
    get_segment_seconds,
    read_extractor_config,
    read_zero_shot_audio,
    replace_first_audio_extractor,
)
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.extraction.choices import fill_extractor_defaults
from avvp_zoo.extraction.chunk_layout import SoundWindows
from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.extraction.naming import get_sources_dir
from avvp_zoo.extraction.pipeline import Runtime, extract_features
from avvp_zoo.registry import EXTRACTORS, get_registered_class
from avvp_zoo.structures import MAX_SEGMENTS, MODALITIES
from avvp_zoo.text.embedding import TextRequest, get_text_tower_config
from avvp_zoo.text.templates import build_zero_shot_prompts
from avvp_zoo.text.valor import normalize_embeddings
from avvp_zoo.utils.paths import PathLike

_SPAN_SCORE_RATIO = 0.6  # A moment extends while its score is above this fraction of its peak.


class Moment(NamedTuple):
    """A span of one video that matches a search.

    Attributes:
        name: The video's name in the data root.
        modality: Whether the match is in its `audio` or its `visual` features.
        onset: The span's start, in seconds.
        offset: Its end, in seconds.
        score: How well its best segment matches, in standard deviations above the mean of all segments in the
            data root's videos that have this modality.
        path: Where the video was when its features were extracted, or `None` if that is not recorded.
    """

    name: str
    modality: str
    onset: float
    offset: float
    score: float
    path: Path | None


def _embed_query(
    query_text: str, extractor_config: ExtractorConfig, modalities: Sequence[str]
) -> dict[str, np.ndarray]:
    text_encoders = {
        modality: text_encoder
        for modality in modalities
        if (text_encoder := get_text_tower_config(extractor_config, modality))
    }
    if not text_encoders:
        extractors = format_extractor_config(
            {modality: extractor_config[modality][:1] for modality in modalities}
        )
        raise AVVPError(
            f"The saved features ({extractors}) cannot be compared with a phrase, because their extractor "
            "has no matching text encoder. Search by example with --like, or extract features with --audio "
            "clap --visual siglip."
        )
    return {
        modality: TextRequest(build_zero_shot_prompts(modality, [query_text]), text_encoder, None, None)
        .embed()
        .mean(0)
        for modality, text_encoder in text_encoders.items()
    }


def _compute_segment_powers(media: Media) -> list[float]:
    """Return the weights of an audio example's segments, so that surrounding silence does not count."""
    spec = SoundWindows(16_000, media.segment_seconds, media.segment_seconds)
    return [samples.var() + 1e-12 for _, samples in media.decode([spec])][: media.segments]


def _embed_example(
    clip: Path, extractor_config: ExtractorConfig, modalities: Sequence[str], runtime: Runtime
) -> dict[str, np.ndarray]:
    media = Media.probe(clip, MAX_SEGMENTS, segment_seconds=get_segment_seconds(extractor_config))
    configs = [
        fill_extractor_defaults(extractor_config[modality][0], modality)
        for modality in modalities
        if modality in media.modalities
    ]
    embedding_configs = [
        config for config in configs if get_registered_class(EXTRACTORS, config).gives_vectors
    ]
    if not embedding_configs:
        raise AVVPError(
            f"{clip} has no {' or '.join(modalities)} track that can be compared with the saved features "
            f"({format_extractor_config(extractor_config)}). Use another clip or another --modality, or "
            "extract features with --audio clap --visual siglip."
        )
    (extracted,) = extract_features(
        [media], [runtime.load_extractor(config) for config in embedding_configs], runtime
    )
    if extracted.error:
        raise extracted.error
    features = {
        modality: streams[0].read(0, media.segments) for modality, streams in extracted.features.items()
    }
    weights = {"audio": _compute_segment_powers(media)} if "audio" in features else {}
    return {
        modality: np.average(normalize_embeddings(embeddings), 0, weights.get(modality))
        for modality, embeddings in features.items()
    }


def _list_feature_files(feature_dir: Path) -> list[str]:
    # Plain strings, because making a Path takes longer than reading a short video's features.
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(feature_dir) for name in names)
    return sorted(path for path in paths if path.endswith(".npy"))


@lru_cache(maxsize=MAX_SEGMENTS)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Cached, because parsing takes longer than scoring a short video, and equal shapes share a header."""
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def _read_npy(path: str) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        data = file.read()
    start = 10 + int.from_bytes(data[8:10], "little")
    try:
        shape, fortran_order, dtype = _parse_npy_header(data[:start])
        return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, SyntaxError, TokenError) as error:
        raise BadFileError(f"is truncated, or not a plain .npy array ({error})") from None


def _compute_cosines(path: str, queries: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Return the (T, Q) cosines between a video's first stream and (Q, D) unit queries."""
    try:
        stored = _read_npy(path)
        if stored.shape[1:] != (sum(widths),) or widths[0] != queries.shape[1]:
            raise BadFileError(f"has shape {stored.shape}, which does not match the extractor config")
        features = stored[:, : widths[0]]
        norms = np.sqrt(np.einsum("td,td->t", features, features))
        if not np.isfinite(norms).all():
            raise BadFileError("holds NaN or infinite values")
    except BadFileError as error:
        raise AVVPError(f"{path} {error}. Delete it, and extract that video again.") from None
    return features @ queries.T / np.maximum(norms, 1e-12)[:, None]


def _read_source_record(path: str) -> Mapping[str, Any]:
    """Return what `avvp extract` recorded about a video. Features from other tools have no record."""
    with suppress(OSError, TypeError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return dict(json.loads(file.read()))
    return {}


def _has_modality(source: Mapping[str, Any], modality: str, cosines: np.ndarray) -> bool:
    """Return False if a video's features are those of the silence or black frames for a missing stream."""
    # Release 0.1.0 recorded no modalities. Such features are constant, so few files need to be opened.
    if "modalities" not in source and "video" in source and np.ptp(cosines, axis=0).max() < 1e-2:
        with suppress(MediaError):
            return modality in Media.probe(Path(source["video"]), MAX_SEGMENTS).modalities
    return modality in source.get("modalities", MODALITIES)


def _expand_span(scores: np.ndarray, peak_index: int) -> tuple[int, int]:
    """Return the start and the stop of the run of high scores around `peak_index`."""
    low_indices = np.flatnonzero(
        scores < scores[peak_index] - (1 - _SPAN_SCORE_RATIO) * abs(scores[peak_index])
    )
    return int(low_indices[low_indices < peak_index].max(initial=-1)) + 1, int(
        low_indices[low_indices > peak_index].min(initial=len(scores))
    )


def _iter_moments(
    root: Path,
    modality: str,
    feature_dir: Path,
    queries: np.ndarray,
    widths: Sequence[int],
    segment_seconds: float,
) -> Iterator[Moment]:
    """Yield one modality's moments, the best first. Videos that lack the modality affect no score."""
    if not (files := _list_feature_files(feature_dir)):
        raise AVVPError(f"{feature_dir} holds no features. Make them with `avvp extract`.")
    sources_dir = get_sources_dir(root)
    sources = []
    video_cosines = []
    for file in files:
        name = file[len(str(feature_dir)) + 1 :].removesuffix(".npy").replace(os.sep, "/")
        source = _read_source_record(f"{sources_dir}/{name}.json")
        cosines = _compute_cosines(file, queries, widths)
        if _has_modality(source, modality, cosines):
            sources.append((name, source))
            video_cosines.append(cosines)
    if not sources:
        return
    starts = np.cumsum([0, *map(len, video_cosines)])
    cosines = np.concatenate(video_cosines).astype(np.float64)
    # Each network's cosines have their own range, so only standardized ones can be ranked together.
    scores = ((cosines - cosines.mean(0)) / cosines.std(0).clip(1e-6)).mean(1)

    is_covered = np.zeros(len(scores), bool)
    for peak in (index for index in np.argsort(-scores, kind="stable") if not is_covered[index]):
        index = np.searchsorted(starts, peak, "right") - 1
        video = slice(starts[index], starts[index + 1])
        start, stop = _expand_span(scores[video], peak - video.start)
        overlaps_better_moment = is_covered[video][start:stop].any()
        is_covered[video][start:stop] = True
        if overlaps_better_moment:
            continue
        name, source = sources[index]
        onset, offset = (round(segment * segment_seconds, 6) for segment in (start, stop))
        end = min(offset, round(source.get("seconds", offset), 3))
        path = Path(source["video"]) if "video" in source else None
        yield Moment(name, modality, onset, end, round(float(scores[peak]), 3), path)


def search(
    data_root: PathLike,
    query: str | None = None,
    *,
    like: PathLike | None = None,
    top: int = 10,
    modality: str | None = None,
    device: str | None = None,
) -> list[Moment]:
    """Find the moments in saved features that best match a phrase, an example clip or both.

    Only the features are read, so the videos are not needed. Searching by phrase needs features from an
    extractor with a matching text encoder, such as CLAP, CLIP or SigLIP.

    Args:
        data_root: A data root made by `avvp extract` or `avvp predict --features`.
        query: A phrase, such as `a dog barking`.
        like: A short video or audio file to use as an example. Its features are averaged over time, and its
            loud seconds count for more in the audio average.
        top: How many moments to return.
        modality: `audio` or `visual`, to search only that modality.
        device: Where the example's features are extracted. By default a GPU if there is one.

    Returns:
        Up to `top` moments, the best match first.
    """
    root = Path(data_root)
    query_text = (query or "").strip()
    if not query_text and like is None:
        raise AVVPError("There is nothing to search for. Give a phrase, or an example with --like.")
    if top < 1:
        raise AVVPError(f"--top must be an integer >= 1, got {top}.")
    if modality not in (None, *MODALITIES):
        raise AVVPError(f"Unknown modality {modality!r}. {suggest_name(str(modality), MODALITIES)}")
    extractor_config, widths = read_extractor_config(root)
    if extractor_config is None:
        raise AVVPError(
            f"{root} has no saved features to search: {get_extractor_config_path(root)} is missing. Give a "
            "data root made by `avvp extract` or `avvp predict --features`."
        )
    feature_dirs = {name: root / "features" / name for name in MODALITIES}
    if zero_shot_audio := read_zero_shot_audio(root):
        extractor_config = replace_first_audio_extractor(extractor_config, zero_shot_audio)
        feature_dirs["audio"] = root / "features" / ZERO_SHOT_AUDIO
        widths["audio"] = widths["audio"][:1]  # Both extractors embed into the same text space.
    modalities = get_extracted_modalities(extractor_config)
    if modality:
        if modality not in modalities:
            raise AVVPError(f"{root} has no {modality} features to search. Omit --modality.")
        modalities = (modality,)
    vectors = [_embed_query(query_text, extractor_config, modalities)] if query_text else []
    if like is not None:
        vectors.append(_embed_example(Path(like), extractor_config, modalities, Runtime.from_options(device)))
    moments = list[Moment]()
    for searched_modality in modalities:
        if queries := [
            by_modality[searched_modality] for by_modality in vectors if searched_modality in by_modality
        ]:
            moments += islice(
                _iter_moments(
                    root,
                    searched_modality,
                    feature_dirs[searched_modality],
                    normalize_embeddings(np.stack(queries, dtype=np.float32)),
                    widths[searched_modality],
                    get_segment_seconds(extractor_config),
                ),
                top,
            )
    return sorted(moments, key=lambda moment: -moment.score)[:top]
