"""Datasets annotated in LLP's tables: one of video labels per split, one of events per modality."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import ClassVar

import numpy as np

from avvp_zoo.data.datasets.base import Dataset, Videos, has_enough_timed_videos
from avvp_zoo.data.tables import (
    MODALITY_FLAGS,
    Lookup,
    Table,
    VideoLookup,
    find_table,
    normalize_name,
    read_events,
    read_table,
    strip_extension,
)
from avvp_zoo.data.tables.events import TIME_COLUMNS, clear_absent_rows, parse_events, read_row_modality
from avvp_zoo.data.tables.noise_ratios import read_noise_ratios
from avvp_zoo.data.tables.unused_columns import check_unused_columns
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.structures import MODALITIES, Events
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.reading import read_text


def _build_modality_labels(
    table: Table, row_videos: list[int], row_labels: list[list[int]], shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return the (N, 2, C) labels by modality, or None unless a row has a modality but no event times.

    An event with no modality counts as both. A row with neither a modality nor times leaves its labels'
    modality unknown, so another row's `audio` does not rule out `visual`.
    """
    if "modality" not in table.columns:
        return None
    event_rows = set(table.find_timed_rows())
    labelled_rows = [row for row, labels in enumerate(row_labels) if labels]
    if not any(table.columns["modality"][row] for row in labelled_rows if row not in event_rows):
        return None
    modality_labels = np.zeros((shape[0], 2, shape[1]), bool)
    is_unspecified = np.zeros(shape, bool)
    for row in labelled_rows:
        if table.columns["modality"][row]:
            modality_labels[row_videos[row], :, row_labels[row]] |= MODALITY_FLAGS[
                read_row_modality(table, row)
            ]
        elif row in event_rows:
            modality_labels[row_videos[row], :, row_labels[row]] = True
        else:
            is_unspecified[row_videos[row], row_labels[row]] = True
    return modality_labels & (modality_labels.all(1) | ~is_unspecified)[:, None]


class TabularDataset(Dataset):
    split_files: ClassVar[dict[str, str]]
    event_files: ClassVar[dict[str, str]]
    times_are_optional = False

    def __init__(self, root: Path, noise_ratios: str | None = None) -> None:
        super().__init__(root)
        self._noise_ratio_file = noise_ratios
        self._videos: dict[str, Videos] = {}
        self._events: dict[str, Events] = {}
        self._timed_tables: list[Table] = []  # the rows with event times in each split's table
        self._untimed_names: set[str] = set()  # the videos with `no` in a column `timed`

    def has_files(self, name: str) -> bool:
        """Return whether a video of exactly this name exists, whether or not a split lists it."""
        return False

    def _find_table(self, file: str) -> Path:
        return find_table(self.root / file)

    def has_split(self, split: str) -> bool:
        """Return whether the split's table exists and lists any video."""
        if split not in self._videos:
            path = self._find_table(self.split_files[split])
            if not path.exists() or (path.suffix != ".xlsx" and not re.search(r"\w", read_text(path))):
                return False
            self._videos[split] = self._read_videos(path)
        return bool(self._videos[split].names)

    def videos(self, split: str) -> Videos:
        if not self.has_split(split):
            path = self.require_path(self._find_table(self.split_files[split]))
            raise AVVPError(f"{path} lists no video. {self.how_to_get}")
        return self._videos[split]

    def _read_videos(self, path: Path) -> Videos:
        classes = Lookup(self.classes)
        table = read_table(path, ["filename", "event_labels"], (*TIME_COLUMNS, "timed", "present"), classes)
        table = clear_absent_rows(table)
        has_event_tables = self._has_event_tables()
        check_unused_columns(table, ("onset", "offset") if has_event_tables else ())
        # Times with no modality column do not override the event tables, which have one for each modality.
        if {"onset", "offset"} <= table.columns.keys() and (
            "modality" in table.columns or not has_event_tables
        ):
            self._timed_tables.append(table.select(table.find_timed_rows()))
        # A video may be listed on several rows, with one label each.
        video_indices: dict[str, int] = {}
        filenames: dict[str, str] = {}
        row_videos = []
        row_labels = []
        for row, filename in enumerate(table.columns["filename"]):
            if not filename or min(filename) < " ":
                raise table.make_error(
                    row, f"{filename!r} is not a filename. Check the separators and quotation marks."
                )
            name = strip_extension(filename)
            if name != filename and self.has_files(filename):
                name = filename
            if name != filename and filenames.setdefault(name, filename).lower() != filename.lower():
                raise table.make_error(
                    row,
                    f"{filename} and {filenames[name]} differ only in their extension, so they would share "
                    "their feature files. Rename one.",
                )
            if "timed" in table.columns and normalize_name(table.columns["timed"][row]) == "no":
                self._untimed_names.add(name)
            row_videos.append(video_indices.setdefault(name, len(video_indices)))
            row_labels.append(table.parse_labels(row, classes))
        labels = np.zeros((len(video_indices), len(self.classes)), bool)
        for video, class_indices in zip(row_videos, row_labels):
            labels[video, class_indices] = True
        modality_labels = _build_modality_labels(table, row_videos, row_labels, labels.shape)
        return Videos(list(video_indices), labels, modality_labels)

    def _has_event_tables(self) -> bool:
        return any(self._find_table(file).exists() for file in self.event_files.values())

    def _iter_event_sources(self) -> Iterator[tuple[Path, list[str], Events]]:
        for table in self._timed_tables:
            yield table.path, *parse_events(table, self.classes, "audio-visual")
        if self.times_are_optional and not self._has_event_tables():
            return
        for modality in MODALITIES:
            path = self._find_table(self.event_files[modality])
            if path.exists() or self._requires_event_table(modality):
                yield path, *read_events(self.require_path(path), self.classes, modality)

    def _requires_event_table(self, modality: str) -> bool:
        return True

    @cached_property
    def _annotations(self) -> tuple[list[str], Events]:
        """Return the listed videos followed by any that only the event tables name, and all events."""
        listed_names = super().get_all_names()
        lookup = VideoLookup(listed_names)
        unlisted_names = dict[str, None]()
        event_sets = [Events.create_empty()]
        for path, event_names, events in self._iter_event_sources():
            indices = [lookup.find_index(name) for name in event_names]
            unmatched = [name for name, index in zip(event_names, indices) if index is None]
            if unknown := [
                name
                for name in unmatched
                if not (self.has_files(name) or self.has_files(strip_extension(name)))
            ]:
                raise AVVPError(
                    f"{path} names {len(unknown):,} video(s) that no split lists and that have no features: "
                    f"{format_truncated_list(unknown)}. {suggest_name(unknown[0], listed_names)} Correct the "
                    "names, or delete those rows."
                )
            unlisted_names |= dict.fromkeys(unmatched)
            resolved_names = [
                name if index is None else listed_names[index] for name, index in zip(event_names, indices)
            ]
            event_sets.append(events.renumber(resolved_names, [*listed_names, *unlisted_names]))
        events = Events.join(event_sets)
        self._warn_about_invalid_rows(events, list(unlisted_names))
        return [*listed_names, *unlisted_names], events

    def _warn_about_invalid_rows(self, events: Events, unlisted: list[str]) -> None:
        columns = (events.video, events.label, events.onset, events.offset, events.modalities[:, 0])
        distinct = set(zip(*(column.tolist() for column in columns)))
        # In a dataset that is not a published benchmark, empty events raise an error instead.
        empty_count = int((events.offset <= events.onset).sum()) if self.published_faults else 0
        problem_counts = {
            "event(s) that do not end after they start are ignored": empty_count,
            "repeated row(s) count once": len(events) - len(distinct),
            f"video(s) that no split lists are ignored ({format_truncated_list(unlisted, 1)})": len(unlisted),
        }
        if messages := [f"{count:,} {problem}" for problem, count in problem_counts.items() if count]:
            logger.warning(f"{' and '.join(self.event_files.values())}: {'; '.join(messages)}.")

    def events(self, split: str) -> Events:
        if split not in self._events:
            names, events = self._annotations
            self._events[split] = events.renumber(names, self.videos(split).names)
        return self._events[split]

    def training_events(self) -> Events:
        self.videos("train")
        return (
            self.events("train") if self._timed_tables or self._has_event_tables() else Events.create_empty()
        )

    def get_timed_names(self, split: str) -> list[str]:
        """Return all videos that are not marked as untimed, unless no held-out video has any event."""
        videos = self.videos(split)
        held_out_events = (
            len(TabularDataset.events(self, held_out_split))  # An override may read the features.
            for held_out_split in ("val", "test")
            if self.has_split(held_out_split)
        )
        if self.times_are_optional and videos.labels.any() and not any(held_out_events):
            return []
        return [name for name in videos.names if name not in self._untimed_names]

    def has_times(self, split: str) -> bool:
        return has_enough_timed_videos(len(self.get_timed_names(split)), len(self.videos(split).names))

    def get_single_modality(self) -> str | None:
        if modality := super().get_single_modality():
            return modality
        present = list(compress(MODALITIES, np.array(self._annotations[1].modalities.any(0))))
        return present[0] if self.times_are_optional and len(present) == 1 else None

    def get_all_names(self) -> list[str]:
        return self._annotations[0]

    def get_noise_ratios(self) -> np.ndarray | None:
        if self._noise_ratio_file is None:
            return None
        return read_noise_ratios(Path(self._noise_ratio_file), self.classes)
