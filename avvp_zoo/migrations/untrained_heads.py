"""Detecting the runs of release 0.2.0 and earlier whose heads received no gradient.

The bug affected models with CATS, in bf16, on torch < 2.11. Release 0.2.0 recorded its version as 0.1.0.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.console import logger

if TYPE_CHECKING:
    from avvp_zoo.checkpoints.format import Checkpoint
    from avvp_zoo.models.parsers import SingleBranchParser


def _may_have_untrained_heads(release: str, precision: str | None, model_config: Mapping[str, Any]) -> bool:
    return release == "0.1.0" and precision == "bf16" and '"CATS' in json.dumps(model_config.get("temporal"))


def warn_of_untrained_heads(run_dir: Path, protocol: Mapping[str, Any]) -> None:
    versions = protocol["versions"]
    is_at_risk = _may_have_untrained_heads(versions["avvp_zoo"], protocol["precision"], protocol["model"])
    if is_at_risk and Version(versions["torch"]).release < (2, 11):
        logger.warning(
            f"The scores in {run_dir} are wrong: with bf16 on torch {versions['torch']}, a bug in avvp_zoo "
            "0.2.0 and earlier left the heads of a model with CATS untrained. Train it again."
        )


def check_heads_learned(checkpoint: "Checkpoint", parser: "SingleBranchParser") -> None:
    """Raise if the run to resume has a head that received no gradient.

    A checkpoint does not record its torch version, but an optimizer has state only for the parameters that
    received a gradient.
    """
    assert checkpoint.training is not None
    meta = checkpoint.meta
    if not _may_have_untrained_heads(meta["avvp_zoo"], meta["precision"], checkpoint.config["model"]):
        return
    # With `paramwise_cfg`, MMEngine excludes frozen parameters from the optimizer.
    skips_frozen = bool(checkpoint.parse_settings().optim_wrapper.paramwise_cfg)
    optimized = [
        parameter for parameter in parser.parameters() if parameter.requires_grad or not skips_frozen
    ]
    updated = {optimized[index] for index in checkpoint.training["optimizer"]}
    head_parameters = parser.branch.head.parameters()
    if any(parameter.requires_grad and parameter not in updated for parameter in head_parameters):
        raise AVVPError(
            f"{checkpoint.path} cannot be resumed: its head never learned, because of a bug in avvp_zoo "
            "0.2.0 and earlier when training in bf16 on torch older than 2.11. Train again, without "
            "--resume."
        )
