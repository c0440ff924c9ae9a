_base_ = [
    "_base_/models/mgn.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/han.py",
    "_base_/default_runtime.py",
]
