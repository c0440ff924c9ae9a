# Fully supervised: it needs event times for the training videos.
_base_ = [
    "_base_/models/unav.py",
    "_base_/datasets/custom.py",
    "_base_/default_runtime.py",
]

model = dict(
    width=64,
    transforms=dict(shift=0.0),
    encoder=dict(standardise=True, dropout=0.2),
    temporal=[
        dict(type="CrossModalPyramid", scales=6, heads=4),
        dict(type="ClassDependency", class_width=8),
    ],
    head=dict(per_modality=True),
    decoder=dict(sliding_window=True),
)

# The number of steps follows the data's total duration, however it is divided into videos.
train_dataloader = dict(batch_size=32, crop_segments=64, max_segments=320, min_steps=20)
train_cfg = dict(max_epochs=12)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05, fused=True), clip_grad=dict(max_norm=1.0)
)
param_scheduler = dict(type="CosineAnnealingLR")
auto_scale_lr = dict(enable=False, base_batch_size=32)
selection_metric = "mAP"
randomness = dict(seed=1)
