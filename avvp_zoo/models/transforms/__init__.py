from avvp_zoo.models.transforms.crop import EventCrop
from avvp_zoo.models.transforms.pseudo_labels import LabelsFromPseudoLabels
from avvp_zoo.models.transforms.scene import SceneNoise
