"""Importing another tool's features into one stream of a data root."""

import io
import json
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from avvp_zoo.data.features.array_file import BadFileError, map_array
from avvp_zoo.data.features.extractor_config import get_extractor_config_path
from avvp_zoo.data.features.time_grid import GRID_FILENAME, StreamGrid, read_stream_grid, write_stream_grid
from avvp_zoo.data.importing.conversion import (
    ImportOptions,
    compute_row_centers,
    infer_grid,
    is_on_grid,
    order_axes,
    override_grid,
    resample_rows,
)
from avvp_zoo.data.importing.sources import (
    SourceVideo,
    find_source_videos,
    list_feature_files,
    split_feature_key,
)
from avvp_zoo.data.importing.transaction import Transaction, discard_uncommitted_files, recover_transaction
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import logger, show_progress
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import list_missing_directories, remove_unused_directories

FORMAT_VERSION = 1
_HISTORY_FILENAME = "imported.json"
_MAX_LISTED_ERRORS = 5


@dataclass(frozen=True)
class ImportSummary:
    written_count: int
    unchanged_count: int
    row_shape: tuple[int, ...]
    grid: StreamGrid


def _read_history(stream_dir: Path) -> tuple[set[str], dict[str, list[str]]]:
    """Return the hashes of the arrays that were transposed in place, and the renamed videos by pattern."""
    path = stream_dir / _HISTORY_FILENAME
    if not path.exists():
        return set(), {}
    match read_json(path):
        case {"format_version": version, "transposed": list() as hashes, "renamed": dict() as names}:
            check_format_version(path, version, FORMAT_VERSION)
            return set(hashes), names
    raise AVVPError(f"{path} was not written by `avvp import-features`. Restore it or delete it.")


def _hash_array(array: np.ndarray) -> str:
    return xxh3_64_hexdigest(repr(array.shape).encode() + array.tobytes())


def _is_stored(path: Path, array: np.ndarray) -> bool:
    try:
        return np.array_equal(map_array(str(path)), array)
    except BadFileError:
        return False


def _serialize_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


class _StreamImporter:
    """Stages every video, and changes the stream only if all of them fit it."""

    def __init__(self, source: Path, stream_dir: Path, options: ImportOptions, lifetime: ExitStack) -> None:
        self._stream_dir = stream_dir
        self._options = options
        self._is_in_place = source == stream_dir
        self._transaction = Transaction(stream_dir)
        self._transposed_hashes, self._renamed_names = _read_history(stream_dir)
        renamed_names = set(self._renamed_names.get(options.pattern or "", ()))
        self._videos = find_source_videos(
            source, stream_dir, options.pattern, options.key, renamed_names, lifetime
        )
        self._source_paths = {video.path for video in self._videos.values()}
        self._other_paths = self._list_other_videos()
        self._stored_grid = read_stream_grid(stream_dir)
        self._source_grid = read_stream_grid(source) if source.is_dir() else None
        self._known_grid = self._choose_grid()
        self._grid = self._known_grid or StreamGrid()
        self._shapes: dict[Path | str, tuple[int, ...]] = {}
        self._counts: Counter[str] = Counter()
        self._empty_names: list[str] = []

    def _list_other_videos(self) -> list[Path]:
        """Return the stream's files that this import neither reads nor writes."""
        stems = [path[:-4] for path in list_feature_files(self._stream_dir) if path.endswith(".npy")]
        # NAME_flow.npy beside NAME_rgb.npy is another type of feature, and no video of the stream.
        paths = [
            self._stream_dir / f"{stem}.npy"
            for stem in stems
            if stem not in self._videos and split_feature_key(stem)[0] not in self._videos
        ]
        return [path for path in paths if path not in self._source_paths]

    def _choose_grid(self) -> StreamGrid | None:
        """Return the grid from the options, and from the first video or record that has one, if any."""
        key = None
        for video in self._videos.values():
            with suppress(BadFileError):  # `_stage_video` reports it.
                array, key, centers = self._read_video(video)
                if grid := infer_grid(array, key, centers):
                    if self._source_grid and (centers is None or self._is_output(video)):
                        break
                    if centers is not None and self._stored_grid and is_on_grid(centers, self._stored_grid):
                        grid = self._stored_grid
                    return override_grid(grid, self._options)
                if centers is None and array.size:
                    break
        if self._source_grid is None and self._options.hop is None:
            if key in ("r21d", "s3d") or (self._stored_grid or StreamGrid()).hop != 1:
                raise AVVPError(
                    f"{video} does not record the time between its rows. Pass it as --hop; for "
                    "video_features, it is step_size/fps."
                )
            logger.warning("The source records no hop, so each row is taken as 1 s. If not, pass --hop.")
            if self._options.first_center is None:
                return self._stored_grid
        return override_grid(self._source_grid or StreamGrid(), self._options)

    def _is_output(self, video: SourceVideo) -> bool:
        return video.path == self._stream_dir / f"{video.name}.npy"

    def _read_video(self, video: SourceVideo) -> tuple[np.ndarray, str | None, np.ndarray | None]:
        """Return the features with time first, their key, and their rows' centers if there are timestamps."""
        stored, key, timestamps = video.read(self._options.key)
        if not stored.size:
            return stored, key, None
        time_axis = self._options.time_axis
        if time_axis and self._is_output(video) and _hash_array(stored) in self._transposed_hashes:
            time_axis = 0
        array = order_axes(stored, time_axis)
        return array, key, None if timestamps is None else compute_row_centers(timestamps, len(array))

    def _stage_video(self, video: SourceVideo) -> None:
        array, _, centers = self._read_video(video)
        if not array.size:  # video_features writes one for a video that is shorter than a window.
            self._empty_names.append(video.name)
            return
        is_output = self._is_output(video)
        is_lossless = is_output or (self._is_in_place and video.path.suffix == ".npy")
        if centers is not None and not is_on_grid(centers, self._grid):
            if self._options.hop is None or is_output:
                raise BadFileError(
                    f"has timestamps that do not fit a hop of {self._grid.hop:g} s; to resample every video "
                    "to one hop, pass --hop and --pattern"
                )
            array, is_lossless = resample_rows(array, centers, self._grid), False
        self._shapes[str(video)] = array.shape

        filename = f"{video.name}.npy"
        output_path = self._stream_dir / filename
        is_stored = _is_stored(output_path, array)
        if not is_output and output_path.exists() and (not is_stored or output_path in self._source_paths):
            raise BadFileError(f"would replace other features in {output_path}; move or delete that file")
        self._counts["unchanged" if is_stored else "written"] += 1
        if not is_stored:
            self._transaction.write(filename, _serialize_array(array))
        if is_lossless and self._options.time_axis:
            self._transposed_hashes.add(_hash_array(array))
        if is_lossless and not is_output:
            self._transaction.delete(video.path.relative_to(self._stream_dir).as_posix())
            self._renamed_names.setdefault(self._options.pattern or "", []).append(video.name)

    def _check_row_shapes(self) -> tuple[int, ...]:
        """Return the shape of a row. Raise unless it is the same in all of the stream's videos."""
        shapes = dict(self._shapes)
        for path in self._other_paths:
            with suppress(BadFileError):  # `avvp check` reports it.
                shapes[path] = order_axes(map_array(str(path)), None).shape
        examples = {shape[1:]: f"{source} has shape {shape}" for source, shape in shapes.items()}
        if len(examples) > 1:
            raise AVVPError(
                f"A stream has one feature width, but {' and '.join(list(examples.values())[:2])}. "
                + (
                    "If the arrays are (width, time), pass --time-axis 1."
                    if len({shape[0] for shape in self._shapes.values()}) == 1 and not self._options.time_axis
                    else "Check --time-axis, select the files with --pattern, or use another --out."
                )
            )
        return next(iter(examples))

    def _check_grid(self) -> None:
        stored, grid = self._stored_grid or StreamGrid(), self._grid
        if self._other_paths and not np.allclose(
            (stored.hop, stored.first_center), (grid.hop, grid.first_center), rtol=1e-6
        ):
            raise AVVPError(
                f"{self._other_paths[0]} is in a stream with --hop {stored.hop:.9g} --first-center "
                f"{stored.first_center:.9g}, but the new features have --hop {grid.hop:.9g} --first-center "
                f"{grid.first_center:.9g}. A stream has one grid. Correct the flags or use another --out."
            )

    def run(self) -> ImportSummary:
        self._check_grid()
        errors = []
        with show_progress("Importing features", len(self._videos)) as advance:
            for video in self._videos.values():
                try:
                    self._stage_video(video)
                except BadFileError as error:
                    errors.append(f"{video} {error}.")
                advance(1)
        if errors:
            heading = f"Nothing was imported, because of {len(errors):,} of {len(self._videos):,} videos:"
            raise AVVPError("\n  ".join([heading, *errors[:_MAX_LISTED_ERRORS]]))
        if self._empty_names:
            message = f"These videos have no rows: {format_truncated_list(self._empty_names)}."
            if not self._shapes:
                raise AVVPError(f"{message} Extract their features again.")
            logger.warning(f"{message} They are skipped.")
        row_shape = self._check_row_shapes()

        if self._options.time_axis and self._is_in_place and not self._counts["written"]:
            logger.info(
                f"The arrays were already transposed. To transpose them again, delete "
                f"{self._stream_dir / _HISTORY_FILENAME}."
            )
        if self._transposed_hashes or self._renamed_names:
            history = {"transposed": sorted(self._transposed_hashes), "renamed": self._renamed_names}
            self._transaction.write(
                _HISTORY_FILENAME, json.dumps({"format_version": FORMAT_VERSION, **history}).encode()
            )
        if self._known_grid:  # `avvp check` trusts a record, so an assumed hop gets none.
            write_stream_grid(self._transaction.staging_dir, self._known_grid)
            self._transaction.move_staged_file(GRID_FILENAME)
        self._transaction.commit()
        return ImportSummary(self._counts["written"], self._counts["unchanged"], row_shape, self._grid)


def _clean_up(stream_dir: Path, created_dirs: list[Path]) -> None:
    discard_uncommitted_files(stream_dir)
    # An empty directory would count as a modality.
    for directory in created_dirs[:1]:
        with suppress(OSError):
            directory.rmdir()
    remove_unused_directories(created_dirs[1:])


def import_features(source: Path, root: Path, modality: str, options: ImportOptions) -> ImportSummary:
    """Write `source`'s features to `root/features/MODALITY`. Repeating a call changes nothing."""
    if not source.exists():
        raise AVVPError(f"{source} does not exist. Give the directory or the file that holds the features.")
    stream_dir = (root / "features" / modality).resolve()
    created_dirs = list_missing_directories(stream_dir)
    with lock_directory(root / "features"), ExitStack() as lifetime:
        if (config_path := get_extractor_config_path(root)).exists():
            raise AVVPError(
                f"{config_path} says that `avvp extract` wrote this data root's features, and imported ones "
                "cannot be mixed with them. Use another --out, and import the extracted ones there too."
            )
        recover_transaction(stream_dir)
        lifetime.callback(_clean_up, stream_dir, created_dirs)
        return _StreamImporter(source.resolve(), stream_dir, options, lifetime).run()
