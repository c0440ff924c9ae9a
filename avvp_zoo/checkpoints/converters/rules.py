"""How a converter describes the authors' checkpoint."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Each rule is (source prefix pattern, target prefix), and the first match applies. A target of None drops a
# tensor that the authors' code never uses. Tensors with the same target, each with an `[index]` in it, are
# merged in index order.
type Rules = list[tuple[str, str | None]]


class Converter(NamedTuple):
    configs: list[str]  # the built-in configs that such weights may fit
    networks: Mapping[str, Rules]  # by their key in the file; a bare state dict is `model`
    tuned_on_validation: bool = False  # the method's pseudo labels have thresholds from validation events
    window: int = 10  # the number of segments in the longest training video
    uses_event_times: bool = False  # the weights were trained on the training split's event times


def prefix_targets(prefix: str, rules: Rules) -> Rules:
    return [(pattern, target and f"{prefix}.{target}") for pattern, target in rules]


def nest_rules(source: str, target: str, rules: Rules) -> Rules:
    """Return the `rules` of a submodule at the `source` and `target` prefixes. Only `source` has groups."""
    return [(source + pattern, inner_target and target + inner_target) for pattern, inner_target in rules]


def rename_key(rules: Rules, key: str) -> tuple[str, int] | None:
    """Return the target key of a tensor, and its index among the shards of that key."""
    for pattern, replacement in rules:
        if re.match(pattern, key):
            if replacement is None:
                return None
            name = re.sub(pattern, replacement, key, count=1)
            index_match = re.search(r"\[(\d+)\]", name)
            return (name.replace(index_match[0], ""), int(index_match[1])) if index_match else (name, 0)
    raise KeyError(key)
