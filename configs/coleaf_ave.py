_base_ = [
    "_base_/models/coleaf.py",
    "_base_/datasets/ave.py",
    "_base_/schedules/coleaf.py",
    "_base_/default_runtime.py",
]

# With a third of LLP's videos, batches of 32 give about as many steps as 128 do there.
train_dataloader = dict(batch_size=32)
auto_scale_lr = dict(base_batch_size=32)
