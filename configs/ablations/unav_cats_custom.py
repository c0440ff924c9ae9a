# The UnAV detector, with TEn-CATS's temporal graph before its pyramid.
_base_ = "../unav_custom.py"

model = dict(
    temporal=[
        dict(type="CATS", max_hop=9, top_k=3),
        dict(type="CrossModalPyramid", scales=6, heads=4),
        dict(type="ClassDependency", class_width=8),
    ]
)
