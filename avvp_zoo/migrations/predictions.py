"""Upgrading the prediction files of `avvp predict`."""

from typing import Any


def fill_missing_prediction_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Add to a prediction file the fields that earlier releases did not write."""
    certainty = min((event["confidence"] for event in stored["events"]), default=1.0)
    return {"certainty": certainty, "id": "", "request": "", "content": "", "segment_seconds": 1.0, **stored}
