"""The runner that MMEngine's registry builds from a config."""

from typing import Any

from avvp_zoo.engine.training import train

# isort: split
from mmengine.config import Config

from avvp_zoo.checkpoints.format import load_model
from avvp_zoo.config import ConfigLike, load_config
from avvp_zoo.engine.run_directory import Run
from avvp_zoo.engine.testing import test
from avvp_zoo.errors import AVVPError
from avvp_zoo.models.parsers import SingleBranchParser


class Runner:
    """Trains and tests a config through the interface of MMEngine's runner.

    `RUNNERS.build(cfg)` returns one, because the configs set `runner_type = "avvp_zoo.Runner"`. It wraps
    `avvp_zoo.train` and `avvp_zoo.test`. A model's sizes come from its data, so the MMEngine runner that
    hooks receive exists only during a call.

    Args:
        config: The path of a config file, the name of a built-in config, an MMEngine `Config` or a dict.

    Attributes:
        cfg: The loaded config.
        run: What `avvp_zoo.train` returned, or None before `train` is called.
    """

    def __init__(self, config: ConfigLike) -> None:
        self.cfg: Config = load_config(config)
        self.run: Run | None = None
        self._hooks: list[Any] = []

    @classmethod
    def from_cfg(cls, config: ConfigLike) -> "Runner":
        """Return a runner for `config`. MMEngine's registry calls this."""
        return cls(config)

    def register_hook(self, hook: Any) -> None:
        """Add an MMEngine hook object to all later calls of `train`, `val` and `test`."""
        self._hooks.append(hook)

    def train(self) -> SingleBranchParser:
        """Train, and return the model of the best epoch."""
        self.run = train(self.cfg, hooks=self._hooks)
        return load_model(self.run.best)

    def _score_split(self, split: str) -> dict[str, float]:
        checkpoint = self.run.best if self.run else self.cfg.get("load_from")
        if not checkpoint:
            raise AVVPError("There are no weights to score. Call train() first, or set load_from.")
        return test(self.cfg, checkpoint, split=split, hooks=self._hooks).results[split]

    def val(self) -> dict[str, float]:
        """Return the validation scores of the trained model, or of `load_from` if `train` was not called."""
        return self._score_split("val")

    def test(self) -> dict[str, float]:
        """Return the test scores of the trained model, or of `load_from` if `train` was not called."""
        return self._score_split("test")
