"""`avvp init`: from a directory of videos and their labels to the tables of a `custom` data root."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from avvp_zoo.annotations.annotation import Annotation, LabelOptions, is_timed
from avvp_zoo.annotations.matching import VideoMatcher, read_labels
from avvp_zoo.annotations.media_checks import fit_annotations_to_media
from avvp_zoo.annotations.root_tables import (
    AnnotationsByVideo,
    TableTexts,
    back_up_changed_tables,
    build_label_tables,
    check_no_user_tables,
    has_modality_labels,
)
from avvp_zoo.annotations.splitting import choose_splits
from avvp_zoo.data import Custom
from avvp_zoo.data.datasets.class_list import ClassListLike, format_classes, parse_class_list, read_classes
from avvp_zoo.data.tables import Lookup, normalize_name
from avvp_zoo.errors import AVVPError, format_truncated_list, suggest_name
from avvp_zoo.extraction.naming import find_videos, read_extracted_videos
from avvp_zoo.structures import SPLITS
from avvp_zoo.utils.console import escape_unprintable, format_columns, logger
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.manifest import GeneratedFileManifest
from avvp_zoo.utils.paths import PathLike

_CLASSES_FILE = "classes.txt"
_MANIFEST_FILE = ".init.json"
_DEFAULT_FRACTIONS = (0.15, 0.15)
_MIN_VIDEOS_FOR_HOLDOUT = 10  # in total, unless the user gives the fractions


@dataclass(frozen=True)
class DataRoot:
    """A summary of what `init_data_root` wrote. Printing it shows each split's videos by class.

    Attributes:
        folder: The data root.
        classes: The C class names.
        labels: The video-level labels, as an (N, C) boolean array in the order of `splits`.
        splits: Each video's split (`train`, `val` or `test`), by its name.
        notes: Notices for the user, such as which videos were skipped.
    """

    folder: Path
    classes: list[str]
    labels: np.ndarray
    splits: dict[str, str]
    notes: list[str]

    def __str__(self) -> str:
        split_masks = [
            np.array([video_split == split for video_split in self.splits.values()]) for split in SPLITS
        ]
        counts = [["videos", *(str(mask.sum()) for mask in split_masks)]]
        counts += [
            [escape_unprintable(name), *(str(column[mask].sum()) for mask in split_masks)]
            for name, column in zip(self.classes, self.labels.T)
            if self.labels.any()
        ]
        return "\n".join([format_columns([["", *SPLITS], *counts]), *self.notes, f"{self.folder} is ready."])


def _collect_classes(annotations: AnnotationsByVideo) -> list[str]:
    """Return the classes that the labels name. Spellings that differ in case or spacing are one class."""
    spellings: dict[str, str] = {}
    for annotation in (
        annotation for video_annotations in annotations.values() for annotation in video_annotations
    ):
        spellings.setdefault(normalize_name(annotation.label), " ".join(annotation.label.split()))
    if not spellings:
        raise AVVPError(
            "The label files name no class. Fill in their labels, or give the classes with --classes."
        )
    keys = sorted(spellings)
    if plural_pairs := [
        f"{spellings[key]!r} and {spellings[next_key]!r}"
        for key, next_key in pairwise(keys)
        if next_key in (f"{key}s", f"{key}es")
    ]:
        logger.warning(
            "These labels differ only by a plural ending, and count as different classes: "
            f"{format_truncated_list(plural_pairs)}. If a pair means one class, use one spelling in the "
            "label files."
        )
    return [spellings[key] for key in keys]


def _normalize_labels(
    annotations: AnnotationsByVideo, classes: list[str], class_modalities: Mapping[str, str]
) -> dict[str, list[Annotation]]:
    """Replace each label by its class name. `class_modalities` lists the classes with a single modality."""
    lookup = Lookup(classes)
    normalized: dict[str, list[Annotation]] = {name: [] for name in annotations}
    for name, annotation in (
        (name, annotation)
        for name, video_annotations in annotations.items()
        for annotation in video_annotations
    ):
        if (index := lookup.find_index(annotation.label)) is None:
            raise AVVPError(
                f"The video {name} has the label {annotation.label!r}, which is not among the classes. "
                f"{suggest_name(annotation.label, classes)} Correct the label, or add the class to --classes "
                "or classes.txt."
            )
        modality = class_modalities.get(classes[index], annotation.modality)
        if annotation.modality not in (None, modality):
            raise AVVPError(
                f"The video {name} has {annotation.label!r} labelled as {annotation.modality}, but --classes "
                f"marks that class as {modality} only. Correct the label, or remove the (heard) or (seen) "
                "from the class."
            )
        normalized[name].append(Annotation(classes[index], modality, annotation.span))
    return normalized


def _resolve_fractions(
    val: float | None, test: float | None, manifest: GeneratedFileManifest, videos: Collection[str]
) -> tuple[float, float]:
    """Return the validation and test fractions for new videos, and store explicit ones in `manifest`."""
    previous_fractions = tuple(manifest.notes.get("shares", _DEFAULT_FRACTIONS))
    fractions = (
        previous_fractions[0] if val is None else val,
        previous_fractions[1] if test is None else test,
    )
    if not (min(fractions) >= 0 and sum(fractions) <= 1):
        raise AVVPError(
            f"--val {fractions[0]:g} and --test {fractions[1]:g} must be fractions from 0 to 1 that sum to "
            "at most 1, such as 0.15 each."
        )
    if fractions != previous_fractions and manifest.notes.get("splits", {}).keys() >= set(videos):
        raise AVVPError(
            f"--val and --test apply only to new videos, and every video in {manifest.directory} already has "
            "a split. Videos never change splits, because a model may have been trained on them. To split "
            "them differently, choose another --out and copy features/ into it."
        )
    if val is not None or test is not None:
        manifest.notes["shares"] = fractions
    return fractions if "shares" in manifest.notes or len(videos) >= _MIN_VIDEOS_FOR_HOLDOUT else (0, 0)


def _assign_splits(
    annotations: AnnotationsByVideo,
    labels: np.ndarray,
    directories: list[Path],
    holdout_fractions: tuple[float, float],
    previous_splits: Mapping[str, str],
) -> tuple[dict[str, str], list[str]]:
    """Return each video's split, and notes. A video keeps its split, as a model may have trained on it."""
    is_timed_video = np.array(
        [
            bool(video_annotations) and is_timed(video_annotations)
            for video_annotations in annotations.values()
        ]
    )
    fixed_splits = {
        video_index: previous_splits[name]
        for video_index, name in enumerate(annotations)
        if name in previous_splits
    }
    # The timed videos are stratified like a class.
    splits, is_grouped = choose_splits(
        np.column_stack([labels, is_timed_video]), list(directories), holdout_fractions, fixed_splits
    )
    notes = ["Videos from the same directory were put in the same split."] if is_grouped else []
    if not is_grouped and len(set(directories)) > 1 and set(splits) != {"train"}:
        notes.append(
            "Videos from the same directory may be in different splits, because the directories are too few "
            "or too uneven to be assigned as groups."
        )
    if "val" not in splits:
        notes.append("There is no validation split, so train with --no-validate.")
    is_held_out = np.array(splits) != "train"
    if (timed_count := is_timed_video[is_held_out].sum()) < (is_held_out & labels.any(1)).sum():
        notes.append(
            f"Only {timed_count:,} of the {is_held_out.sum():,} validation and test videos have event times. "
            "All are scored on video-level labels; segment and event scores need event times."
        )
    return dict(zip(annotations, splits)), notes


def _describe_labelled_splits(labelled_splits: Mapping[str, str], splits: Mapping[str, str]) -> list[str]:
    if conflicting_names := [name for name, split in labelled_splits.items() if splits[name] != split]:
        return [
            f"The labels assign {format_truncated_list(conflicting_names)} to other splits, but videos never "
            "change splits. To use the labels' splits, choose another --out."
        ]
    if labelled_splits:
        return [
            f"The labels give the split of {len(labelled_splits):,} video(s); --column split= ignores it."
        ]
    return []


def _describe_labels(annotations: AnnotationsByVideo, video_count: int) -> list[str]:
    notes = []
    if unlabelled_count := video_count - len(annotations):
        notes.append(
            f"{unlabelled_count:,} video(s) are not named in the label files, so they are in no split."
        )
    if partly_timed_names := [
        name
        for name, video_annotations in annotations.items()
        if not is_timed(video_annotations) and any(annotation.span for annotation in video_annotations)
    ]:
        notes.append(
            f"In {format_truncated_list(partly_timed_names)}, only some labels have event times, so just the "
            "video-level labels are used. To use a video's times, give them for every label and modality."
        )
    if no_modality_count := sum(
        1
        for video_annotations in annotations.values()
        for annotation in video_annotations
        if annotation.span and not annotation.modality
    ):
        notes.append(f"{no_modality_count:,} event(s) have no modality, so they count as audio and visual.")
    if has_modality_labels(annotations):
        notes.append(
            "Some labels have a modality but no times, so the modalities of all labels and events become "
            "training targets. A label with neither a modality nor times may be audio, visual or both."
        )
    return notes


def _find_media_files(
    videos: PathLike | Iterable[PathLike], root: Path
) -> tuple[dict[str, Path], VideoMatcher]:
    """Return the media files by name, and a matcher that also covers videos that only have features."""
    extracted = read_extracted_videos(root)
    paths = {name: path for path, name in find_videos(videos, extracted).items()}
    if missing_paths := [path for path in paths.values() if not path.is_file()]:
        raise AVVPError(f"Cannot find {format_truncated_list(missing_paths)}. Check the path.")
    moved_paths = {
        name: source_video.path
        for name, source_video in extracted.items()
        if name not in paths and not source_video.is_at_stored_path()
    }
    return paths, VideoMatcher(paths | moved_paths, missing_names=list(moved_paths))


def _build_tables(
    videos: Sequence[PathLike],
    manifest: GeneratedFileManifest,
    sources: Sequence[Path],
    classes: ClassListLike | None,
    fractions: tuple[float | None, float | None],
    options: LabelOptions,
) -> tuple[DataRoot, TableTexts]:
    """Return the summary and the tables of the data root of `manifest`, without writing anything."""
    root = manifest.directory
    paths, matcher = _find_media_files(videos, root)
    class_names = read_classes(root / _CLASSES_FILE) if (root / _CLASSES_FILE).exists() else []
    if classes is not None:
        class_names, _, manifest.notes["only"] = parse_class_list(classes)
    uses_class_file = classes is None and manifest.is_user_edited(_CLASSES_FILE)
    if sources:
        has_explicit_classes = classes is not None or uses_class_file
        required_classes = class_names if has_explicit_classes else []
        root_seconds = Custom(root).grid.seconds
        options = replace(
            options, classes=class_names, segment_seconds=None if root_seconds == 1 else root_seconds
        )
        annotations, labelled_splits, labelled_seconds = read_labels(
            sources, matcher, options, required_classes
        )
        if not annotations:
            raise AVVPError(
                f"No video is labelled in {format_truncated_list(sources)}. Add a row for each video, or "
                "finish some reviews with `avvp review`."
            )
        class_names = class_names if has_explicit_classes else _collect_classes(annotations)
        annotations = {name: annotations[name] for name in matcher.paths if name in annotations}
        annotations = _normalize_labels(annotations, class_names, manifest.notes.get("only", {}))
        annotations |= {
            name: fit_annotations_to_media(
                name, annotations[name], path, max(root_seconds, labelled_seconds or 0)
            )
            for name, path in paths.items()
            if name in annotations
        }
    elif manifest.notes.get("splits"):
        raise AVVPError(
            f"{root} already has labels, which running without --labels would erase. Give --labels again, or "
            "choose another --out."
        )
    else:
        class_names = class_names or parse_class_list(None).names
        annotations = {name: [] for name in paths}

    class_indices = {name: index for index, name in enumerate(class_names)}
    labels = np.zeros((len(annotations), len(class_names)), bool)
    for video_index, video_annotations in enumerate(annotations.values()):
        labels[video_index, [class_indices[annotation.label] for annotation in video_annotations]] = True
    if sources:
        directories = [matcher.paths[name].parent for name in annotations]
        holdout_fractions = _resolve_fractions(*fractions, manifest, annotations)
        previous_splits = manifest.notes.get("splits", {})
        fixed_splits = labelled_splits | previous_splits
        splits, notes = _assign_splits(annotations, labels, directories, holdout_fractions, fixed_splits)
        notes += _describe_labelled_splits(labelled_splits, splits)
        if labelled_seconds not in (None, 1, root_seconds):
            notes.append(
                f"The events were labelled on segments of {labelled_seconds:g} s. To train on those, run "
                f"`avvp extract` with --segment-seconds {labelled_seconds:g}."
            )
        manifest.notes["splits"] = previous_splits | splits
    else:
        splits = dict.fromkeys(annotations, "train")
        notes = [
            "No --labels were given, so every video is in the train split with no label. The classes are "
            f"{format_truncated_list(class_names, 5)}."
        ]
        if class_modalities := manifest.notes.get("only"):
            notes.append(f'For zero-shot configs, add --cfg-options "model.encoder.only={class_modalities}".')

    texts = build_label_tables(annotations, splits)
    if not uses_class_file:
        texts[_CLASSES_FILE] = format_classes(class_names)
    notes = _describe_labels(annotations, len(paths.keys() | annotations)) + notes
    return DataRoot(root, class_names, labels, splits, notes), texts


def init_data_root(
    videos: PathLike | Iterable[PathLike],
    out: PathLike,
    labels: PathLike | Sequence[PathLike] = (),
    classes: ClassListLike | None = None,
    val: float | None = None,
    test: float | None = None,
    columns: Mapping[str, str] | None = None,
    tiers: Sequence[str] = (),
    frame_rate: float = LabelOptions.frame_rate,
) -> DataRoot:
    """Create or update a `custom` data root from videos and their labels, as `avvp init` does.

    It writes the class list, the train, validation and test splits, and any event times. It extracts no
    features. A video keeps the split that an earlier call gave it, and a table that you wrote or edited is
    never overwritten.

    Args:
        videos: Video or audio files, or directories to search for them.
        out: The data root to write to.
        labels: Spreadsheets, ActivityNet-style JSON, directories of reviewed predictions, or files from ELAN,
            Audacity, Raven, BORIS or Label Studio. If several label one video, the last is used. With none,
            every video goes into the train split with no label.
        classes: Class names, as a list, as text with commas between them, or as a file with one on each line.
            By default they come from a `classes.txt` that you wrote in `out`, or else from the labels, or
            else they are LLP's.
        val: The fraction of new videos that go into the validation split. By default it is the one that was
            last given for this data root, or 0.15. With fewer than 10 videos, none is held out unless `val`
            or `test` is given.
        test: The same for the test split.
        columns: The headers of any spreadsheet columns that are not recognised, as in `{"label": "Taxon"}`.
            The keys are `file`, `label`, `start`, `end`, `duration`, `modality`, `present` and `split`.
            The key `ignore` lists the headers to skip, with commas between them.
        tiers: The names of the ELAN tiers that hold the classes. By default they are detected.
        frame_rate: The `frameRate` of a Label Studio project's Video tag, which its exports do not record.

    Returns:
        A summary of the classes, labels and splits that were written.
    """
    root = Path(out)
    inputs = [videos] if isinstance(videos, str | os.PathLike) else list(videos)
    sources = [Path(path) for path in ([labels] if isinstance(labels, str | os.PathLike) else labels)]
    arguments = (sources, classes, (val, test), LabelOptions((), columns or {}, tiers, frame_rate))
    # Locking creates the directory, so a new root is built first: invalid input must leave nothing behind.
    tables = None
    if not root.exists():
        manifest = GeneratedFileManifest(root / _MANIFEST_FILE)
        tables = _build_tables(inputs, manifest, *arguments)
    with lock_directory(root, "init"):
        if tables is None or (root / _MANIFEST_FILE).exists():
            manifest = GeneratedFileManifest(root / _MANIFEST_FILE)
            tables = _build_tables(inputs, manifest, *arguments)
        summary, texts = tables
        check_no_user_tables(manifest, texts)
        summary.notes.extend(back_up_changed_tables(root, texts))
        manifest.write(texts)
    return summary
