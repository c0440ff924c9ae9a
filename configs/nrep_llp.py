_base_ = [
    "_base_/models/nrep.py",
    "_base_/datasets/llp.py",
    "_base_/schedules/nrep.py",
    "_base_/default_runtime.py",
]
model = dict(encoder=dict(type="TokenMapEncoder"))
dataset = dict(features="clip_clap_tokens")
