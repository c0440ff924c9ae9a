# The defaults of MM-CSE's code.
train_dataloader = dict(batch_size=64)
train_cfg = dict(max_epochs=60)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-3, fused=True),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = dict(type="StepLR", step_size=10, gamma=0.1)
auto_scale_lr = dict(enable=False, base_batch_size=64)
selection_metric = "segment/Type@AV"
randomness = dict(seed=87)
