# Our choice. Convolutions trained from scratch need a higher learning rate than a parser on stored features.
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_epochs=8)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type="CosineAnnealingLR", eta_min=2e-5)
auto_scale_lr = dict(enable=False, base_batch_size=8)
selection_metric = "mean"
randomness = dict(seed=1)
