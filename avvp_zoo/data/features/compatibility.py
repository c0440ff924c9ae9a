"""Checks that a split is compatible with a trained model."""

import numpy as np

from avvp_zoo.data.features.extractor_config import format_extractor_config
from avvp_zoo.data.features.identity import Identities, Match, hash_stems
from avvp_zoo.data.features.packing import read_sketch
from avvp_zoo.data.features.scale import describe_scale_mismatch
from avvp_zoo.data.splits import SplitData
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.structures import DataSpec, Lineage
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.local_paths import matches_stored

_USAGE_BY_SPLIT = {"train": "was trained on", "val": "had its epoch chosen on"}
_MAX_RELATIVE_SKETCH_ERROR = 0.02


def check_feature_compatibility(spec: DataSpec, data: SplitData, source: object) -> None:
    """Reject features that were extracted differently from those that `source` was trained on."""
    dataset = data.dataset
    inputs = data.get_input_specs()
    extractor_config = data.dataset.get_extractor_config()

    def build_mismatch_error(description: str, expected: object, actual: object) -> AVVPError:
        return AVVPError(
            f"{source} was trained on {description} {expected}, but {dataset.root} has {actual}. Use "
            "features from the extractors that it was trained with."
        )

    if spec.recipe and extractor_config and not matches_stored(spec.recipe, extractor_config):
        raise build_mismatch_error(
            "features from", format_extractor_config(spec.recipe), format_extractor_config(extractor_config)
        )
    if spec.modalities != dataset.modalities:
        raise build_mismatch_error(
            "the modalities", " and ".join(spec.modalities), " and ".join(dataset.modalities)
        )
    if spec.grid != dataset.grid:
        raise AVVPError(
            f"{source} was trained on segments of {spec.grid.seconds:g} s, but {dataset.root} is read in "
            f"segments of {dataset.grid.seconds:g} s. Read it on the model's grid, as "
            f"dataset.segment_seconds={spec.grid.seconds:g} does for a `custom` root, or fine-tune the model "
            "with load_from."
        )
    expected_widths, actual_widths = (
        [(stream_spec.modality, stream_spec.width) for stream_spec in specs.values()]
        for specs in (spec.inputs, inputs)
    )
    if expected_widths != actual_widths:
        raise build_mismatch_error("feature widths", expected_widths, actual_widths)
    for train_spec, (stream, split_spec) in zip(spec.inputs.values(), inputs.items()):
        if mismatch := describe_scale_mismatch(
            train_spec, split_spec, len(data), same_extractors=bool(spec.recipe and extractor_config)
        ):
            raise AVVPError(
                f"The {stream} features in {dataset.root} are unlike those that {source} was trained on: "
                f"{mismatch}. Extract and scale them in the same way."
            )
    if bool(spec.recipe) != bool(extractor_config):
        logger.warning(
            f"Cannot check that the features in {dataset.root} come from the extractors that {source} was "
            "trained with, because only one of the two has a feature recipe."
        )


def _has_matching_files(data: SplitData, match: Match, name: str) -> bool:
    """Return whether the dataset's video `name` has the features in `match`. Absent files count as equal."""
    dataset = data.dataset
    (length,) = dataset.get_segment_counts([name], dataset.grid)
    for position, (stream, files) in enumerate(dataset.features().items()):
        expected = data.features[stream].file_stats.sketches[match.query_index]
        if match.stream in (None, position) and expected.any():
            actual = read_sketch(files, dataset.stem(name), length)
            max_error = _MAX_RELATIVE_SKETCH_ERROR * np.linalg.norm(expected)
            if actual.any() and np.linalg.norm(actual - expected) > max_error:
                return False
    return True


def _find_leaked_videos(used_videos: Identities, used_split: str, data: SplitData) -> list[str]:
    """Return the names of the videos in `data` that are among `used_videos`, in any stream.

    A match with another video of the dataset's own `used_split` is a property of the dataset, which every
    model that trains on it shares. It is accepted if `open_checked_splits` accepts it: in only some streams,
    or within `published_duplicates`.
    """
    dataset = data.dataset
    videos = data.get_identities()
    matches = [*videos.iter_matches(used_videos), *videos.iter_stream_matches(used_videos)]
    listed_names = dataset.videos(used_split).names if matches and dataset.has_split(used_split) else []
    name_by_hash = dict(zip(hash_stems(list(map(dataset.stem, listed_names))).tolist(), listed_names))
    leaked_indices, duplicate_indices = set[int](), set[int]()
    for match in matches:
        name_hashes = used_videos.names[match.reference_indices].tolist()
        is_listed = name_by_hash.keys() >= set(name_hashes)
        if not is_listed or not _has_matching_files(data, match, name_by_hash[name_hashes[0]]):
            leaked_indices.add(match.query_index)
        elif match.stream is None:
            duplicate_indices.add(match.query_index)
    if len(duplicate_indices) > dataset.published_duplicates * len(data):
        leaked_indices |= duplicate_indices
    return [data.names[index] for index in sorted(leaked_indices)]


def check_no_leakage(lineage: Lineage, data: SplitData, source: object) -> None:
    """Reject videos that `source` or its teachers were trained or selected on, under any name."""
    for used_split in {"val": ["train"], "test": ["train", "val"]}.get(data.split, []):
        if used_split not in lineage.seen:
            continue
        if names := _find_leaked_videos(lineage.seen[used_split], used_split, data):
            raise AVVPError(
                f"{source} {_USAGE_BY_SPLIT[used_split]} {len(names):,} of the {len(data):,} "
                f"{data.split} videos in {data.dataset.root}: {format_truncated_list(names)}. Scores on them "
                f"would be too high. Remove them from the {data.split} split, or train again without them."
            )


def check_data_compatibility(spec: DataSpec, data: SplitData, source: object) -> None:
    if spec.classes != (classes := data.dataset.classes):
        raise AVVPError(
            f"{source} was trained on the classes {format_truncated_list(spec.classes, 30)}, but "
            f"{data.dataset.root} has {format_truncated_list(classes, 30)}. Use a dataset with the same "
            "classes in the same order."
        )
    check_feature_compatibility(spec, data, source)
    check_no_leakage(spec.lineage, data, source)
