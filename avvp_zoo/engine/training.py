"""A complete training run: the stages, the training loop and the final scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import avvp_zoo.utils.workarounds  # noqa: F401

# isort: split
import torch
from mmengine import dist
from mmengine.runner import set_random_seed

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.checkpoints.transfer import load_compatible_weights
from avvp_zoo.config import ConfigLike, load_settings
from avvp_zoo.config.settings import Settings
from avvp_zoo.data.features.compatibility import (
    check_data_compatibility,
    check_feature_compatibility,
    check_no_leakage,
)
from avvp_zoo.data.loader import DeviceCache
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.fingerprint import upgrade_code_hashes
from avvp_zoo.engine.gradient_check import check_gradient_flow
from avvp_zoo.engine.plan import bind_stage_outputs, make_plan
from avvp_zoo.engine.plan_types import Plan
from avvp_zoo.engine.results import build_protocol
from avvp_zoo.engine.resuming import reconcile_contents, reconcile_plan
from avvp_zoo.engine.run_directory import Run, RunDirectory
from avvp_zoo.engine.runner.process import join_process_group, preserve_global_state
from avvp_zoo.engine.runner.runner import AVVPRunner
from avvp_zoo.engine.runner.validation import validate_hooks_and_schedulers
from avvp_zoo.engine.stage_runs import run_stages
from avvp_zoo.engine.work_dir import lock_work_dir
from avvp_zoo.errors import AVVPError
from avvp_zoo.migrations import check_heads_learned
from avvp_zoo.models.building import build_model
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import MAX_SEGMENTS, Lineage
from avvp_zoo.text.embedding import embed_requests
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.devices import explain_out_of_memory
from avvp_zoo.utils.writing import write_json

OUT_OF_MEMORY_HINT = (
    "Lower train_dataloader.max_segments or model.width, or cut the longest videos into shorter ones."
)


def seed_generators(settings: Settings) -> Settings:
    """Seed the random number generators, and return `settings` with the seed, which is drawn if unset."""
    return settings.replace_seed(int(set_random_seed(settings.randomness.seed)))


def _load_initial_weights(checkpoint: Checkpoint, parser: SingleBranchParser, plan: Plan) -> None:
    grid = plan.dataset.grid
    try:  # The weights are trained further, so they may come from another grid.
        check_feature_compatibility(replace(checkpoint.spec, grid=grid), plan.data["train"], checkpoint.path)
        same_features = True
    except AVVPError:
        same_features = False
    skipped_weights = load_compatible_weights(checkpoint, parser, plan.settings.model, same_features)
    heading = f"Starting from {checkpoint.path}{', except that:' if skipped_weights else '.'}"
    logger.info("\n  ".join([heading, *skipped_weights]))
    if checkpoint.spec.grid.seconds != grid.seconds:
        logger.warning(
            f"{checkpoint.path} was trained on segments of {checkpoint.spec.grid.seconds:g} s. It is "
            f"fine-tuned on segments of {grid.seconds:g} s, which the new model predicts."
        )


def build_initial_model(plan: Plan, resume_checkpoint: Checkpoint | None = None) -> SingleBranchParser:
    spec = plan.build_data_spec(resume_checkpoint)
    seed_generators(plan.settings)
    parser = build_model(plan.settings.model, spec)
    if resume_checkpoint:
        for data in plan.data.values():
            check_no_leakage(resume_checkpoint.spec.lineage, data, resume_checkpoint.path)
        check_data_compatibility(resume_checkpoint.spec, plan.data["train"], resume_checkpoint.path)
        resume_checkpoint.load_into(parser, plan.settings.model, strict=True)
        check_heads_learned(resume_checkpoint, parser)
    elif plan.initial_checkpoint:
        _load_initial_weights(plan.initial_checkpoint, parser, plan)
    return parser


def check_labels_exist(train: SplitData) -> None:
    if not train.labels.any() and not any(store.array.any() for store in train.pseudo_labels.values()):
        raise AVVPError(
            f"No training video in {train.dataset.root} has a label or a pseudo label, so there is nothing "
            "to learn from. Add labels with `avvp init --labels`. To train without labels, use "
            "self_taught_custom with classes that zero-shot parsing finds in your videos."
        )


def _log_supervision_sources(plan: Plan) -> None:
    train = plan.data["train"]
    if train.segment_labels is not None:
        logger.info(
            f"Training also uses the event times of {train.segment_labels.is_timed.sum():,} training videos."
        )
    elif event_count := len(plan.dataset.training_events()):
        logger.info(
            f"This config learns from video labels alone, and ignores the {event_count:,} training events "
            "that have times. To use them, add the loss EventTimeBCE, as recommended_custom does."
        )


def train(config: ConfigLike, options: Mapping[str, Any] | None = None, hooks: Sequence[Any] = ()) -> Run:
    """Train a config's model, choose the best epoch on the validation split, and test it.

    This is `avvp train` in Python. Any stages that the config needs run first. The weights, scores and
    predictions are saved in the work directory, which is `work_dirs/CONFIG` unless `work_dir` is set.

    Args:
        config: The path of a config file, the name of a built-in config, an MMEngine `Config` or a dict.
        options: Overrides by dotted key, as in `{"train_cfg.max_epochs": 5, "data_root": "data/llp"}`.
        hooks: MMEngine hook objects to run in addition to the config's `custom_hooks`.

    Returns:
        A `Run`. Its `folder` is the work directory, and its `results` are the content of `results.json`:
            the scores under `val` and `test`, and how they were obtained under `protocol`.
    """
    settings = load_settings(config, options)
    with preserve_global_state(), join_process_group(settings) as device:
        return run_plan(make_plan(settings), device, "randomness.seed" in (options or {}), hooks=hooks)


def run_plan(
    plan: Plan,
    device: torch.device,
    has_explicit_seed: bool = True,
    device_cache: DeviceCache | None = None,
    hooks: Sequence[Any] = (),
) -> Run:
    """Run a plan's stages and train its model, or resume if `plan.settings.resume` is set.

    Args:
        has_explicit_seed: If False, a resumed run takes the seed from its checkpoint.
        device_cache: The device cache, which keeps the features on the GPU between calls.
    """
    settings = plan.settings
    if hooks:
        validate_hooks_and_schedulers(settings, plan.data.get("val"), hooks)
    if plan.stages:  # Report an unavailable text encoder before the teachers train.
        embed_requests(plan.text)
    resume_checkpoint = None
    if isinstance(settings.resume, str):  # Here a run directory resolves to its last epoch, not its best.
        last_path = RunDirectory(Path(settings.resume)).find_last_checkpoint()
        resume_checkpoint = Checkpoint.load(last_path or settings.resume)
    resume_path = resume_checkpoint.path if resume_checkpoint else None
    with lock_work_dir(settings.name, settings.work_dir, bool(settings.resume), resume_path) as run_dir:
        if settings.resume is True and (last_path := run_dir.find_last_checkpoint()):
            resume_checkpoint = Checkpoint.load(last_path)
        if resume_checkpoint:
            resume_checkpoint = upgrade_code_hashes(resume_checkpoint, plan.settings)
            plan = reconcile_plan(plan, resume_checkpoint, has_explicit_seed)
        plan = replace(plan, settings=seed_generators(plan.settings))
        cache_dir = Path(settings.stage_dir or run_dir.folder.parent / "stages")
        plan = bind_stage_outputs(plan, run_stages(plan, cache_dir, device))
        if resume_checkpoint:
            plan = replace(plan, contents=reconcile_contents(plan, resume_checkpoint))
        parser = build_initial_model(plan, resume_checkpoint)
        if not parser.has_weights:
            return _score_parameter_free_model(plan, parser, run_dir, device, hooks)
        check_labels_exist(plan.data["train"])
        _log_supervision_sources(plan)
        with explain_out_of_memory(OUT_OF_MEMORY_HINT):
            check_gradient_flow(parser, plan.data["train"], device, settings.train_cfg.max_epochs)
            with AVVPRunner(
                plan.settings,
                parser,
                plan.data,
                run_dir,
                device,
                plan,
                resume_checkpoint,
                device_cache,
                hooks,
            ) as runner:
                return _train_and_score(plan, runner)


def _train_and_score(plan: Plan, runner: AVVPRunner) -> Run:
    parameter_count = runner.parser.count_parameters()
    logger.info(
        f"Training {plan.settings.name} ({parameter_count:,} weights) on {len(plan.data['train']):,} videos, "
        f"in {runner.precision} on {runner.device}. Log: {runner.run_dir.folder / runner.timestamp}"
    )
    runner.check_setup()
    runner.train()
    best = runner.checkpoint_hook.best or runner.create_checkpoint()
    runner.load_best_weights(best)
    return _score_and_save_results(plan, runner, best)


def _score_parameter_free_model(
    plan: Plan, parser: SingleBranchParser, run_dir: RunDirectory, device: torch.device, hooks: Sequence[Any]
) -> Run:
    settings = plan.settings
    logger.info(f"{settings.name} has no weights to train, so it is only scored.")
    # The model depends on no training video, and accepts any length.
    spec = replace(parser.spec, lineage=Lineage(), window=MAX_SEGMENTS)
    meta = {"config": settings.name, "fingerprint": plan.fingerprint, "seed": settings.randomness.seed}
    meta |= {"epoch": 0, "precision": "fp32"}
    checkpoint = Checkpoint(
        settings.to_config(), spec, parser.state_dict(), meta, None, plan.contents, plan.user_code
    )
    if dist.is_main_process():
        # As in any run, the epoch checkpoint is written first, so that a killed run can be resumed.
        replace(checkpoint, training={}).save(run_dir.get_checkpoint_path(0))
        checkpoint.save(run_dir.best)
    with AVVPRunner(settings, parser, plan.data, run_dir, device, hooks=hooks) as runner:
        return _score_and_save_results(plan, runner, checkpoint)


def _score_and_save_results(plan: Plan, runner: AVVPRunner, best: Checkpoint) -> Run:
    run_dir = runner.run_dir
    protocol = build_protocol(plan.settings, runner.parser, best, plan.data, plan.built_in_settings)
    protocol["fingerprint"] = plan.fingerprint
    results: dict[str, Any] = {"val": None, "test": None, "protocol": protocol}
    for split in (split for split in ("val", "test") if split in plan.data):
        metric = runner.evaluate(plan.data[split])
        results[split] = metric.evaluation.scores
        if dist.is_main_process():
            metric.predictions.save(run_dir.get_dump_path(split))
    if dist.is_main_process():
        write_json(run_dir.results_file, results)
    return Run(run_dir.folder, results)
