"""The registered extractors. Each turns audio or video chunks into one feature vector per second."""

from avvp_zoo.extraction.extractors.backbones import HFVisual
from avvp_zoo.extraction.extractors.base import Extractor
from avvp_zoo.extraction.extractors.clap import (
    CLAP,
    CLAPTokenMap,
    CLAPWindows,
    LaionCLAP,
    LaionCLAPTokenMap,
    LaionCLAPTokenWindows,
)
from avvp_zoo.extraction.extractors.raw import Frames, LogMel
from avvp_zoo.extraction.extractors.speech import HFAudio
from avvp_zoo.extraction.extractors.taggers import HFTagger, YAMNet
from avvp_zoo.extraction.extractors.vggish import VGGish
from avvp_zoo.extraction.extractors.vision import (
    OpenCLIP,
    R2Plus1D,
    R2Plus1DOnJPEG,
    ResNet152,
    ResNet152FramesOnJPEG,
    ResNet152OnJPEG,
    SigLIP,
    SigLIP2,
    SigLIPChanges,
)
