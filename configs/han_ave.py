_base_ = [
    "_base_/models/han.py",
    "_base_/datasets/ave.py",
    "_base_/schedules/han.py",
    "_base_/default_runtime.py",
]
