"""Deriving a model's data and text requirements from its config, and building it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from avvp_zoo.errors import AVVPError
from avvp_zoo.models.assembly import INJECTED_ARGUMENTS, ensure_list
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.models.slots import Encoder, IntervalDecoder
from avvp_zoo.registry import (
    MODELS,
    fill_constructor_defaults,
    get_constructor_parameters,
    get_registered_class,
)
from avvp_zoo.structures import MODALITIES, DataNeeds, DataSpec, PseudoLabelUse
from avvp_zoo.text.templates import NO_EVENT, TENCATS_TEMPLATES, Sentences, build_class_prompts
from avvp_zoo.utils.devices import fork_random_state

ModelConfig = Mapping[str, Any]


def get_parser_class(config: ModelConfig) -> type[SingleBranchParser]:
    return get_registered_class(MODELS, config)


def iter_module_configs(config: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the config of every module, at any depth."""
    if isinstance(config, Mapping):
        if "type" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for child in config:
            yield from iter_module_configs(child)


def get_module_classes(config: ModelConfig) -> list[type]:
    return [get_registered_class(MODELS, module_config) for module_config in iter_module_configs(config)]


def needs_class_embeddings(config: ModelConfig) -> bool:
    return any("class_embeddings" in get_constructor_parameters(cls) for cls in get_module_classes(config))


def get_effective_config(config: ModelConfig) -> dict[str, Any]:
    """Return `config` without a text source that no fusion reads, so that it is neither run nor trained."""
    effective_config = dict(config)
    if not any(getattr(cls, "needs_text", False) for cls in get_module_classes(config)):
        effective_config.pop("text_source", None)
    elif not config.get("text_source"):
        raise AVVPError(
            "A module in model.fusion reads text, but model.text_source is not set. Set it, as "
            "configs/_base_/models/tencats.py does."
        )
    return effective_config


def get_inference_config(config: ModelConfig) -> dict[str, Any]:
    return get_parser_class(config).get_inference_config(config)


def get_prompt_templates(config: ModelConfig) -> Mapping[str, Any] | None:
    """Return the model's prompt template for each modality, or None if it uses no class prompts."""
    config = get_effective_config(config)
    if "text_source" in config:
        return config["text_source"].get("templates") or {}
    if needs_class_embeddings(config):
        return config.get("templates") or TENCATS_TEMPLATES
    return None


def collect_model_prompts(
    config: ModelConfig, classes: list[str], modalities: Sequence[str] = MODALITIES
) -> dict[str, Sentences]:
    """Return all prompts that the model needs embedded, by their key in `spec.prompts`."""
    config = get_effective_config(config)
    templates = get_prompt_templates(config)
    needs_text_space = any(getattr(cls, "needs_text_space", False) for cls in get_module_classes(config))
    in_feature_space = needs_text_space or needs_class_embeddings(config)
    prompts_by_name = {}
    for modality in modalities:
        if templates is not None:
            if "{}" not in str(templates.get(modality)):
                raise AVVPError(
                    f"Set the model's templates.{modality} to a prompt with {{}} for the class name."
                )
            texts = [*build_class_prompts(templates[modality], classes), NO_EVENT]
            prompts_by_name[modality] = Sentences(modality, texts, in_feature_space, one_for_each_class=True)
        for module_config, cls in zip(iter_module_configs(config), get_module_classes(config)):
            module_prompts = (
                cls.sentences(module_config, classes, modality) if hasattr(cls, "sentences") else {}
            )
            prompts_by_name |= {
                f"{modality}/{name}": Sentences(modality, texts) for name, texts in module_prompts.items()
            }
    return prompts_by_name


def _fill_module_defaults(config: Any) -> Any:
    if type(config) in (list, tuple):
        return type(config)(map(_fill_module_defaults, config))
    if not isinstance(config, Mapping):
        return config
    if "type" in config:
        config = fill_constructor_defaults(MODELS, config, excluded_keys=INJECTED_ARGUMENTS)
    return {key: _fill_module_defaults(value) for key, value in config.items()}


def fill_model_defaults(config: ModelConfig) -> dict[str, Any]:
    """Return the model config with every default value filled in."""
    model = _fill_module_defaults({**config, "targets": config.get("targets") or {"type": "SmoothedTargets"}})
    for group in get_parser_class(config).loss_groups:
        if isinstance(model.get(group), Mapping):
            model[group] = {
                name: {"weight": 1.0, "epochs": (1, None), **loss} if isinstance(loss, Mapping) else loss
                for name, loss in model[group].items()
            }
    return model


def get_data_needs(config: ModelConfig) -> DataNeeds:
    config = get_effective_config(config)
    classes = get_module_classes(config)
    pseudo_label_uses = [getattr(cls, "pseudo_labels", "none") for cls in classes]
    branches = get_parser_class(config).get_branch_slots(config).values()
    encoders = [
        get_registered_class(MODELS, encoder)
        for branch in branches
        for encoder in ensure_list(branch.get("encoder"))
    ]
    needs_event_times = any(getattr(cls, "needs_event_times", False) for cls in classes)
    return DataNeeds(
        average_frames=all(issubclass(cls, Encoder) and cls.linear_in_frames for cls in encoders),
        pseudo_labels=max(pseudo_label_uses, key=get_args(PseudoLabelUse).index),  # type: ignore[arg-type]
        segment_labels=needs_event_times
        or any(getattr(cls, "needs_segment_labels", False) for cls in classes),
        event_times=needs_event_times,
    )


def decodes_intervals(config: ModelConfig) -> bool:
    """Return whether the model's decoder returns scored intervals."""
    return any(issubclass(cls, IntervalDecoder) for cls in get_module_classes(config))


def declares_replayable(cls: type) -> bool:
    """Return whether `cls` itself sets `replayable`. It is not inherited: a subclass may run unsafe code."""
    return bool(vars(cls).get("replayable"))


def _attach_teacher_model(model: SingleBranchParser, config: ModelConfig) -> None:
    if not any(getattr(module, "needs_teacher", False) for _, module in model.named_slot_modules()):
        raise AVVPError(
            "model.teacher is set, but no loss reads it. Add one such as TeacherConsistencyLoss, or set "
            "model.teacher=None."
        )
    with fork_random_state():
        teacher_model = build_model(get_inference_config(config), model.spec)
    teacher_model.load_state_dict(model.state_dict(), strict=False)
    model.teacher.model = teacher_model.eval().requires_grad_(False)


def build_model(config: ModelConfig, spec: DataSpec) -> SingleBranchParser:
    config = get_effective_config(config)
    model = MODELS.build(config, spec=spec)
    if model.teacher is not None:
        _attach_teacher_model(model, config)
    model.train()  # This freezes the modules in `model.frozen`.
    model.data_needs = get_data_needs(config)
    # A module's declaration covers its unregistered submodules. The decoder does not run in a training step.
    training_classes = get_module_classes({**config, "decoder": None})
    model.unreplayable_modules = tuple(
        cls.__name__ for cls in training_classes if not declares_replayable(cls)
    )
    return model
