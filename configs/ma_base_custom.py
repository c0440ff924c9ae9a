_base_ = [
    "_base_/models/ma_base.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(width=256, encoder=dict(standardise=True))
