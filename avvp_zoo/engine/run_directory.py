"""The file layout of a run, and a finished run. Importing this does not import torch."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avvp_zoo.checkpoints.locations import BEST_FILENAME
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import atomic_write, write_json, write_text

RESULTS_VERSION = 4
_HISTORY_VERSION = 1


@dataclass
class RunDirectory:
    """The files of a run in any state: not started, interrupted or finished."""

    folder: Path

    def __post_init__(self) -> None:
        self.best = self.folder / BEST_FILENAME
        self.timeline = self.folder / "timeline.png"
        self.console_log = self.folder / "console.log"
        self.results_file = self.folder / "results.json"
        self._history_file = self.folder / "history.json"

    def get_dump_path(self, split: str) -> Path:
        return self.folder / f"{split}.npz"

    def get_config_path(self, name: str) -> Path:
        return self.folder / f"{name}.py"

    def get_checkpoint_path(self, epoch: int) -> Path:
        return self.folder / f"epoch_{epoch}.pth"

    def list_saved_epochs(self) -> list[int]:
        suffixes = [path.stem.removeprefix("epoch_") for path in self.folder.glob("epoch_*.pth")]
        return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())

    def find_last_checkpoint(self) -> Path | None:
        return self.get_checkpoint_path(epochs[-1]) if (epochs := self.list_saved_epochs()) else None

    def is_finished(self) -> bool:
        return self.results_file.exists()

    def has_run(self) -> bool:
        return bool(self.list_saved_epochs()) or self.best.exists() or self.is_finished()

    def read_results(self) -> dict[str, Any]:
        """Return the content of `results.json`, migrated to the current format."""
        from avvp_zoo import migrations  # It imports the configs, which a reader of dumps does not need.

        if not self.is_finished():
            raise AVVPError(
                f"{self.folder} holds no results.json. Pass the work directory of a finished `avvp train`."
            )
        results = read_json(self.results_file)
        if not isinstance(results, dict) or not isinstance(results.get("protocol"), dict):
            raise AVVPError(
                f"{self.results_file} was not written by `avvp train`. Pass the work directory of a "
                "finished run."
            )
        version = results["protocol"].get("format_version")
        check_format_version(self.results_file, version, RESULTS_VERSION)
        for step_version in range(version, RESULTS_VERSION):
            migrations.RESULTS_STEPS[step_version](results)
        migrations.warn_of_untrained_heads(self.folder, results["protocol"])
        return results

    def read_history(self) -> list[dict[str, Any]]:
        stored = read_json(self._history_file)
        check_format_version(self._history_file, stored.get("format_version"), _HISTORY_VERSION)
        return stored["epochs"]

    def write_history(self, epochs: list[dict[str, Any]]) -> None:
        """Write the history, and MMEngine's pointer to the checkpoint of its last epoch."""
        write_json(self._history_file, {"format_version": _HISTORY_VERSION, "epochs": epochs})
        if (last := self.get_checkpoint_path(epochs[-1]["epoch"])).exists():
            write_text(self.folder / "last_checkpoint", str(last))

    def archive_results(self, epoch_count: int) -> None:
        """Move a finished run's results into a subdirectory, before further epochs invalidate them."""
        if not self.is_finished():
            return
        # `results.json` marks a directory as finished, so it is copied last and deleted first.
        result_paths = [self.get_dump_path("val"), self.get_dump_path("test"), self.results_file]
        for path in filter(Path.exists, [self.best, self._history_file, *result_paths]):
            with (
                atomic_write(self.folder / f"after_{epoch_count}_epochs" / path.name) as destination,
                path.open("rb") as source,
            ):
                shutil.copyfileobj(source, destination)
        for path in reversed(result_paths):
            path.unlink(missing_ok=True)


@dataclass
class Run(RunDirectory):
    """A finished call of `train` or `test`.

    Attributes:
        folder: The directory that holds `results.json`.
        results: The content of that file: each split's scores under its name, and how they were obtained
            under `protocol`.
    """

    results: dict[str, Any]

    @property
    def protocol(self) -> dict[str, Any]:
        return self.results["protocol"]
