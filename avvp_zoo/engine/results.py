"""`results.json`: a run's scores, and the protocol behind them."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import mmengine

from avvp_zoo import __version__
from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.settings import Settings
from avvp_zoo.data.datasets.subset import ClassSubset
from avvp_zoo.data.loader import Loader
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import get_fingerprinted_settings
from avvp_zoo.engine.plan import fill_config_defaults
from avvp_zoo.engine.run_directory import RESULTS_VERSION
from avvp_zoo.engine.setup import resolve_selection_metric
from avvp_zoo.models.building import get_effective_config
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.tracing import count_inference_parameters
from avvp_zoo.utils.writing import to_json_compatible


def get_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torch-geometric", "numpy")}
    libraries["mmengine-lite"] = mmengine.__version__  # The stored key, whichever distribution supplies it.
    return {"avvp_zoo": __version__, "python": platform.python_version(), **libraries}


def _is_built_in(settings: Settings, built_in_settings: Settings | None) -> bool:
    """Return whether `settings` equal `built_in_settings`, apart from the seed and the precision."""
    if built_in_settings is None:
        return False
    actual = get_fingerprinted_settings(settings)
    expected = get_fingerprinted_settings(fill_config_defaults(built_in_settings))
    compared_keys = [key for key in actual | expected if not key.startswith(("randomness.", "precision"))]
    return all(actual.get(key) == expected.get(key) for key in compared_keys)


def _count_used_parameters(parser: SingleBranchParser, data: SplitData) -> int:
    """Trace the prediction of the shortest video. A user-defined module may accept only real data."""
    if not parser.has_weights:
        return 0
    batch = Loader(data).gather(data.lengths.argmin(keepdims=True))
    return count_inference_parameters(parser.eval(), batch.to(parser.device))


def build_protocol(
    settings: Settings,
    parser: SingleBranchParser,
    checkpoint: Checkpoint,
    data: Mapping[str, SplitData],
    built_in_settings: Settings | None,
) -> dict[str, Any]:
    """Return the `protocol` entry of `results.json`, which records how the scores were obtained."""
    dataset = next(iter(data.values())).dataset
    meta = checkpoint.meta
    training_settings = checkpoint.parse_settings()
    lineage = checkpoint.spec.lineage
    # Only these may differ from training. The losses in a test's config were never used.
    decoding_config = {
        key: settings.model[key] for key in ("decoder", "unimodal_blend") if key in settings.model
    }
    tested_settings = replace(
        training_settings,
        model=training_settings.model | decoding_config,
        dataset=settings.dataset,
        file=settings.file,
    )
    text_source = get_effective_config(settings.model).get("text_source")
    scored_classes = ClassSubset(dataset, parser.spec.classes).classes
    is_selected = meta.get("selection_score") is not None
    timed_video_counts = {
        split: len(set(split_data.names) & set(dataset.get_timed_names(split)))
        for split, split_data in data.items()
        if split != "train"
    }
    record = {
        "format_version": RESULTS_VERSION,
        "config": settings.name,
        "built_in": _is_built_in(tested_settings, built_in_settings),
        "fingerprint": meta.get("fingerprint"),
        "model": tested_settings.model,
        "dataset": settings.dataset,
        "data_root": str(dataset.root.resolve()),
        "synthetic_data": dataset.synthetic,
        "features": {name: spec.width for name, spec in parser.spec.inputs.items()},
        "feature_recipe": dataset.get_extractor_config(),
        "replaced_features": dataset.describe_features() if dataset.features_dir else None,
        "modalities": dataset.modalities,
        "grid": asdict(dataset.grid),
        "text_source": text_source and text_source["type"],
        "uses_test_labels": parser.data_needs.pseudo_labels == "every split",
        "decoder": settings.model["decoder"],
        "selection_metric": resolve_selection_metric(training_settings, dataset) if is_selected else None,
        "epoch": meta.get("epoch"),
        "precision": meta.get("precision"),
        "seed": meta.get("seed"),
        "pseudo_labels": bool(data["train"].pseudo_labels) if "train" in data else None,
        "modality_labels": lineage.modality_labels,
        "timed_videos": len(lineage.timed),
        "labels_tuned_on_validation": "thresholds" in lineage.validation_chose,
        "teacher_chosen_on_validation": "epoch" in lineage.validation_chose,
        "teacher_code_changed": lineage.changed_code,
        "labels_only": any(not dataset.has_times(split) for split in data if split != "train"),
        "videos_with_times": {
            split: count for split, count in timed_video_counts.items() if 0 < count < len(data[split])
        },
        "classes": len(scored_classes),
        "listed_classes": len(dataset.classes),
        "parameters": meta.get("parameters") or parser.count_parameters(),
        # Tracing imports torch's compiler, which training has imported already, and testing has not.
        "inference_parameters": _count_used_parameters(parser, data["train"]) if "train" in data else None,
        "videos": {split: len(split_data) for split, split_data in data.items()},
        "listed_videos": {split: len(dataset.videos(split).names) for split in data},
        "versions": get_versions(),
    }
    return to_json_compatible(record)
