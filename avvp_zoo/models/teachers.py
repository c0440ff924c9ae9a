"""A teacher whose weights are an exponential moving average of the student's."""

import torch
from torch import Tensor, nn

from avvp_zoo.models.slots import Teacher
from avvp_zoo.registry import MODELS


@MODELS.register_module()
class MovingAverageTeacher(Teacher):
    """The Mean Teacher of Tarvainen and Valpola (NeurIPS 2017): a moving average of the student's weights.

        Before training step n, counted from 1:  teacher ← α · teacher + (1 − α) · student

    The first step copies the student, and so any weights that it was started from. Buffers, such as batch
    statistics, are always copied.

    Args:
        decay: The fraction of its weights that the teacher retains at each step, α.
        warm_up: Whether to cap α at 1 − 1 / n, so that the random initial weights decay quickly.
        before_transforms: Whether the teacher sees each batch as it was before the transforms.
    """

    replayable = True
    supports_one_modality = True
    steps: Tensor

    def __init__(self, decay: float = 0.999, warm_up: bool = True, before_transforms: bool = False) -> None:
        super().__init__(before_transforms)
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be a number from 0 to 1, got {decay!r}")
        self.decay = decay
        self.warm_up = warm_up
        # As a buffer, n is checkpointed, and is incremented during CUDA graph replay too.
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def follow(self, student: nn.Module) -> None:
        self.steps += 1
        warm_up_weight = 1 / self.steps if self.warm_up else (self.steps == 1).float()
        student_weight = warm_up_weight.clamp(min=1 - self.decay)
        for name, parameter in self.model.named_parameters():
            parameter.lerp_(student.get_parameter(name), student_weight)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(student.get_buffer(name))
