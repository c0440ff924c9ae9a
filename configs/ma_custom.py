_base_ = [
    "_base_/models/ma.py",
    "_base_/datasets/custom.py",
    "_base_/schedules/small.py",
    "_base_/default_runtime.py",
]
model = dict(width=256, encoder=dict(standardise=True))
stages = dict(
    base=dict(type="Train", config="ma_base_custom"), labels=dict(type="SwapLabel", checkpoint="@base")
)
dataset = dict(pseudo_labels="@labels")
