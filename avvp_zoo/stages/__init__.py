"""The stages that train a teacher or make labels. Importing this registers them."""

from avvp_zoo.stages.label import Label
from avvp_zoo.stages.noise import NoiseRatios
from avvp_zoo.stages.refine import RefineLabel
from avvp_zoo.stages.soft import SoftLabel
from avvp_zoo.stages.subsets import SubsetLabel
from avvp_zoo.stages.swap import SwapLabel
from avvp_zoo.stages.train import EarlierRound, Train
