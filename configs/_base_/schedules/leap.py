# LEAP's recipe.
train_dataloader = dict(batch_size=32)
train_cfg = dict(max_epochs=30)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=1e-4, fused=True))
param_scheduler = dict(type="StepLR", step_size=10, gamma=0.1)
auto_scale_lr = dict(enable=False, base_batch_size=32)
selection_metric = "segment/Type@AV"
randomness = dict(seed=1)
