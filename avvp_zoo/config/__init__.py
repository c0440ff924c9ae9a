"""Configs: loading them, their typed settings, and the user-defined modules that they import."""

from avvp_zoo.config.loading import (
    CONFIG_DIR,
    ConfigLike,
    find_config,
    list_configs,
    load_config,
    load_settings,
)
