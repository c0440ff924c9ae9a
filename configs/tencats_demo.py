_base_ = [
    "_base_/models/tencats.py",
    "_base_/datasets/demo.py",
    "_base_/schedules/demo.py",
    "_base_/default_runtime.py",
]

model = dict(
    width=128,
    decoder=dict(segment_threshold=0.8, video_threshold=0.7),  # chosen on its validation split
)
