"""The features that UWAV's authors publish, in one layout for LLP and UnAV-100."""

from pathlib import Path

from avvp_zoo.data.datasets.base import FeatureFiles

# By feature directory, the file with a text embedding for every class, in the dataset's order.
CLASS_TABLES = {
    f"feats_{model}/segment_feats": f"feats_{model}/event_feats/all_event_feats.npy"
    for model in ("CLAP", "CLIP")
}


def get_uwav_feature_files(root: Path, length: int | None) -> dict[str, FeatureFiles]:
    clap_dir, clip_dir = CLASS_TABLES
    return {
        "clap": FeatureFiles("audio", root / clap_dir, shape=(length, 512)),
        "clip": FeatureFiles("visual", root / clip_dir, shape=(length, 768)),
    }
