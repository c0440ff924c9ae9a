from avvp_zoo.models.losses.boundaries import DistanceIoULoss, PointFocalLoss
from avvp_zoo.models.losses.class_features import (
    ClassAttentionLoss,
    OrthogonalityLoss,
    ReconstructionLoss,
    TokenIdentityLoss,
)
from avvp_zoo.models.losses.classification import (
    AsymmetricLoss,
    AudioVisualTimeBCE,
    EventTimeBCE,
    ModalityBCE,
    SegmentLabelBCE,
    VideoBCE,
)
from avvp_zoo.models.losses.contrastive import AttendedAudioNCE, AudioVisualNCE, EventAwareNCE
from avvp_zoo.models.losses.distillation import (
    CooccurrenceLoss,
    MutualLoss,
    TeacherConsistencyLoss,
    TimeWeightLoss,
)
from avvp_zoo.models.losses.hops import HopLoss
from avvp_zoo.models.losses.pseudo_labels import (
    BalancedPseudoLabelBCE,
    JointSegmentBCE,
    PseudoLabelBCE,
    PseudoVideoBCE,
    RefinedVideoBCE,
    SegmentMixupBCE,
    SimilarityLoss,
)
from avvp_zoo.models.losses.swapping import SoundSwapBCE
from avvp_zoo.models.losses.targets import JoMoLDTargets, SmoothedTargets
