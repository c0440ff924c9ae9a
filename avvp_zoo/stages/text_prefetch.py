"""Embedding the prompts of a config and its stages in advance, so that training needs no network."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from avvp_zoo.config.settings import Settings
from avvp_zoo.data import Dataset, open_dataset
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.plan import fill_config_defaults
from avvp_zoo.engine.stage_datasets import override_dataset
from avvp_zoo.models.building import collect_model_prompts
from avvp_zoo.registry import MODELS, STAGES, get_registered_class
from avvp_zoo.text.embedding import TextRequest, TextSpace
from avvp_zoo.text.encoders import ClassTable
from avvp_zoo.text.templates import Sentences


def prefetch_text_encoders(settings: Settings) -> None:
    """Download every text encoder that a run of `settings` loads, and cache the embeddings of its prompts.

    Only the annotations are read, and only those of the run's own dataset.
    """
    dataset = open_dataset(settings.dataset, settings.data_root)
    for request in _iter_text_requests(settings, dataset, visited_stages=[]):
        request.embed()


def _iter_text_requests(
    settings: Settings, run_dataset: Dataset, visited_stages: list[object]
) -> Iterator[TextRequest]:
    """Yield the requests of the model and the stages of `settings`, and of the configs that those train.

    A teacher with another data root is given the classes of `run_dataset`, since its own annotations may
    not be downloaded yet. That loads the same encoders.
    """
    settings = fill_config_defaults(settings)
    dataset = open_dataset(settings.dataset, settings.data_root)
    table_root = dataset.root if dataset.root == run_dataset.root else None
    space = replace(TextSpace.from_dataset(settings.text_encoders, dataset), root=table_root)
    yield from _build_requests(
        space, collect_model_prompts(settings.model, run_dataset.classes, space.modalities)
    )

    for stage_config in filter(None, settings.stages.values()):
        # An `EarlierRound` trains a config that contains that stage again.
        if (stage_key := (stage_config, settings.text_encoders, table_root)) in visited_stages:
            continue
        visited_stages.append(stage_key)
        stage = STAGES.build(stage_config)
        needs = stage.needs(settings)
        if needs.trains is not None:
            yield from _iter_text_requests(needs.trains, run_dataset, visited_stages)
        else:
            stage_dataset = open_dataset(
                override_dataset(settings.dataset, needs.dataset), settings.data_root
            )
            space = replace(TextSpace.from_dataset(settings.text_encoders, stage_dataset), root=table_root)
            yield from _build_requests(space, stage.sentences(_open_train_annotations(run_dataset), space))


def _open_train_annotations(dataset: Dataset) -> SplitData:
    videos = dataset.videos("train")
    lengths = dataset.get_segment_counts(videos.names, dataset.grid)
    return SplitData(
        dataset, "train", videos.names, videos.labels, lengths, {}, modality_labels=videos.modality_labels
    )


def _build_requests(space: TextSpace, prompts: Mapping[str, Sentences]) -> Iterator[TextRequest]:
    for prompt_list in prompts.values():
        encoder_class = get_registered_class(MODELS, getattr(space.encoders, prompt_list.modality))
        # A class table is a file in a data root, and has no weights to download.
        if not (prompt_list.one_for_each_class and issubclass(encoder_class, ClassTable)):
            yield space.build_request(prompt_list)
