"""The files that a data root already contains, checked against the video IDs in its annotations."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from avvp_zoo.data import open_dataset
from avvp_zoo.data.downloads.catalogue import RELEASES, Annotation
from avvp_zoo.errors import AVVPError
from avvp_zoo.structures import SPLITS
from avvp_zoo.utils.hashing import compute_file_sha256
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

# Lists the required files that the unpacked archives lack. Without it, such an archive would be downloaded
# on every run.
_RECEIPT_FILE = ".unpacked.json"
_RECEIPT_VERSION = 2


def has_annotation(root: Path, annotation: Annotation) -> bool:
    path = root / annotation.path
    if path.exists() and compute_file_sha256(path) != annotation.sha256:
        raise AVVPError(
            f"{path} differs from the published file (by its SHA-256 checksum) and was not replaced. "
            "Move it away and run the command again, or choose another --data-root."
        )
    return path.exists()


def list_file_names(root: Path, pattern: str) -> set[str]:
    return {path.name for path in root.glob(pattern) if not path.name.startswith(".")}


class Inventory:
    def __init__(self, dataset_name: str, root: Path) -> None:
        self.dataset_name = dataset_name
        self.root = root

    @property
    def has_annotations(self) -> bool:
        annotations = RELEASES[self.dataset_name].annotations
        return all((self.root / annotation.path).exists() for annotation in annotations)

    @cached_property
    def _video_ids(self) -> set[str]:
        dataset = open_dataset(self.dataset_name, self.root)
        # LLP's event tables also name clips that are in no split, and need no features.
        splits = filter(dataset.has_split, SPLITS)
        return {dataset.stem(name) for split in splits for name in dataset.videos(split).names}

    def list_required_files(self, pattern: str) -> set[str]:
        """Return the file names that the splits need for `pattern`. Requires `has_annotations`."""
        name = PurePosixPath(pattern).name
        return {name.replace("*", video_id) for video_id in self._video_ids} if "*" in name else {name}

    def is_complete(self, pattern: str, use_receipt: bool = True) -> bool:
        """Return whether every required file exists or, until the annotations are downloaded, any file.

        Args:
            use_receipt: Whether to accept the absence of files that the published archive lacks.
        """
        file_names = list_file_names(self.root, pattern)
        if not file_names or not self.has_annotations:
            return bool(file_names)
        missing_files = self.list_required_files(pattern) - file_names
        return not missing_files or (
            use_receipt and missing_files <= set(self._read_receipt().get(pattern, ()))
        )

    def record_unavailable_files(self, unavailable_files: Mapping[str, list[str]]) -> None:
        """Store the required file names that an archive lacks, by pattern."""
        receipt = {
            "format_version": _RECEIPT_VERSION,
            "unavailable": {**self._read_receipt(), **unavailable_files},
        }
        write_json(self.root / _RECEIPT_FILE, receipt)

    def _read_receipt(self) -> dict[str, list[str]]:
        path = self.root / _RECEIPT_FILE
        receipt = read_json(path) if path.exists() else {}
        if "format_version" in receipt:
            check_format_version(path, receipt["format_version"], _RECEIPT_VERSION)
            return receipt["unavailable"]
        # Version 1 holds each archive's file count. If that many files exist, the archive lacks the others.
        return {
            pattern: sorted(self.list_required_files(pattern) - file_names)
            for pattern, file_count in receipt.items()
            if len(file_names := list_file_names(self.root, pattern)) >= file_count
        }
