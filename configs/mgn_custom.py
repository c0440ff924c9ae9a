_base_ = [
    "_base_/models/mgn.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(encoder=dict(standardise=True))
