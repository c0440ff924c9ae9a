# The UnAV detector's recipe. The learning rate changes at every step.
train_dataloader = dict(batch_size=16, drop_last=True, group_by_length=False)
train_cfg = dict(max_epochs=45)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=1e-4, fused=True),
    paramwise_cfg=dict(flat_decay_mult=0.0),  # no decay on biases, norms and scales
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    # The authors start at 0, from which MMEngine's multiplicative update could not rise.
    dict(type="LinearLR", start_factor=1e-9, begin=0, end=5, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=1e-8, begin=5, end=45, convert_to_iter_based=True),
]
custom_hooks = [dict(type="RawValidationEMAHook", momentum=0.001)]
auto_scale_lr = dict(enable=False, base_batch_size=16)
selection_metric = "mAP"
randomness = dict(seed=1234567891)
