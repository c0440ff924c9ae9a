_base_ = [
    "_base_/models/leap.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(width=128, encoder=dict(standardise=True), head=dict(standardise=True))
stages = dict(labels=dict(type="Label"))
dataset = dict(pseudo_labels="@labels")
