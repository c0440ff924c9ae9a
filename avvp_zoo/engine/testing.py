"""Scoring a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from avvp_zoo.engine.training import OUT_OF_MEMORY_HINT, seed_generators

# isort: split
from mmengine import dist

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.open_vocabulary import (
    build_dataset_text_requests,
    is_open_vocabulary,
    replace_classes,
)
from avvp_zoo.config import ConfigLike, load_settings
from avvp_zoo.config.loading import import_custom_modules
from avvp_zoo.config.settings import Settings, TrainingSettings
from avvp_zoo.data.features.compatibility import check_feature_compatibility, check_no_leakage
from avvp_zoo.engine.plan import fill_config_defaults
from avvp_zoo.engine.plan_types import load_built_in_settings
from avvp_zoo.engine.results import build_protocol
from avvp_zoo.engine.run_directory import Run, RunDirectory
from avvp_zoo.engine.runner.config import validate_mmengine_configs
from avvp_zoo.engine.runner.process import join_process_group, preserve_global_state
from avvp_zoo.engine.runner.runner import AVVPRunner
from avvp_zoo.engine.setup import open_data
from avvp_zoo.engine.user_code import check_feature_code
from avvp_zoo.engine.work_dir import choose_test_dir
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.building import get_inference_config
from avvp_zoo.utils.devices import explain_out_of_memory
from avvp_zoo.utils.paths import PathLike
from avvp_zoo.utils.writing import write_json


def _get_test_settings(checkpoint: Checkpoint, options: Mapping[str, Any] | None) -> Settings:
    """Return the settings of a checkpoint's config that scoring needs.

    A checkpoint is untrusted, so the keys that import, log or write are dropped.
    """
    stored_settings = checkpoint.parse_settings()
    allowed_keys = [
        *(field.name for field in fields(TrainingSettings) if field.name != "custom_hooks"),
        "data_root",
        "text_encoders",
    ]
    config = {key: value for key, value in stored_settings.to_config().items() if key in allowed_keys}
    config |= {"model": checkpoint.get_inference_model_config(), "param_scheduler": None, "compile": None}
    config["optim_wrapper"] = {"optimizer": {"type": "Adam"}}
    name = Path(str(checkpoint.meta.get("config", checkpoint.path.stem))).name.lstrip(".") or "checkpoint"
    settings = load_settings(config, options, imports=False)
    import_custom_modules(settings)  # Only the caller's options can name any.
    return replace(settings, file=Path(f"{name}.py"))


def test(
    config: ConfigLike,
    checkpoint: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    split: str = "test",
    dump: PathLike | None = None,
    hooks: Sequence[Any] = (),
    allow_code_changes: bool = False,
) -> Run:
    """Score a checkpoint on the test or the validation split.

    This is `avvp test` in Python. The log and `results.json` go to a timestamped subdirectory of the work
    directory.

    If the data has other classes than the checkpoint, the scores cover those that both have. A model that
    knows its classes only by their text is scored on all of the data's classes.

    Args:
        config: A config, in any form that `train` takes. If `checkpoint` is left out, give the checkpoint
            here, and the config that is stored in it is used.
        checkpoint: The weights to score, in any form that `load_model` takes.
        options: Overrides by dotted key, as in `{"data_root": "data/llp"}`.
        split: The split to score, `"val"` or `"test"`.
        dump: A `.npz` file to save the predictions to. By default they are not saved.
        hooks: MMEngine hook objects to run in addition to the config's `custom_hooks`.
        allow_code_changes: Accept a user-defined module or extractor that was edited after training. The
            protocol lists it under `code_changes`.

    Returns:
        A `Run`. Its `folder` is that subdirectory, and `results[split]` holds the scores in percent.
    """
    if dump is not None and Path(dump).suffix != ".npz":
        raise AVVPError(
            f"Cannot save the predictions as {dump}, because they are written in NumPy's .npz format. Name "
            f"the file {Path(dump).stem}.npz."
        )
    with preserve_global_state():
        if checkpoint is None:
            loaded = Checkpoint.load(str(config))
            settings = fill_config_defaults(_get_test_settings(loaded, options))
        else:
            settings = fill_config_defaults(load_settings(config, options))
            loaded = Checkpoint.load(checkpoint)
        validate_mmengine_configs(settings)
        loaded = replace(loaded, allow_code_changes=allow_code_changes or settings.allow_code_changes)
        parser = loaded.build(settings.model)
        with join_process_group(settings) as device, explain_out_of_memory(OUT_OF_MEMORY_HINT):
            data = open_data(settings, [split])[split]
            check_feature_compatibility(loaded.spec, data, loaded.path)
            code_changes = {*loaded.find_changed_modules(settings.model), *check_feature_code(loaded, data)}
            check_no_leakage(loaded.spec.lineage, data, loaded.path)
            if loaded.spec.classes != (classes := data.dataset.classes):
                if parser.data_needs.pseudo_labels == "every split":
                    raise AVVPError(
                        f"{loaded.path} takes pseudo labels as input, so it cannot be tested on other "
                        "classes. Use a dataset with the same classes as in training, in the same order."
                    )
                if is_open_vocabulary(loaded, settings):
                    text = build_dataset_text_requests(settings, data.dataset, loaded.spec.recipe)
                    parser = replace_classes(loaded, classes, text).build(
                        get_inference_config(settings.model)
                    )
            run_dir = choose_test_dir(settings.name, settings.work_dir, loaded.path)
            with AVVPRunner(
                seed_generators(settings), parser, {split: data}, run_dir, device, hooks=hooks
            ) as runner:
                metric = runner.evaluate(data)
                output_dir = RunDirectory(run_dir.folder / runner.timestamp)
                protocol = build_protocol(
                    settings, parser, loaded, {split: data}, load_built_in_settings(settings.name)
                )
                protocol["code_changes"] = sorted(code_changes)
                results = {split: metric.evaluation.scores, "protocol": protocol}
                if dist.is_main_process():
                    write_json(output_dir.results_file, results)
                    if dump is not None:
                        metric.predictions.save(dump)
                return Run(output_dir.folder, results)
