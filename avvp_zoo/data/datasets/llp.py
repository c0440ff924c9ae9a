"""The Look, Listen and Parse dataset (Tian, Li and Xu, ECCV 2020), as published."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from avvp_zoo.data.datasets.base import FeatureFiles
from avvp_zoo.data.datasets.llp_classes import LLP_CLASSES
from avvp_zoo.data.datasets.tabular import TabularDataset
from avvp_zoo.data.datasets.uwav import get_uwav_feature_files
from avvp_zoo.data.features.extractor_config import VALOR_EXTRACTOR_CONFIG
from avvp_zoo.data.features.feature_root import FeatureRoot
from avvp_zoo.data.features.resampling import (
    compute_token_map_windows,
    group_eight_frames,
    pool_clap_token_map,
    window_clap_token_map,
)
from avvp_zoo.data.tables import strip_extension
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.registry import DATASETS
from avvp_zoo.structures import InputSpec

FEATURE_SETS = ("standard", "clip_clap", "clip_clap_tokens", "uwav", "lsld")


@DATASETS.register_module()
class LLP(TabularDataset):
    """The Look, Listen and Parse dataset, whose videos have ten segments of one second.

    Args:
        root: The data root, as `avvp prepare llp` fills it.
        features: The published features to read. `standard` is VGGish, ResNet-152 and R(2+1)D. `clip_clap` is
            VALOR's CLAP and CLIP features, and R(2+1)D. `clip_clap_tokens` is the same, but CLAP's tokens are
            not pooled to seconds. `uwav` and `lsld` are the CLAP and CLIP features of those methods.
        noise_ratios: The path of a table from `avvp noise`, to use in place of the published noise ratios.
        features_dir: A directory that `avvp extract` or `avvp import-features` wrote. Its features replace
            the published ones.
    """

    published_faults = 0.025  # 23 of its 1,200 test videos have a label with no event.
    published_duplicates = 0.005
    split_files: ClassVar = {"train": "AVVP_train.csv", "val": "AVVP_val_pd.csv", "test": "AVVP_test_pd.csv"}
    event_files: ClassVar = {"audio": "AVVP_eval_audio.csv", "visual": "AVVP_eval_visual.csv"}

    def __init__(
        self,
        root: Path,
        features: str = "standard",
        noise_ratios: str | None = None,
        features_dir: str | None = None,
    ) -> None:
        super().__init__(root, noise_ratios)
        if features not in FEATURE_SETS:
            raise AVVPError(f"LLP has no feature set {features!r}. {suggest_name(features, FEATURE_SETS)}")
        self.feature_set = features
        feature_dirs = ", ".join(
            f"{files.folder.relative_to(self.root)}/" for files in self.features().values()
        )
        self.how_to_get = (
            f"LLP needs AVVP_*.csv and {feature_dirs} under the data root. Download them with "
            f"`avvp prepare llp --data-root {self.root}`, or point --data-root at your copy."
        )
        if features == "uwav":
            self.how_to_get = self.how_to_get.replace("prepare llp", "prepare llp --features uwav")
        if features == "lsld":
            self.how_to_get = (
                f"Put LSLD's features in {feature_dirs} under the data root (see docs/methods/lsld.md)."
            )
        if features_dir:
            self.feature_root = FeatureRoot(features_dir)

    @property
    def classes(self) -> list[str]:
        return [entry.name for entry in LLP_CLASSES]

    @cached_property
    def _file_stems(self) -> dict[str, str]:
        """The files in `features_dir` by YouTube ID. They may also have the clip's name, ID_START_END."""
        stems = self.feature_root.list_file_stems() if self.feature_root else []
        return {self.stem(stem): stem for stem in reversed(stems)}

    def describe_features(self) -> str | None:
        return super().describe_features() or (None if self.feature_set == "standard" else self.feature_set)

    def features(self) -> dict[str, FeatureFiles]:
        if feature_root := self.feature_root:
            return feature_root.get_streams(self.grid, feature_root.resolve_modalities(), self._file_stems)
        root = self.root
        motion = {"r2plus1d_18": FeatureFiles("visual", root / "feats/r2plus1d_18", shape=(10, 512))}
        if self.feature_set == "standard":
            resnet = FeatureFiles("visual", root / "feats/res152", ".npy", (80, 2048), group_eight_frames)
            vggish = FeatureFiles("audio", root / "feats/vggish", shape=(10, 128))
            return {"vggish": vggish, "res152": resnet, **motion}
        if self.feature_set == "uwav":
            return get_uwav_feature_files(root, 10)
        if self.feature_set == "lsld":
            return {
                "clap": FeatureFiles("audio", root / "LSLD/CLAP", shape=(10, 512)),
                "clip": FeatureFiles("visual", root / "LSLD/CLIP", ".npy", (80, 512), group_eight_frames),
            }
        to_segments = pool_clap_token_map if self.feature_set == "clip_clap" else window_clap_token_map
        clap = FeatureFiles("audio", root / "CLAP/features", ".npy", (64, 768), to_segments)
        return {
            "clap": clap,
            "clip": FeatureFiles("visual", root / "CLIP/features", shape=(10, 768)),
            **motion,
        }

    def get_declared_inputs(self) -> dict[str, InputSpec]:
        inputs = super().get_declared_inputs()
        if self.feature_set == "clip_clap_tokens" and not self.feature_root:
            inputs["clap"] = InputSpec("audio", (2 * compute_token_map_windows().steps.shape[1], 768))
        return inputs

    def get_default_label_files(self) -> dict[str, FeatureFiles]:
        return {
            modality: FeatureFiles(modality, self.root / teacher / "segment_pseudo_labels", shape=(10, 25))
            for modality, teacher in (("audio", "CLAP"), ("visual", "CLIP"))
        }

    def stem(self, name: str) -> str:
        return name[:11]

    def has_files(self, name: str) -> bool:
        """Accept any clip's name, because LLP's event tables name a few clips that no split lists."""
        return strip_extension(name) == name

    def durations(self, names: list[str]) -> np.ndarray:
        return np.full(len(names), 10.0)

    def find_misalignment(self, name: str, steps: dict[str, int]) -> None:
        """Report nothing, because every stream has a fixed shape that is checked on reading."""

    def get_noise_ratios(self) -> np.ndarray:
        custom_ratios = super().get_noise_ratios()
        return (
            np.array([entry.noise_ratios for entry in LLP_CLASSES]).T
            if custom_ratios is None
            else custom_ratios
        )

    def get_extractor_config(self) -> dict[str, Any] | None:
        if self.feature_root:
            return super().get_extractor_config()
        return VALOR_EXTRACTOR_CONFIG if self.feature_set == "clip_clap" else None
