"""The units and the formatting of inference costs. Importing this does not import torch."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from avvp_zoo.errors import AVVPError

LATENCY = "latency_ms"
COSTS = ("parameters", "flops", LATENCY)
DEFAULT_SEGMENTS = 10  # the length of an LLP video
_SIGNIFICANT_DIGITS = 3
_PREFIXES = ("", "k", "M", "G", "T")


def check_segment_count(segments: int) -> None:
    if not isinstance(segments, int) or segments < 1:
        raise AVVPError(f"The number of segments to profile must be an integer >= 1, got {segments!r}.")


def round_cost(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def format_cost(key: str, value: float, signed: bool = False) -> str:
    """Return `value` with three significant digits. A count has an SI prefix, as in `1.13 M`."""
    value = round_cost(value)
    exponent = math.floor(math.log10(abs(value))) if value else 0
    is_count = key != LATENCY
    prefix_index = min(max(exponent // 3, 0), len(_PREFIXES) - 1) if is_count else 0
    decimals = max(_SIGNIFICANT_DIGITS - 1 - exponent + 3 * prefix_index, 0)
    if is_count and not prefix_index:
        decimals = 0
    return (
        f"{value / 1000**prefix_index:{'+' if signed else ''}.{decimals}f} {_PREFIXES[prefix_index]}".strip()
    )


def describe_conditions(profile: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    """Return sentences on how the costs in `keys` were measured, given the fields of a `Profile`."""
    sentences = [f"Costs are those of inference on one video of {profile['segments']:,} segments."]
    if "flops" in keys:
        sentences.append("FLOPs count a multiply-add as 2, so they are twice the MACs.")
    if profile[LATENCY] is not None:
        sentences.append(
            f"Latency is the median in {profile['precision']} on {profile['device']}, with "
            f"{profile['threads']} CPU thread(s)."
        )
    return sentences
