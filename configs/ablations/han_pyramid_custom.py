# HAN, with the UnAV detector's pyramid after its attention. It is still weakly supervised.
_base_ = "../han_custom.py"

model = dict(temporal=[dict(type="CrossModalPyramid", scales=3, heads=4), dict(type="ScaleAverage")])
