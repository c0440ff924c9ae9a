"""Search spaces: parsing and validating them, and converting them to Optuna's distributions."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from avvp_zoo.config.settings import Settings, TrainingSettings, get_config_keys
from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.writing import to_json_compatible

type Params = dict[str, Any]  # a value for each dotted key of a space

_SEARCHABLE_GROUPS = (
    *(field.name for field in fields(TrainingSettings)),
    "stages",
    "load_from",
    "text_encoders",
)
# These define the objective, so the scores for different values are not comparable.
_OBJECTIVE_KEYS = (
    "selection_metric", "validate", "dataset", "dataset.type", "dataset.segment_seconds", "dataset.modality",
)  # fmt: skip


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def __str__(self) -> str:
        return f"one of {', '.join(map(repr, self.values))}"

    def count_values(self) -> float:
        return len(self.values)

    def list_probe_values(self) -> list[Any]:
        return self.values

    def build_distribution(self) -> BaseDistribution:
        return CategoricalDistribution(range(len(self.values)))  # Optuna's choices cannot be dicts or lists.

    def encode_value(self, value: Any) -> Any:
        return [json.dumps(choice) for choice in self.values].index(json.dumps(value))

    def decode_value(self, index: Any) -> Any:
        return self.values[index]


@dataclass(frozen=True)
class Interval:
    """A closed interval, of integers if its bounds are."""

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        kind = "an integer" if isinstance(self.low, int) else "a float"
        return f"{kind} from {self.low} to {self.high}{' on a log scale' if self.log else ''}"

    def count_values(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf

    def list_probe_values(self) -> list[Any]:
        return [self.low, self.high]

    def build_distribution(self) -> BaseDistribution:
        if isinstance(self.low, int):
            return IntDistribution(self.low, int(self.high), log=self.log)
        return FloatDistribution(self.low, self.high, log=self.log)

    def encode_value(self, value: Any) -> Any:
        return value

    def decode_value(self, value: Any) -> Any:
        return value


type Space = dict[str, Choices | Interval]


def _parse_interval(key: str, spec: str, current_value: Any) -> Interval:
    bounds = spec.removeprefix("log:").split(":")
    has_integer_bounds = all(re.fullmatch(r"[-+]?[0-9]+", bound) for bound in bounds)
    try:
        low, high = map(int if has_integer_bounds and not isinstance(current_value, float) else float, bounds)
    except ValueError:
        raise AVVPError(
            f"--space {key} must be a list of two or more values, LOW:HIGH or log:LOW:HIGH, got {spec!r}. "
            "Set a single value with --cfg-options."
        ) from None
    is_log = spec.startswith("log:")
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        raise AVVPError(f"--space {key} needs finite bounds with {'0 < ' * is_log}LOW < HIGH, got {spec!r}.")
    return Interval(low, high, is_log)


def _parse_choices(key: str, spec: Sequence[Any]) -> Choices:
    values = to_json_compatible(list(spec))
    if len(values) < 2 or len(set(map(json.dumps, values))) < len(values):
        raise AVVPError(
            f"--space {key} needs two or more distinct values, got {values!r}. Set a single value with "
            "--cfg-options."
        )
    return Choices(values)


def _check_key(key: str) -> None:
    group = key.partition(".")[0]
    if group == "randomness":
        raise AVVPError(f"--space cannot search {key}. All trials share one seed, which --seed sets.")
    if key in _OBJECTIVE_KEYS:
        raise AVVPError(
            f"--space cannot search {key}, because it changes what the validation score measures. Run a "
            "separate search for each value."
        )
    if group in get_config_keys("") and group not in _SEARCHABLE_GROUPS:
        raise AVVPError(
            f"--space cannot search {key}, which is no hyperparameter. Set it with --cfg-options."
        )


def parse_space(specs: Mapping[str, Any], settings: Settings) -> Space:
    """Return the space, sorted by key so that the order of the arguments does not affect sampling."""
    if not specs:
        raise AVVPError("The search space is empty. Add a key, as in --space model.width=128,256.")
    space: Space = {}
    config = settings.to_config()
    for key, spec in sorted(specs.items()):
        _check_key(key)
        current_value: Any = config
        for name in key.split("."):
            current_value = current_value.get(name) if isinstance(current_value, dict) else None
        is_list = isinstance(spec, list | tuple | range)
        space[key] = _parse_choices(key, spec) if is_list else _parse_interval(key, str(spec), current_value)
    return space


def list_probes(space: Space) -> list[Params]:
    """Return a few points that together contain every choice and both bounds of every interval."""
    values = {key: dimension.list_probe_values() for key, dimension in space.items()}
    return [
        {key: key_values[index % len(key_values)] for key, key_values in values.items()}
        for index in range(max(map(len, values.values())))
    ]
