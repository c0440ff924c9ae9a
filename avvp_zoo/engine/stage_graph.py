"""The dependency graph that a config's `"@NAME"` references define. Only this module knows that syntax."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from avvp_zoo.config.settings import ModuleConfig, Settings
from avvp_zoo.errors import AVVPError, suggest_name

_REFERENCE_PREFIX = "@"


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_REFERENCE_PREFIX)


def _map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    """Return a copy of a nested config value, with `transform` applied to every string but the keys."""
    if isinstance(value, Mapping):
        return {key: _map_strings(child, transform) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_strings(child, transform) for child in value)
    return transform(value) if isinstance(value, str) else value


def _find_references(value: Any) -> list[str]:
    strings: list[str] = []
    _map_strings(value, strings.append)
    return list(filter(is_reference, strings))


@dataclass(frozen=True)
class StageNode:
    """A config that may consume the outputs of stages.

    Attributes:
        config: The config as written, with its references in place.
        dependencies: The name of the stage that each reference in `config` denotes, keyed by the reference.
    """

    config: ModuleConfig
    dependencies: Mapping[str, str]

    @classmethod
    def from_config(cls, config: ModuleConfig) -> Self:
        references = _find_references(config)
        return cls(config, {reference: reference.removeprefix(_REFERENCE_PREFIX) for reference in references})

    def bind_references(self, resolve: Callable[[str], Any]) -> ModuleConfig:
        """Return `config` with each reference replaced by `resolve(stage_name)`."""
        return _map_strings(
            self.config, lambda text: resolve(self.dependencies[text]) if text in self.dependencies else text
        )


@dataclass(frozen=True)
class StageGraph:
    """A run's stages, and the run's settings that consume their outputs.

    Attributes:
        unbound_settings: The run's settings before any stage has run. `load_from` and the values of
            `dataset` are None where they are references.
        root: The run's `dataset` and `load_from`, under those keys.
        nodes: The stages that are not set to None, by name, in the config's order.
        pending_dataset_keys: The keys of `dataset` whose values contain a reference.
    """

    unbound_settings: Settings
    root: StageNode
    nodes: Mapping[str, StageNode]
    pending_dataset_keys: frozenset[str]

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Parse the references without validating them, since a checkpoint's config may omit `stages`."""
        dataset = {key: None if is_reference(value) else value for key, value in settings.dataset.items()}
        load_from = None if is_reference(settings.load_from) else settings.load_from
        return cls(
            replace(settings, dataset=dataset, load_from=load_from),
            StageNode.from_config({"dataset": settings.dataset, "load_from": settings.load_from}),
            {name: StageNode.from_config(cfg) for name, cfg in settings.stages.items() if cfg is not None},
            frozenset(key for key, value in settings.dataset.items() if _find_references(value)),
        )

    def sort_required_stages(self) -> list[str]:
        """Return the names of the stages that the run depends on, directly or not, in topological order.

        A stage may refer only to stages that precede it in the config, which rules out cycles.
        """
        stage_names = list(self.nodes)
        sorted_names: list[str] = []

        def visit_node(node: StageNode, valid_names: list[str]) -> None:
            for reference, name in node.dependencies.items():
                if name not in valid_names:
                    raise AVVPError(
                        f"{reference} names no earlier stage in the config's `stages`. "
                        f"{suggest_name(name, valid_names)}"
                    )
                if name not in sorted_names:
                    visit_node(self.nodes[name], stage_names[: stage_names.index(name)])
                    sorted_names.append(name)

        visit_node(self.root, stage_names)
        return sorted_names

    def bind_outputs(self, outputs: Mapping[str, str]) -> Settings:
        """Return the run's settings with each reference replaced by that stage's path in `outputs`."""
        return replace(self.unbound_settings, **self.root.bind_references(outputs.__getitem__))
