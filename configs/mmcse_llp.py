_base_ = [
    "_base_/models/mmcse.py",
    "_base_/datasets/llp_clip_clap.py",
    "_base_/schedules/mmcse.py",
    "_base_/default_runtime.py",
]
