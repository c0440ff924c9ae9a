# NREP's recipe. Its two optimizers share no parameter, so one is equivalent.
train_dataloader = dict(batch_size=128)
train_cfg = dict(max_epochs=10)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=5e-4, fused=True))
param_scheduler = dict(type="StepLR", step_size=6, gamma=0.25)
auto_scale_lr = dict(enable=False, base_batch_size=128)
selection_metric = "mean"
randomness = dict(seed=6)
