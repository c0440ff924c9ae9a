_base_ = [
    "_base_/models/jomold_estimator.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/jomold.py",
    "_base_/default_runtime.py",
]
