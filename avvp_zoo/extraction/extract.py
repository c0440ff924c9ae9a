"""Extracting the features of a custom dataset from video files."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from avvp_zoo.data.features.extractor_config import (
    ExtractorConfig,
    format_extractor_config,
    get_extractor_config_path,
)
from avvp_zoo.extraction.batch_status import BatchStatus
from avvp_zoo.extraction.decoding import DecoderPool, count_processes
from avvp_zoo.extraction.feature_set import FeatureSet
from avvp_zoo.extraction.media import STREAM_NAMES, Media
from avvp_zoo.extraction.naming import list_input_paths
from avvp_zoo.extraction.pipeline import ExtractedVideo, Runtime, extract_features
from avvp_zoo.structures import MAX_SEGMENTS, MODALITIES
from avvp_zoo.utils.console import logger, show_progress
from avvp_zoo.utils.paths import PathLike, get_stat_signature
from avvp_zoo.utils.threads import consume_in_background
from avvp_zoo.utils.workers import count_usable_cores

_MAX_PENDING_SAVES = 32
_MISSING_STREAM_NOTES = {
    "audio": "It has no audio stream, so its audio features are those of silence.",
    "visual": "It has no video stream, so its visual features are those of black frames.",
}


def extract_videos(
    videos: PathLike | Iterable[PathLike],
    data_root: PathLike,
    extractor_config: ExtractorConfig,
    runtime: Runtime | None = None,
    rank: int = 0,
    world_size: int = 1,
    workers: int | None = None,
    audio_track: int | None = None,
) -> BatchStatus:
    """Write the features of this rank's shard of `videos` to `data_root`, skipping finished videos."""
    feature_set = FeatureSet(Path(data_root), extractor_config, audio_track)
    with feature_set.claim_names(list_input_paths(videos), slice(rank, None, world_size)) as names:
        return extract_into(feature_set, names, runtime, workers)


def _suggest_one_modality(files: Sequence[Media]) -> None:
    for modality in MODALITIES:
        if not any(modality in media.modalities for media in files):
            logger.info(
                f"None of these files has {STREAM_NAMES[modality]}. For a data root without {modality} "
                f"features, add --{modality} none."
            )


def extract_into(
    feature_set: FeatureSet,
    names: Mapping[Path, str],
    runtime: Runtime | None,
    workers: int | None = None,
    max_seconds: int | None = None,
) -> BatchStatus:
    """Extract the unfinished videos among `names`, which `feature_set.claim_names` has reserved.

    Args:
        max_seconds: The limit of a video's duration. By default it is the longest that training accepts.
    """
    segment_seconds = feature_set.segment_seconds
    max_seconds = max_seconds or math.floor(MAX_SEGMENTS * segment_seconds)
    extractor_config = feature_set.extractor_config
    audio_track = feature_set.audio_track
    status = BatchStatus()
    pending_files = []
    stat_signatures = {}
    with show_progress("Checking videos", len(names)) as advance:
        for path, name in names.items():
            with status.record_media_error(path):
                if feature_set.is_finished(path, name):
                    status.skipped.append(path)
                else:
                    media = Media.probe(path, max_seconds, audio_track, segment_seconds)
                    feature_set.check_name_available(path, name)
                    pending_files.append(media)
                    stat_signatures[path] = get_stat_signature(path)
            advance(1)
    if not pending_files:
        feature_set.commit_staged_features()
        return status

    runtime = runtime or Runtime.from_options()
    logger.info(
        f"Extracting features from {len(pending_files):,} video(s) on {runtime.device} in "
        f"{runtime.precision} ({format_extractor_config(extractor_config)})."
    )
    if feature_set.modalities == MODALITIES and not get_extractor_config_path(feature_set.root).exists():
        _suggest_one_modality(pending_files)
    if workers is None:
        workers = count_processes(
            pending_files, count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        )

    def save_video(extracted: ExtractedVideo) -> None:
        media = extracted.media
        with status.record_media_error(media.path):
            if extracted.error:
                raise extracted.error
            feature_set.save_video(extracted, names[media.path], stat_signatures[media.path])
            status.done.append(media.path)
            for note in [
                *media.notes,
                *(_MISSING_STREAM_NOTES[m] for m in feature_set.modalities if m not in media.modalities),
            ]:
                logger.warning(f"{media.path}: {note}")

    with closing(DecoderPool(workers)) as decoder_pool:
        extractors = [runtime.load_extractor(config) for config in feature_set.list_extractor_configs()]
        total_seconds = math.ceil(sum(media.segments for media in pending_files) * segment_seconds)
        with (
            show_progress("Extracting", total_seconds) as advance,
            closing(extract_features(pending_files, extractors, runtime, advance, decoder_pool)) as results,
        ):
            consume_in_background(results, save_video, _MAX_PENDING_SAVES)
    feature_set.commit_staged_features()
    return status
