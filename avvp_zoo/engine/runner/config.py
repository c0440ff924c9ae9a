"""Preparing a config for MMEngine's Runner."""

from importlib.util import find_spec
from pprint import pformat

import avvp_zoo.utils.workarounds  # noqa: F401

# isort: split
import mmengine.runner  # noqa: F401  It registers the hooks and back ends.
from mmengine.config import Config
from mmengine.registry import HOOKS, OPTIMIZERS, PARAM_SCHEDULERS, VISBACKENDS

from avvp_zoo.config.settings import Settings
from avvp_zoo.engine.runner.compilation import validate_compile_options
from avvp_zoo.errors import AVVPError
from avvp_zoo.registry import validate_module_config

_BACKEND_PACKAGES = {
    "AimVisBackend": "aim",
    "ClearMLVisBackend": "clearml",
    "DVCLiveVisBackend": "dvclive",
    "MLflowVisBackend": "mlflow",
    "NeptuneVisBackend": "neptune",
    "TensorboardVisBackend": "tensorboard",
    "WandbVisBackend": "wandb",
}


class PprintConfig(Config):
    """A config that `pprint` formats. The Runner prints it several times, and MMEngine's yapf is slow."""

    @property
    def pretty_text(self) -> str:
        return "".join(
            f"{key} = {pformat(value, width=100, sort_dicts=False)}\n"
            for key, value in self.to_dict().items()
        )


def validate_mmengine_configs(settings: Settings) -> None:
    """Validate the configs of MMEngine's components, with the same error messages as for model modules."""
    validate_compile_options(settings)
    groups = [
        (OPTIMIZERS, settings.optim_wrapper.optimizer),
        (PARAM_SCHEDULERS, settings.param_scheduler or []),
        (HOOKS, settings.custom_hooks or []),
        (VISBACKENDS, (settings.visualizer or {}).get("vis_backends") or []),
    ]
    for registry, configs in groups:
        for config in configs if isinstance(configs, list | tuple) else [configs]:
            validate_module_config(registry, config, extra_keys=["convert_to_iter_based", "priority"])
            if (package := _BACKEND_PACKAGES.get(config["type"])) and find_spec(package) is None:
                raise AVVPError(f"{config['type']} needs the package {package}. Run pip install {package}.")
