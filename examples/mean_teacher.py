"""A loss that reads a teacher. Train it with `avvp train examples/mean_teacher_demo.py`."""

from torch import Tensor
from torch.nn import functional as F

from avvp_zoo import MODELS
from avvp_zoo.models import Loss
from avvp_zoo.models.layers import mean_over_segments
from avvp_zoo.structures import Step


@MODELS.register_module()
class TeacherLabelBCE(Loss):
    """BCE of the segment probabilities against y · 1[the teacher's probability ≥ threshold]."""

    needs_teacher = True
    supports_one_modality = True
    replayable = True

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, step: Step) -> Tensor:
        assert step.teacher is not None
        is_detected = step.teacher.segment_prob >= self.threshold  # (2, B, T, C)
        targets = is_detected * step.labels[:, None]
        loss = F.binary_cross_entropy(step.prediction.segment_prob, targets, reduction="none")
        return mean_over_segments(loss.mean(-1), step.batch.mask).sum()
