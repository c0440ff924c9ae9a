"""The table of a search's trials, and the config of its best one."""

import os
from collections.abc import Sequence
from pathlib import Path
from pprint import pformat
from typing import Any

from avvp_zoo.config.plugins import find_import_file
from avvp_zoo.config.settings import Settings
from avvp_zoo.tuning.study import Trial
from avvp_zoo.utils.console import escape_unprintable
from avvp_zoo.utils.writing import write_text

# A bare name is a path under these keys. Under any other it may equal a directory's name by chance.
_PATH_KEYS = (
    "data_root", "features_dir", "pseudo_labels", "noise_ratios", "load_from", "labels", "checkpoint", "file",
    "model", "pretrained",
)  # fmt: skip


def format_value(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def format_params(params: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in params.items())


def rank_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Sort trials from best to worst: complete, pruned, then failed. A tie goes to the earlier trial."""
    return sorted(
        trials, key=lambda trial: (trial.state != "complete", trial.score is None, -(trial.score or 0))
    )


def build_trial_cells(trials: Sequence[Trial], metric: str, exact: bool = False) -> list[list[str]]:
    """Return the table's header and rows. With `exact`, no number is rounded."""
    cells = [["trial", *trials[0].params, f"validation {metric}", "epochs", "state"]]
    for trial in rank_trials(trials):
        values = map(str if exact else format_value, trial.params.values())
        score = "" if trial.score is None else format(trial.score, "" if exact else ".2f")
        cells.append([str(trial.number), *values, score, str(trial.epochs), trial.state])
    return cells


def _make_paths_absolute(value: Any, key: str = "") -> Any:
    """Return a config value in which each relative path that exists is absolute."""
    if isinstance(value, dict):
        return {name: _make_paths_absolute(child, str(name)) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_make_paths_absolute(child, key) for child in value)
    # Unlike Path's, this function accepts any string, such as a long prompt.
    if isinstance(value, str) and os.path.exists(value):  # noqa: PTH110
        is_path = key.rpartition(".")[2] in _PATH_KEYS or len(Path(value).parts) > 1 or Path(value).suffix
        return str(Path(value).absolute()) if is_path else value
    return value


def _format_literal(value: Any, column: int) -> str:
    return pformat(value, width=110 - column, sort_dicts=False).replace("\n", "\n" + " " * column)


def write_best_config(path: Path, settings: Settings, imports: Sequence[str], trial: Trial) -> None:
    """Write `settings` as a config that has no base and no relative path, so it runs from any directory."""
    config_dir = settings.file and settings.file.parent
    modules = [
        *(find_import_file(name, None) or name for name in imports),
        *(find_import_file(name, config_dir) or name for name in settings.custom_imports.modules),
    ]
    config = _make_paths_absolute(settings.to_config() | {"work_dir": None, "resume": False})
    config["custom_imports"]["imports"] = list(dict.fromkeys(map(str, modules)))
    comments = [
        f"{settings.name} with the values that `avvp tune` chose on validation, in trial {trial.number}:",
        *(f"  {key} = {value!r}" for key, value in trial.params.items()),
    ]
    lines = [f"# {escape_unprintable(comment)}" for comment in comments]
    if modules:  # A package, or a module's own imports, may lie in either directory.
        search_dirs = [str(directory.absolute()) for directory in (config_dir, Path()) if directory]
        lines += ["import sys", f"sys.path += {list(dict.fromkeys(search_dirs))!r}"]
    # MMEngine's `pretty_text` sorts the keys, and the order of the losses affects the weights.
    lines += [f"{key} = {_format_literal(value, len(key) + 3)}" for key, value in config.items()]
    write_text(path, "\n".join([*lines, ""]))
