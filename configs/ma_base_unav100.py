_base_ = [
    "_base_/models/ma_base.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/ma.py",
    "_base_/default_runtime.py",
]
