"""`avvp check`: the set-up of a training run and of its stages, without training or downloading."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from avvp_zoo.engine.training import build_initial_model, check_labels_exist, seed_generators

# isort: split
import torch

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.config.settings import Settings
from avvp_zoo.data import open_dataset
from avvp_zoo.data.checks import iter_split_warnings
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.gradient_check import check_gradient_flow
from avvp_zoo.engine.plan import bind_stage_outputs, make_plan
from avvp_zoo.engine.plan_types import Plan
from avvp_zoo.engine.run_directory import RunDirectory
from avvp_zoo.engine.runner.process import preserve_global_state
from avvp_zoo.engine.runner.runner import AVVPRunner
from avvp_zoo.engine.setup import mock_text_requests
from avvp_zoo.engine.stage_graph import StageGraph
from avvp_zoo.engine.stage_inputs import load_stage_inputs
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import STAGES
from avvp_zoo.text.embedding import TextRequest
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.devices import choose_device

_CPU = torch.device("cpu")


class _DryRun:
    """Sets up plans. Untrained models replace the teachers, and random vectors the missing text embeddings.

    Attributes:
        skipped_encoders: The types of the text encoders that training would load.
    """

    def __init__(self, temporary_dir: Path) -> None:
        self.temporary_dir = temporary_dir
        self.skipped_encoders: set[str] = set()

    def _mock_text(self, requests: Mapping[str, TextRequest], train: SplitData) -> dict[str, TextRequest]:
        mocked_requests = mock_text_requests(requests, train)
        self.skipped_encoders |= {
            request.encoder_config["type"]
            for request in requests.values()
            if request.find_embeddings() is None
        }
        return mocked_requests

    def _check_stage(self, plan: Plan, name: str, checkpoint_paths: dict[str, str]) -> None:
        """Check a stage. If it trains a model, add the untrained checkpoint to `checkpoint_paths`."""
        stage_plan = plan.stages[name]
        if stage_plan.plan is not None:
            path = Path(mkdtemp(dir=self.temporary_dir), "best.pth")
            self.check_plan(stage_plan.plan).save(path)
            checkpoint_paths[name] = str(path)
        elif checkpoint_paths.keys() >= set(stage_plan.node.dependencies.values()):
            stage = STAGES.build(stage_plan.node.bind_references(checkpoint_paths.__getitem__))
            train = stage_plan.data["train"]
            stage_plan = replace(
                stage_plan,
                text=self._mock_text(stage_plan.text, train),
                teacher_text=self._mock_text(stage_plan.teacher_text, train),
            )
            stage.check(load_stage_inputs(stage, stage_plan, plan.graph.unbound_settings, _CPU))

    def check_plan(self, plan: Plan) -> Checkpoint:
        """Raise what `run_plan` would raise before its first step, and return the untrained checkpoint."""
        checkpoint_paths: dict[str, str] = {}
        for name in plan.stages:
            try:
                self._check_stage(plan, name, checkpoint_paths)
            except AVVPError as error:
                message = str(error)
                for stage_name, path in checkpoint_paths.items():
                    message = message.replace(path, f"@{stage_name}")
                raise AVVPError(f"The stage {name} would fail. {message}") from error
        if checkpoint_paths.keys() >= set(plan.graph.root.dependencies.values()):
            plan = bind_stage_outputs(plan, checkpoint_paths)
        settings = seed_generators(replace(plan.settings, launcher="none", visualizer=None))
        plan = replace(plan, settings=settings, text=self._mock_text(plan.text, plan.data["train"]))
        parser = build_initial_model(plan)
        if parser.has_weights:
            if "pseudo_labels" not in plan.graph.pending_dataset_keys:
                check_labels_exist(plan.data["train"])
            check_gradient_flow(parser, plan.data["train"], _CPU, settings.train_cfg.max_epochs)
            run_dir = RunDirectory(Path(mkdtemp(dir=self.temporary_dir)))
            with AVVPRunner(settings, parser, plan.data, run_dir, _CPU, plan) as runner:
                runner.check_setup()
        return Checkpoint(settings.to_config(), parser.spec, parser.state_dict(), fingerprint=plan.contents)


def check_config(settings: Settings) -> dict[str, SplitData]:
    """Raise all errors in the data at once, and then any other error that would prevent training."""
    dataset_config = StageGraph.from_settings(settings).unbound_settings.dataset
    has_val = open_dataset(dataset_config, settings.data_root).has_split("val")
    plan = make_plan(replace(settings, validate=has_val))
    data = plan.data
    warnings = [warning for split_data in data.values() for warning in iter_split_warnings(split_data)]
    if not has_val:
        warnings.append("There is no validation split, so train with --no-validate")
    for warning in warnings:
        logger.warning(f"Note: {warning}.")
    if has_val and not settings.validate:
        plan = make_plan(settings)
    if settings.device is not None:
        choose_device(settings.device)
    with preserve_global_state(), TemporaryDirectory() as temporary_dir:
        dry_run = _DryRun(Path(temporary_dir))
        dry_run.check_plan(plan)
    if dry_run.skipped_encoders:
        logger.warning(
            f"Note: Training embeds prompts with {' and '.join(sorted(dry_run.skipped_encoders))}, whose "
            "weights it downloads if necessary. They were not checked."
        )
    return data
