from avvp_zoo.models.temporal.cats import CATS
from avvp_zoo.models.temporal.cats_variant import CATSVariant
from avvp_zoo.models.temporal.class_dependency import ClassDependency
from avvp_zoo.models.temporal.gate import GatedFusion
from avvp_zoo.models.temporal.multi_hop import MultiHopGAT
from avvp_zoo.models.temporal.scales import CrossModalPyramid, ScaleAverage
