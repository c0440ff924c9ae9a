"""The state of a search, and its `study.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import to_json_compatible, write_json

FORMAT_VERSION = 1
_FILENAME = "study.json"
_IDENTITY_DESCRIPTIONS = {
    "space": "--space",
    "seed": "--seed",
    "min_epochs": "--min-epochs",
    "fingerprints": "config, data or code",
}

type Curve = Sequence[Sequence[Any]]  # (epoch, best validation score so far) for each validated epoch


@dataclass
class Trial:
    """One training run of a search.

    Attributes:
        number: Its position in the search, from 1. Its work directory is `trial_NUMBER`.
        params: Its values by dotted key.
        history_count: The number of preceding trials whose results its sampling and pruning use.
        state: `complete`, `pruned` or `failed`, or `running` until it has ended.
        score: Its best validation score, or None if it has failed.
        epochs: The number of epochs that it trained.
        curve: The epoch and the best score so far, for each validated epoch.
        error: The error message, if it has failed.
    """

    number: int
    params: dict[str, Any]
    history_count: int
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    epochs: int = 0
    curve: Curve = field(default_factory=list)
    error: str | None = None


def read_trials(work_dir: Path, identity: Mapping[str, Any]) -> list[Trial]:
    """Return the trials in `work_dir`. Raise if they belong to a search with another `identity`."""
    path = work_dir / _FILENAME
    if not path.exists():
        if any(work_dir.glob("trial_*")):
            raise AVVPError(f"{work_dir} holds trials but no {_FILENAME}. Choose another --work-dir.")
        return []
    record = read_json(path)
    check_format_version(path, record.get("format_version"), FORMAT_VERSION)
    for key, value in to_json_compatible(identity).items():
        if record[key] != value:
            detail = "" if key == "fingerprints" else f" ({record[key]})"
            raise AVVPError(
                f"{work_dir} holds a search with a different {_IDENTITY_DESCRIPTIONS[key]}{detail}, whose "
                "trials cannot be mixed with new ones. Undo the change, or choose another --work-dir."
            )
    return [Trial(**trial) for trial in record["trials"]]


def write_trials(work_dir: Path, identity: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    record = {"format_version": FORMAT_VERSION, **identity, "trials": [asdict(trial) for trial in trials]}
    write_json(work_dir / _FILENAME, record)
