_base_ = [
    "_base_/models/ma.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/ma.py",
    "_base_/default_runtime.py",
]
stages = dict(
    base=dict(type="Train", config="ma_base_unav100"), labels=dict(type="SwapLabel", checkpoint="@base")
)
dataset = dict(pseudo_labels="@labels")
