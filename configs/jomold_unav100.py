_base_ = [
    "_base_/models/jomold.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/jomold.py",
    "_base_/default_runtime.py",
]

# The papers give no batch size here. 32 videos hold about as many segments as 128 of LLP's.
train_dataloader = dict(batch_size=32)
auto_scale_lr = dict(base_batch_size=32)
