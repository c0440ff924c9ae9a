"""The manifest of a prediction directory's exports, which also records the modalities that were predicted."""

from collections.abc import Collection
from pathlib import Path

from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.manifest import GeneratedFileManifest

EXPORT_MANIFEST_FILE = ".exports.json"


def record_modalities(manifest: GeneratedFileManifest, modalities: Collection[str]) -> None:
    manifest.notes["modalities"] = [name for name in MODALITIES if name in modalities]


def read_exported_modalities(table_path: Path) -> tuple[str, ...]:
    """Return the modalities behind a table that `avvp predict` exported, or both for any other table."""
    manifest_path = table_path.parent / EXPORT_MANIFEST_FILE
    if not manifest_path.is_file():
        return MODALITIES
    manifest = GeneratedFileManifest(manifest_path)
    if not manifest.has_written(table_path.name) or manifest.is_user_edited(table_path.name):
        return MODALITIES
    return tuple(name for name in MODALITIES if name in manifest.notes.get("modalities", [])) or MODALITIES
