"""Recovering the use of labels by modality from files that did not record it as supervision."""

from typing import Any

import numpy as np

from avvp_zoo.evaluation.score_table import MODALITY_LABELS_NOTE


def upgrade_checkpoint_lineage(stored: dict[str, Any]) -> None:
    """Mark the lineage of a version 3 checkpoint whose fingerprint covers labels by modality."""
    if "train labels by modality" in (stored["fingerprint"] or {}):
        stored["lineage"]["modality_labels"] = np.array(True)


def upgrade_summary_row(row: dict[str, Any]) -> None:
    """Mark a version 4 row of an unchanged built-in LFAV config, all of which use labels by modality."""
    if row.get("dataset") == "LFAV" and row.get("built_in"):
        row["notes"] = [MODALITY_LABELS_NOTE, *row["notes"]]
        if row.get("supervision", "video labels") in ("video labels", "pseudo labels"):
            row["supervision"] = "labels by modality"
