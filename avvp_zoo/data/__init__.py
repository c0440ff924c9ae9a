"""Datasets: the locations of their annotations and features, and how those are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avvp_zoo.data.datasets.ave import AVE
from avvp_zoo.data.datasets.base import Dataset, FeatureFiles, Videos
from avvp_zoo.data.datasets.custom import Custom
from avvp_zoo.data.datasets.demo import Demo
from avvp_zoo.data.datasets.lfav import LFAV
from avvp_zoo.data.datasets.llp import LLP
from avvp_zoo.data.datasets.unav100 import UnAV100
from avvp_zoo.registry import DATASETS
from avvp_zoo.utils.paths import PathLike, get_cache_dir


def open_dataset(dataset: str | Mapping[str, Any], data_root: PathLike | None = None) -> Dataset:
    """Open a dataset. Its annotations and features are read only when they are needed.

    Args:
        dataset: A registered name (`llp`, `unav100`, `lfav`, `ave`, `custom`, `demo` or your own), or a
            config's `dataset`, such as `dict(type="LLP", features="clip_clap")`.
        data_root: The directory that holds the dataset. By default it is `data/NAME`, or for `demo` a
            directory in the cache.

    Returns:
        The dataset, which can be passed to `open_split`, `predict_split`, `score` and `diagnose`.
    """
    if isinstance(dataset, str):
        names = {name.lower(): name for name in DATASETS.module_dict}
        dataset = {"type": names.get(dataset.lower(), dataset)}
    if data_root is None:
        name = str(dataset.get("type")).lower()
        data_root = get_cache_dir("demo") / "v1" if name == "demo" else Path("data", name)
    constructor_args = {key: value for key, value in dataset.items() if key != "pseudo_labels"}
    instance = DATASETS.build(constructor_args, root=Path(str(data_root)).expanduser())
    instance.label_folder = dataset.get("pseudo_labels")
    return instance
