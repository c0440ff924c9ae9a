_base_ = [
    "_base_/models/tencats.py",
    "_base_/datasets/lfav.py",
    "_base_/schedules/coleaf.py",
    "_base_/default_runtime.py",
]

# LFAV's authors take 16 videos a step.
train_dataloader = dict(batch_size=16)
auto_scale_lr = dict(base_batch_size=16)
selection_metric = "overall"  # as LFAV's authors choose an epoch
