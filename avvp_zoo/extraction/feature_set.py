"""The `features/` directory of a custom dataset, as extraction writes it."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from avvp_zoo.data.features.extractor_config import (
    VALOR_EXTRACTOR_CONFIG,
    ZERO_SHOT_AUDIO,
    ExtractorConfig,
    format_extractor_config,
    get_extracted_modalities,
    get_extractor_config_path,
    get_segment_seconds,
    read_extractor_code_hash,
    read_extractor_config,
    read_zero_shot_audio,
    write_extractor_config,
)
from avvp_zoo.data.features.time_grid import StreamGrid, read_stream_grid, write_stream_grid
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.extraction.choices import hash_extractor_code
from avvp_zoo.extraction.claims import delete_expired_claims, read_claims, write_claim
from avvp_zoo.extraction.feature_buffer import FeatureBuffer
from avvp_zoo.extraction.media import Media, MediaError
from avvp_zoo.extraction.naming import NamedVideo, find_videos, get_sources_dir, read_extracted_videos
from avvp_zoo.extraction.pipeline import ExtractedVideo
from avvp_zoo.extraction.staging import (
    commit_staging_root,
    delete_abandoned_staging_roots,
    finish_commit,
    get_staging_root,
)
from avvp_zoo.migrations import LEGACY_VALOR_VISUAL, iter_equivalent_code_hashes
from avvp_zoo.structures import MAX_SEGMENTS, MODALITIES
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import compute_media_sha256
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.paths import get_stat_signature
from avvp_zoo.utils.reading import read_json
from avvp_zoo.utils.writing import (
    atomic_write,
    list_missing_directories,
    remove_partial_files,
    remove_unused_directories,
    write_json,
)

_BLOCK_BYTES = 16 << 20


def _write_concatenated(file: IO[bytes], buffers: list[FeatureBuffer], length: int) -> None:
    shape = (length, *buffers[0].shape[:-1], sum(buffer.shape[-1] for buffer in buffers))
    block_rows = max(1, _BLOCK_BYTES // sum(buffer.row_bytes for buffer in buffers))
    header = {"descr": buffers[0].dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for start in range(0, length, block_rows):
        stop = min(start + block_rows, length)
        file.write(np.concatenate([buffer.read(start, stop) for buffer in buffers], -1).data)
    file.flush()


def _get_record_path(root: Path, name: str) -> Path:
    return get_sources_dir(root) / f"{name}.json"


def _describe_current_file(path: Path) -> NamedVideo:
    return NamedVideo(path, path.stat().st_size, None) if path.is_file() else NamedVideo(path, None, "")


class FeatureSet:
    """Reads and writes one data root's features.

    A video is finished once `sources/NAME.json`, written last, identifies the source of its features.
    All writes hold the directory lock, so a partial file that the holder finds was left by a killed process.
    The lock is held only while writing, so ranks and commands decode and run their extractors in parallel.

    Args:
        zero_shot_audio: The extractor whose features `read` returns in place of the first audio extractor's.
            A feature set that has one stores its features for every video, whichever command adds it.
    """

    def __init__(
        self,
        root: Path,
        extractor_config: ExtractorConfig,
        audio_track: int | None = None,
        zero_shot_audio: dict[str, Any] | None = None,
    ) -> None:
        self.modalities = get_extracted_modalities(extractor_config)
        if not self.modalities:
            raise AVVPError("--audio and --visual are both none, so there is nothing to extract. Omit one.")
        self.segment_seconds = get_segment_seconds(extractor_config)
        legacy_config: dict[str, Any] = {**extractor_config, "visual": LEGACY_VALOR_VISUAL}
        if (
            extractor_config.get("visual") == VALOR_EXTRACTOR_CONFIG["visual"]
            and read_extractor_config(root)[0] == legacy_config
        ):
            logger.warning(
                f"The features in {root} come from an earlier version of the valor preset, so new videos use "
                "that version too. For the current one, which is closer to VALOR's published features, "
                "extract into a new --out."
            )
            extractor_config = legacy_config
        self.audio_track = audio_track
        self.root = root
        self.extractor_config = extractor_config
        self.directory = root / "features"
        self._code = hash_extractor_code(extractor_config)
        self._reads_zero_shot_audio = zero_shot_audio is not None
        if zero_shot_audio is None and read_extractor_config(root)[0] == extractor_config:
            zero_shot_audio = read_zero_shot_audio(root)
        self._zero_shot_audio = zero_shot_audio
        self._is_current_code = cache(
            lambda code_hash: code_hash in iter_equivalent_code_hashes(self._code, extractor_config)
        )
        if self.directory.is_dir():
            with lock_directory(self.directory):
                for directory in {path.parent for path in self.directory.rglob(".*.partial")}:
                    remove_partial_files(directory)
                finish_commit(root)
                self._check_extractor_config(root)

    def list_extractor_configs(self) -> list[dict[str, Any]]:
        """Return the extractors to run, in the order of the features that `save_video` expects."""
        configs = [config for modality in self.modalities for config in self.extractor_config[modality]]
        return [*configs, self._zero_shot_audio] if self._zero_shot_audio else configs

    def _get_active_root(self) -> Path:
        """Return the data root, or its staging root while it holds features from other extractor code."""
        if self._code is None or self._is_current_code(read_extractor_code_hash(self.root)):
            return self.root
        return get_staging_root(self.root, self.extractor_config, self._code)

    def _check_extractor_config(self, root: Path) -> bool:
        """Return whether the extractor config is stored yet. Raise if features of another config exist."""
        stored_config, _ = read_extractor_config(root)
        if (stored_config, read_zero_shot_audio(root)) == (self.extractor_config, self._zero_shot_audio):
            return True
        if any(any((root / "features" / modality).rglob("*.npy")) for modality in MODALITIES):
            stored_description = (
                format_extractor_config(stored_config) if stored_config else "unknown extractors"
            )
            raise AVVPError(
                f"{self.directory} holds features from {stored_description}, but this command would add "
                f"features from {format_extractor_config(self.extractor_config)}. A data root cannot mix "
                "them. Choose the same extractors and --segment-seconds, use another data root, or delete "
                "that directory."
            )
        return False

    def _write_grids(self, root: Path) -> None:
        """Record each stream's time grid. Raise if a stream has features on another grid."""
        grid = StreamGrid(self.segment_seconds, self.segment_seconds / 2)
        for stream_dir in self._get_stream_dirs(root):
            if (stored_grid := read_stream_grid(stream_dir)) == grid:
                continue
            if stored_grid and any(stream_dir.rglob("*.npy")):
                raise AVVPError(
                    f"{stream_dir} holds features with a hop of {stored_grid.hop:g} s and a first center of "
                    f"{stored_grid.first_center:g} s, which cannot be mixed with segments of "
                    f"{self.segment_seconds:g} s. Use another data root."
                )
            write_stream_grid(stream_dir, grid)

    def _read_named_videos(self, skipped_names: Container[str] = ()) -> dict[str, NamedVideo]:
        return {
            name: video
            for root in dict.fromkeys([self._get_active_root(), self.root])
            for name, video in read_extracted_videos(root, skipped_names).items()
        }

    @contextmanager
    def claim_names(
        self,
        paths: Sequence[Path],
        shard: slice = slice(None),
        other_videos: Mapping[str, NamedVideo] | None = None,
    ) -> Iterator[dict[Path, str]]:
        """Name the media files in `paths`, and yield a shard of them, whose names no other command can take.

        Args:
            other_videos: The recordings that have a name in the command's other output directory.
        """
        # Naming may read many files, so it runs unlocked, and again only if another command has interfered.
        other_videos = dict(other_videos or {})
        stored_videos = self._read_named_videos()
        names = find_videos(paths, stored_videos | other_videos)
        resolved_paths = {name: path.resolve() for path, name in names.items()}
        created_dirs = list_missing_directories(self.directory)
        with ExitStack() as lifetime:
            with lock_directory(self.directory):
                lifetime.callback(self._clean_up_claims, created_dirs)
                claims = read_claims(self.directory)
                new_videos = self._read_named_videos(stored_videos)
                recent_paths = claims | {name: video.path for name, video in new_videos.items()}
                if not recent_paths.items() <= resolved_paths.items():
                    claimed_videos = {name: _describe_current_file(path) for name, path in claims.items()}
                    names = find_videos(paths, claimed_videos | stored_videos | new_videos | other_videos)
                self._check_extractor_code(names)
                if not claims:
                    delete_abandoned_staging_roots(self.root, self._get_active_root())
                names = dict(list(names.items())[shard])
                write_claim(self.directory, {name: path.resolve() for path, name in names.items()}, lifetime)
            yield names

    def _clean_up_claims(self, created_dirs: Sequence[Path]) -> None:
        with lock_directory(self.directory):
            delete_expired_claims(self.directory)
            remove_unused_directories(created_dirs)

    def _check_extractor_code(self, names: Mapping[Path, str]) -> None:
        """Raise if an extractor's code has changed, unless `names` covers all the stored features."""
        if self._get_active_root() != self.root:
            available_names = {name for path, name in names.items() if path.is_file()}
            if missing_names := sorted(read_extracted_videos(self.root).keys() - available_names):
                raise AVVPError(
                    f"The code of your extractor has changed since it wrote {self.directory}, so all of "
                    "those features must be extracted again. Add the other videos "
                    f"({format_truncated_list(missing_names)}) to the command, or use another data root."
                )
            logger.warning(
                f"The code of your extractor has changed, so the features in {self.directory} are "
                "extracted again."
            )
        elif self._code not in (None, read_extractor_code_hash(self.root)):
            stored_config, widths = read_extractor_config(self.root)
            if stored_config == self.extractor_config:  # An earlier release recorded another hash, or none.
                write_extractor_config(self.root, stored_config, widths, self._code, self._zero_shot_audio)

    def commit_staged_features(self) -> None:
        """Replace the features from an extractor's previous code, if all of them have a replacement."""
        if self._get_active_root() == self.root:
            return
        with lock_directory(self.directory):
            if (staging_root := self._get_active_root()) == self.root:  # Another rank has committed.
                return
            names = read_extracted_videos(self.root)
            if pending_names := [name for name in names if self._read_record(staging_root, name) is None]:
                logger.warning(
                    f"{self.directory} keeps all the features from your extractor's previous code until "
                    f"these videos are extracted too: {format_truncated_list(pending_names)}."
                )
            elif get_extractor_config_path(staging_root).exists():
                outdated_paths = (
                    path
                    for name in names
                    for path in (*self._get_feature_paths(self.root, name), _get_record_path(self.root, name))
                )
                commit_staging_root(self.root, staging_root, outdated_paths)

    def _get_stream_dirs(self, root: Path) -> list[Path]:
        directory_names = [*self.modalities, ZERO_SHOT_AUDIO] if self._zero_shot_audio else self.modalities
        return [root / "features" / directory_name for directory_name in directory_names]

    def _get_feature_paths(self, root: Path, name: str) -> list[Path]:
        return [stream_dir / f"{name}.npy" for stream_dir in self._get_stream_dirs(root)]

    def _read_record(self, root: Path, name: str) -> dict[str, Any] | None:
        try:
            record = read_json(_get_record_path(root, name))
            sizes = [path.stat().st_size for path in self._get_feature_paths(root, name)]
            is_complete = record["feature_bytes"] == sizes and {"video", "status", "sha256"} <= record.keys()
        except (AVVPError, OSError, KeyError, TypeError):  # Extracting again fixes any of these.
            return None
        return record if is_complete else None

    def _write_record(
        self, video: Path, name: str, stat_signature: list[int], metadata: dict[str, Any]
    ) -> None:
        root = self._get_active_root()
        sizes = [path.stat().st_size for path in self._get_feature_paths(root, name)]
        file_fields = {"video": str(video.resolve()), "status": stat_signature, "feature_bytes": sizes}
        write_json(_get_record_path(root, name), metadata | file_fields)

    def read(self, video: Path, name: str) -> tuple[Media, dict[str, list[np.ndarray]]]:
        """Return a finished video's `Media`, and each extractor's features by modality."""
        root = self._get_active_root()
        record = self._read_record(root, name) or {}
        widths = read_extractor_config(root)[1]
        paths = self._get_feature_paths(root, name)
        features = {}
        for modality, path in zip(self.modalities, paths):
            features[modality] = np.split(np.load(path, mmap_mode="r"), np.cumsum(widths[modality])[:-1], -1)
        if self._reads_zero_shot_audio:
            features["audio"][0] = np.load(paths[-1], mmap_mode="r")
        if "seconds" in record:
            media_fields = (
                tuple(record["modalities"]),
                record["seconds"],
                MAX_SEGMENTS,
                record["audio_track"],
            )
            return Media(video, *media_fields, record["notes"], self.segment_seconds), features
        # An earlier release stored only the features, so the metadata comes from the file's header.
        media = Media.probe(video, MAX_SEGMENTS, record.get("audio_track"))
        if media.segments != len(features["audio"][0]):
            media.seconds = float(len(features["audio"][0]))
        return media, features

    def is_finished(self, video: Path, name: str) -> bool:
        if not video.is_file() or (record := self._read_record(self._get_active_root(), name)) is None:
            return False
        stat_signature = get_stat_signature(video)
        if record["status"] == stat_signature or record["sha256"] == compute_media_sha256(video):
            if self.audio_track not in (None, record.get("audio_track")):
                return False
            if record["status"] != stat_signature:  # It was only copied or touched.
                with lock_directory(self.directory):
                    self._write_record(video, name, stat_signature, record)
            return True
        return False

    def check_name_available(self, video: Path, name: str) -> None:
        """Raise if `name` has another recording's features, as can happen to a name from `other_videos`."""
        record = self._read_record(self.root, name)
        if record and record["sha256"] != compute_media_sha256(video):
            raise MediaError(
                f"The features of {video} would replace those of another recording, {record['video']}, which "
                f"is also named {name} in {self.root}. Choose another --out or another --features."
            )

    def save_video(self, extracted: ExtractedVideo, name: str, stat_signature: list[int]) -> None:
        """Write a video's features. `stat_signature` is that of the file before it was decoded."""
        video = extracted.media.path
        checksum = compute_media_sha256(video)
        if get_stat_signature(video) != stat_signature:
            raise MediaError(f"{video} changed while it was being read. Run the command again.")
        buffers = {m: extracted.features[m][: len(self.extractor_config[m])] for m in self.modalities}
        buffers_by_file = [*buffers.values(), extracted.features.get("audio", [])[-1:]]
        with lock_directory(self.directory):
            self.check_name_available(video, name)
            root = self._get_active_root()
            is_config_stored = self._check_extractor_config(root)
            self._write_grids(root)
            if not is_config_stored:
                widths = {m: [buffer.shape[-1] for buffer in buffers.get(m, [])] for m in MODALITIES}
                write_extractor_config(root, self.extractor_config, widths, self._code, self._zero_shot_audio)
            with ExitStack() as stack:  # No previous file changes until all the new ones are written.
                for path, file_buffers in zip(self._get_feature_paths(root, name), buffers_by_file):
                    file = stack.enter_context(atomic_write(path))
                    _write_concatenated(file, file_buffers, extracted.media.segments)
                _get_record_path(root, name).unlink(missing_ok=True)
            media = extracted.media
            metadata = {"seconds": media.seconds, "modalities": media.modalities, "notes": media.notes}
            self._write_record(
                video, name, stat_signature, {"sha256": checksum, "audio_track": self.audio_track, **metadata}
            )
