_base_ = [
    "_base_/models/lsld.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(width=256, encoder=dict(standardise=True))
stages = dict(labels=dict(type="SubsetLabel"))
dataset = dict(pseudo_labels="@labels")
