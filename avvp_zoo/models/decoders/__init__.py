from avvp_zoo.models.decoders.soft_nms import SoftNMSDecoder
from avvp_zoo.models.decoders.threshold import (
    JointGateDecoder,
    MixedGateDecoder,
    ModalityGateDecoder,
    ProductDecoder,
    RelativeDecoder,
)
