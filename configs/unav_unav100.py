# Fully supervised: it learns from the training split's event times.
_base_ = [
    "_base_/models/unav.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/unav.py",
    "_base_/default_runtime.py",
]
dataset = dict(grid="native")
precision = "fp32"
