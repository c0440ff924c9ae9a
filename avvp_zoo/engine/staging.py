"""The interface of a stage, which produces a teacher, labels or a table before a config's model trains.

A stage declares its inputs, and receives only those. All of them enter its fingerprint, so it runs again
whenever one changes. In a config, the value `"@NAME"` refers to the output of the stage of that name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from avvp_zoo.config.settings import Settings
from avvp_zoo.data.splits import SplitData
from avvp_zoo.engine.plan_types import Plan
from avvp_zoo.models.parsers import SingleBranchParser
from avvp_zoo.structures import Lineage
from avvp_zoo.text.embedding import TextRequest, TextSpace
from avvp_zoo.text.templates import Sentences


@dataclass(frozen=True)
class StageNeeds:
    """The inputs of a stage, as returned by `Stage.needs`. A stage never receives the test split.

    Attributes:
        teacher: The checkpoint of a model to run. It arrives as `inputs.teacher`, and `inputs.data` then
            holds the features that this model reads.
        tunes: Whether the stage fits something, such as thresholds, to the validation split. It then gets
            that split, and the results of any model that uses its output say so.
        scores: Whether the stage reports scores on the validation split, without choosing anything there.
            It then gets that split if there is one.
        dataset: Settings that override those of the run's `dataset`, for this stage only.
        trains: The settings of a config that the stage trains. It then gets `inputs.plan` instead of data.
        pseudo_labels: A directory of pseudo labels to load with the training split.
        teacher_extras: The names of the extras that the teacher's predictions must have.
        modalities: The modalities that must have features, or else the run is rejected before it starts.
        modality_reason: Why the stage needs them, as a clause that follows "because" in that error.
    """

    teacher: str | None = None
    tunes: bool = False
    scores: bool = False
    dataset: Mapping[str, Any] = field(default_factory=dict)
    trains: Settings | None = None
    pseudo_labels: str | None = None
    teacher_extras: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()
    modality_reason: str = "it reads them"


@dataclass(frozen=True)
class StageInputs:
    """The argument of `Stage.run`: all inputs that the stage requested in `needs` and `sentences`.

    Attributes:
        data: The splits by name: `train`, and `val` if the stage requested it.
        text: The lists from `Stage.sentences`, under the same names. `embed()` on one gives its embeddings.
        teacher: The teacher model, on the run's device and in evaluation mode, or None.
        plan: The checked config and data to train, if the stage set `StageNeeds.trains`, or else None.
        seed: The run's random seed.
        lineage: The record of which videos and labels supervised these inputs. It is saved with the output.
    """

    data: Mapping[str, SplitData]
    text: Mapping[str, TextRequest]
    teacher: SingleBranchParser | None
    plan: Plan | None
    seed: int
    lineage: Lineage


class Stage:
    """The base class of a step that runs before training, such as training a teacher or making labels.

    Subclass it, implement `run`, and register it with `STAGES`. The constructor takes the stage's settings
    from the config, where each `"@NAME"` stands for the path of that upstream stage's output.

    A finished stage is reused until its settings, its code or what it reads change. Where a setting is the
    path of a file, the file's content is compared, and not its path.

    Attributes:
        in_every_process: Whether every process of a distributed run calls `run`. By default only the main
            process does, and the others wait.
    """

    in_every_process = False

    def needs(self, settings: Settings) -> StageNeeds:
        """Declare what the stage reads. By default that is only the training split.

        This is also called before the upstream stages have run, when a setting may still be `"@NAME"`.

        Args:
            settings: The settings of the run that the stage belongs to.

        Returns:
            What to open and pass to `run`.
        """
        return StageNeeds()

    def sentences(self, train: SplitData, space: TextSpace) -> Mapping[str, Sentences]:
        """Declare the prompts that the stage needs text embeddings of. By default there are none.

        Args:
            train: The training split, whose `dataset.classes` are the class names.
            space: The text encoders and prompt tables that will embed the prompts.

        Returns:
            Lists of prompts by names of your choice. `run` finds them under those names in `inputs.text`.
        """
        return {}

    def check(self, inputs: StageInputs) -> None:
        """Raise the `AVVPError` that `run` would raise for unsuitable inputs. By default this does nothing.

        `avvp check` calls it, unless the stage reads the output of an upstream stage that trains no model.

        Args:
            inputs: As for `run`, but an upstream teacher is untrained, and text embeddings may be random.
        """

    def run(self, inputs: StageInputs, folder: Path, device: torch.device) -> Path:
        """Compute the stage's output.

        Args:
            inputs: The data, text and teacher that the stage requested.
            folder: The output directory. It may contain the files of an interrupted attempt.
            device: The device to compute on.

        Returns:
            The path of the output, which is `folder` or lies inside it. It replaces `"@NAME"` in the config.
        """
        raise NotImplementedError
