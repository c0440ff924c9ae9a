# The recipe of UWAV's teacher: the learning rate peaks in epoch 10.
train_dataloader = dict(batch_size=64)
train_cfg = dict(max_epochs=80)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-3, fused=True),
    clip_grad=dict(max_norm=2.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, begin=0, end=10),
    dict(type="CosineAnnealingLR", eta_min=1e-5, T_max=70, begin=9, end=80),
]
auto_scale_lr = dict(enable=False, base_batch_size=64)
selection_metric = "segment/AV"
randomness = dict(seed=1000)
