"""Outputs that were recorded from the authors' code. README.md says how."""

import json
import zlib
from pathlib import Path

import numpy as np

GOLDEN_DIR = Path(__file__).parent


def load_manifest(method):
    return json.loads((GOLDEN_DIR / f"{method}.json").read_text())


def load_recorded_outputs(method):
    with np.load(GOLDEN_DIR / f"{method}.npz") as archive:
        return dict(archive)


def generate_tensor(name, shape):
    """Return the weight or input called `name`. The name is the seed, so the values need not be stored."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.startswith("input."):
        return values.astype(np.float32)
    if len(shape) > 1:
        values /= np.sqrt(shape[-1])
    elif "norm" in name and name.endswith("weight"):
        values = 1 + 0.1 * values
    else:
        values *= 0.1
    return values.astype(np.float32)


def generate_tensors(method, group):
    """Return a manifest's `inputs`, or a network's state dict in its authors' layout."""
    prefix = "input." if group == "inputs" else f"{group}."
    return {key: generate_tensor(prefix + key, shape) for key, shape in load_manifest(method)[group].items()}
