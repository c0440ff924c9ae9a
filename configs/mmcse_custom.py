_base_ = [
    "_base_/models/mmcse.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
_narrow = dict(class_width=64)
model = dict(
    encoder=dict(standardise=True),
    fusion=_narrow,
    attention=dict(**_narrow, heads=2, feed_forward=128),
    head=_narrow,
    losses=dict(reconstruction=_narrow),
)
stages = dict(labels=dict(type="Label"))
dataset = dict(pseudo_labels="@labels")
