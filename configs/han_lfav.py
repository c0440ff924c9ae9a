_base_ = [
    "_base_/models/han.py",
    "_base_/datasets/lfav.py",
    "_base_/schedules/han.py",
    "_base_/default_runtime.py",
]

selection_metric = "overall"  # as LFAV's authors choose an epoch
