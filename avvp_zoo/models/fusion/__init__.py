from avvp_zoo.models.fusion.bit import BiT
from avvp_zoo.models.fusion.decoupling import ClassDecoupling
from avvp_zoo.models.fusion.gcma import GCMA
from avvp_zoo.models.fusion.mlp import MLPFusion
