# It has no weights, so `avvp train` only scores it, and the schedule is not used.
_base_ = [
    "_base_/models/zero_shot.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
