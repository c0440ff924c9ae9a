"""Running planned stages. Outputs are cached by fingerprint, and a stage runs only on a cache miss."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from avvp_zoo.checkpoints.format import Checkpoint
from avvp_zoo.data.features.lineage import read_lineage, write_lineage
from avvp_zoo.engine.plan_types import Plan, PlannedStage
from avvp_zoo.engine.runner.process import run_on_main_process
from avvp_zoo.engine.stage_inputs import load_stage_inputs
from avvp_zoo.registry import STAGES
from avvp_zoo.structures import MODALITIES, Lineage
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.hashing import hash_path_contents
from avvp_zoo.utils.locking import lock_directory
from avvp_zoo.utils.notebook import show_notebook_line
from avvp_zoo.utils.paths import find_unused_path
from avvp_zoo.utils.reading import check_format_version, read_json
from avvp_zoo.utils.writing import write_json

FORMAT_VERSION = 2  # Version 1 has no checksum.
_RECORD_FILENAME = "stage.json"


def run_stages(plan: Plan, cache_dir: Path, device: torch.device) -> dict[str, str]:
    """Return the stages' output paths by name. The dependencies of a cached stage are skipped."""
    settings = plan.graph.unbound_settings.replace_seed(plan.settings.randomness.seed)
    outputs: dict[str, str] = {}

    def get_output(name: str) -> str:
        if name not in outputs:
            outputs[name] = str(find_or_compute_output(name))
        return outputs[name]

    def find_or_compute_output(name: str) -> Path:
        stage_plan = plan.stages[name]
        stage_dir = cache_dir / f"{name}-{stage_plan.fingerprint[:8]}" / f"seed_{settings.randomness.seed}"
        with ExitStack() as stack:
            cached_output = run_on_main_process(lambda: _lock_and_find_output(stack, stage_dir))
            if cached_output is not None:
                logger.info(f"Stage {name} is finished already, so its output in {stage_dir} is reused.")
                return cached_output
            stage = STAGES.build(stage_plan.node.bind_references(get_output))
            logger.info(f"Stage {name} is starting, and writes to {stage_dir}.")
            stack.enter_context(show_notebook_line(lambda _: f"Stage {name}"))

            def compute_output() -> Path:
                inputs = load_stage_inputs(stage, stage_plan, settings, device)
                if inputs.plan is not None:  # Nested stages use the same cache.
                    inputs = replace(inputs, plan=inputs.plan.replace_settings(stage_dir=str(cache_dir)))
                    return stage.run(inputs, stage_dir, device)
                lineage = inputs.lineage
                for dependency in stage_plan.node.dependencies.values():
                    lineage |= _read_output_lineage(Path(outputs[dependency]), plan.stages[dependency])
                output = stage.run(replace(inputs, lineage=lineage), stage_dir, device)
                for target in _find_label_dirs(output) or [output]:
                    write_lineage(target, lineage)
                return output

            output = compute_output() if stage.in_every_process else run_on_main_process(compute_output)
            run_on_main_process(lambda: _write_record(stage_dir, output))
            return output

    for name in plan.graph.root.dependencies.values():
        get_output(name)
    return outputs


def _find_label_dirs(output: Path) -> list[Path]:
    return [output / modality for modality in MODALITIES if (output / modality).is_dir()]


def _read_output_lineage(output: Path, stage_plan: PlannedStage) -> Lineage:
    if stage_plan.plan is not None:
        return Checkpoint.load(output).get_downstream_lineage()
    return read_lineage([*_find_label_dirs(output), output][0])


def _write_record(stage_dir: Path, output: Path) -> None:
    record = {
        "output": output.relative_to(stage_dir).as_posix(),
        "checksum": hash_path_contents(output, [_RECORD_FILENAME]),
    }
    write_json(stage_dir / _RECORD_FILENAME, {"format_version": FORMAT_VERSION, **record})


def _lock_and_find_output(stack: ExitStack, stage_dir: Path) -> Path | None:
    """Lock `stage_dir` until `stack` closes, and return its cached output if that is complete and intact."""
    # The lock file lies outside `stage_dir`, which may be renamed below, or locked as a work directory.
    stack.enter_context(lock_directory(stage_dir.parent, stage_dir.name))
    stage_dir.mkdir(exist_ok=True)
    record_path = stage_dir / _RECORD_FILENAME
    if not record_path.exists():
        return None
    record = read_json(record_path)
    check_format_version(record_path, record.get("format_version"), FORMAT_VERSION)
    output = stage_dir / record["output"]
    if not output.exists():
        return None
    if "checksum" not in record or record["checksum"] == hash_path_contents(output, [_RECORD_FILENAME]):
        return output
    backup_dir = stage_dir.rename(find_unused_path(stage_dir.parent, f"{stage_dir.name}-changed"))
    stage_dir.mkdir()
    logger.warning(
        f"{output} has changed since its stage wrote it, so the stage runs again. The changed files were "
        f"moved to {backup_dir}."
    )
    return None
