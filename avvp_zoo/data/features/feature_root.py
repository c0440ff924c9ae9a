"""The features that `avvp extract` or `avvp import-features` wrote, in a `custom` root or for a benchmark."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.features.array_file import BadFileError, map_array
from avvp_zoo.data.features.extractor_config import format_extractor_config, read_extractor_config
from avvp_zoo.data.features.time_grid import StreamGrid, TimeResampler, read_stream_grid
from avvp_zoo.data.importing.transaction import check_import_finished
from avvp_zoo.structures import MIN_TAIL_SECONDS, MODALITIES, Grid
from avvp_zoo.utils.paths import PathLike

_SHAPE_SAMPLE_SIZE = 8


def _has_frame_axis(stream_dir: Path) -> bool:
    """Return whether any of a few files has more than two axes of size > 1.

    In such a stream, (1, F, D) is a video of one row. In any other, it is F rows and a batch axis.
    """
    for path in sorted(stream_dir.glob("*.npy"), key=str)[:_SHAPE_SAMPLE_SIZE]:
        with suppress(BadFileError):
            if sum(size > 1 for size in map_array(str(path)).shape) > 2:
                return True
    return False


class FeatureRoot:
    """A directory with `features/MODALITY/NAME.npy`, and any extractor config and time grids."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()

    def get_stream_dir(self, modality: str) -> Path:
        return self.path / "features" / modality

    def get_extractor_config(self) -> dict[str, Any] | None:
        return read_extractor_config(self.path)[0]

    def list_stored_modalities(self) -> list[str]:
        """Return the modalities that have a directory. A broken symbolic link counts as one."""
        return [modality for modality in MODALITIES if os.path.lexists(self.get_stream_dir(modality))]

    def resolve_modalities(self, is_annotated: Callable[[str], bool] = lambda _: True) -> tuple[str, ...]:
        """Return the modalities that must have features, so that a lost directory is reported as missing.

        Args:
            is_annotated: Whether a modality has annotations. An extractor config takes precedence.
        """
        stored = self.list_stored_modalities()
        if len(stored) != 1:
            return MODALITIES
        config = self.get_extractor_config()
        is_expected = config.get if config else is_annotated
        return tuple(modality for modality in MODALITIES if modality in stored or is_expected(modality))

    @cached_property
    def recorded_grids(self) -> dict[str, StreamGrid | None]:
        """The time grid of each stored modality, or None if it has no record."""
        return {
            modality: read_stream_grid(self.get_stream_dir(modality))
            for modality in self.list_stored_modalities()
        }

    def get_stream_grid(self, modality: str) -> StreamGrid:
        return self.recorded_grids.get(modality) or StreamGrid()

    def get_common_hop(self, modalities: Sequence[str]) -> float:
        """Return the hop of the stored streams among `modalities` if they agree, and otherwise 1 s."""
        hops = {self.get_stream_grid(name).hop for name in modalities if name in self.recorded_grids}
        return float(hops.pop()) if len(hops) == 1 else 1.0

    def get_max_tail_seconds(self) -> float:
        """Return how long a video may last after its last row, as extractors drop an incomplete window."""
        grids = [grid for grid in self.recorded_grids.values() if grid and grid != StreamGrid()]
        return max([MIN_TAIL_SECONDS, *(max(grid.hop, 2 * grid.first_center) for grid in grids)])

    @cached_property
    def _frame_modalities(self) -> set[str]:
        return {modality for modality in MODALITIES if _has_frame_axis(self.get_stream_dir(modality))}

    def get_streams(
        self, grid: Grid, modalities: Sequence[str], file_stems: Mapping[str, str] | None = None
    ) -> dict[str, FeatureFiles]:
        """Return one stream for each extractor, resampled onto `grid`."""
        _, widths = read_extractor_config(self.path)
        streams = {}
        for modality in modalities:
            check_import_finished(self.get_stream_dir(modality))
            stream_widths = widths.get(modality, [])
            options: dict[str, Any] = {
                "modality": modality,
                "folder": self.get_stream_dir(modality),
                "resampler": TimeResampler.create(self.get_stream_grid(modality), grid),
                "file_stems": file_stems or {},
            }
            if len(stream_widths) < 2:
                squeeze = not stream_widths and modality not in self._frame_modalities
                streams[modality] = FeatureFiles(**options, squeeze=squeeze)
                continue
            for number, columns in enumerate(pairwise(accumulate([0, *stream_widths])), 1):
                shape = (None, sum(stream_widths))
                streams[f"{modality}{number}"] = FeatureFiles(**options, shape=shape, columns=columns)
        return streams

    def list_file_stems(self) -> list[str]:
        """Return the sorted names of the videos that have a file in any modality."""
        paths = (path for modality in MODALITIES for path in self.get_stream_dir(modality).glob("*.npy"))
        return sorted({path.stem for path in paths})

    def describe(self) -> str:
        """Return the extractors or, for imported features, the directory's name without its parents."""
        config = self.get_extractor_config()
        return format_extractor_config(config) if config else self.path.resolve().name

    def format_missing_hint(self) -> str:
        return (
            f"dataset.features_dir={self.path} needs features/{{audio,visual}}/NAME.npy. Write them with "
            f"`avvp extract` or `avvp import-features`, with --out {self.path}."
        )
