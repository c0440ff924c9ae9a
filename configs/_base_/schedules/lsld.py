# LSLD's recipe.
train_dataloader = dict(batch_size=32)
train_cfg = dict(max_epochs=20)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=2e-4, fused=True))
param_scheduler = dict(type="StepLR", step_size=6, gamma=0.25)
auto_scale_lr = dict(enable=False, base_batch_size=32)
selection_metric = "event/A"
randomness = dict(seed=6)
