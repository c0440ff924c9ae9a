"""The rows of a benchmark: configs with their sweeps, suites, and finished runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from avvp_zoo.benchmark.row_names import split_named_directories
from avvp_zoo.benchmark.run_evaluator import is_decoder_threshold
from avvp_zoo.benchmark.suites import SUITES
from avvp_zoo.config import find_config, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.registry import MODELS, get_registered_class, is_registered, validate_module_config
from avvp_zoo.utils.hashing import hash_values


@dataclass
class Experiment:
    """One table row: a config with one value of each swept key, and a run directory for each seed."""

    label: str
    config: Path | None = None  # None for runs that are already finished
    options: Mapping[str, Any] = field(default_factory=dict)
    run_dirs: dict[int, Path] = field(default_factory=dict)
    swept: Mapping[str, Any] = field(default_factory=dict)

    @property
    def data_root(self) -> Path | None:
        """The current data root, which may differ from the one recorded in the runs."""
        root = self.options.get("data_root")
        return None if root is None else Path(root)

    @property
    def features_dir(self) -> str | None:
        """The current `dataset.features_dir`, which may also differ from the recorded one."""
        if self.config is None:
            return self.options.get("dataset.features_dir")
        return load_settings(self.config, self.options, imports=False).dataset.get("features_dir")

    def list_finished_runs(self) -> list[Path]:
        return [run_dir for run_dir in self.run_dirs.values() if _is_finished(run_dir)]


def _is_finished(run_dir: Path) -> bool:
    return RunDirectory(run_dir).is_finished()


def _hash_protocol_without_seed(protocol: Mapping[str, Any]) -> str:
    """Return a hash shared by all seeds of one experiment. The first release stored no fingerprint."""
    # The fingerprint covers the content of `features_dir`, whose path may change between seeds.
    dataset = {key: value for key, value in protocol["dataset"].items() if key != "features_dir"}
    return hash_values(dataset, [protocol.get(key) for key in ("fingerprint", "config", "model", "videos")])


def _index_runs_by_seed(label: str, run_dirs: Sequence[Path]) -> dict[int, Path]:
    protocols = [RunDirectory(run_dir).read_results()["protocol"] for run_dir in run_dirs]
    run_dir_by_seed = {protocol["seed"]: run_dir for protocol, run_dir in zip(protocols, run_dirs)}
    if len(run_dir_by_seed) < len(run_dirs) or len(set(map(_hash_protocol_without_seed, protocols))) > 1:
        raise AVVPError(
            f"The runs of {label} ({format_truncated_list(run_dirs)}) are not different seeds of one config "
            "on one dataset, so they cannot share a row. Pass each as a separate argument."
        )
    return run_dir_by_seed


def _read_finished_experiment(argument: str) -> Experiment | None:
    """Parse a run directory, a directory of seeds, or NAME=DIR,DIR. Return None for any other `argument`."""
    label = Path(argument).as_posix()
    directories = [Path(argument)]
    if not Path(argument).exists() and "=" in argument:
        label, directories = split_named_directories(argument)
    elif not Path(argument).is_dir():
        return None
    finished_dirs = [
        [directory] if _is_finished(directory) else sorted(filter(_is_finished, directory.glob("*")))
        for directory in directories
    ]
    if not any(finished_dirs) and label == Path(argument).as_posix():
        return None  # A directory may have the same name as a config.
    run_dirs = [
        run_dir
        for directory, matches in zip(directories, finished_dirs)
        for run_dir in matches or [directory]
    ]
    return Experiment(label, run_dirs=_index_runs_by_seed(label, run_dirs))


def _merge_seeds(experiments: Sequence[Experiment], separate_labels: Sequence[str]) -> list[Experiment]:
    """Merge single runs that differ only in their seed into one row, labelled with their config's name."""
    merged: list[Experiment] = []
    first_by_hash: dict[str, Experiment] = {}
    for experiment in experiments:
        run_dirs = list(experiment.run_dirs.values())
        if [run_dir.as_posix() for run_dir in run_dirs] != [
            experiment.label
        ] or experiment.label in separate_labels:
            merged.append(experiment)
            continue
        protocol = RunDirectory(run_dirs[0]).read_results()["protocol"]
        first = first_by_hash.setdefault(_hash_protocol_without_seed(protocol), experiment)
        if first is experiment or first.run_dirs.keys() & experiment.run_dirs.keys():
            merged.append(experiment)
        else:
            first.run_dirs |= experiment.run_dirs
            name = protocol["config"]
            first.label = first.label if any(other.label == name for other in experiments) else name
    return merged


def _abbreviate_key(key: str, keys: Mapping[str, Any]) -> str:
    leaf_key = key.rpartition(".")[2]
    return leaf_key if sum(other.rpartition(".")[2] == leaf_key for other in keys) == 1 else key


def _list_rescorable_keys(settings: Settings, swept: Mapping[str, Any]) -> list[str]:
    """Return the swept keys that need no separate training, since stored probabilities can be rescored."""
    thresholds = list(filter(is_decoder_threshold, swept))
    if not thresholds or not is_registered(MODELS, decoder := settings.model["decoder"]):
        return []
    validate_module_config(MODELS, decoder)
    reads_extras = getattr(get_registered_class(MODELS, decoder), "needs", ())
    return [] if reads_extras else thresholds


def _expand_sweeps(
    config: str, name: str | None, options: Mapping[str, Any], sweeps: Mapping[str, Sequence[Any]]
) -> Iterator[Experiment]:
    for values in product(*sweeps.values()):
        swept = dict(zip(sweeps, values))
        settings = load_settings(config, {**options, **swept}, imports=False)
        label = " ".join(
            [
                name or settings.name,
                *(f"{_abbreviate_key(key, sweeps)}={value}" for key, value in swept.items()),
            ]
        )
        rescorable_keys = _list_rescorable_keys(settings, swept)
        training_options = {key: value for key, value in swept.items() if key not in rescorable_keys}
        yield Experiment(label, find_config(config), {**options, **training_options}, swept=swept)


def list_experiments(
    configs: Sequence[str],
    options: Mapping[str, Any],
    sweeps: Mapping[str, Any],
    separate_labels: Sequence[str] = (),
) -> list[Experiment]:
    """List a benchmark's rows. Each of `configs` may also be a suite, or finished runs.

    Runs whose label is in `separate_labels` are not merged with other seeds.
    """
    if {"randomness.seed", "work_dir", "resume"} & {*options, *sweeps}:
        raise AVVPError(
            "A benchmark sets each run's seed and work directory itself, so randomness.seed, work_dir and "
            "resume cannot be set or swept. Use --seeds and --work-dir instead."
        )
    sweeps = {key: values if isinstance(values, list | tuple) else [values] for key, values in sweeps.items()}
    experiments: dict[str, Experiment] = {}
    for argument in dict.fromkeys(configs):
        if finished_experiment := _read_finished_experiment(argument):
            new_experiments = [replace(finished_experiment, options=options)]
        else:
            rows = SUITES[argument].rows.items() if argument in SUITES else [(None, argument)]
            new_experiments = [
                experiment
                for name, config in rows
                for experiment in _expand_sweeps(config, name, options, sweeps)
            ]
        for experiment in new_experiments:
            duplicate = experiments.get(experiment.label)
            if duplicate and (duplicate.config != experiment.config or experiment.config is None):
                experiment.label = f"{experiment.label} ({argument})"
            experiments[experiment.label] = experiment
    return _merge_seeds(list(experiments.values()), separate_labels)
