_base_ = [
    "_base_/models/temtg.py",
    "_base_/datasets/llp_clip_clap.py",
    "_base_/schedules/coleaf.py",
    "_base_/default_runtime.py",
]
