# MA's recipe. It keeps the last epoch, so no other is validated.
train_dataloader = dict(batch_size=16)
train_cfg = dict(max_epochs=12, val_interval=12)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=3e-4, fused=True))
param_scheduler = dict(type="StepLR", step_size=10, gamma=0.1)
auto_scale_lr = dict(enable=False, base_batch_size=16)
selection_metric = "segment/Type@AV"
randomness = dict(seed=1)
