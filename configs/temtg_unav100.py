# As in TEn-CATS, there is no text fusion on UnAV-100.
_base_ = [
    "_base_/models/temtg.py",
    "_base_/datasets/unav100.py",
    "_base_/schedules/coleaf.py",
    "_base_/default_runtime.py",
]

model = dict(text_source=None, fusion=None)

# The papers give no batch size here. 32 videos hold about as many segments as 128 of LLP's.
train_dataloader = dict(batch_size=32)
auto_scale_lr = dict(base_batch_size=32)
