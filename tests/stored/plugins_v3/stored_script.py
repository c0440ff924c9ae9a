"""A class defined in `__main__`. Its hash of version 1 is stored, so even a comment must not change."""

from avvp_zoo import MODELS
from avvp_zoo.models import Loss


@MODELS.register_module()
class StoredPenalty(Loss):
    scale: float = 0.1

    def forward(self, step):
        """Return the mean probability."""
        return self.scale * step.prediction.video_prob.mean()
