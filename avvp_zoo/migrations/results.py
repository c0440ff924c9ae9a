"""Upgrading `results.json`. Each step raises the content by one format version, in place."""

from collections.abc import Callable
from typing import Any

from avvp_zoo.config import list_configs, load_settings
from avvp_zoo.migrations.checkpoints import infer_legacy_grid, migrate_cats_settings
from avvp_zoo.structures import MODALITIES
from avvp_zoo.utils.writing import to_json_compatible


def _upgrade_version_1(stored: dict[str, Any]) -> None:
    """Add the fields that version 1 lacked. It recorded no schedule, and no defaults of the model."""
    protocol = stored["protocol"]
    path = list_configs().get(protocol["config"])
    built_in = None if path is None else load_settings(path)
    stored_configs = [protocol["model"], protocol["dataset"]]
    protocol["built_in"] = (
        built_in is not None and to_json_compatible([built_in.model, built_in.dataset]) == stored_configs
    )
    protocol |= {
        "fingerprint": None,
        "timed_videos": 0,
        "labels_tuned_on_validation": False,
        "labels_only": False,
    }


def _upgrade_version_2(stored: dict[str, Any]) -> None:
    """Turn the counts that were stored as text, such as "1,108 of 1,200", into numbers."""

    def parse_counts(text: str) -> list[int]:
        return [int(count.replace(",", "")) for count in text.split(" of ")]

    protocol = stored["protocol"]
    protocol["model"] = migrate_cats_settings(protocol["model"])
    protocol["listed_videos"] = {
        split: parse_counts(text)[1] for split, text in protocol.pop("coverage").items()
    }
    protocol["classes"], protocol["listed_classes"] = (
        parse_counts(protocol["classes"]) if "classes" in protocol else [None] * 2
    )
    protocol["teacher_chosen_on_validation"] = None  # not recorded


def _upgrade_version_3(stored: dict[str, Any]) -> None:
    """Add the fields of version 4. Only LFAV's option tells that `modality_labels` were used."""
    protocol = stored["protocol"]
    protocol["modality_labels"] = protocol["dataset"].get("modality_labels") or None
    protocol["grid"] = infer_legacy_grid(protocol["dataset"], protocol.get("data_root"))
    protocol |= {"modalities": list(MODALITIES), "replaced_features": None, "inference_parameters": None}


RESULTS_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {
    1: _upgrade_version_1,
    2: _upgrade_version_2,
    3: _upgrade_version_3,
}
