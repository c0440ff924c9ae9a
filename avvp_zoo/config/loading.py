"""Finding, loading and overriding configs."""

import ast
import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config

from avvp_zoo.config.plugins import import_modules, import_scopes
from avvp_zoo.config.settings import Settings, get_config_keys
from avvp_zoo.errors import AVVPError, suggest_name
from avvp_zoo.utils.paths import PathLike

type ConfigLike = PathLike | Config | Mapping[str, Any]

_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a clone keeps them beside it.
CONFIG_DIR = (
    _PACKAGE_DIR / "configs" if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent / "configs"
)
_BUILT_IN_PREFIX = "avvp_zoo::"
_BASES = re.compile(r"""^_base_\s*=\s*(\[.*?\]|\(.*?\)|".*?"|'.*?')""", re.MULTILINE | re.DOTALL)
_QUOTED_FILE = re.compile(r"""(["'])([^"'\n]+\.(?:py|ya?ml|json))\1""")

# Keys that MMEngine's own runner reads and ours does not, with the alternative to each.
_UNSUPPORTED_KEY_HINTS = {
    **dict.fromkeys(
        ["val_evaluator", "test_evaluator"],
        "Every run computes all scores, and selection_metric names the one that chooses the best epoch.",
    ),
    **dict.fromkeys(
        ["val_dataloader", "test_dataloader"], "Validation and testing choose their own batch size."
    ),
    **dict.fromkeys(
        ["val_cfg", "test_cfg"],
        "To validate less often, set train_cfg.val_interval; to skip validation, pass --no-validate.",
    ),
    "model_wrapper_cfg": "Distributed training always uses DistributedDataParallel.",
    **dict.fromkeys(
        ["log_processor", "log_level"], "To change how often the losses are logged, set log_interval."
    ),
    **dict.fromkeys(
        ["compile", "activation_checkpointing", "efficient_conv_bn_eval"],
        "On NVIDIA GPUs, training uses CUDA graphs for speed instead; the setting replay controls them.",
    ),
    **dict.fromkeys(["default_scope", "experiment_name", "data_preprocessor"], "Nothing here needs it."),
}


def list_configs() -> dict[str, Path]:
    """List the built-in configs.

    Returns:
        The path of each config's file, by the name that commands accept, such as `han_llp`.
    """
    paths = [*sorted(CONFIG_DIR.glob("*.py")), *sorted(CONFIG_DIR.glob("ablations/*.py"))]
    return {path.stem: path for path in paths}


def find_config(config: PathLike) -> Path:
    path = Path(config)
    built_in = list_configs()
    if path.is_file():
        return path
    name = path.name.removesuffix(".py")
    if name in built_in and path.parent.as_posix() in (".", "configs", "ablations", "configs/ablations"):
        return built_in[name]
    raise AVVPError(f"{config} is neither a file nor a built-in config. {suggest_name(name, built_in)}")


def _resolve_built_in_bases(path: Path, temporary_dir: Path) -> Path:
    """Return the config, or a copy in which each `avvp_zoo::han_llp.py` among its bases is a plain path.

    MMEngine resolves that form only for OpenMMLab's packages.
    """
    if (
        path.suffix != ".py"
        or not path.is_file()
        or not (bases := _BASES.search(path.read_text("utf-8-sig")))
    ):
        return path
    base_names = [
        name
        for _, name in _QUOTED_FILE.findall(bases[1])
        if "::" not in name or name.startswith(_BUILT_IN_PREFIX)
    ]
    base_paths = {
        name: CONFIG_DIR / name.removeprefix(_BUILT_IN_PREFIX)
        if name.startswith(_BUILT_IN_PREFIX)
        else _resolve_built_in_bases(path.parent / name, temporary_dir)
        for name in base_names
    }
    if all(base == path.parent / name for name, base in base_paths.items()):
        return path
    copy_path = temporary_dir / str(len(list(temporary_dir.iterdir()))) / path.name
    copy_path.parent.mkdir()
    _copy_with_predefined_variables(path.resolve(), copy_path)  # such as {{fileDirname}}
    resolved_bases = _QUOTED_FILE.sub(
        lambda base: repr(str(base_paths[base[2]].resolve())) if base[2] in base_paths else base[0], bases[0]
    )
    copy_path.write_text(copy_path.read_text("utf-8-sig").replace(bases[0], resolved_bases, 1), "utf-8")
    return copy_path


def _copy_with_predefined_variables(source: Path, destination: Path) -> None:
    """Copy a config, with MMEngine's predefined variables replaced by their values for `source`."""
    values = {
        "fileDirname": source.parent.as_posix(),
        "fileBasename": source.name,
        "fileBasenameNoExtension": source.stem,
        "fileExtname": source.suffix,
    }
    pattern = re.compile(r"\{\{\s*(\w+)\s*\}\}")
    text = pattern.sub(lambda match: values.get(match[1], match[0]), source.read_text("utf-8"))
    destination.write_text(text, "utf-8")


def _read_file(path: Path) -> Config:
    try:
        with TemporaryDirectory() as temporary_dir:
            readable = _resolve_built_in_bases(path, Path(temporary_dir))
            cfg = Config.fromfile(readable, import_custom_modules=False, lazy_import=False)
    except Exception as error:  # A config is a program, so it can raise anything.
        raise AVVPError(f"Cannot load the config {path}: {type(error).__name__}: {error}") from error
    return Config(cfg.to_dict(), cfg.text, str(path))


def _split_sources(cfg: Config) -> list[str]:
    """Return the Python files behind a config, bases first. MMEngine joins them, each below its path."""
    return re.split(r"^(?:/|[A-Z]:\\|\\\\).*\.py\n", cfg.text or "", flags=re.MULTILINE)[1:]


def _is_helper_variable(name: str, sources: Sequence[str]) -> bool:
    """Return whether a top-level name is a helper variable, and not a misspelt key.

    A variable is read in each file that sets it, or by a later file through `_base_`.
    """
    is_referenced = False
    for index, source in enumerate(sources):
        # MMEngine fills in {{$VARIABLE:default}} before Python sees it.
        nodes = list(ast.walk(ast.parse(re.sub(r"\{\{\s*\$.*?\}\}", "None", source))))
        uses = {type(node.ctx) for node in nodes if isinstance(node, ast.Name) and node.id == name}
        imported = any(isinstance(node, ast.alias) and name == (node.asname or node.name) for node in nodes)
        defined = any(isinstance(node, ast.ClassDef) and node.name == name for node in nodes)
        read_later = any(
            re.search(rf"_base_\W+{name}\b", later_source) for later_source in sources[index + 1 :]
        )
        if ast.Store in uses and ast.Load not in uses and not read_later:
            return False
        is_referenced |= bool(uses) or imported or defined
    return is_referenced


def _drop_helper_variables(cfg: Config) -> None:
    """Remove a config's helper variables, and reject any other key that nothing would read."""
    config_name = cfg.filename or "The config"
    for key in [key for key in cfg if key not in get_config_keys("")]:
        if key in _UNSUPPORTED_KEY_HINTS:
            raise AVVPError(
                f"{config_name} sets {key}, an MMEngine setting that avvp_zoo does not read. Delete it. "
                f"{_UNSUPPORTED_KEY_HINTS[key]}"
            )
        if not (key.startswith("_") or _is_helper_variable(key, _split_sources(cfg))):
            raise AVVPError(
                f"{config_name} sets {key!r}, which is not a config key. "
                f"{suggest_name(key, get_config_keys(''))} If it is a helper variable, "
                "use it in the file that sets it, or start its name with _."
            )
        cfg.pop(key)


def _check_option(cfg: Config, dotted_key: str, value: Any) -> None:
    """Reject a key that nothing would read. Keys beside a `type` are checked when the module is built."""
    group: Any = cfg
    keys = dotted_key.split(".")
    for depth, key in enumerate(keys):
        if not isinstance(group, Mapping | Config):
            return
        if key not in group:
            valid_keys = [*get_config_keys(".".join(keys[:depth])), *group]
            adds_module = keys[-1] in ("type", "_delete_") or isinstance(value, Mapping)
            if key in valid_keys or "type" in group or (depth and adds_module):
                return
            hint = _UNSUPPORTED_KEY_HINTS.get(key) if not depth else None
            raise AVVPError(
                f"The config has no key {'.'.join(keys[: depth + 1])!r}. "
                f"{hint or suggest_name(key, valid_keys)}"
            )
        group = group[key]


def _open_empty_slots(cfg: Config, key: str, value: Any) -> None:
    """Replace an empty slot's None by a dict, because MMEngine will not merge a dict into None."""
    keys = [*key.split("."), *(["type"] if isinstance(value, Mapping) and "type" in value else [])]
    group: Any = cfg
    for depth, name in enumerate(keys[:-1], 1):
        if not isinstance(group, dict | Config) or name not in group:
            return
        if group[name] is None and keys[depth] not in ("type", "_delete_") and depth > 1:
            slot = ".".join(keys[:depth])
            raise AVVPError(
                f"{slot} is None in this config, so {key} sets nothing. First choose a part for it, with "
                f"{slot}.type=NAME."
            )
        if group[name] is None:
            group[name] = {}
        group = group[name]


def _merge_options(config: ConfigLike, options: Mapping[str, Any] | None) -> Config:
    if isinstance(config, Config):
        cfg = copy.deepcopy(config)
    elif isinstance(config, Mapping):
        cfg = Config(copy.deepcopy(dict(config)))
    else:
        cfg = _read_file(find_config(config))
    _drop_helper_variables(cfg)
    # Merging takes `_delete_` out of the options, and the caller may use them again.
    for key, value in copy.deepcopy(dict(options or {})).items():
        _check_option(cfg, key, value)
        _open_empty_slots(cfg, key, value)
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise AVVPError(f"Cannot set {key}={value!r}: {error}") from error
    return cfg


def _parse_settings(cfg: Config, imports: bool) -> Settings:
    settings = Settings.read(cfg.to_dict(), Path(cfg.filename) if cfg.filename else None)
    if imports:
        import_custom_modules(settings)
        import_scopes(settings.to_config())
    return settings


def import_custom_modules(settings: Settings) -> list[str]:
    """Import the config's `custom_imports`, and return the names of their modules."""
    custom_imports = settings.custom_imports
    return import_modules(
        custom_imports.modules, settings.file and settings.file.parent, custom_imports.allow_failed_imports
    )


def load_config(config: ConfigLike, options: Mapping[str, Any] | None = None) -> Config:
    """Load a config, apply overrides to it, and check its keys.

    The modules in the config's `custom_imports` are imported.

    Args:
        config: The path of a config file, the name of a built-in config, an MMEngine `Config` or a dict.
        options: Overrides by dotted key, as in `{"train_cfg.max_epochs": 5}`.

    Returns:
        A new MMEngine `Config`, with its `_base_` files and the overrides merged in.

    Raises:
        AVVPError: If the config cannot be found or read, or sets a key that does not exist.
    """
    cfg = _merge_options(config, options)
    _parse_settings(cfg, imports=True)
    return cfg


def load_settings(
    config: ConfigLike, options: Mapping[str, Any] | None = None, imports: bool = True
) -> Settings:
    """Load a config as `load_config` does, and return it typed, with every default filled in."""
    return _parse_settings(_merge_options(config, options), imports)
