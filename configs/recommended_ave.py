_base_ = [
    "_base_/models/recommended.py",
    "_base_/datasets/ave.py",
    "_base_/schedules/recommended.py",
    "_base_/default_runtime.py",
]

# Every labelled event is audio-visual, so these are as on UnAV-100.
model = dict(
    head=dict(coupling=2.0),
    decoder=dict(video_threshold=0.1),
)
